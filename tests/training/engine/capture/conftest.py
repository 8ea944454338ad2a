"""These tests run on the real `CudaDevice` where there is a GPU, and on its stand-in elsewhere."""

import os

import pytest
import torch

from tests.training.engine.capture.stand_in import StandIn

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr("gradtight.training.engine.engine.CudaDevice", StandIn)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
        yield
