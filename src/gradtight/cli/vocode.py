"""`gradtight vocode`: spectrograms or recordings through a trained HiFi-GAN."""

import argparse
from typing import Any

from gradtight.cli.recipe_guard import path_argument, plain_messages


def add_to(commands: Any) -> None:
    summary = "turn mel spectrograms, or those of recordings, into sound with a trained HiFi-GAN"
    parser = commands.add_parser("vocode", help=summary, description=summary)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", type=path_argument, metavar="MODEL", help="a run, an official g_ file, or a folder of Transformers'")
    add("source", type=path_argument, metavar="IN", help="a recording, a .npy of (bands, frames), or a folder of them")
    add("target", type=path_argument, metavar="OUT", help="the WAV or FLAC file to write, or a folder")
    add("--config", type=path_argument, metavar="FILE", help="an official config.json, if MODEL has no mel settings")
    add("--cpu", action="store_true", help="use the CPU even if there is an accelerator")


@plain_messages()
def run(options: argparse.Namespace) -> int:
    from gradtight.recipes.hifigan.vocode import vocode

    print(vocode(options.model, options.source, options.target, config=options.config, cpu=options.cpu))
    return 0
