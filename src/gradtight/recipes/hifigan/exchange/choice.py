"""Which model a run trains, from `--preset`, `--config`, `--sample-rate` and the weights that it starts from."""

from dataclasses import replace
from pathlib import Path

from gradtight import GradtightError
from gradtight.recipes.hifigan.exchange import configs
from gradtight.recipes.hifigan.exchange.configs import Config
from gradtight.recipes.hifigan.presets import PRESETS, Preset


def choose(
    name: str | None, config: Path | None, sample_rate: int | None, start: Preset | None, base: str | None
) -> tuple[str, Preset]:
    """The name of the preset that gives the discriminators and the defaults, and all the sizes.

    `start` is the model of the weights that the run begins or goes on with, and `base` is their run's preset.
    """
    file = Config.read(config) if config else None
    model = start or PRESETS[name or "v1"]
    if file:
        model = configs.from_official(file)
        if start:  # the official config has no place for these
            model = replace(model, slope=start.slope, normalised=start.normalised)
            _check_fit(model, start, f"--config {config}")
            # Nor for SpeechT5's logarithm and centring, which a config of its bands is taken to keep.
            has_its_bands = (model.low_hz, model.top_hz) == (start.low_hz, start.top_hz)
            if start.mel == "speecht5" and has_its_bands and "mel_kind" not in file.keys:
                model = replace(model, mel="speecht5")
    # `tiny` lends its narrow discriminators to any generator. The other presets differ in nothing but the generator.
    if name not in (None, "tiny"):
        _check_fit(PRESETS[name], replace(model, slope=PRESETS[name].slope, normalised=False), f"--preset {name}")
    base = name or base or "v1"
    if base != "tiny":
        base = next((each for each in PRESETS if each != "tiny" and not _differences(PRESETS[each], model)), base)
    sizes = model.trained_as(PRESETS[base])
    if file:
        sizes = configs.with_training(sizes, file)
    if sample_rate not in (None, sizes.sample_rate):
        sizes = _at_rate(sizes, sample_rate)
    return base, sizes


def _at_rate(sizes: Preset, rate: int) -> Preset:
    """No band is left above half the new rate."""
    if sizes.low_hz >= rate / 2:
        raise GradtightError(f"--sample-rate {rate} leaves no room for bands that begin at {sizes.low_hz:g} Hz.")
    return replace(
        sizes,
        sample_rate=rate,
        input_top_hz=sizes.input_top_hz and min(sizes.input_top_hz, rate / 2),
        loss_top_hz=sizes.loss_top_hz and min(sizes.loss_top_hz, rate / 2),
    )


def _check_fit(asked: Preset, given: Preset, option: str) -> None:
    """The weights' shapes would not show other dilations or rates."""
    if differences := _differences(asked, given):
        raise GradtightError(
            f"{option} is another model than the one to train ({'; '.join(differences)}): "
            "leave it out, or start a new run without those weights or that config."
        )


def _differences(asked: Preset, given: Preset) -> list[str]:
    theirs = configs.generator_keys(given)
    return [
        f"{key} {own}, not {theirs[key]}" for key, own in configs.generator_keys(asked).items() if own != theirs[key]
    ]
