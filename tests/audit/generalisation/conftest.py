import gc

import pytest


@pytest.fixture(autouse=True)
def small_heap():
    """Each audit starts by searching the heap, which the frameworks' imports have made large."""
    gc.freeze()
    yield
    gc.unfreeze()
