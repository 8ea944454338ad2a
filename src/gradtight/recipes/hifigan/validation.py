"""Resynthesis of the recordings left out of training: a figure, and samples to hear and see."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import gradtight as gt
from gradtight.atomic import replacing
from gradtight.recipes import replicas
from gradtight.recipes.hifigan.audio import Recording, write
from gradtight.recipes.hifigan.data import opening
from gradtight.recipes.hifigan.exchange.pairs import Pairs
from gradtight.recipes.hifigan.mel import LogMel
from gradtight.recipes.hifigan.vocoder import Vocoder
from gradtight.recipes.reading import BrokenFileError
from gradtight.recipes.settings import Settings


def validate(
    vocoder: Vocoder, recordings: list[Recording], given: Pairs, settings: Settings, step: int
) -> dict[str, float]:
    """The mean over recordings of the loss's log-mel distance. The ranks share the work."""
    mel = LogMel(vocoder.preset, full_band=True).to(vocoder.device)
    sum_and_count = torch.zeros(1, 2, device=vocoder.device)
    for recording in recordings[replicas.rank() :: replicas.count()]:
        real, fake = _real_and_fake(vocoder, recording, given)
        mels = mel(real)[0], mel(fake)[0]
        sum_and_count[0, 0] += nn.functional.l1_loss(*mels)
        sum_and_count[0, 1] += 1
        if recording is recordings[0]:
            _write(settings.samples / "real.wav", real, recording.rate)
            _write(settings.sample(step, "wav"), fake, recording.rate)
            _draw(settings.sample(step, "png"), *mels, step, seconds=real.numel() / recording.rate)
    total, count = gt.gather(sum_and_count).sum(dim=0)
    return {"mel_l1": float(total / count)}


def _real_and_fake(vocoder: Vocoder, recording: Recording, given: Pairs) -> tuple[Tensor, Tensor]:
    """A mean over fewer recordings would look like progress, or like a setback."""
    try:
        real = vocoder.whole_frames(opening(recording))
        if given:
            return real, vocoder.render(given[recording.path], 0, real.numel() // vocoder.preset.hop)
        return real, vocoder(real)
    except BrokenFileError as error:
        raise gt.GradtightError(f"{error}, and validation needs it: restore it, and go on with --resume.") from None


def _write(path: Path, samples: Tensor, rate: int) -> None:
    write(path, [samples.flatten().cpu().numpy()], rate)


def _draw(path: Path, real: Tensor, fake: Tensor, step: int, seconds: float) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    panels = figure.subplots(2, sharex=True)
    low, high, extent = float(real.min()), float(real.max()), (0, seconds, 0, len(real))
    for axes, mel, title in zip(panels, (real, fake), ("real", f"generated at step {step}"), strict=True):
        axes.imshow(mel.cpu().numpy(), "magma", origin="lower", aspect="auto", vmin=low, vmax=high, extent=extent)
        axes.set(title=title, ylabel="mel band")
    panels[1].set(xlabel="seconds")
    with replacing(path) as partial:
        figure.savefig(partial, dpi=90)
