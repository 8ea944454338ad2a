"""The targets on a GPU, at the papers' sizes. The tests run each with a smaller workload and fewer turns."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.race import Contender, Run, race
from benchmarks.results import Figure, Result
from benchmarks.sections.loops import CONTROL, SMALL_FUSED
from benchmarks.sections.recipe import write_recordings
from benchmarks.ways import TUNED, USUAL

Workload = dict[str, Any]

V1 = {"name": "hifigan", "size": "v1", "batch_size": 16}
DCGAN = {"name": "dcgan", "batch_size": 128}
_CAPTURED = "capture=True"


def small(device: str, workload: Workload = SMALL_FUSED, turns: int = 11, steps: int = 200) -> Result:
    return Result("GPU, small GAN, fused Adam", _engines(device, workload, turns, steps, captured=0.12, eager=None))


def dcgan(device: str, workload: Workload = DCGAN, turns: int = 11, steps: int = 50) -> Result:
    return Result("GPU, DCGAN, batch 128", _engines(device, workload, turns, steps, captured=0.4, eager=1.05))


def hifigan(device: str, workload: Workload = V1, turns: int = 9, steps: int = 12) -> Result:
    return Result("GPU, HiFi-GAN V1, batch 16", _engines(device, workload, turns, steps, captured=0.72, eager=1.05))


def watched(device: str, workload: Workload = V1, turns: int = 26, steps: int = 6) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        commands = [], ["audit"], ["record", "--out", str(Path(folder, "run.trace"))]
        contenders = {str(under): Contender(TUNED, workload, under) for under in commands}
        plain, audited, recorded = race(contenders, device, turns=turns, steps=steps).values()
    figures = [
        _time("time under the audit over the tuned loop", audited, plain, 1.05),
        _time("time under `record` over the tuned loop", recorded, plain, 1.1),
    ]
    return Result("GPU, HiFi-GAN V1, watched", figures)


def recipe(device: str, workload: Workload = V1, turns: int = 9, steps: int = 12) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        write_recordings(Path(folder))
        loaded = workload | {"data": folder}
        ours = loaded | {"fast": True, "streams": True}
        contenders = {
            "usual": Contender(USUAL, loaded | {"fused": None}),
            "without `--capture`": Contender("in_gradtight:recipe", loaded | {"fast": True}),
            "in 32 bits": Contender("in_gradtight:captured_recipe", ours),
            "in bf16": Contender("in_gradtight:captured_bf16_recipe", ours),
        }
        runs = race(contenders, device, turns=turns, steps=steps)
    usual, figures = runs.pop("usual"), []
    for (name, run), least in zip(runs.items(), (None, 1.7, 2.5), strict=True):
        what, speed = f"speed over the paper's loop, {name}", _seconds(usual) / _seconds(run)
        if least is None:
            figures.append(Figure(what, f"{speed:.2f}"))
        else:
            figures += [Figure(what, f"{speed:.2f}", f"at least {least}", speed >= least), _replays(run, steps)]
    return Result("GPU, V1 recipe, batch 16", figures)


def _engines(
    device: str, workload: Workload, turns: int, steps: int, captured: float, eager: float | None
) -> list[Figure]:
    """`captured` and `eager` are the limits on the time over the tuned loop's."""
    ways = {TUNED: TUNED, CONTROL: TUNED, "Updater": "Updater", "Engine": "Engine", _CAPTURED: "in_gradtight:captured"}
    runs = race({name: Contender(way, workload) for name, way in ways.items()}, device, turns=turns, steps=steps)
    tuned, limits = runs[TUNED], {"Updater": eager, "Engine": eager, _CAPTURED: captured}
    figures = [
        Figure("time of a step of the tuned loop", f"{1e3 * statistics.median(tuned.seconds[1:]) / steps:.2f} ms"),
        _time("time of a second tuned loop over it", runs[CONTROL], tuned, None),
        *(_time(f"time of `{name}` over the tuned loop", runs[name], tuned, limits[name]) for name in limits),
        _replays(runs[_CAPTURED], steps),
    ]
    if without := runs["Engine"].reserved:
        figures.append(
            Figure.at_most("peak memory with capture over without", runs[_CAPTURED].reserved / without, 1.25)
        )
    return figures


def _time(what: str, run: Run, other: Run, limit: float | None) -> Figure:
    ratio = _seconds(run) / _seconds(other)
    return Figure(what, f"{ratio:.2f}") if limit is None else Figure.at_most(what, ratio, limit)


def _seconds(run: Run) -> float:
    """All turns but the first. A median would hide a captured Engine's eager steps, and the audit's close looks."""
    return sum(run.seconds[1:])


def _replays(run: Run, steps: int) -> Figure:
    return Figure("batches that ran as a graph", f"{run.replays:,} of {len(run.seconds) * steps:,}")
