"""`gradtight train`: the options of the recipes."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any

from gradtight.cli.recipe_guard import path_argument, plain_messages
from gradtight.recipes.hifigan.presets import PRESETS, SAMPLE_RATES
from gradtight.recipes.settings import Settings

# Each limit is far above what is trained with, and catches a slip before it takes all memory or time.
_MOST_STEPS = 10**9
_LARGEST_BATCH = 65_536
_WIDEST = 4096
_HIGHEST_LEARNING_RATE = 10
_HEAVIEST_PENALTY = 10**6
_LARGEST_SEED = 2**63 - 1


def add_to(commands: Any) -> None:
    parser = commands.add_parser("train", help="train a HiFi-GAN or a DCGAN on a folder of your own")
    recipes = parser.add_subparsers(title="recipes", metavar="RECIPE", required=True)

    add = _recipe(recipes, "hifigan", "a vocoder", "recordings", _run_hifigan)
    add("--preset", choices=PRESETS, help="the model; tiny suits a CPU (default: that of --init-from, or v1)")
    add("--config", type=path_argument, metavar="FILE", help="the official HiFi-GAN's config.json")
    add("--mels", type=path_argument, metavar="FOLDER", help="an acoustic model's spectrograms of the recordings")
    add("--ema", type=_decay, metavar="DECAY", help="make the result a moving average of the generator, such as 0.999")
    add(
        "--sample-rate",
        type=_number(int, SAMPLE_RATES[0], SAMPLE_RATES[-1]),
        metavar="HZ",
        help="resample to this rate (default: the model's)",
    )
    add(
        "--gradient-penalty",
        type=_number(float, 0, _HEAVIEST_PENALTY),
        default=0.0,
        metavar="W",
        help="weight of an R1 penalty on the discriminators (default: none)",
    )
    add("--val-list", type=path_argument, metavar="FILE", help="recordings to validate on, one a line (default: a few)")
    add("--keep-best", action="store_true", help="make the result that of the best validation, and not the last step's")
    add("--patience", type=_STEPS, metavar="N", help="--keep-best, and stop after N validations with no better one")

    add = _recipe(recipes, "dcgan", "an image generator", "images, or of IDX files", _run_dcgan)
    add(
        "--image-size",
        type=int,
        choices=(16, 32, 64, 128),
        help="side of the generated images (default: 64, or 32 if no image is larger)",
    )
    add(
        "--width",
        type=_number(int, 1, _WIDEST),
        default=64,
        metavar="N",
        help="channels of the outer layers (default: 64)",
    )


def _recipe(
    recipes: Any, name: str, what: str, data: str, run: Callable[[argparse.Namespace], int]
) -> Callable[..., object]:
    """Add a recipe with the common options, and return the way to add its own."""
    parser = recipes.add_parser(name, help=what, description=f"Train {what}, alone or under torchrun.")
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--data", type=path_argument, required=True, metavar="FOLDER", help=f"a folder of {data}")
    add("--out", type=path_argument, required=True, metavar="RUN", help="the folder for the results")
    add("--steps", type=_STEPS, metavar="N", help="batches in the whole run")
    add("--batch-size", type=_number(int, 1, _LARGEST_BATCH), metavar="N", help="the total over all processes")
    add("--learning-rate", type=_number(float, 0, _HIGHEST_LEARNING_RATE), metavar="RATE", help="of both networks")
    add("--seed", type=_number(int, 0, _LARGEST_SEED), default=0, metavar="N", help="(default: 0)")
    add("--precision", choices=("32", "bf16", "fp16"), default="32", help="(default: 32)")
    add(
        "--microbatches",
        type=_number(int, 1, _LARGEST_BATCH),
        default=1,
        metavar="K",
        help="split each batch, to save memory",
    )
    add("--validate-every", type=_STEPS, metavar="N", help="steps between samples")
    add("--checkpoint-every", type=_STEPS, metavar="N", help="steps between checkpoints, besides the timer")
    add("--resume", action="store_true", help="go on from RUN's newest checkpoint, if there is one")
    add("--new-settings", action="store_true", help="let a resume go on with other data, rates or batches")
    add("--init-from", type=path_argument, metavar="MODEL", help="start from another run's weights, or published ones")
    add("--cpu", action="store_true", help="use the CPU even if there is an accelerator")
    add("--capture", action="store_true", help="on a CUDA GPU, replay each step as one CUDA graph")
    add("--tensorboard", action="store_true", help="log to TensorBoard as well")
    own: Callable[..., object] = parser.add_argument_group("the model").add_argument
    return own


def _number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if (value := kind(text)) > high:
                raise argparse.ArgumentTypeError(f"{text!r:.40} is past the limit of {high:,}")
            if value >= low:
                return value
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a {'whole ' * (kind is int)}number of at least {low}")

    return parse


_STEPS = _number(int, 1, _MOST_STEPS)


def _decay(text: str) -> float:
    if (decay := _number(float, 0, 1)(text)) == 1:
        raise argparse.ArgumentTypeError("with a decay of 1 the average never moves")
    return decay


def _settings(options: argparse.Namespace) -> Settings:
    return Settings(**{field.name: getattr(options, field.name) for field in fields(Settings)})


@plain_messages()
def _run_hifigan(options: argparse.Namespace) -> int:
    from gradtight.recipes.hifigan.train import train

    train(
        _settings(options),
        options.preset,
        config=options.config,
        sample_rate=options.sample_rate,
        mels=options.mels,
        ema=options.ema,
        gradient_penalty=options.gradient_penalty,
        val_list=options.val_list,
        keep_best=options.keep_best,
        patience=options.patience,
    )
    return 0


@plain_messages()
def _run_dcgan(options: argparse.Namespace) -> int:
    from gradtight.recipes.dcgan.train import train

    train(_settings(options), image_size=options.image_size, width=options.width)
    return 0
