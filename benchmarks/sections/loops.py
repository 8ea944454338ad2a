"""Every way of training, on the same work."""

import statistics
from collections.abc import Iterable
from typing import Any

from benchmarks import costs, ways, workloads
from benchmarks.race import Contender, Run, race
from benchmarks.results import Figure, Loop, Result
from benchmarks.ways import FIT, FRAMEWORKS, TUNED, WAYS

HALF_HIFIGAN = {"name": "hifigan", "size": "half", "batch_size": 2}
SMALL = {"name": "small"}
SMALL_FUSED = {"name": "small", "fused": True}
CONTROL = "Tuned loop again"  # its distance from 1 is the method's own error
_JUDGED = ("Updater", "Engine")
_TO_BEAT = ("Accelerate", "Lightning")  # Coqui Trainer runs the tuned step as it is, with no checks


def hifigan(device: str) -> Result:
    loops = _long_steps(HALF_HIFIGAN, device)
    return _result("Half-width HiFi-GAN", loops, _within(loops, 1.03))


def dcgan(device: str) -> Result:
    return _result("DCGAN", _long_steps({"name": "dcgan", "batch_size": 16}, device), [])


def small(device: str) -> Result:
    loops = _short_steps(SMALL, device)
    return _result("Small GAN", loops, _within(loops, 1.25) + _against_frameworks(loops))


def small_fused(device: str) -> Result:
    return _result("Small GAN, fused Adam", _short_steps(SMALL_FUSED, device), [])


def same_weights(what: str, gaps: list[float | None]) -> Figure:
    apart = [gap for gap in gaps if gap is not None]
    return Figure(what, f"{max(apart):.0e} apart" if apart else "the same bits", "the same bits", not apart)


def _result(title: str, loops: dict[str, Loop], figures: list[Figure]) -> Result:
    weights = same_weights("final weights of all ways", [loop.gap for loop in loops.values()])
    return Result(title, [*figures, weights], list(loops.values()))


def _within(loops: dict[str, Loop], limit: float) -> list[Figure]:
    return [Figure.at_most(f"time of `{way}` over the tuned loop", loops[way].time, limit) for way in _JUDGED]


def _against_frameworks(loops: dict[str, Loop]) -> list[Figure]:
    figures = []
    for way in _JUDGED:
        ahead = [other for other in FRAMEWORKS if loops[other].time.median <= loops[way].time.median]
        target, met = f"neither {' nor '.join(_TO_BEAT)}", set(ahead).isdisjoint(_TO_BEAT)
        figures.append(Figure(f"frameworks faster than `{way}`", ", ".join(ahead) or "none", target, met))
    return figures


def _long_steps(workload: dict[str, Any], device: str) -> dict[str, Loop]:
    return _measure([way for way in WAYS if way != FIT], workload, device, turns=17, steps=1, together=True)


def _short_steps(workload: dict[str, Any], device: str) -> dict[str, Loop]:
    """A turn of ten steps holds one of the rows that `fit` logs."""
    return _measure(WAYS, workload, device, turns=101, steps=10)


def _measure(chosen: Iterable[str], workload: dict[str, Any], device: str, **plan: Any) -> dict[str, Loop]:
    names = {TUNED: TUNED, CONTROL: TUNED} | {way: way for way in chosen}
    runs = race({name: Contender(way, workload) for name, way in names.items()}, device, **plan)
    counts = {way: _count(ways.load(way), workload, device) for way in dict.fromkeys(names.values())}
    return {name: _loop(name, runs[name], runs[TUNED], plan["steps"], *counts[way]) for name, way in names.items()}


def _loop(name: str, run: Run, tuned: Run, steps: int, flops: int, peak: int) -> Loop:
    return Loop(name, run.time_over(tuned), statistics.median(run.seconds[1:]) / steps, flops, peak, run.gap_to(tuned))


def _count(way: ways.Way, workload: dict[str, Any], device: str) -> tuple[int, int]:
    """FLOPs of a step, and peak memory. Only the second step has the optimizers' state beside its activations."""
    with costs.flops() as flops, costs.peak_bytes(device) as peak:
        gan = workloads.build(device=device, **workload)
        way(gan, gan.loader(2))
    return flops.value // 2, peak.value
