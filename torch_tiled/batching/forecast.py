"""How much an aten op will allocate, learnt by running it on meta tensors."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.portable.topk import sorting_bytes
from torch_tiled.common.tensors import tensors_in
from torch_tiled.internals import OpOverload
from torch_tiled.tiling.call import Call, signature_of

_MOST_REMEMBERED = 8192
_PLAIN_TYPES = frozenset([int, float, bool, type(None)])
_GENERATOR = torch.Generator
_CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class Forecast:
    device: torch.device
    peak_bytes: int  # The results, and the temporaries that are known.
    has_new_results: bool


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def device_for(tensors: Iterable[Tensor]) -> torch.device:
    """Where an op on these runs. Scalars and indices on the host may come along to a GPU."""
    for tensor in tensors:
        if not tensor.is_cpu:
            return tensor.device
    return _CPU


def storages_of(tensors: Iterable[Tensor]) -> dict[int, int]:
    """The size of each storage, by its identity. A `Deferred` is not built for that."""
    storages = [Tensor.untyped_storage(tensor) for tensor in tensors if is_dense(tensor)]
    return {internals.storage_id(storage): storage.nbytes() for storage in storages}


_remembered: dict[Hashable, Forecast | None] = {}


def forecast(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], is_pointwise: bool
) -> Forecast | None:
    """None if only running the op would tell."""
    parts: list[Any] = [id(op)]
    try:
        _describe((*args, *kwargs, *kwargs.values()) if kwargs else args, is_pointwise, parts)
        return _remembered[tuple(parts)]
    except KeyError:
        pass
    except (RuntimeError, TypeError):  # A nested tensor has no shape, and a symbol no hash.
        return None
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    call = Call(op, signature_of(op).bind(args, kwargs), op.name())
    answer = _remembered[tuple(parts)] = _dry_run(call, args)
    return answer


def _describe(values: Iterable[Any], is_pointwise: bool, parts: list[Any]) -> None:
    """Adds to `parts` all that the size of a result can depend on. It runs for every op."""
    for value in values:
        kind = type(value)
        if kind is list:
            parts.append(len(value))
            _describe(value, is_pointwise, parts)
        elif kind not in _PLAIN_TYPES and isinstance(value, Tensor):
            parts += value.shape, value.dtype, value.is_cpu or value.device, value.layout
        elif kind is _GENERATOR or (is_pointwise and kind in _PLAIN_TYPES):
            parts.append(kind)  # A learning rate changes at each step, and sizes nothing.
        else:
            parts += value, kind


def _dry_run(call: Call, args: tuple[Any, ...]) -> Forecast | None:
    device = call.get("device") or device_for(call.tensors)
    if device.type not in ("cpu", "mps", "cuda") or not all(map(is_dense, call.tensors)):
        return None
    with internals.without_dispatch_modes():
        try:
            dry = call.without_data()
            before, after = storages_of(dry.tensors), storages_of(tensors_in(dry.stock()))
        except Exception:  # Its size depends on the data, or the real call will fail too.
            return None
    results = sum(size - before.get(key, 0) for key, size in after.items())
    estimate = _TEMPORARIES.get((internals.schema_of(call.op).name, device.type))
    temporaries = estimate(*args) if estimate else 0
    return Forecast(device, results + temporaries, results > 0)


def _pairs(first: Tensor, second: Tensor) -> int:
    """Of a row of one and a row of the other. Grouped heads need not broadcast."""
    batch = max(math.prod(first.shape[:-2]), math.prod(second.shape[:-2]))
    return batch * first.shape[-2] * second.shape[-2]


def _differences(x1: Tensor, x2: Tensor, *others: Any) -> int:
    return _pairs(x1, x2) * x1.shape[-1] * x1.itemsize


def _scores(query: Tensor, key: Tensor, *others: Any) -> int:
    return 2 * _pairs(query, key) * torch.float32.itemsize  # Before the softmax, and after.


def _sorted_copies(tensor: Tensor, *others: Any) -> int:
    return sorting_bytes(tensor.dtype) * tensor.numel()


# What stock kernels allocate beside their results, in bytes, from their positional arguments.
_TEMPORARIES: dict[tuple[str, str], Callable[..., int]] = {
    ("aten::_cdist_forward", "mps"): _differences,
    ("aten::_cdist_backward", "mps"): lambda grad, *others: _differences(*others),
    ("aten::_cdist_backward", "cuda"): lambda grad, *others: _differences(*others),
    ("aten::_scaled_dot_product_attention_math_for_mps", "mps"): _scores,
    ("aten::sort", "mps"): _sorted_copies,
    ("aten::topk", "mps"): _sorted_copies,
}
