"""What the other commands cost."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.race import Contender, race
from benchmarks.results import Figure, Result
from benchmarks.sections.loops import HALF_HIFIGAN, same_weights
from benchmarks.ways import TUNED

_TRACED_STEPS = 50


def record(device: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "plain": Contender(TUNED, HALF_HIFIGAN),
            "recorded": _recorded(HALF_HIFIGAN, Path(folder, "timed.trace")),
        }
        plain, recorded = race(contenders, device, turns=5, steps=1, together=True).values()
        size = _bytes_per_tensor_and_step(Path(folder, "long.trace"), device)
    figures = [
        Figure.at_most("time of a step over unrecorded", recorded.time_over(plain), 1.1),
        same_weights("final weights", [recorded.gap_to(plain)]),
        Figure.at_most(f"trace for a parameter tensor and a step (tiny, {_TRACED_STEPS} steps)", size, 100, " bytes"),
    ]
    return Result("Record, half-width HiFi-GAN", figures)


def _bytes_per_tensor_and_step(trace: Path, device: str) -> float:
    """Of the whole file. A tensor's size does not matter to it, so a narrow model will do."""
    tiny: dict[str, Any] = {"name": "hifigan", "size": "tiny", "batch_size": 1}
    race({"recorded": _recorded(tiny, trace)}, device, turns=1, steps=_TRACED_STEPS)
    gan = workloads.build(device="cpu", **tiny)
    return trace.stat().st_size / len([*gan.G.parameters(), *gan.D.parameters()]) / _TRACED_STEPS


def _recorded(workload: dict[str, Any], trace: Path) -> Contender:
    return Contender(TUNED, workload, under=["record", "--out", str(trace)])


def help_imports(device: str) -> Result:
    command = [sys.executable, "-X", "importtime", "-m", "gradtight", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    found = "torch" in log.split()
    return Result("`gradtight --help`", [Figure("imports torch", "yes" if found else "no", "no", not found)])
