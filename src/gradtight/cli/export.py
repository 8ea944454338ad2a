"""`gradtight export`: a trained HiFi-GAN for other programs."""

import argparse
from typing import Any

from gradtight.cli.recipe_guard import path_argument, plain_messages


def add_to(commands: Any) -> None:
    summary = "write a trained HiFi-GAN as the official code or Transformers loads it"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument("model", type=path_argument, metavar="RUN", help="a run, or any other model that vocode takes")
    parser.add_argument("folder", type=path_argument, metavar="FOLDER", help="for the weights and their config.json")
    parser.add_argument("--format", choices=("official", "transformers"), required=True)
    parser.set_defaults(run=run)


@plain_messages()
def run(options: argparse.Namespace) -> int:
    from gradtight.recipes.hifigan.exchange.export import export

    print(*export(options.model, options.folder, options.format), sep="\n")
    return 0
