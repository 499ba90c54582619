import pytest
import torch

from tests.support import native_routes, simulated_mps
from torch_tiled.tiling import devices


@pytest.fixture
def objective_cxx(mps):
    """`mps` with the in-place product on. Unlike `native_mps` it needs no extra tools."""
    from torch_tiled.backends.mps.products import multiply

    with native_routes.switched_on():
        if obstacle := multiply.obstacle(mps):
            pytest.skip(obstacle)
        yield mps


@pytest.fixture
def far_views(mps):
    """Copies float16 tensors to views past element 2**32 of one buffer, at odd offsets.

    The simulated device pays only for the pages that are written.
    """
    size = 2**32 + 2**24
    room = min(devices.free_bytes(mps), devices.facts_for(mps).max_buffer_bytes)
    if 2 * size >= min(room, devices.facts_for(torch.device("cpu")).capacity):
        pytest.skip("needs a buffer of over 8 GiB")
    buffer, offsets = torch.empty(size, dtype=torch.float16, device=mps), iter(range(1, 16))

    def place(values):
        start = 2**32 + next(offsets) * 2**20 + 1
        return buffer[start : start + values.numel()].view(values.shape).copy_(values)

    return place


@pytest.fixture
def unchecked_mac(mps, monkeypatch, tmp_path):
    """The simulated device with every stand-in, no verdict, and an empty cache folder."""
    if not simulated_mps.is_loaded():
        pytest.skip("plants faults in the simulated device")
    monkeypatch.setenv("TORCH_TILED_CACHE_DIR", str(tmp_path / "cache"))
    with native_routes.stand_ins():
        yield mps
        monkeypatch.undo()  # Or it would put back a stand-in that the test has replaced.
