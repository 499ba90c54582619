import gc

import pytest


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each retry collects garbage, which takes long among all of pytest's objects."""
    gc.freeze()
    yield
    gc.unfreeze()
