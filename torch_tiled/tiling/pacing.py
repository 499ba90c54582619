"""Decides when the host waits for a GPU: by what was queued since the last wait, across calls.

A long queue would outlive Ctrl-C, and MPS frees a graph's scratch only at a wait.
"""

import torch

from torch_tiled.common import tape
from torch_tiled.tiling import devices
from torch_tiled.tiling.limits import Limits
from torch_tiled.tiling.planner import tile_work

# Work and scratch, each as a share of what may be queued. A race between threads loses a little.
_queued: dict[tuple[str, int], tuple[float, float]] = {}


@tape.step
def add_to_queue(device: torch.device, limits: Limits, work: int, scratch_bytes: int) -> None:
    """Notes a tile that a GPU was given, and waits if the queue is now full."""
    work_share, scratch_share = _queued.get(key := _key(device), (0.0, 0.0))
    work_share += work / tile_work(device)
    if key[0] == "mps":
        scratch_share += scratch_bytes / limits.budget
    if work_share >= 1 or scratch_share >= 1:
        wait(device, may_lag=True)
    else:
        _queued[key] = work_share, scratch_share


def wait(device: torch.device, *, may_lag: bool = False) -> None:
    devices.synchronize(device, may_lag=may_lag)
    forget_queue(device)


def forget_queue(device: torch.device) -> None:
    """For a caller that has waited in some other way, as by reading a value."""
    _queued.pop(_key(device), None)


def _key(device: torch.device) -> tuple[str, int]:
    return device.type, device.index or 0
