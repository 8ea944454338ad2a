"""A model's sizes as JSON: the official `config.json`, Transformers' one, and the description in a run's files."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradtight import GradtightError
from gradtight.recipes.hifigan.presets import MEL_KINDS, PRESETS, SAMPLE_RATES, SLOPE, Preset

TRANSFORMERS_TYPE = "speecht5_hifigan"
# The official residual blocks use this many dilations, however many are listed. The key is `Preset.paired`.
OFFICIAL_DILATIONS = {True: 3, False: 2}
CUSTOM = "custom"

# Each limit is far above any published model, and catches a slip before it takes all memory.
_MOST_BYTES = 10**6
_MOST_PARAMETERS = 10**9
_LONGEST_LIST = 16
_LARGEST_SIZE = 65_536
_MOST_BANDS = 2048
_LONGEST_SEGMENT = 10**7
_HIGHEST_LEARNING_RATE = 10

_WINDOW_IN_HOPS = 4  # as in the paper. It serves the loss where a model does not state its window.
_MEL_KEYS = ("mel_kind", "n_fft", "win_size", "hop_size", "fmin", "fmax", "fmax_for_loss")
# What `SpeechT5HifiGanConfig` assumes for a key that its file leaves out.
_TRANSFORMERS_DEFAULTS = {
    "model_in_dim": 80,
    "sampling_rate": 16_000,
    "upsample_initial_channel": 512,
    "upsample_rates": [4, 4, 4, 4],
    "upsample_kernel_sizes": [8, 8, 8, 8],
    "resblock_kernel_sizes": [3, 7, 11],
    "resblock_dilation_sizes": [[1, 3, 5]] * 3,
    "leaky_relu_slope": SLOPE,
    "normalize_before": True,
}


class Config:
    """The keys of one file, handed out once their type and range are checked."""

    def __init__(self, keys: dict[str, Any], path: Path) -> None:
        self.keys, self.path = keys, path

    @classmethod
    def read(cls, path: Path) -> "Config":
        if not path.is_file():
            raise GradtightError(f"{path} does not exist, and is needed for the model's sizes.")
        if path.stat().st_size > _MOST_BYTES:
            raise GradtightError(f"{path} is past the limit of {_MOST_BYTES // 10**6} MB for a config.json.")
        try:
            keys = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise GradtightError(f"{path} is not valid JSON ({error}).") from None
        if not isinstance(keys, dict):
            raise GradtightError(f"{path} is no config.json: it is not a JSON object.")
        return cls(keys, path)

    def error(self, fault: str) -> GradtightError:
        return GradtightError(f"{self.path}: {fault}.")

    def value(self, key: str) -> Any:
        if key not in self.keys:
            raise self.error(f"{key} is missing, which HiFi-GAN's config.json has")
        return self.keys[key]

    def number(self, key: str, low: float, high: float, default: float | None = None) -> float:
        value = self.keys.get(key)
        if value is None:
            value = self.value(key) if default is None else default
        if type(value) not in (int, float) or not low <= value <= high:
            raise self.error(f"{key} must be a number from {low:,} to {high:,}, and is {value!r:.40}")
        return float(value)

    def size(self, key: str, low: int = 1, high: int = _LARGEST_SIZE, default: int | None = None) -> int:
        value = self.number(key, low, high, default)
        if not value.is_integer():
            raise self.error(f"{key} must be a whole number, and is {value}")
        return int(value)

    def items(self, key: str) -> list["Config"]:
        """Each item of a list, under the list's key."""
        value = self.value(key)
        if not isinstance(value, list) or not 0 < len(value) <= _LONGEST_LIST:
            raise self.error(f"{key} must be a list of 1 to {_LONGEST_LIST} items, and has {value!r:.40}")
        return [Config({key: item}, self.path) for item in value]

    def sizes(self, key: str) -> tuple[int, ...]:
        return tuple(item.size(key) for item in self.items(key))


def from_official(config: Config) -> Preset:
    """The generator and its spectrogram. All else is V1's."""
    if "model_type" in config.keys and "resblock" not in config.keys:
        raise config.error("this is a config of Transformers, where one of the official HiFi-GAN is needed")
    preset = _with_mel(_generator(config, "num_mels"), config)
    used = OFFICIAL_DILATIONS[preset.paired]
    return replace(preset, dilations=tuple(each[:used] for each in preset.dilations))


def from_transformers(config: Config) -> Preset:
    """Transformers keeps no settings of the spectrogram, but `gradtight export` adds them."""
    if (kind := config.keys.get("model_type")) != TRANSFORMERS_TYPE:
        raise config.error(f"model_type is {kind!r:.40}, and SpeechT5HifiGan's {TRANSFORMERS_TYPE!r} is needed")
    preset = _generator(Config(_TRANSFORMERS_DEFAULTS | config.keys | {"resblock": "1"}, config.path), "model_in_dim")
    ours = config.keys.get("gradtight")
    if isinstance(ours, dict) and isinstance(ours.get("mel"), dict):
        return _with_mel(preset, Config(ours["mel"], config.path))
    return _with_mel(preset, Config({"n_fft": None, "hop_size": preset.hop}, config.path))


def with_training(preset: Preset, config: Config) -> Preset:
    """The training settings of an official config, where it has them."""
    below_one = math.nextafter(1, 0)
    return replace(
        preset,
        segment=config.size("segment_size", 1, _LONGEST_SEGMENT, preset.segment),
        batch_size=config.size("batch_size", default=preset.batch_size),
        learning_rate=config.number("learning_rate", 0, _HIGHEST_LEARNING_RATE, preset.learning_rate),
        betas=(
            config.number("adam_b1", 0, below_one, preset.betas[0]),
            config.number("adam_b2", 0, below_one, preset.betas[1]),
        ),
        decay=config.number("lr_decay", 0, 1, preset.decay),
    )


def model_keys(preset: Preset) -> dict[str, Any]:
    """The generator and its spectrogram, by the official names where there are any."""
    return generator_keys(preset) | mel_keys(preset) | {"sampling_rate": preset.sample_rate}


def generator_keys(preset: Preset) -> dict[str, Any]:
    return {
        "resblock": "1" if preset.paired else "2",
        "num_mels": preset.bands,
        "upsample_initial_channel": preset.channels,
        "upsample_rates": list(preset.rates),
        "upsample_kernel_sizes": list(preset.upsample_kernels),
        "resblock_kernel_sizes": list(preset.kernels),
        "resblock_dilation_sizes": [list(each) for each in preset.dilations],
        "istft": preset.istft,
        "leaky_relu_slope": preset.slope,
        "normalize_before": preset.normalised,
    }


def mel_keys(preset: Preset) -> dict[str, Any]:
    values = preset.mel, preset.fft_size, preset.window, preset.hop, preset.low_hz, preset.top_hz, preset.loss_top_hz
    return dict(zip(_MEL_KEYS, values, strict=True))


def describe(name: str, preset: Preset) -> dict[str, Any]:
    """What a run's files say of its model. `name` is the preset that gave the discriminators and the defaults."""
    model = {"recipe": "hifigan", "preset": name, "sample_rate": preset.sample_rate}
    if model_keys(preset) == model_keys(replace(PRESETS[name], sample_rate=preset.sample_rate)):
        return model
    # Not under the preset's name, which version 0.1 would take at its word.
    return model | {"preset": CUSTOM, "base": name} | generator_keys(preset) | mel_keys(preset)


def from_description(model: dict[str, Any], path: Path) -> tuple[str, Preset]:
    """The reverse of `describe`."""
    is_custom = model.get("preset") == CUSTOM
    name, rate = str(model.get("base" if is_custom else "preset")), model.get("sample_rate")
    if name not in PRESETS:
        raise GradtightError(f"{path} has the unknown preset {name:.40}: upgrade gradtight.")
    if not isinstance(rate, int) or rate not in SAMPLE_RATES:
        raise GradtightError(f"{path} is damaged: {rate!r:.40} is no sample rate that a run can have.")
    if not is_custom:
        return name, replace(PRESETS[name], sample_rate=rate)
    config = Config(model | {"sampling_rate": rate}, path)
    return name, _with_mel(_generator(config, "num_mels"), config).trained_as(PRESETS[name])


def _generator(config: Config, bands_key: str) -> Preset:
    if (resblock := str(config.value("resblock"))) not in ("1", "2"):
        raise config.error(f'resblock must be "1" or "2", and is {resblock:.40}')
    if "activation" in config.keys:
        raise config.error("it sets an activation, as BigVGAN does, and HiFi-GAN has leaky ReLUs alone")
    preset = Preset(
        channels=config.size("upsample_initial_channel"),
        rates=config.sizes("upsample_rates"),
        rate_kernels=config.sizes("upsample_kernel_sizes"),
        kernels=config.sizes("resblock_kernel_sizes"),
        dilations=tuple(each.sizes("resblock_dilation_sizes") for each in config.items("resblock_dilation_sizes")),
        paired=resblock == "1",
        istft=bool(config.keys.get("istft")),
        slope=config.number("leaky_relu_slope", 0, 1, SLOPE),
        normalised=bool(config.keys.get("normalize_before")),
        sample_rate=config.size("sampling_rate", SAMPLE_RATES[0], SAMPLE_RATES[-1]),
        bands=config.size(bands_key, 1, _MOST_BANDS),
    )
    if fault := _generator_fault(preset):
        raise config.error(fault)
    return preset


def _generator_fault(preset: Preset) -> str | None:
    if len(preset.upsample_kernels) != len(preset.rates):
        return "upsample_kernel_sizes must have one size for each of upsample_rates"
    if any(kernel < rate for kernel, rate in zip(preset.upsample_kernels, preset.rates, strict=True)):
        return "each of upsample_kernel_sizes must be at least its rate in upsample_rates"
    if len(preset.dilations) != len(preset.kernels):
        return "resblock_dilation_sizes must have one list for each of resblock_kernel_sizes"
    if any(kernel % 2 == 0 for kernel in preset.kernels):
        return "resblock_kernel_sizes must be odd"
    if not preset.channels >> len(preset.rates):
        return f"upsample_initial_channel is {preset.channels}, too few to halve {len(preset.rates)} times"
    if preset.hop * _WINDOW_IN_HOPS > _LARGEST_SIZE:
        return f"upsample_rates multiply to a hop past the limit of {_LARGEST_SIZE // _WINDOW_IN_HOPS:,}"
    units = zip(preset.kernels, preset.dilations, strict=True)
    taps = sum(kernel * len(dilations) for kernel, dilations in units) * (1 + preset.paired)
    stages = enumerate(preset.upsample_kernels, 1)
    if sum((preset.channels >> stage) ** 2 * (2 * kernel + taps) for stage, kernel in stages) > _MOST_PARAMETERS:
        return f"the generator is past the limit of {_MOST_PARAMETERS:,} parameters"
    return None


def _with_mel(preset: Preset, config: Config) -> Preset:
    if (hop := config.size("hop_size")) != preset.hop:
        raise config.error(
            f"upsample_rates {list(preset.rates)} give {preset.hop} samples a frame, and hop_size is {hop}: "
            "the two must be equal"
        )
    if config.value("n_fft") is None:
        return replace(preset, mel="unknown", fft_size=_WINDOW_IN_HOPS * hop)
    if (kind := config.keys.get("mel_kind", "hifigan")) not in MEL_KINDS:
        raise config.error(f"mel_kind must be one of {', '.join(MEL_KINDS)}, and is {kind!r:.40}")
    fft_size, nyquist, highest = config.size("n_fft", low=hop), preset.sample_rate / 2, SAMPLE_RATES[-1]
    low_hz = config.number("fmin", 0, nyquist - 1)
    # Null stands for half the sample rate. A missing key is a slip, and would give other bands.
    top_hz = nyquist if config.value("fmax") is None else config.number("fmax", low_hz + 1, highest)
    loss_top_hz = config.number("fmax_for_loss", low_hz + 1, highest, nyquist)
    return replace(
        preset,
        mel=kind,
        fft_size=fft_size,
        window_size=config.size("win_size", 1, fft_size),
        low_hz=low_hz,
        input_top_hz=None if top_hz == preset.top_hz else top_hz,
        loss_top_hz=None if loss_top_hz == nyquist else loss_top_hz,
    )
