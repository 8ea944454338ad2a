"""Colour in a terminal, and plain text everywhere else."""

import os
from typing import TextIO

_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36", "clean": "1;32", "bold": "1", "dim": "2"}


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def plain(text: str) -> str:
    """Source and names come from the program, and must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def paint(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{_COLOURS[style]}m{plain(text)}\x1b[0m" if colour and text else plain(text)
