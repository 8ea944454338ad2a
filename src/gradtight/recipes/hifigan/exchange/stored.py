"""A trained vocoder on disk: a run's, the official HiFi-GAN's, or Transformers'."""

import re
import warnings
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from gradtight import GradtightError
from gradtight.recipes import weights
from gradtight.recipes.hifigan.discriminators import Discriminators
from gradtight.recipes.hifigan.exchange import configs, layouts
from gradtight.recipes.hifigan.exchange.configs import Config
from gradtight.recipes.hifigan.generator import Generator
from gradtight.recipes.hifigan.presets import PRESETS, Preset

TRANSFORMERS_FILES = ("model.safetensors", "pytorch_model.bin")  # in the order that Transformers looks for them
OFFICIAL_NAME = re.compile(r"g_(\d+)")
# How the files of `torch.save` begin: as a zip archive, or before torch 1.6 with a pickled magic number.
_TORCH_SIGNATURES = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")
# Sample rate, bands and hop of `SpeechT5FeatureExtractor`.
_SPEECHT5_SIZES = (16_000, 80, 256)


class Stored(ABC):
    """`path` is the generator's file. `base` names the preset that has its discriminators, if it is a run's."""

    path: Path
    preset: Preset
    base: str | None = None

    def generator(self) -> Generator:
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
            generator = Generator(self.preset)
        self.fill_generator(generator)
        return generator

    @abstractmethod
    def fill_generator(self, generator: Generator) -> None: ...

    @abstractmethod
    def fill_discriminators(self, discriminators: Discriminators, base: str) -> str | None:
        """Those of the preset `base`. Returns the reason if they have to start afresh."""


def find(model: Path) -> Stored:
    if model.is_file():
        if model.name in TRANSFORMERS_FILES and not weights.is_ours(model):
            return _Transformers(model)
        with model.open("rb") as file:
            return _Official(model) if file.read(4) in _TORCH_SIGNATURES else _Run(model)
    if (own := weights.path_of(model, "generator")).exists():
        return _Run(own)
    for name in TRANSFORMERS_FILES:
        if (model / name).is_file():
            return _Transformers(model / name)
    if numbered := [path for path in model.glob("g_*") if OFFICIAL_NAME.fullmatch(path.name)]:
        return _Official(max(numbered, key=lambda path: int(path.name[2:])))
    raise GradtightError(
        f"{own if model.is_dir() else model} does not exist: name the --out folder of a run that has saved, "
        "a g_ file of the official HiFi-GAN, or a folder of Transformers' SpeechT5HifiGan."
    )


class _Run(Stored):
    def __init__(self, path: Path) -> None:
        self.path, self._model = path, weights.describe(path, "hifigan")
        self.base, self.preset = configs.from_description(self._model, path)

    def fill_generator(self, generator: Generator) -> None:
        weights.load(generator, self.path, self._model)

    def fill_discriminators(self, discriminators: Discriminators, base: str) -> str | None:
        path = weights.path_of(self.path.parent, "discriminator")
        if not path.exists():
            return f"There is no {path}"
        if not PRESETS[base].has_discriminators_of(self.preset):
            return f"{path} is not of the size that --preset {base} has"
        weights.load(discriminators, path, self._model)
        return None


class _Official(Stored):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.preset = configs.from_official(Config.read(path.with_name("config.json")))

    def fill_generator(self, generator: Generator) -> None:
        saved = _load(self.path)
        if "mpd" in saved and "generator" not in saved:
            raise GradtightError(f"{self.path} holds the discriminators: name the generator's g_ file beside it.")
        layouts.fill_generator(generator, self.preset, saved.get("generator", saved), layouts.OFFICIAL, self.path)

    def fill_discriminators(self, discriminators: Discriminators, base: str) -> str | None:
        path = self.path.with_name(f"do_{self.path.name.removeprefix('g_')}")
        if not path.exists():
            return f"There is no {path}"
        if not PRESETS[base].has_discriminators_of(self.preset):
            return f"{path} is not of the size that --preset {base} has"
        layouts.fill_discriminators(discriminators, _load(path), path)
        return None


class _Transformers(Stored):
    def __init__(self, path: Path) -> None:
        config = Config.read(path.with_name("config.json"))
        self.path, preset, self._tensors = path, configs.from_transformers(config), _load(path)
        if not preset.normalised or (self._is_all("mean", 0) and self._is_all("scale", 1)):
            preset = replace(preset, normalised=False)
            self._tensors = {name: each for name, each in self._tensors.items() if name not in ("mean", "scale")}
        # Weights that were converted from the official code have no mean and scale, whatever their sizes.
        is_speecht5 = preset.normalised and (preset.sample_rate, preset.bands, preset.hop) == _SPEECHT5_SIZES
        if is_speecht5 and "gradtight" not in config.keys:
            preset = replace(preset, mel="speecht5", fft_size=1024, low_hz=80, input_top_hz=7600)
        self.preset = preset

    def fill_generator(self, generator: Generator) -> None:
        layouts.fill_generator(generator, self.preset, self._tensors, layouts.TRANSFORMERS, self.path)

    def fill_discriminators(self, discriminators: Discriminators, base: str) -> str | None:
        return "Transformers keeps the generator alone"

    def _is_all(self, name: str, value: float) -> bool:
        """Transformers gives that value to a tensor that the file lacks."""
        tensor = self._tensors.get(name)
        return tensor is None or (isinstance(tensor, Tensor) and bool((tensor == value).all()))


def _load(path: Path) -> dict[str, Any]:
    weights.check_size(path)
    if path.suffix == ".safetensors":
        try:
            return safetensors.torch.load_file(path)
        except SafetensorError:
            raise GradtightError(f"{path} is damaged or cut off: fetch it again.") from None
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # torch warns of old formats
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # a damaged pickle raises errors of every kind
            raise GradtightError(
                f"{path} is damaged, or holds objects other than tensors and plain values, which could run code: "
                "fetch it again, or have its maker save the state_dict alone."
            ) from None
    if not isinstance(saved, dict):
        raise GradtightError(f"{path} does not hold the weights of a HiFi-GAN.")
    return saved
