"""What the other commands cost."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import workloads
from benchmarks.race import Contender, race
from benchmarks.results import Figure, Result
from benchmarks.sections.loops import HALF_HIFIGAN, same_weights
from benchmarks.ways import TUNED

_RECORDED_STEPS = 9


def record(device: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "run.trace")
        contenders = {
            "plain": Contender(TUNED, HALF_HIFIGAN),
            "recorded": Contender(TUNED, HALF_HIFIGAN, under=["record", "--out", str(trace)]),
        }
        plain, recorded = race(contenders, device, turns=_RECORDED_STEPS, steps=1).values()
        size = trace.stat().st_size
    gan = workloads.build(device="cpu", **HALF_HIFIGAN)
    tensors = len([*gan.G.parameters(), *gan.D.parameters()])
    figures = [
        Figure.at_most("time of a step over unrecorded", recorded.time_over(plain), 1.1),
        Figure.at_most("trace for a tensor and a step", size / tensors / _RECORDED_STEPS, 100, " bytes"),
        same_weights("final weights", [recorded.gap_to(plain)]),
    ]
    return Result("Record, half-width HiFi-GAN", figures)


def help_imports(device: str) -> Result:
    command = [sys.executable, "-X", "importtime", "-m", "gradtight", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    found = "torch" in log.split()
    return Result("`gradtight --help`", [Figure("imports torch", "yes" if found else "no", "no", not found)])
