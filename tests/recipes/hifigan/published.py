"""Small models in the files of the official HiFi-GAN and of Transformers, and their sound by other means than ours."""

import json

import numpy as np
import torch
from torch.nn import functional
from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

SIZES = {
    "upsample_initial_channel": 16,
    "upsample_rates": [4, 4, 4],
    "upsample_kernel_sizes": [8, 12, 4],
    "resblock_kernel_sizes": [3, 5],
    "resblock_dilation_sizes": [[1, 3, 5], [2, 1, 9]],
    "sampling_rate": 8000,
}
MEL = {"num_mels": 20, "n_fft": 256, "hop_size": 64, "win_size": 200, "fmin": 50, "fmax": 3800, "fmax_for_loss": None}
CONFIG = SIZES | MEL | {"resblock": "1", "segment_size": 512, "batch_size": 2, "learning_rate": 5e-4}
SECOND_KIND = {"resblock": "2", "resblock_dilation_sizes": [[1, 2], [2, 6]]}


def write_config(path, **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(CONFIG | changes))
    return path


def official_weights(config):
    """Random tensors under the names that `models.py` of jik876/hifi-gan gives its generator's."""
    random, weights = torch.Generator().manual_seed(0), {}

    def add(name, shape, outputs):
        weights[f"{name}.bias"] = 0.05 * torch.randn(outputs, generator=random)
        weights[f"{name}.weight_g"] = 0.3 + 0.5 * torch.rand(shape[0], 1, 1, generator=random)
        weights[f"{name}.weight_v"] = torch.randn(shape, generator=random)

    width, kernels = config["upsample_initial_channel"], config["resblock_kernel_sizes"]
    add("conv_pre", (width, config["num_mels"], 7), width)
    for stage, size in enumerate(config["upsample_kernel_sizes"]):
        width //= 2
        add(f"ups.{stage}", (2 * width, width, size), width)
        for branch, kernel in enumerate(kernels):
            for group in ("convs1", "convs2") if config["resblock"] == "1" else ("convs",):
                for unit in range(len(config["resblock_dilation_sizes"][branch])):
                    add(f"resblocks.{stage * len(kernels) + branch}.{group}.{unit}", (width, width, kernel), width)
    add("conv_post", (1, width, 7), 1)
    return weights


def write_official(folder, **changes):
    write_config(folder / "config.json", **changes)
    # The published files are older than torch's zip format.
    saved = {"generator": official_weights(CONFIG | changes)}
    torch.save(saved, folder / "g_02500000", _use_new_zipfile_serialization=False)
    return folder / "g_02500000"


def official_sound(path, mel):
    """The paper's generator, as plain functions of the file's tensors."""
    weights = torch.load(path, weights_only=True)["generator"]
    config = json.loads(path.with_name("config.json").read_text())

    def layer(name):
        direction = functional.normalize(weights[f"{name}.weight_v"], dim=(1, 2))
        return weights[f"{name}.weight_g"] * direction, weights[f"{name}.bias"]

    def convolve(x, name, dilation=1, slope=0.1):
        return functional.conv1d(functional.leaky_relu(x, slope), *layer(name), padding="same", dilation=dilation)

    def block(x, name, dilations):
        for unit, dilation in enumerate(dilations):
            if config["resblock"] == "1":
                x = x + convolve(convolve(x, f"{name}.convs1.{unit}", dilation), f"{name}.convs2.{unit}")
            else:
                x = x + convolve(x, f"{name}.convs.{unit}", dilation)
        return x

    x, branches = convolve(torch.from_numpy(mel), "conv_pre", slope=1), config["resblock_dilation_sizes"]
    for stage, (rate, size) in enumerate(zip(config["upsample_rates"], config["upsample_kernel_sizes"], strict=True)):
        x = functional.conv_transpose1d(functional.leaky_relu(x, 0.1), *layer(f"ups.{stage}"), rate, (size - rate) // 2)
        numbered = enumerate(branches, stage * len(branches))
        x = torch.stack([block(x, f"resblocks.{number}", each) for number, each in numbered]).mean(0)
    return convolve(x, "conv_post", slope=0.01).tanh()[0].numpy()


def write_transformers(folder, **changes):
    torch.manual_seed(0)
    model = SpeechT5HifiGan(SpeechT5HifiGanConfig(**SIZES | {"model_in_dim": 20} | changes))
    for parameter in model.parameters():  # its own initialisation gives silence
        parameter.data.normal_(0, 0.6 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0.05)
    model.mean.uniform_(-5, -2)
    model.scale.uniform_(0.5, 2)
    model.save_pretrained(folder)
    return folder


def transformers_sound(folder, mel):
    model, report = SpeechT5HifiGan.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        return model(torch.as_tensor(mel).T).numpy()


def spectrogram(frames=30, bands=20):
    return np.random.default_rng(frames).normal(-4, 2, (bands, frames)).astype(np.float32)


def assert_same_sound(ours, theirs):
    assert theirs.std() > 0.002  # ten times the tolerance
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4)
