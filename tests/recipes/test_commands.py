"""`gradtight train` and `gradtight vocode`, as a user runs them."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import soundfile
import torch
from PIL import Image

from tests.recipes.folders import contents, gradtight, pictures, recordings, rows, tone, write_sound


@pytest.fixture(scope="module")
def hifigan(tmp_path_factory):
    data = recordings(tmp_path_factory.mktemp("recordings"))
    return "train", "hifigan", "--data", data, "--preset", "tiny", "--batch-size", 2


@pytest.fixture(scope="module")
def dcgan(tmp_path_factory):
    data = pictures(tmp_path_factory.mktemp("pictures"))
    return "train", "dcgan", "--data", data, "--width", 2, "--image-size", 16, "--batch-size", 4


@pytest.fixture(scope="module")
def trained(tmp_path_factory, hifigan):
    run = tmp_path_factory.mktemp("run")
    assert gradtight(*hifigan, "--out", run, "--steps", 10) == 0
    return run


def validated(run):
    return {row["step"]: row["val/mel_l1"] for row in rows(run) if "val/mel_l1" in row}


def test_hifigan_learns_and_leaves_sound_and_pictures(trained):
    assert validated(trained)[10] < validated(trained)[0]
    assert {"d/real", "d/fake", "g/adversarial", "g/features", "g/mel"} <= rows(trained)[-1].keys()
    assert soundfile.info(trained / "samples/step-0000010.wav").duration == pytest.approx(0.5, abs=0.01)
    for name in ("step-0000010.png", "curves.png"):
        with Image.open(trained / "samples" / name) as picture:
            assert picture.entropy() > 1


def test_vocode_keeps_the_length_and_writes_mono_at_the_runs_rate(trained, tmp_path):
    source = write_sound(tmp_path / "in é.FLAC", tone(0.3, 44_100).repeat(2).reshape(-1, 2), 44_100)
    assert gradtight("vocode", trained, source, tmp_path / "new/out.wav") == 0
    written = soundfile.info(tmp_path / "new/out.wav")
    assert (written.frames, written.channels, written.samplerate) == (2400, 1, 8000)


def test_vocode_gives_the_sample_that_training_wrote(trained, tmp_path):
    samples = trained / "samples"
    assert gradtight("vocode", trained / "generator.safetensors", samples / "real.wav", tmp_path / "a.wav") == 0
    assert (soundfile.read(tmp_path / "a.wav")[0] == soundfile.read(samples / "step-0000010.wav")[0]).all()


@pytest.mark.parametrize("name", ["b.wav", "b.FLAC"])
def test_vocode_replaces_its_own_output_and_nothing_else(trained, tmp_path, refusal, name):
    source, target = (write_sound(tmp_path / each, tone(0.1, 8000)) for each in ("a.wav", name))
    before = contents(tmp_path)
    assert "lacks gradtight's tag" in refusal("vocode", trained, source, target)
    assert contents(tmp_path) == before

    target.unlink()
    for seconds in (0.1, 0.2):
        assert gradtight("vocode", trained, write_sound(source, tone(seconds, 8000)), target) == 0
        assert soundfile.info(target).duration == seconds


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ("[" * 100_000, "is damaged"),
        (json.dumps({"format": 1, "recipe": "hifigan", "preset": []}), "unknown preset"),
        (json.dumps({"format": 1, "recipe": "hifigan", "preset": "tiny", "sample_rate": 10**12}), "no sample rate"),
    ],
    ids=["nested", "preset", "rate"],
)
def test_weights_with_wrong_metadata_get_a_sentence(tmp_path, refusal, metadata, message):
    safetensors.torch.save_file({"x": torch.zeros(1)}, tmp_path / "weights", {"gradtight": metadata})
    assert message in refusal("vocode", tmp_path / "weights", "a.wav", "b.wav")


def test_a_huge_list_or_weights_file_is_not_read(hifigan, tmp_path, refusal):
    with (huge := tmp_path / "huge").open("wb") as file:
        file.truncate(5 * 10**9)  # sparse
    assert "limit of 100 MB" in refusal(*hifigan, "--out", tmp_path / "run", "--val-list", huge)
    assert "limit of 4 GB" in refusal("vocode", huge, "a.wav", "b.wav")
    huge.unlink()


def test_a_dcgan_too_wide_to_build_is_refused(dcgan, tmp_path, refusal):
    assert "past the limit of 4,096" in refusal(*dcgan, "--out", tmp_path, "--width", 100_000)
    assert "past the limit of 512" in refusal(*dcgan, "--out", tmp_path, "--width", 513, "--image-size", 128)


def test_vocode_refuses_bad_input_and_writes_nothing(trained, tmp_path, refusal):
    sound, out, junk = (
        write_sound(tmp_path / "a.wav", tone(0.1, 8000)),
        tmp_path / "b.wav",
        tmp_path / "c.wav",
    )
    junk.write_text("neither weights nor sound")
    future = tmp_path / "future.safetensors"
    safetensors.torch.save_file({"x": torch.zeros(1)}, future, {"gradtight": '{"format": 2}'})
    before = contents(tmp_path)

    assert "generator.safetensors does not exist" in refusal("vocode", tmp_path, sound, out)
    assert "c.wav is damaged" in refusal("vocode", junk, sound, out)
    assert "has format 2" in refusal("vocode", future, sound, out)
    assert "c.wav cannot be read" in refusal("vocode", trained, junk, out)
    assert "is the input" in refusal("vocode", trained, sound, sound)
    assert "must end in .wav" in refusal("vocode", trained, sound, tmp_path / "b.txt")
    assert str(junk) in refusal("vocode", trained, sound, junk / "b.wav")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "already holds a run"),
        (["--resume", "--sample-rate", 16_000], "sample_rate"),
        (["--resume", "--preset", "v3", "--sample-rate", 8000], "preset"),
        (["--resume", "--seed", 1], "seed was 0 and is now 1): undo the change, add --new-settings"),
        (["--resume", "--new-settings", "--sample-rate", 16_000], "another model"),
    ],
)
def test_a_run_is_never_overwritten(hifigan, trained, refusal, options, message):
    before = contents(trained)
    assert message in refusal(*hifigan, "--out", trained, "--steps", 11, *options)
    assert contents(trained) == before


@pytest.mark.parametrize(
    "name",
    ["generator.safetensors", "discriminator.safetensors", "metrics.jsonl", "samples/real.wav", "samples/curves.png"],
)
def test_the_files_of_another_trainer_are_not_replaced(dcgan, tmp_path, refusal, name):
    for path in (tmp_path / name, tmp_path / "checkpoints/last.ckpt"):
        path.parent.mkdir(exist_ok=True)
        path.write_text('{"step": 0, "loss": 1}\n')
    before = contents(tmp_path)
    assert f"{name} is not from `gradtight train`" in refusal(*dcgan, "--out", tmp_path, "--resume")
    assert contents(tmp_path) == before


def test_a_run_that_died_before_its_first_checkpoint_is_redone(dcgan, tmp_path, refusal):
    assert gradtight(*dcgan, "--out", tmp_path, "--steps", 1) == 0
    shutil.rmtree(tmp_path / "checkpoints")
    for path in tmp_path.glob("*.safetensors"):
        path.unlink()
    assert "add --resume to redo it" in refusal(*dcgan, "--out", tmp_path, "--steps", 1)
    assert gradtight(*dcgan, "--out", tmp_path, "--steps", 1, "--resume") == 0


def test_a_resume_knows_its_data_by_content_and_goes_on_with_other_data_when_told(dcgan, tmp_path, refusal):
    command = *dcgan, "--out", tmp_path / "run", "--resume", "--data", tmp_path / "moved"
    assert gradtight(*command, "--data", pictures(tmp_path / "data"), "--steps", 1) == 0
    shutil.copytree(tmp_path / "data", tmp_path / "moved", copy_function=shutil.copyfile)
    assert gradtight(*command, "--steps", 2) == 0
    assert "microbatches was 1" in refusal(*command, "--steps", 3, "--microbatches", 2)

    Image.new("L", (20, 20)).save(tmp_path / "moved/0.png")
    assert "data_contents" in refusal(*command, "--steps", 3)
    assert gradtight(*command, "--steps", 3, "--learning-rate", 0.01, "--new-settings") == 0
    assert gradtight(*command, "--steps", 4, "--learning-rate", 0.01) == 0
    assert [row["g/lr"] for row in rows(tmp_path / "run")[1:]] == [2e-4, 2e-4, 0.01, 0.01]


def test_a_run_of_version_1_resumes_and_its_weights_load(dcgan, tmp_path):
    """The fixture is one step of this command, without its samples."""
    command = *dcgan, "--width", 1, "--steps", 2, "--out"
    old = shutil.copytree(Path(__file__).parent / "version-1", tmp_path / "old")
    assert gradtight(*command, tmp_path / "tuned", "--init-from", old) == 0
    assert gradtight(*command, old, "--resume") == gradtight(*command, tmp_path / "new") == 0
    resumed, whole = (safetensors.torch.load_file(run / "generator.safetensors") for run in (old, tmp_path / "new"))
    torch.testing.assert_close(resumed, whole)


def test_a_generator_without_its_checkpoints_is_not_overwritten(hifigan, trained, tmp_path, refusal):
    shutil.copy(trained / "generator.safetensors", tmp_path)
    assert "--init-from" in refusal(*hifigan, "--out", tmp_path, "--resume")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", 0], "'0' is not a whole number of at least 1"),
        (["--gradient-penalty", "nan"], "'nan' is not a number"),
        (["--steps", 10**30], "past the limit of 1,000,000,000"),
        (["--batch-size", 10**8], "past the limit of 65,536"),
        (["--learning-rate", "1e300"], "past the limit"),
        (["--gradient-penalty", "inf"], "past the limit"),
        (["--out", "a/" * 1500], "200 nested folders"),
        (["--preset", "v4"], "invalid choice"),
        (["--epochs", 3], "--epochs"),
        (["--microbatches", 3], "more than a process's batch of 2"),
        (["--data", "nowhere"], "is not a folder"),
        (["--val-list", "nowhere"], "nowhere cannot be read"),
        (["--init-from", "nowhere"], "does not exist"),
    ],
)
def test_a_wrong_option_gets_a_sentence_and_no_folder(hifigan, tmp_path, refusal, options, message):
    assert message in refusal(*hifigan, "--out", tmp_path / "run", *options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", ["hifigan", "dcgan"])
def test_an_empty_folder_is_refused(tmp_path, refusal, recipe):
    assert "holds no readable" in refusal("train", recipe, "--data", tmp_path, "--out", tmp_path / "run")


def test_a_missing_extra_names_the_install_command(monkeypatch, refusal):
    for module in ("vocode", "audio"):
        monkeypatch.delitem(sys.modules, f"gradtight.recipes.hifigan.{module}", raising=False)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert 'pip install ".[recipes]"' in refusal("vocode", "run", "in.wav", "out.wav")


def test_init_from_starts_where_another_run_ended(hifigan, dcgan, trained, tmp_path, refusal):
    assert "is from a hifigan run" in refusal(*dcgan, "--out", tmp_path, "--init-from", trained)
    assert gradtight(*hifigan, "--out", tmp_path, "--init-from", trained, "--steps", 1, "--seed", 1) == 0
    assert validated(tmp_path)[0] == validated(trained)[10]
    old, new = (safetensors.torch.load_file(run / "discriminator.safetensors") for run in (trained, tmp_path))
    torch.testing.assert_close(new["periods.0.head.bias"], old["periods.0.head.bias"], rtol=0, atol=1.1e-3)


def test_a_run_inside_its_data_folder_resumes_without_training_on_its_samples(dcgan, tmp_path, capsys):
    command = *dcgan, "--data", pictures(tmp_path), "--out", tmp_path / "run", "--resume"
    assert [gradtight(*command, "--steps", steps) for steps in (1, 2)] == [0, 0]
    assert capsys.readouterr().out.count("6 grey images") == 2


def test_dcgan_resumes_exactly_inside_an_epoch_and_at_its_end(dcgan, tmp_path, capsys, refusal):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert gradtight(*dcgan, "--out", whole, "--steps", 105) == 0
    for steps in (50, 100, 105):
        assert gradtight(*dcgan, "--out", parts, "--steps", steps, "--resume") == 0

    assert capsys.readouterr().out.endswith(f"Look at {parts / 'samples/step-0000105.png'}\n")
    for name in ("generator.safetensors", "samples/step-0000105.png"):
        assert (parts / name).read_bytes() == (whole / name).read_bytes()
    assert "width 2, not 3" in refusal(*dcgan, "--out", tmp_path / "wide", "--width", 3, "--init-from", whole)
