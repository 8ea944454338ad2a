import os
import sys
import sysconfig

import pytest

# Tests run side by side on few cores, and the processes that they start inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Tests start `torchrun` by name, and `make test` does not activate its environment.
os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its first settings for the whole process, and refuses others."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
