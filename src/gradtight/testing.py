"""Assertions for your own tests."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

# First, because under `gradtight record` the import of torch starts a recorder, which needs the rest.
import torch  # noqa: F401

from gradtight.diff import trace
from gradtight.diff.compare import check_rtol, compare
from gradtight.diff.recorder import record
from gradtight.errors import GradtightWarning
from gradtight.report.diff_text import diff_text

__all__ = ["assert_same_training"]


def assert_same_training(run_a: Callable[[], object], run_b: Callable[[], object], rtol: float = 0) -> None:
    """Call both functions, and fail with the explanation of `gradtight diff` if they train differently.

    Each function seeds and builds its own model. Only optimizer steps in this process are seen. If the runs
    agree but some part of them could not be compared, a `GradtightWarning` says which.
    """
    __tracebackhide__ = True
    check_rtol(rtol)
    with tempfile.TemporaryDirectory(prefix="gradtight-") as folder:
        a, b = Path(folder, "a"), Path(folder, "b")
        record(run_a, a)
        record(run_b, b)
        if not (trace.open_trace(a).steps or trace.open_trace(b).steps):
            raise AssertionError("neither run took an optimizer step in this process")
        comparison = compare(a, b, rtol=rtol)
    name_a, name_b = (getattr(run, "__name__", type(run).__name__) for run in (run_a, run_b))
    if not comparison.same:
        raise AssertionError(f"the runs train differently\n{diff_text(comparison, name_a, name_b)}")
    if comparison.unchecked:
        warnings.warn(f"unchecked: {'; '.join(comparison.unchecked)}", GradtightWarning, stacklevel=2)
