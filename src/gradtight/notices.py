"""What training tells a recording, where it does not go through the torch function that the probes watch.

These do nothing. A recorder wraps them, so call them through this module.
"""

from collections.abc import Iterable
from typing import Any


def clipping(parameters: Iterable[Any], limit: float) -> None:
    """The gradients of these parameters are about to be clipped. `limit` applies to them without any loss scale."""
