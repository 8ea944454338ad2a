"""HiFi-GAN's losses, as functions of what the discriminators saw."""

import torch
from torch import Tensor, nn

from gradtight.recipes.hifigan.discriminators import Maps

FEATURE_WEIGHT = 2
MEL_WEIGHT = 45


def discriminator_terms(real: list[Maps], fake: list[Maps]) -> dict[str, Tensor]:
    return {"real": _least_squares(real, 1), "fake": _least_squares(fake, 0)}


def generator_terms(real: list[Maps], fake: list[Maps], mel_l1: Tensor) -> dict[str, Tensor]:
    distances = [
        nn.functional.l1_loss(of_fake, of_real)
        for real_maps, fake_maps in zip(real, fake, strict=True)
        for of_real, of_fake in zip(real_maps, fake_maps, strict=True)
    ]
    return {
        "adversarial": _least_squares(fake, 1),
        "features": FEATURE_WEIGHT * torch.stack(distances).sum(),
        "mel": MEL_WEIGHT * mel_l1,
    }


def total_scores(judged: list[Maps]) -> Tensor:
    """For each clip, the sum of the discriminators' mean scores."""
    return torch.stack([maps[-1].float().mean(dim=1) for maps in judged]).sum(dim=0)


def _least_squares(judged: list[Maps], target: float) -> Tensor:
    return torch.stack([(maps[-1].float() - target).square().mean() for maps in judged]).sum()
