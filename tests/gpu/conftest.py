"""These tests need a CUDA GPU. `GPU_TESTS_ON=cpu` runs their logic without one, to show that they are not broken."""

import os

import pytest
import torch

# cuBLAS reads this when it starts, and is deterministic only with it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture
def device():
    kind = os.environ.get("GPU_TESTS_ON", "cuda")
    if kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield torch.device("cuda", 0) if kind == "cuda" else torch.device(kind)
