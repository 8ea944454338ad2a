import pytest

import gradtight as gt
from gradtight.recipes import files


def test_find_follows_links_once_and_leaves_out_hidden_files_and_the_runs_samples(tmp_path):
    data = tmp_path / "data"
    for name in (
        "b.wav",
        "a/é 1.WAV",
        ".DS_Store",
        "a/._b.wav",
        ".git/c.wav",
        "run/samples/step-0000100.wav",
        "run/samples/mine.wav",
        "run/checkpoints/.lock",
        "run/metrics.jsonl",
        "samples/f.wav",
        "../far/e.wav",
    ):
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).touch()
    (data / "linked").symlink_to(tmp_path / "far")
    (data / "a/loop").symlink_to(data)

    found = files.find(data)

    assert [path.relative_to(data).as_posix() for path in found] == [
        "b.wav",
        "a/é 1.WAV",
        "linked/e.wav",
        "run/metrics.jsonl",
        "run/samples/mine.wav",
        "samples/f.wav",
    ]


def test_a_link_to_a_missing_folder_is_refused_and_a_link_to_itself_is_not(tmp_path):
    (tmp_path / "itself").symlink_to("itself")
    assert files.find(tmp_path) == [tmp_path / "itself"]
    (tmp_path / "speaker").symlink_to("unmounted/speaker")
    with pytest.raises(gt.GradtightError, match="speaker cannot be opened"):
        files.find(tmp_path)


def test_folders_may_nest_up_to_the_limit(tmp_path):
    (deepest := tmp_path.joinpath(*"a" * files.DEEPEST)).mkdir(parents=True)
    (deepest / "a.wav").touch()
    assert files.find(tmp_path) == [deepest / "a.wav"]
    (deepest / "a").mkdir()
    with pytest.raises(gt.GradtightError, match="nested more than 100 deep"):
        files.find(tmp_path)
