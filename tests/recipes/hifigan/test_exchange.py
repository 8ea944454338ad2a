"""Weights from and for the official HiFi-GAN and Transformers, through `vocode`, `export` and `load_vocoder`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
from torch import nn
from transformers import SpeechT5FeatureExtractor, SpeechT5HifiGan, audio_utils

from gradtight import GradtightError, GradtightWarning
from gradtight.recipes import load_vocoder, weights
from gradtight.recipes.hifigan.discriminators import Discriminators
from gradtight.recipes.hifigan.exchange import layouts
from gradtight.recipes.hifigan.generator import Generator
from gradtight.recipes.hifigan.presets import PRESETS
from tests.recipes.folders import contents, cut_short, gradtight, tone, write_sound
from tests.recipes.hifigan.published import (
    CONFIG,
    SECOND_KIND,
    assert_same_sound,
    official_sound,
    official_weights,
    spectrogram,
    transformers_sound,
    write_config,
    write_official,
    write_transformers,
)


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    return write_official(tmp_path_factory.mktemp("official"))


def saved(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)
    return path


def vocoded(model, source, *options):
    target = source.with_name("out.wav")
    assert gradtight("vocode", model, source, target, *options) == 0
    return soundfile.read(target)[0]


def run_of(preset, folder):
    model = {"recipe": "hifigan", "preset": preset, "sample_rate": 22_050}
    weights.save(Generator(PRESETS[preset]), folder / "generator.safetensors", model)
    return folder


@pytest.mark.parametrize("changes", [{}, SECOND_KIND, {"upsample_kernel_sizes": [9, 8, 7]}])
def test_official_weights_give_their_sound_and_come_back_unchanged(tmp_path, changes):
    model, mel = write_official(tmp_path / "theirs", **changes), spectrogram(1100)  # more than one block
    assert_same_sound(vocoded(model, saved(tmp_path / "a.npy", mel)), official_sound(model, mel)[: 1100 * 64])

    assert gradtight("export", model.parent, tmp_path / "ours", "--format", "official") == 0
    exported = torch.load(tmp_path / "ours/g_00000000", weights_only=True)
    torch.testing.assert_close(exported, {"generator": official_weights(CONFIG | changes)}, rtol=0, atol=0)
    config = json.loads((tmp_path / "ours/config.json").read_text())
    training = ("segment_size", "batch_size", "learning_rate")
    assert all(config[key] == value for key, value in (CONFIG | changes).items() if key not in training)


def test_the_newer_spelling_of_weight_norm_and_ddps_prefix_are_read(official, tmp_path):
    write_config(tmp_path / "config.json")
    renamed = {
        "module."
        + name.replace("weight_g", "parametrizations.weight.original0").replace(
            "weight_v", "parametrizations.weight.original1"
        ): tensor
        for name, tensor in official_weights(CONFIG).items()
    }
    torch.save({"generator": renamed}, tmp_path / "generator_v1")
    mel = torch.from_numpy(spectrogram())[None]
    assert torch.equal(load_vocoder(tmp_path / "generator_v1")(mel), load_vocoder(official)(mel))


@pytest.mark.parametrize("changes", [{"leaky_relu_slope": 0.25}, {"normalize_before": False}])
def test_transformers_weights_give_its_sound_in_both_directions(tmp_path, changes):
    theirs, mel = write_transformers(tmp_path / "theirs", **changes), spectrogram()
    expected = transformers_sound(theirs, mel)
    assert_same_sound(vocoded(theirs, saved(tmp_path / "a.npy", mel[None].astype(">f8"))), expected)
    assert gradtight("export", theirs, tmp_path / "ours", "--format", "transformers") == 0
    assert_same_sound(transformers_sound(tmp_path / "ours", mel), expected)


def test_transformers_older_file_with_a_pruned_filter_is_read(tmp_path):
    folder, mel = write_transformers(tmp_path), spectrogram()
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors["conv_pre.weight"][3] = 0
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_same_sound(vocoded(folder, saved(tmp_path / "a.npy", mel)), transformers_sound(folder, mel))


def test_a_recording_becomes_the_spectrogram_of_the_config_also_after_transformers_saved_it(official, tmp_path):
    audio = np.random.default_rng(0).normal(0, 0.1, 2048)
    filters = audio_utils.mel_filter_bank(129, 20, 50, 3800, 8000, norm="slaney", mel_scale="slaney")
    window = audio_utils.window_function(200, "hann", frame_length=256)
    magnitude = audio_utils.spectrogram(np.pad(audio, 96, "reflect"), window, 256, 64, center=False)
    expected = official_sound(official, np.log(filters.T @ magnitude).astype(np.float32))

    assert gradtight("export", official, tmp_path / "ours", "--format", "transformers") == 0
    SpeechT5HifiGan.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "again")
    for model in (official, tmp_path / "again"):
        assert_same_sound(vocoded(model, write_sound(tmp_path / "a.wav", audio, subtype="FLOAT")), expected)


def test_speecht5s_own_vocoder_gets_its_feature_extractors_spectrogram(tmp_path):
    sizes = {"sampling_rate": 16_000, "model_in_dim": 80, "upsample_rates": [4] * 4, "upsample_kernel_sizes": [8] * 4}
    model, audio = write_transformers(tmp_path / "theirs", **sizes), np.random.default_rng(0).normal(0, 0.1, 4096)
    features = SpeechT5FeatureExtractor()(audio_target=audio, sampling_rate=16_000)["input_values"][0]
    ours = vocoded(model, write_sound(tmp_path / "a.wav", audio, 16_000, "FLOAT"))
    assert_same_sound(ours, transformers_sound(model, features[:-1].T))


def test_no_spectrogram_is_guessed_for_other_weights_of_transformers(tmp_path, refusal):
    model, sound = write_transformers(tmp_path / "theirs"), write_sound(tmp_path / "a.wav", tone(0.1, 8000))
    assert "does not say how its spectrograms" in refusal("vocode", model, sound, tmp_path / "b.wav")
    assert "--mels" in refusal("train", "hifigan", "--data", tmp_path, "--out", tmp_path / "run", "--init-from", model)
    assert len(vocoded(model, sound, "--config", write_config(tmp_path / "config.json"))) == 800
    other_rate = write_config(tmp_path / "config.json", sampling_rate=16_000)
    assert "was made for 8000" in refusal("vocode", model, sound, tmp_path / "b.wav", "--config", other_rate)


@pytest.mark.parametrize("new_spelling", [False, True])
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_the_official_discriminators_give_their_scores(tmp_path, new_spelling):
    """Narrow ones, of two-dimensional layers for the periods, under the names of the official `do_` file."""
    torch.manual_seed(0)
    ours = Discriminators(replace(PRESETS["tiny"], periods=(3,))).eval()
    norms = nn.utils.parametrizations if new_spelling else nn.utils

    def theirs(one, flat):
        layers = []
        for layer in [*one.layers, one.head]:
            sizes = layer.kernel_size, layer.stride, layer.padding
            if not flat:
                sizes = (*sizes[0], 1), (*sizes[1], 1), (*sizes[2], 0)
            plain = (nn.Conv1d if flat else nn.Conv2d)(
                layer.in_channels, layer.out_channels, *sizes, groups=layer.groups
            )
            layers.append((norms.spectral_norm if one.spectral else norms.weight_norm)(plain))
        return nn.ModuleDict({"convs": nn.ModuleList(layers[:-1]), "conv_post": layers[-1]})

    def scores(one, x):
        for layer in one.convs:
            x = nn.functional.leaky_relu(layer(x), 0.1)
        return one.conv_post(x).transpose(2, -1).flatten(1)

    mpd = nn.ModuleDict({"discriminators": nn.ModuleList([theirs(ours.periods[0], flat=False)])})
    msd = nn.ModuleDict({"discriminators": nn.ModuleList(theirs(one, flat=True) for one in ours.scales)})
    audio = torch.randn(2, 1, 300)
    scores(msd.discriminators[0], audio)  # spectral norm's estimate is made in training
    layouts.fill_discriminators(ours, {"mpd": mpd.state_dict(), "msd": msd.eval().state_dict()}, tmp_path)

    views = audio.view(2, 1, 100, 3), audio, nn.functional.avg_pool1d(audio, 4, 2, 2)
    expected = [scores(one, x) for one, x in zip([*mpd.discriminators, *msd.discriminators], views, strict=True)]
    torch.testing.assert_close([maps[-1] for maps in ours.eval()(audio, audio)[0]], expected)


def test_load_vocoder_gives_a_plain_module_and_draws_no_random_numbers(official):
    state, mel = torch.get_rng_state(), spectrogram()
    vocoder = load_vocoder(str(official))
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(module.training for module in vocoder.modules())
    assert (vocoder.sample_rate, vocoder.hop, vocoder.bands) == (8000, 64, 20)
    batch = torch.from_numpy(mel).expand(2, -1, -1)
    assert vocoder(batch).shape == (2, 1, 30 * 64)
    assert_same_sound(vocoder(batch)[1, 0].detach(), official_sound(official, mel))
    for wrong, message in ((batch.mT, "transposed"), (batch[0], "batch, bands"), (batch / 0, "not finite")):
        with pytest.raises(GradtightError, match=message):
            vocoder(wrong)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (spectrogram().T, "is transposed"),
        (spectrogram(bands=80), "has 80 bands"),
        (spectrogram(0), "has no frames"),
        (np.stack([spectrogram()] * 2), "batch of one"),
        (np.where(spectrogram() < -8, -np.inf, spectrogram()), "not finite"),
        (np.full((20, 5), 1e300), "not finite"),
        (spectrogram() * 8.7, "decibels"),
        (spectrogram().astype(int), "holds int64"),
        (np.array([{"mel": 1}]), "no array of numbers"),
    ],
)
def test_a_wrong_spectrogram_gets_its_cause_and_nothing_is_written(official, tmp_path, refusal, array, message):
    saved(tmp_path / "in/a.npy", spectrogram())
    saved(tmp_path / "in/b.npy", array)
    assert message in refusal("vocode", official, tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_square_spectrogram_is_bands_by_frames_and_says_so(official, tmp_path):
    with pytest.warns(GradtightWarning, match="is square"):
        sound = vocoded(official, saved(tmp_path / "a.npy", spectrogram(20)))
    assert_same_sound(sound, official_sound(official, spectrogram(20)))


def test_a_folder_keeps_its_names_and_replaces_only_its_own_outputs(official, tmp_path, refusal):
    saved(tmp_path / "one/a.1.npy", spectrogram(7))
    write_sound(tmp_path / "b.flac", tone(0.1, 16_000), 16_000)
    (tmp_path / "notes.txt").write_text("no input")
    command = "vocode", official, tmp_path, tmp_path / "out"
    assert gradtight(*command) == gradtight(*command) == 0
    written = {str(path): soundfile.info(tmp_path / "out" / path).frames for path in contents(tmp_path / "out")}
    assert written == {"one/a.1.wav": 7 * 64, "b.wav": 800}

    write_sound(tmp_path / "elsewhere/b.wav", tone(0.1, 8000))
    saved(tmp_path / "one/b.npy", spectrogram(7))
    before = contents(tmp_path)
    assert "lacks gradtight's tag" in refusal("vocode", official, tmp_path / "one", tmp_path / "elsewhere")
    assert "is the input" in refusal("vocode", official, tmp_path / "elsewhere", tmp_path / "elsewhere")
    assert contents(tmp_path) == before
    saved(tmp_path / "b.npy", spectrogram(7))
    assert "would both become" in refusal(*command)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hop_size": 128}, "give 64 samples a frame, and hop_size is 128"),
        ({"upsample_kernel_sizes": [8, 8]}, "one size for each"),
        ({"upsample_initial_channel": 60_000}, "past the limit"),
        ({"upsample_initial_channel": 32}, "conv_pre.bias has the shape (16,), not (32,)"),
        ({"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3, 5]]}, "is not the HiFi-GAN"),
        ({"resblock": "2"}, "lacks resblocks.0.convs.0"),
        ({"resblock_dilation_sizes": [1, 3]}, "must be a list"),
        ({"fmax": "8k"}, "fmax must be a number"),
        ({"win_size": 512}, "win_size must be a number from 1 to 256"),
    ],
)
def test_a_wrong_config_gets_its_cause(tmp_path, refusal, changes, message):
    model = write_official(tmp_path)
    write_config(tmp_path / "config.json", **changes)
    assert message in refusal("vocode", model, "a.npy", "b.wav")


def test_a_file_that_would_run_code_or_is_cut_off_is_refused(tmp_path, refusal):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    cut_short(model := write_official(tmp_path))
    assert "is damaged" in refusal("vocode", model, "a.npy", "b.wav")
    torch.save({"generator": Touch()}, model)
    assert "could run code" in refusal("vocode", model, "a.npy", "b.wav")
    assert not (tmp_path / "ran").exists()
    (tmp_path / "config.json").unlink()
    assert "config.json does not exist" in refusal("vocode", model, "a.npy", "b.wav")


def test_what_a_format_cannot_express_is_refused(tmp_path, refusal):
    out, istft = tmp_path / "out", run_of("istft", tmp_path / "istft")
    assert "--format official" in refusal("export", run_of("v3", tmp_path / "v3"), out, "--format", "transformers")
    assert "mean and scale" in refusal("export", write_transformers(tmp_path / "t5"), out, "--format", "official")
    for kind in ("official", "transformers"):
        assert "load_vocoder" in refusal("export", istft, out, "--format", kind)
    assert not out.exists()


def test_an_export_replaces_only_an_untouched_export(official, tmp_path, refusal):
    command = "export", official, tmp_path / "out", "--format"
    assert gradtight(*command, "transformers") == gradtight(*command, "transformers") == 0
    assert "another model's config.json" in refusal(*command, "official")

    theirs = contents(write_transformers(tmp_path / "theirs"))
    for name in ("model.safetensors", "config.json"):
        (tmp_path / "out" / name).write_bytes(next(data for path, data in theirs.items() if path.name == name))
        before = contents(tmp_path)
        assert f"{name} is not from `gradtight export`" in refusal(*command, "transformers")
        assert contents(tmp_path) == before
