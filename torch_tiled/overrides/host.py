"""The last resort: runs a call on the CPU, and brings its results back."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torch_tiled import settings
from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.common import history
from torch_tiled.common.tensors import map_tensors, tensors_in
from torch_tiled.common.units import format_bytes
from torch_tiled.errors import ResultTooLargeError
from torch_tiled.overrides import formulas
from torch_tiled.overrides.rules.moves import copy
from torch_tiled.table import Row
from torch_tiled.tiling import host, layout, limits_for
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.context import flagged

_warned: set[str] = set()


def run(call: Call, row: Row, obstacle: str) -> Any:
    problem = f"{call.label} is unsafe on {call.device.type} and cannot be tiled: {obstacle}"
    if settings.current().fallback == "error":
        raise RuntimeError(
            f"torch_tiled: {problem}. Use a smaller input, raise memory_budget, or let it run on "
            'the CPU with torch_tiled.config(fallback="host").'
        )
    _require_memory(call, row, problem)

    moved = {name: map_tensors(_to_host, value) for name, value in call.arguments.items()}
    if "device" in moved:
        moved["device"] = torch.device("cpu")
    if "generator" in moved:  # Seeded from the device's, so that the draw can be repeated.
        seed = torch.randint(2**24, (), generator=call["generator"], device=call.device)
        moved["generator"] = torch.Generator().manual_seed(int(seed))
    with flagged("inside_op"):  # The CPU may be patched too.
        results = _in_any_precision(call, moved)
    if call.label not in _warned:  # Only now, since the call may have been malformed.
        _warned.add(call.label)
        line = history.users_line()
        message = f"torch_tiled: {problem}. The call at {line} runs on the CPU, which is slower."
        warnings.warn_explicit(message, RuntimeWarning, *line)
    for name in call.signature.written:
        for target, values in zip(*map(tensors_in, (call[name], moved[name])), strict=True):
            if target.shape != values.shape:
                strides = torch.empty_like(values, device="meta").stride()
                target.resize_(values.shape).as_strided_(values.shape, strides)
            if target is not values:
                copy(target, values)
    if names := call.signature.destinations:
        return call[names[0]] if len(names) == 1 else tuple(call[name] for name in names)
    return map_tensors(
        lambda t: t.to(call.device, memory_format=call.memory_format(t.dim())), results
    )


def _to_host(tensor: Tensor) -> Tensor:
    """A strided matrix stays strided, since the gradients of linear algebra ask whether it was."""
    if tensor.is_cpu or tensor.dim() < 2 or layout.is_dense(tensor):
        return tensor.cpu()
    return tensor.new_empty(tensor.mT.shape, device="cpu").mT.copy_(tensor)


def _in_any_precision(call: Call, moved: dict[str, Any]) -> Any:
    """The CPU lacks some kernels for half types."""
    try:
        return call.stock(**moved)
    except NotImplementedError:
        narrow = {t.dtype for t in tensors_in([*moved.values()])}
        narrowed = {accumulation_dtype(d): d for d in narrow if accumulation_dtype(d) != d}
        if not narrowed:
            raise
    for name, value in moved.items():
        moved[name] = map_tensors(lambda tensor: tensor.to(accumulation_dtype(tensor.dtype)), value)
    return map_tensors(lambda t: t.to(narrowed.get(t.dtype, t.dtype)), call.stock(**moved))


def _require_memory(call: Call, row: Row, problem: str) -> None:
    """The system would let the allocation pass, and kill the process when it is written."""
    arguments, limits = call.signature.for_formulas(call.arguments), limits_for(call.device)
    tensors = tensors_in(arguments["operands"])
    result = formulas.for_python(f"({row.result}) * ({row.itemsize})")(arguments, limits)
    # The results exist twice, since an Apple GPU shares the host's memory.
    needed = sum(tensor.nbytes for tensor in tensors if not tensor.is_cpu) + 2 * result
    if needed > (free := host.free_bytes()):
        raise ResultTooLargeError(
            f"torch_tiled: {problem}. On the CPU it would need {format_bytes(needed)}, but only "
            f"{format_bytes(free)} is free. Use a smaller input, or free some memory."
        )
