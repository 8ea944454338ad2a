"""Which checkpoint a run goes on from, and that none of its work is lost."""

import errno
import itertools
import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import gradtight as gt
from gradtight.training.distributed.world import rank, world_size
from tests.ranks import on_ranks
from tests.training import runs
from tests.training.runs import Crash, assert_same, at_step, batches, crash, hook, line, rows, saved_steps, weights


def train(out, steps, *callbacks, **options):
    """The step at which it began, and the weights."""
    began = []
    engine = line(callbacks=[hook("fit_start", lambda engine: began.append(engine.step_count)), *callbacks])
    engine.fit(batches(), steps=steps, out=out, progress=False, **options)
    return began[0], weights(engine)


def test_a_path_is_started_from_once(tmp_path):
    train(tmp_path / "a", 6, checkpoint_every=2)
    train(tmp_path / "b", 9)
    source, expected = tmp_path / "a/checkpoints/step-00000004", train(None, 8)[1]
    assert_same(train(None, 8, resume=source), (4, expected))
    assert train(tmp_path / "b", 5, resume=str(source))[0] == 4
    assert_same(train(tmp_path / "b", 8, resume=source), (5, expected))
    assert (tmp_path / "b/checkpoints/step-00000009.other-1").is_dir()
    assert train(tmp_path / "c", 7, resume=tmp_path / "a")[0] == 6
    with pytest.raises(gt.GradtightError, match="neither a checkpoint"):
        train(tmp_path / "d", 7, resume="auto")


def test_going_back_within_a_folder_deletes_nothing_of_the_other_history(tmp_path):
    train(tmp_path, 6, checkpoint_every=2)
    source = tmp_path / "checkpoints/step-00000002"
    assert [train(tmp_path, n, resume=source, checkpoint_every=1, keep=1)[0] for n in (5, 7)] == [2, 5]
    assert saved_steps(tmp_path) == [2, 7] and len(list(tmp_path.glob("checkpoints/*.other-1"))) == 2


def test_a_checkpoint_is_kept_as_long_as_it_was_told(tmp_path):
    train(tmp_path, 2, checkpoint_every=1, keep=None)
    train(tmp_path, 6, checkpoint_every=1, keep=1)
    assert saved_steps(tmp_path) == [1, 2, 6]


@pytest.mark.parametrize("step", [2, 4])
def test_an_error_in_validation_saves_and_the_resume_validates(tmp_path, step):
    options = {"validate": lambda: {"x": 1}, "validate_every": 2}
    with pytest.raises(Crash):
        train(tmp_path, 4, hook("after_validation", lambda e, _: e.step_count == step and crash()), **options)
    assert_same(train(tmp_path, 4, **options), (step, train(tmp_path / "calm", 4, **options)[1]))
    assert rows(tmp_path) == rows(tmp_path / "calm")


def test_saves_that_keep_failing_end_the_run_and_the_engine_can_go_on(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine, loader = line(callbacks=[at_step(2, lambda: monkeypatch.setattr(os, "fsync", full))]), batches()
    with pytest.raises(gt.GradtightError, match="Cannot save step 4"), pytest.warns(gt.GradtightWarning):
        engine.fit(loader, steps=9, out=tmp_path, checkpoint_every=1)
    monkeypatch.undo()
    engine.fit(loader, steps=9, out=tmp_path)
    assert_same(weights(engine), train(None, 9)[1])


def test_a_notice_saves_and_its_handler_decides(tmp_path):
    seen = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.append(saved_steps(tmp_path)))
    try:
        train(tmp_path, 5, at_step(3, lambda: signal.raise_signal(signal.SIGUSR1)))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert seen == [[3]] and saved_steps(tmp_path) == [3, 5]


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints/step-00000001/checkpoint.json"])
@pytest.mark.parametrize("harm", [lambda path: path.write_text("[" * 10**5 + "\n"), lambda p: os.truncate(p, 2**30)])
def test_a_deep_or_huge_file_gets_a_sentence(tmp_path, name, harm):
    train(tmp_path, 1)
    harm(tmp_path / name)
    with pytest.raises(gt.GradtightError, match=r"nested too deeply| MB"):
        train(tmp_path, 2)


def samples(out, steps, size):
    seen, data = [], torch.arange(12.0)[:, None].expand(12, 3) / 16
    engine = line(callbacks=[hook("batch_start", lambda _, batch: seen.extend(batch[:, 0].tolist()))])
    loader = DataLoader(data, size, sampler=DistributedSampler(data, world_size(), rank()))
    engine.fit(loader, steps=steps, out=out, progress=False, validate=dict)
    return seen


def test_fewer_ranks_see_each_sample_of_the_epoch_once(tmp_path):
    first, second = on_ranks(2, samples, tmp_path, 3, 1)
    with pytest.raises(gt.GradtightError, match="known to begin at that sample"):
        samples(tmp_path, 5, 4)
    with pytest.warns(gt.GradtightWarning, match="no longer exact"):
        assert sorted(first + second + samples(tmp_path, 5, 3)) == [index / 16 for index in range(12)]


@pytest.mark.parametrize("sample", [21, 30])
def test_a_loader_that_raises_saves_first(tmp_path, sample):
    class Failing(runs.Noisy):
        def __getitem__(self, index):
            value = super().__getitem__(index)
            return crash() if countdown() == sample else value

    countdown = itertools.count(1).__next__
    with pytest.raises(Crash):
        runs.fit(runs.gan(), tmp_path, loader=DataLoader(Failing(), 4, shuffle=True))
    assert saved_steps(tmp_path) == [(sample - 1) // 4]
    results = []
    for out in (tmp_path, None):
        runs.fit(engine := runs.gan(), out)
        results.append(runs.everything(engine))
    assert_same(*results)


def test_a_program_with_two_stages_restarts(tmp_path):
    def stages(out, *callbacks):
        engine, loader = line(callbacks=callbacks), batches()
        first = engine.fit(loader, steps=3, out=out), weights(engine)
        engine.updaters["u"].optimizer.param_groups[0]["lr"] = 0.01
        return first, engine.fit(loader, steps=9, out=out, checkpoint_every=2), weights(engine)

    with pytest.raises(Crash):
        stages(tmp_path, at_step(7, crash))
    assert_same(stages(tmp_path), stages(tmp_path / "calm"))
    assert rows(tmp_path) == rows(tmp_path / "calm")
