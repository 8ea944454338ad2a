"""The audit of a block or a test, in the program's own process. It sits above `report`, as its result prints itself.

`gradtight.audit` is bound when the package is imported, so it loads nothing until it is called.
"""

from contextlib import AbstractContextManager
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradtight.audit.record import Report

# The first import of a subpackage binds its name in the package, and would replace the function.
import_module("gradtight.audit")


def audit() -> AbstractContextManager["Report"]:
    """Audit the training that runs in a `with` block. The report is filled in when the block ends.

    with gradtight.audit() as report:
        train()
    assert report.verdict == "clean", report
    """
    import_module("torch")  # first, as in the package's `__getattr__`
    from gradtight.in_process.block import audited

    return audited()
