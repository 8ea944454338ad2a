"""Look again at two runs that can be repeated: zoom in where they part, and see whether each is the same as itself."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from gradtight.diff.compare.compare import compare
from gradtight.diff.compare.comparison import Comparison, Difference
from gradtight.diff.compare.wording import count
from gradtight.diff.format.trace import open_trace

Again = Callable[[str, int, int | None], Path | None]
"""Takes `a` or `b`, the step to zoom in on and the most steps that are needed. Gives the trace, or None on failure."""

TOLERANCES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
# Runs that agree this well at the step where they part may differ only by their kernels' order of addition.
NOISE_RTOL = 1e-4


def look_again(
    traces: dict[str, Path], found: Comparison, again: Again | None, steps: int | None, skip: Collection[str]
) -> Comparison:
    """`again` is None where both traces are of one program, which is then known to differ from itself."""
    first = found.first
    if first is None or first.stage == "schedule":
        return found
    if again is None:
        return _with_itself(found, first, "the program", (traces["a"], traces["b"]), steps, skip)
    # Each process counts its own steps, so a limit would end the program in an earlier training.
    needed = steps if first.process else first.step + 1
    may_be_noise = found.rtol < NOISE_RTOL and first.stage != "buffers"
    may_be_noise = may_be_noise and not compare(*traces.values(), rtol=NOISE_RTOL, steps=needed, skip=skip).first
    if not (first.needs_zoom or may_be_noise):
        return found
    # Noise grows, so its size is measured over the whole run.
    limit = steps if may_be_noise else needed
    repeated = []
    for run, trace in traces.items():
        path = again(run, first.step, limit)
        if path is None or open_trace(path).steps <= first.step:
            return replace(found, unchecked=[*found.unchecked, f"modules and terms: {run} did not get as far again"])
        if compare(trace, path, rtol=found.rtol, steps=needed, skip=skip).first:
            return _with_itself(found, first, run, (trace, path), limit, skip)
        repeated.append(path)
    closer = compare(*repeated, rtol=found.rtol, steps=needed, skip=skip).first
    is_repeated = closer and (closer.step, closer.stage) == (first.step, first.stage)
    return replace(found, first=closer) if is_repeated else found


def _with_itself(
    found: Comparison, first: Difference, run: str, traces: tuple[Path, Path], steps: int | None, skip: Collection[str]
) -> Comparison:
    enough = (rtol for rtol in TOLERANCES if rtol > found.rtol)
    rtol = next((rtol for rtol in enough if not compare(*traces, rtol=rtol, steps=steps, skip=skip).first), None)
    if rtol is None:
        advice = "no --rtol covers that: seed it, let it resume from nothing, or compare fewer steps with --steps"
    else:
        # The next two runs have other noise, and a gap is only estimated.
        rtol = min(float(f"{rtol * 10:.0e}"), TOLERANCES[-1])
        over = f" over {count(steps, 'step')}" if steps else ""
        advice = f"it needs --rtol {rtol:g}{over}, or torch.use_deterministic_algorithms(True) on a GPU"
    message = f"{run} differs from itself when it is run again; {advice}; {first.message}"
    return replace(found, first=replace(first, message=message, needs_zoom=False), unsteady=True, needed_rtol=rtol)
