import pytest

from gradtight.diff.compare.compare import compare
from gradtight.diff.record.recorder import record


@pytest.fixture
def diff(tmp_path):
    """Records two functions and compares them."""

    def diff(run_a, run_b, **options):
        record(run_a, tmp_path / "a")
        record(run_b, tmp_path / "b")
        return compare(tmp_path / "a", tmp_path / "b", **options)

    return diff
