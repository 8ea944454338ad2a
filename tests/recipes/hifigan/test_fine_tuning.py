"""`train hifigan` with `--config`, `--init-from`, `--mels` and `--ema`."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch

from gradtight.recipes import load_vocoder
from gradtight.recipes.hifigan import data
from gradtight.recipes.hifigan.exchange import choice, configs, pairs
from gradtight.recipes.hifigan.mel import LogMel, whole_frames
from gradtight.recipes.hifigan.presets import PRESETS
from gradtight.recipes.hifigan.validation import validate
from tests.recipes.folders import gradtight, recordings, rows, write_sound
from tests.recipes.hifigan.published import (
    assert_same_sound,
    official_sound,
    official_weights,
    spectrogram,
    transformers_sound,
    write_config,
    write_official,
    write_transformers,
)

TINY = PRESETS["tiny"]


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """They take most of a short run's time."""
    monkeypatch.setattr("gradtight.recipes.curves.draw", lambda *arguments: None)
    monkeypatch.setattr("gradtight.recipes.hifigan.validation._draw", lambda *arguments, seconds: 0)


@pytest.fixture
def train(tmp_path):
    return "train", "hifigan", "--data", recordings(tmp_path / "data", 3), "--batch-size", 1, "--resume"


def generator(run):
    return safetensors.torch.load((run / "generator.safetensors").read_bytes())


def write_mels(folder, recorded, preset, change=lambda mel: mel):
    folder.mkdir(exist_ok=True)
    for path in recorded.rglob("*.wav"):
        mel = LogMel(preset)(whole_frames(soundfile.read(path, dtype="float32")[0], preset))
        np.save(folder / f"{path.stem}.npy", change(mel.numpy()))
    return folder


def test_a_run_stops_at_its_best_validation_which_is_what_is_heard_and_exported(train, tmp_path, monkeypatch, capsys):
    def scripted(*arguments):
        return validate(*arguments) | {"mel_l1": [3, 2, 4, 5][arguments[-1]]}

    monkeypatch.setattr("gradtight.recipes.hifigan.train.validate", scripted)
    source, run, short = write_official(tmp_path / "theirs"), tmp_path / "run", tmp_path / "short"
    command = *train, "--preset", "tiny", "--init-from", source, "--ema", 0.5, "--validate-every", 1
    assert gradtight(*command, "--out", short, "--steps", 1) == 0
    assert gradtight(*command, "--out", run, "--patience", 2) == 0
    assert rows(run)[-1]["step"] == 3 and capsys.readouterr().out.endswith("step-0000001.wav\n")
    best = {name: (short / name).read_bytes() for name in ("generator.safetensors", "discriminator.safetensors")}
    assert best == {name: (run / name).read_bytes() for name in best}

    for name in best:  # as if a kill had come before they were written
        (run / name).unlink()
    assert gradtight(*command, "--out", run, "--patience", 2) == 0
    assert best == {name: (run / name).read_bytes() for name in best} and rows(run)[-1]["step"] == 3
    assert gradtight("export", run, tmp_path / "out", "--format", "official") == 0
    assert gradtight("vocode", tmp_path / "out/g_00000001", run / "samples/real.wav", tmp_path / "a.wav") == 0
    assert_same_sound(soundfile.read(tmp_path / "a.wav")[0], soundfile.read(run / "samples/step-0000001.wav")[0])

    (short / "generator.safetensors").unlink()
    (short / "generator.safetensors").symlink_to(run / "generator.safetensors")
    assert gradtight(*command, "--out", short, "--steps", 2) == 0
    assert (
        best
        == {name: (run / name).read_bytes() for name in best}
        != {name: (short / name).read_bytes() for name in best}
    )


def test_published_weights_are_tuned_resumed_without_their_source_and_exported(train, tmp_path):
    source, whole, parts = write_official(tmp_path / "theirs"), tmp_path / "whole", tmp_path / "parts"
    command = *train, "--preset", "tiny", "--init-from", source, "--ema", 0.5, "--out"
    assert gradtight(*command, whole, "--steps", 2) == gradtight(*command, parts, "--steps", 1) == 0
    assert gradtight("vocode", source, whole / "samples/real.wav", tmp_path / "a.wav") == 0
    assert_same_sound(soundfile.read(tmp_path / "a.wav")[0], soundfile.read(whole / "samples/step-0000000.wav")[0])

    shutil.rmtree(source.parent)
    assert gradtight(*command, parts, "--steps", 2) == 0
    assert (parts / "generator.safetensors").read_bytes() == (whole / "generator.safetensors").read_bytes()

    mel = spectrogram()
    ours = load_vocoder(whole)(torch.from_numpy(mel)[None]).detach().flatten()
    for kind in ("official", "transformers"):
        assert gradtight("export", whole, tmp_path / kind, "--format", kind) == 0
    assert_same_sound(ours, official_sound(tmp_path / "official/g_00000002", mel))
    assert_same_sound(ours, transformers_sound(tmp_path / "transformers", mel))
    assert gradtight("vocode", tmp_path / "transformers", whole / "samples/real.wav", tmp_path / "a.wav") == 0
    assert_same_sound(soundfile.read(tmp_path / "a.wav")[0], soundfile.read(whole / "samples/step-0000002.wav")[0])


def test_the_result_of_ema_is_the_average_of_the_plain_runs_weights(train, tmp_path, refusal):
    source = write_official(tmp_path / "theirs")
    command = *train, "--preset", "tiny", "--init-from", source, "--config", source.with_name("config.json"), "--out"
    assert gradtight(*command, tmp_path / "plain", "--steps", 1) == 0
    assert gradtight(*command, tmp_path / "mean", "--steps", 1, "--ema", 0.75) == 0
    assert rows(tmp_path / "plain")[1]["g/lr"] == 5e-4

    first = official_weights(configs.Config.read(source.with_name("config.json")).keys)["conv_pre.bias"]
    plain, mean = (generator(tmp_path / run)["0.bias"] for run in ("plain", "mean"))
    assert not torch.allclose(plain, first)
    torch.testing.assert_close(mean, 0.75 * first + 0.25 * plain, rtol=0, atol=1e-7)
    assert "ema was 0.75 and is now None" in refusal(*command, tmp_path / "mean", "--steps", 2)
    write_config(source.with_name("config.json"), adam_b1=0.5)
    assert "betas was None" in refusal(*command, tmp_path / "plain", "--steps", 2)
    write_config(source.with_name("config.json"), fmax=3000)
    assert "another model (fmax was 3800" in refusal(*command, tmp_path / "plain", "--steps", 2)


def test_transformers_weights_are_tuned_on_spectrograms_and_keep_their_mean_and_scale(train, tmp_path):
    source, run = write_transformers(tmp_path / "theirs", leaky_relu_slope=0.2), tmp_path / "run"
    mels = tmp_path / "mels"
    mels.mkdir()
    for index in range(3):
        np.save(mels / f"{index}.npy", spectrogram(63))
    assert gradtight(*train, "--preset", "tiny", "--init-from", source, "--mels", mels, "--out", run, "--steps", 1) == 0
    assert_same_sound(soundfile.read(run / "samples/step-0000000.wav")[0], transformers_sound(source, spectrogram(63)))

    assert gradtight("export", run, tmp_path / "ours", "--format", "transformers") == 0
    ours = load_vocoder(run)(torch.from_numpy(spectrogram())[None]).detach().flatten()
    assert_same_sound(ours, transformers_sound(tmp_path / "ours", spectrogram()))
    assert torch.equal(generator(run)["mean"], safetensors.torch.load_file(source / "model.safetensors")["mean"])


def test_mels_are_the_input_and_a_run_on_another_kind_takes_no_recordings(train, tmp_path, refusal):
    command, sound = (*train, "--preset", "tiny", "--steps", 1), tmp_path / "data/0.wav"
    for name, shift in (("near", 0.3), ("far", 4)):
        mels = write_mels(tmp_path / f"{name}-mels", tmp_path / "data", TINY, lambda mel, shift=shift: mel + shift)
        assert gradtight(*command, "--mels", mels, "--out", tmp_path / name) == 0
    assert not torch.equal(generator(tmp_path / "near")["0.bias"], generator(tmp_path / "far")["0.bias"])
    assert gradtight("vocode", tmp_path / "near", sound, tmp_path / "a.wav") == 0
    assert "does not say how" in refusal("vocode", tmp_path / "far", sound, tmp_path / "a.wav")
    assert gradtight("vocode", tmp_path / "far", mels / "0.npy", tmp_path / "a.wav") == 0
    assert "mels was checksum" in refusal(*command, "--out", tmp_path / "near", "--steps", 2)


def test_a_segment_gets_its_own_frames(tmp_path):
    for name, length in (("a/long", 9000), ("b/other", 5000), ("short", 700)):
        write_sound(tmp_path / f"data/{name}.wav", np.random.default_rng(length).normal(0, 0.1, length))
    training, validation = data.split(tmp_path / "data", 8000)
    everything = training + validation
    given = pairs.match(everything, tmp_path / "data", write_mels(tmp_path / "mels", tmp_path / "data", TINY), TINY)
    segments = pairs.PairedSegments(everything, 2048, given, 64)
    for seed in range(12):
        example = segments.draw(seed % 3, np.random.default_rng(seed))
        assert example["mel"].shape == (40, 32)
        computed = LogMel(TINY)(torch.from_numpy(example["audio"])[None])[0]
        np.testing.assert_allclose(example["mel"][:, 2:8], computed[:, 2:8], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda mel: mel[..., :-3], "do not line up"), (lambda mel: mel[0].T, "is transposed")],
)
def test_mels_that_do_not_fit_are_refused(train, tmp_path, refusal, change, message):
    mels = write_mels(tmp_path / "mels", tmp_path / "data", TINY, change)
    assert message in refusal(*train, "--preset", "tiny", "--mels", mels, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("shift", "message"), [(3, "3 frames behind"), (-2, "2 frames ahead of")])
def test_mels_of_the_right_length_that_are_shifted_are_refused(train, tmp_path, refusal, shift, message):
    for index in range(3):
        random = np.random.default_rng(index)
        write_sound(tmp_path / f"data/{index}.wav", random.normal(0, 0.2, 6400) * random.random(20).repeat(320) ** 2)
    mels = write_mels(tmp_path / "mels", tmp_path / "data", TINY, lambda mel: np.roll(mel, shift, 2) / np.log(10))
    assert message in refusal(*train, "--preset", "tiny", "--mels", mels, "--out", tmp_path / "run")


@pytest.mark.parametrize(("changes", "kind"), [({}, "speecht5"), ({"fmin": 0}, "hifigan")])
def test_a_config_of_speecht5s_bands_keeps_its_kind_of_spectrogram(tmp_path, changes, kind):
    start = replace(choice.choose(None, write_config(tmp_path / "a.json"), None, None, None)[1], mel="speecht5")
    assert choice.choose(None, write_config(tmp_path / "b.json", **changes), None, start, None)[1].mel == kind


def test_two_recordings_of_one_name_do_not_share_a_spectrogram(train, tmp_path, refusal):
    mels = write_mels(tmp_path / "mels", tmp_path / "data", TINY)
    recordings(tmp_path / "data/other", 1)
    assert "other/0.npy" in refusal(*train, "--preset", "tiny", "--mels", mels, "--out", tmp_path / "run")


def test_options_that_disagree_with_the_first_weights_are_refused(train, tmp_path, refusal):
    command = *train, "--init-from", write_official(tmp_path / "theirs"), "--out", tmp_path / "run"
    other = write_config(tmp_path / "other.json", resblock_dilation_sizes=[[1, 3, 5]] * 2)  # the same shapes
    assert "resblock_dilation_sizes" in refusal(*command, "--config", other)
    assert "--preset v2 is another model" in refusal(*command, "--preset", "v2")
    assert "never moves" in refusal(*command, "--ema", 1)


@pytest.mark.parametrize("name", PRESETS)
def test_a_description_gives_its_model_back(tmp_path, name):
    changed = replace(PRESETS[name], sample_rate=24_000, low_hz=40, window_size=128, loss_top_hz=9000, normalised=True)
    base, again = configs.from_description(configs.describe(name, changed), tmp_path)
    assert (base, replace(again, rate_kernels=None)) == (name, changed)


def test_the_config_of_a_preset_is_that_preset(tmp_path):
    config = write_config(tmp_path / "config.json", **configs.model_keys(PRESETS["v3"]))
    described = configs.describe(*choice.choose(None, config, None, None, None))
    assert described == {"recipe": "hifigan", "preset": "v3", "sample_rate": 22_050}
