"""What `fit` adds to a step, the pytest plugin to a test, and what comparing two traces takes. All on the CPU."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import gradtight as gt
from benchmarks.race import Contender, children_seconds, race
from benchmarks.results import Figure, Result
from benchmarks.sections.loops import SMALL_FUSED
from benchmarks.ways import TUNED

_FIT_STEPS, _FIT_ROUNDS = 2000, 7
_TESTS = 40
_TRACE_BATCHES = 300, 3000
# The peak that the system reports for a child includes its parent's at the fork, so the child reads its own.
_DIFF = """
import sys
from gradtight.cli.main import main
main(["diff", sys.argv[1], sys.argv[1]])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""

Loop = Callable[[gt.Engine, list[torch.Tensor], str], object]


def fit(device: str) -> Result:
    loops: dict[str, Loop] = {
        "by hand": lambda engine, batches, out: [engine.step(batch)["a"].stepped for batch in batches],
        "": lambda engine, batches, out: engine.fit(batches, steps=_FIT_STEPS, progress=False),
        " with `out`": lambda engine, batches, out: engine.fit(batches, steps=_FIT_STEPS, out=out, progress=False),
    }
    rounds = [{name: _step_seconds(loop) for name, loop in loops.items()} for _ in range(_FIT_ROUNDS)]
    best = {name: min(each[name] for each in rounds) for name in loops}
    by_hand = best.pop("by hand")
    figures = [Figure(f"time added to a step{name}", f"{1e6 * (best[name] - by_hand):.0f} µs") for name in best]
    return Result("`fit`, one linear layer", figures)


def _step_seconds(loop: Loop) -> float:
    net = torch.nn.Linear(4, 1)
    phase = gt.Phase("a", gt.Updater(torch.optim.SGD(net.parameters())), lambda x: net(x).square().mean())
    engine, batches = gt.Engine([phase], modules={"net": net}), [torch.ones(2, 4)] * _FIT_STEPS
    with tempfile.TemporaryDirectory() as out:
        started = time.process_time()
        loop(engine, batches, out)
        return (time.process_time() - started) / _FIT_STEPS


def pytest_plugin(device: str) -> Result:
    tests = "".join(f"def test_{number}(): pass\n" for number in range(_TESTS))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_empty.py").write_text("import torch._dynamo\n" + tests, encoding="utf-8")
        plain, audited = (_run(folder, "-m", "pytest", *flag)[0] for flag in ([], ["--gradtight"]))
    return Result(
        "`pytest --gradtight`", [Figure("time added to an empty test", f"{(audited - plain) / _TESTS:.2f} s")]
    )


def diff(device: str) -> Result:
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        for batches in _TRACE_BATCHES:
            trace = str(Path(folder, f"{batches}.trace"))
            recorded = Contender(TUNED, SMALL_FUSED, under=["record", "--out", trace])
            (run,) = race({"recorded": recorded}, "cpu", turns=1, steps=batches).values()
            seconds, output = _run(folder, "-c", _DIFF, trace)
            megabytes = int(output.split()[-1]) * 1024 / 1e6
            figures += [
                Figure(f"memory of the recorded process after {batches:,} steps", f"{run.resident[-1] / 1e6:.0f} MB"),
                Figure("time and peak memory of `gradtight diff`", f"{seconds:.1f} s, {megabytes:.0f} MB"),
            ]
    return Result("Diff, small GAN", figures)


def _run(folder: str, *arguments: str) -> tuple[float, str]:
    """The CPU time of a Python process, and what it printed."""
    before = children_seconds()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=True)
    return children_seconds() - before, done.stdout
