"""`gradtight vocode`: a recording through a trained HiFi-GAN."""

import argparse
from typing import Any

from gradtight.cli.recipe_guard import path_argument, plain_messages


def add_to(commands: Any) -> None:
    summary = "resynthesise a recording from its mel spectrogram, with a trained HiFi-GAN"
    parser = commands.add_parser("vocode", help=summary, description=summary)
    parser.add_argument(
        "trained", type=path_argument, metavar="RUN", help="a run's folder, or its generator.safetensors"
    )
    parser.add_argument("source", type=path_argument, metavar="IN", help="a recording, at any rate")
    parser.add_argument("target", type=path_argument, metavar="OUT", help="the WAV or FLAC file to write")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is an accelerator")
    parser.set_defaults(run=run)


@plain_messages()
def run(options: argparse.Namespace) -> int:
    from gradtight.recipes.hifigan.vocoder import vocode

    vocode(options.trained, options.source, options.target, cpu=options.cpu)
    print(f"Wrote {options.target}")
    return 0
