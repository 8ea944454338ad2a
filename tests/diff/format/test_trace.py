import shutil
from pathlib import Path

import pytest
import torch

from gradtight.diff.compare.compare import compare
from gradtight.diff.format import frames, trace
from gradtight.diff.record.recorder import Recorder, record
from gradtight.errors import GradtightError

FIXTURE = Path(__file__).parent / "fixtures" / "format-1.trace"


def exact_run(lr=0.25):
    """The fixture's run. Its numbers are short binary fractions, so every machine gets the same bits."""
    model = torch.nn.Linear(300, 2)
    model.weight.data = (torch.arange(600.0).view(2, 300) % 7 - 3) / 8
    model.bias.data.zero_()
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for step in range(3):
        optimizer.zero_grad()
        model((torch.arange(1200.0).view(4, 300) + step) % 11 - 5).sum().backward()
        optimizer.step()


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copy(FIXTURE, tmp_path))


def test_a_stored_trace_agrees_with_a_new_one_in_hashes_and_sketches(copy):
    record(exact_run, copy)
    comparison = compare(FIXTURE, copy)
    assert (comparison.same, comparison.unchecked, comparison.steps["compared"]) == (True, [], 3)
    record(lambda: exact_run(lr=0.5), copy)
    assert compare(FIXTURE, copy).first.message == "lr is 0.25 in a and 0.5 in b"


def test_a_trace_cut_anywhere_is_compared_up_to_the_cut(copy):
    whole = FIXTURE.read_bytes()
    reached = []
    for length in range(whole.index(b"\n"), len(whole), 3):
        copy.write_bytes(whole[:length])
        comparison = compare(FIXTURE, copy)
        steps = comparison.steps["compared"]
        reached.append(steps)
        assert "b, which is cut off" in comparison.unchecked[-1]
        assert comparison.verdict == ("none" if steps == 3 else "different")
        assert steps == 3 or (comparison.first.step, comparison.first.stage) == (steps, "schedule")
    assert reached == sorted(reached)
    assert set(reached) == {0, 1, 2, 3}


def test_any_damaged_byte_is_refused(copy):
    whole = FIXTURE.read_bytes()
    for place in range(len(whole)):
        copy.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        with pytest.raises(GradtightError, match=r"damaged|not a gradtight trace"):
            compare(FIXTURE, copy)


@pytest.mark.parametrize("frame", [(1, 5, b"[]"), (2, 5, b"no process"), (9, 0, b""), (3, 0, b"{}")])
def test_a_sound_frame_with_senseless_contents_is_refused(copy, frame):
    frames.append(copy, frames.Frame(*frame))
    with pytest.raises(GradtightError, match="damaged"):
        compare(FIXTURE, copy)


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "is empty"), (b"\x80\x04K\x01.", "not a gradtight trace"), (b"gradtight trace 2\n", "newer gradtight")],
)
def test_another_file_is_named_for_what_it_is(copy, content, words):
    copy.write_bytes(content)
    with pytest.raises(GradtightError, match=words):
        compare(FIXTURE, copy)


@pytest.mark.parametrize("depth", [200, 1_000_000])
def test_deep_json_is_refused_with_the_limit(copy, depth):
    frames.append(copy, frames.Frame(frames.Kind.END, 0, b"[" * depth + b"]" * depth))
    with pytest.raises(GradtightError, match="limit of 100 levels"):
        compare(FIXTURE, copy)


def test_a_huge_frame_is_refused_unread(copy, monkeypatch):
    monkeypatch.setattr(frames, "LARGEST_FRAME_BYTES", 10)
    with pytest.raises(GradtightError, match="larger than the limit"):
        compare(FIXTURE, copy)


def test_each_process_has_a_file_of_its_own_until_the_trace_is_closed(tmp_path):
    trace.create(path := tmp_path / "trace")
    for _ in range(3):
        recorder = Recorder(path)
        exact_run()
        recorder.finish()
    files = {job[0].path for job in trace.open_trace(path).jobs}
    assert (len(files), trace.open_trace(path).steps) == (3, 9)
    for file in files:  # as if each were killed in its last write
        file.write_bytes(file.read_bytes()[:-5])
    trace.close(path, ending="failed")
    assert list(tmp_path.iterdir()) == [path]
    assert [len(list(job[0].steps())) for job in trace.open_trace(path).jobs] == [2, 2, 2]


def test_only_a_trace_is_overwritten(copy, tmp_path):
    copy.write_text("print('my script')")
    for path in (copy, tmp_path, tmp_path / "missing" / "trace"):
        with pytest.raises(GradtightError, match=r"not a trace|cannot write"):
            frames.create(path)
    assert copy.read_text() == "print('my script')"
