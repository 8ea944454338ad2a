"""The HiFi-GAN recipe's speed, and the memory that microbatches save."""

import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import costs, workloads
from benchmarks.race import Contender, race
from benchmarks.results import Figure, Result
from benchmarks.ways import USUAL
from benchmarks.ways.in_gradtight import engine_of

_BATCH_SIZE = 4
_SPEEDUP = 1.5


def speed(device: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        write_recordings(Path(folder))
        v2 = {"name": "hifigan", "size": "v2", "batch_size": _BATCH_SIZE, "data": folder}
        contenders = {
            "usual": Contender(USUAL, v2 | {"fused": None}),
            "recipe": Contender("in_gradtight:recipe", v2 | {"fast": True}),
        }
        usual, recipe = race(contenders, device, turns=3, steps=1, together=True).values()
    speedup, gap = usual.time_over(recipe), recipe.gap_to(usual) or 0
    seconds = [statistics.median(run.seconds[1:]) for run in (recipe, usual)]
    figures = [
        Figure("speed over the usual loop", str(speedup), f"at least {_SPEEDUP}", speedup.median >= _SPEEDUP),
        Figure("time of a step", "{:.2f} s against {:.2f} s".format(*seconds)),
        Figure("final weights", f"{gap:.0e} apart"),
    ]
    return Result(f"V2 recipe, batch {_BATCH_SIZE}", figures)


def microbatches(device: str) -> Result:
    whole, quarters = (_step_bytes(device, count) for count in (1, 4))
    figures = [
        Figure.at_most("memory of a step with `microbatches=4` over the whole batch's", quarters / whole, 0.35),
        Figure("memory of a step", f"{quarters / 1e6:,.0f} MB against {whole / 1e6:,.0f} MB"),
    ]
    return Result("Half-width HiFi-GAN, batch 16", figures)


def _step_bytes(device: str, count: int) -> int:
    """All that a step holds beyond the weights and the optimizers' state: activations, and gradients too."""
    gan = workloads.build("hifigan", device, size="half", batch_size=16)
    batch = next(gan.batches)
    engine_of(gan).step({"audio": batch["audio"][:1]})  # makes the optimizers' state
    with costs.peak_bytes(device) as peak:
        engine_of(gan, count).step(batch)
    return peak.value


def write_recordings(folder: Path) -> None:
    """At 44.1 kHz, so that loading includes resampling."""
    import soundfile

    random = np.random.default_rng(0)
    for index in range(32):
        soundfile.write(folder / f"{index}.wav", random.normal(0, 0.1, 5 * 44_100), 44_100)
