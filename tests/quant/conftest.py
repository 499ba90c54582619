import functools

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(kind)` is the folder of a tiny dense model of transformers."""
    import torch

    from tests.quant.tiny_models import dense_model

    @functools.cache
    def saved(kind="llama", **changes):
        path = tmp_path_factory.mktemp(kind)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            dense_model(kind, **changes).save_pretrained(path)
        return path

    return saved
