"""Allocates results, and refuses one that cannot fit before the system would kill the process.

On a GPU the allocator decides: on MPS its ceiling lies above the working set, and users move it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tiled.common import native, tape
from torch_tiled.common.units import format_bytes
from torch_tiled.errors import ResultTooLargeError, is_too_big
from torch_tiled.tiling import devices
from torch_tiled.tiling.context import state

_WORTH_ASKING_BYTES = 64 * 2**20  # Asking the system for its free memory takes a while.
_REPLAYED_UNCHECKED_BYTES = 2**16  # A tape keeps only the `torch.empty` of such a result.

_WAYS_OUT = (
    "Pass out= on the host or in a mapped file (torch.from_file), stream the result with "
    "iter_bmm or iter_cdist, or never build it: see torch_tiled.knn and torch_tiled.attention."
)


def allocate(op: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialized result."""
    is_small = math.prod(shape) * dtype.itemsize <= _REPLAYED_UNCHECKED_BYTES
    return (_allocate if is_small else _allocate_as_a_step)(op, shape, dtype, device)


def _allocate(op: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if state.dry_run_device is not None:
        return torch.empty(shape, dtype=dtype, device="meta")
    _check_limits(op, shape, dtype, device)
    if state.ledger is not None:
        state.ledger.require(op, device, math.prod(shape) * dtype.itemsize)
    result = _empty(op, shape, dtype, device)
    if state.ledger is not None:
        state.ledger.enter(result, device)
    native.advise_huge_pages(result)
    return result


_allocate_as_a_step = tape.step(_allocate)


def require_room(op: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    if state.dry_run_device is None:  # Or this machine need not have the device.
        _check_limits(op, shape, dtype, device)
        if device.type != "cpu" and math.prod(shape) * dtype.itemsize >= _WORTH_ASKING_BYTES:
            _empty(op, shape, dtype, device)  # Torch's cache keeps the memory for the caller.


def _empty(op: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        if not is_too_big(error):
            raise
        raise _too_large(op, shape, dtype, f"{device.type} refused it ({error})") from error


def _check_limits(op: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    needed, facts = math.prod(shape) * dtype.itemsize, devices.facts_for(device)
    must_ask = device.type == "cpu" and needed >= _WORTH_ASKING_BYTES
    if needed < facts.max_buffer_bytes and not (must_ask and needed > devices.free_bytes(device)):
        return
    name = f"{device.type} ({facts.name})" if facts.name else device.type
    free, capacity = map(format_bytes, (devices.free_bytes(device), facts.capacity))
    room = f"{name} has {free} free of {capacity}"
    if device.type == "mps":
        room += f", and one buffer holds under {format_bytes(facts.max_buffer_bytes)}"
    raise _too_large(op, shape, dtype, room)


def _too_large(op: str, shape: Sequence[int], dtype: torch.dtype, why: str) -> ResultTooLargeError:
    size = format_bytes(math.prod(shape) * dtype.itemsize)
    return ResultTooLargeError(
        f"{op}: a {dtype} result of shape {list(shape)} needs {size}, but {why}. {_WAYS_OUT}"
    )
