"""`gradtight vocode`: recordings or spectrograms, one or a folder of them, to sound files."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from gradtight import GradtightError, GradtightWarning
from gradtight.recipes import files, reading, replicas
from gradtight.recipes.hifigan.audio import SOUND, Recording, is_ours, write
from gradtight.recipes.hifigan.decoding import Samples
from gradtight.recipes.hifigan.exchange import choice, configs, stored
from gradtight.recipes.hifigan.exchange.spectrograms import Spectrogram, is_spectrogram
from gradtight.recipes.hifigan.presets import Preset
from gradtight.recipes.hifigan.vocoder import Vocoder
from gradtight.recipes.spool import Spool

_OUTPUT_SUFFIXES = (".wav", ".flac")
# Logarithms of magnitudes reach down to -23 with the lowest usual floor, and up to about 5. Decibels go to -80 or -100.
_LARGEST_LOG = 50


def vocode(model: Path, source: Path, target: Path, *, config: Path | None = None, cpu: bool = False) -> str:
    """Write mono sound at the model's rate, and return what to tell the user. All is checked before any is written."""
    if not source.is_dir() and target.suffix.lower() not in _OUTPUT_SUFFIXES:
        raise GradtightError(f"{target} must end in {' or '.join(_OUTPUT_SUFFIXES)}.")
    found = stored.find(model)
    preset = _with_config(found, config) if config else found.preset
    vocoder = Vocoder(preset)
    found.fill_generator(vocoder.generator)
    vocoder.to(replicas.choose_device(cpu)).eval()

    targets = _targets(source, target) if source.is_dir() else {source: target}
    inputs = _opened(list(targets), preset, model)
    _check_targets(targets)
    for one in tqdm(inputs, unit=" files", delay=2, leave=False, disable=None):
        write(targets[one.path], _sound(vocoder, one), preset.sample_rate)
    news = f"Wrote {len(inputs):,} files to {target}" if source.is_dir() else f"Wrote {target}"
    if preset.mel == "speecht5" and any(isinstance(one, Recording) for one in inputs):
        news += ", from spectrograms as SpeechT5's feature extractor computes them"
    return news


def _with_config(model: stored.Stored, config: Path) -> Preset:
    """`--config` may say what the model does not. It may not contradict it."""
    _, preset = choice.choose(None, config, None, model.preset, None)
    stated, given = configs.model_keys(model.preset), configs.model_keys(preset)
    for key in stated if model.preset.mel == "hifigan" else ["sampling_rate"]:
        if given[key] != stated[key]:
            raise GradtightError(
                f"--config {config} has {key} {given[key]}, and {model.path} was made for {stated[key]}."
            )
    return preset


def _targets(source: Path, folder: Path) -> dict[Path, Path]:
    """For each input, a WAV file of the same name and subfolder."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise GradtightError(f"{folder} is a file, and for the folder {source} a folder is needed.")
    paths = files.find(source)
    spectrograms = [path for path in paths if is_spectrogram(path)]
    recordings = SOUND.among([path for path in paths if not is_spectrogram(path)])
    if (place := folder.resolve()).is_relative_to(source.resolve()):  # what an earlier call wrote there is no input
        recordings = [path for path in recordings if not (path.resolve().is_relative_to(place) and is_ours(path))]
    targets = {path: folder / path.relative_to(source).with_suffix(".wav") for path in spectrograms + recordings}
    if not targets:
        raise GradtightError(f"{source} holds no recordings and no .npy spectrograms.")
    return targets


def _check_targets(targets: dict[Path, Path]) -> None:
    inputs = {_identity(path) for path in targets}
    taken: dict[Path, Path] = {}
    for source, target in targets.items():
        if (other := taken.setdefault(target.resolve(), source)) != source:
            raise GradtightError(f"{other} and {source} would both become {target}: move one of them away.")
        if target.exists() and _identity(target) in inputs:
            raise GradtightError(f"{target} is the input, and would be lost: choose another name.")
        if os.path.lexists(target) and not is_ours(target):
            raise GradtightError(
                f"{target} exists and lacks gradtight's tag, so it stays: choose another name, or delete it."
            )


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _opened(paths: list[Path], preset: Preset, model: Path) -> list[Recording | Spectrogram]:
    spool = Spool()

    def open_one(path: Path) -> Recording | Spectrogram:
        if is_spectrogram(path):
            return _checked(Spectrogram.open(path, preset.bands), preset)
        if preset.mel == "unknown":
            raise GradtightError(
                f"{model} does not say how its spectrograms are computed, so none can be made of {path}: "
                "give it a .npy spectrogram, or an official config.json that describes them with --config."
            )
        return Recording.open(path, preset.sample_rate, spool)

    inputs, broken = reading.readable(paths, open_one)
    if broken:
        raise GradtightError(f"{broken[0]}.")
    # One spectrogram of another length would have shown that a program saves them transposed.
    spectrograms = [one for one in inputs if isinstance(one, Spectrogram)]
    if spectrograms and all(one.frames == one.bands for one in spectrograms):
        message = (
            f"{spectrograms[0].path} is square, so its shape cannot show whether it is (bands, frames), as is taken."
        )
        warnings.warn(message, GradtightWarning, stacklevel=1)
    return inputs


def _checked(spectrogram: Spectrogram, preset: Preset) -> Spectrogram:
    if preset.mel != "unknown" and max(-spectrogram.lowest, spectrogram.highest) > _LARGEST_LOG:
        raise GradtightError(
            f"{spectrogram.path} runs from {spectrogram.lowest:.4g} to {spectrogram.highest:.4g}, as decibels or "
            "powers do: this model takes the logarithm of mel magnitudes."
        )
    return spectrogram


def _sound(vocoder: Vocoder, source: Recording | Spectrogram) -> Iterator[Samples]:
    blocks = vocoder.blocks(source) if isinstance(source, Recording) else vocoder.spectrogram_blocks(source)
    for block in blocks:
        if not block.isfinite().all():
            raise GradtightError(f"{source.path} makes the generator overflow: it is not what this model takes.")
        yield block.cpu().numpy()
