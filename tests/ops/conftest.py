import pytest
import torch

import torch_tiled

_GPU_PLACES = ["cuda", "portable cuda"] if torch.cuda.is_available() else ["portable mps"]


@pytest.fixture(params=["cpu", "portable", *_GPU_PLACES])
def place(request):
    """The device of a test, with its own kernels or with portable ops."""
    device = request.getfixturevalue("gpu") if request.param in _GPU_PLACES else torch.device("cpu")
    with torch_tiled.config(backend="portable" if "portable" in request.param else "auto"):
        yield device
