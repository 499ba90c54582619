"""The steps of hand-written attention that are unsafe on MPS: masked_fill, where and dropout.

In every torch from 2.10 to 2.14, masked_fill refuses over 2**32 elements and where is a graph.
Arithmetic needs no override, since torch cuts it into 32-bit pieces itself.
"""

from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.portable import masking as portable
from torch_tiled.ops import checks, destination
from torch_tiled.overrides import results
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import allocate, layout, limits_for, run

_MPS = torch.device("mps", 0)


def _fill_is_safe(tensor: Tensor, mask: Tensor, value: Any) -> bool:
    limits = limits_for(_MPS)
    return (limits.admits(tensor) and limits.admits(mask)) or mask.dtype != torch.bool


@override(
    "masked_fill",
    "masked_fill_.Scalar",
    "masked_fill_.Tensor",
    is_safe=_fill_is_safe,
    devices=["mps"],
)
def _masked_fill(tensor: Tensor, mask: Tensor, value: Any) -> Tensor:
    op = "masked_fill"
    checks.same_device(op, input=tensor, mask=mask)
    checks.expands_to(op, "mask", mask, tensor.shape)
    if isinstance(value, Tensor):
        checks.rank(op, 0, value=value)
        value = value.item()
    destination.check_memory(op, tensor, [])
    run(op, portable.masked_fill(tensor, layout.unexpanded(mask), value))
    return tensor


def _where_is_safe(condition: Tensor, first: Tensor, second: Tensor, **out: Tensor) -> bool:
    limits, tensors = limits_for(_MPS), (condition, first, second, *out.values())
    if not all(map(limits.admits, tensors)):
        return condition.dtype != torch.bool
    most = condition.numel() * first.numel() * second.numel()
    return most <= limits.safe_count or limits.holds(
        _broadcast(condition, first, second).numel(), max(first.itemsize, second.itemsize)
    )


def _broadcast(*tensors: Tensor) -> torch.Size:
    return torch.broadcast_tensors(*tensors)[0].shape


@override("where", "where.self", "where.self_out", is_safe=_where_is_safe, devices=["mps"])
def _where(condition: Tensor, first: Tensor, second: Tensor, out: Tensor | None = None) -> Tensor:
    op, named = "where", {"condition": condition, "input": first, "other": second}
    checks.same_device(op, **{name: each for name, each in named.items() if each.dim()})
    shape, dtype = _broadcast(condition, first, second), torch.result_type(first, second)
    if out is None:
        model = layout.on_meta(first).where(layout.on_meta(condition), layout.on_meta(second))
        out = results.laid_out_as(op, model, _MPS)
    else:
        destination.prepare(op, out, shape, dtype, [*named.values()])
        others = [each for each in named.values() if not layout.is_same_view(each, out)]
        destination.check_memory(op, out, others)
    condition, first, second = map(layout.unexpanded, named.values())
    run(op, portable.where(condition, first, second, out))
    return out


_BERNOULLI_IS_A_GRAPH = torch.__version__ < "2.13.0.dev"


def _bernoulli_is_safe(tensor: Tensor, p: float = 0.5, generator: Any = None) -> bool:
    limits = limits_for(_MPS)
    return limits.admits(tensor) and limits.holds(tensor.numel(), 4)  # It draws in float32.


@override(
    "bernoulli",
    "bernoulli_.float",
    is_safe=_bernoulli_is_safe,
    devices=["mps"] if _BERNOULLI_IS_A_GRAPH else [],
)
def bernoulli(tensor: Tensor, p: float = 0.5, generator: Any = None) -> Tensor:
    destination.check_memory("bernoulli", tensor, [])
    run("bernoulli", portable.bernoulli(tensor, p, generator))
    return tensor


# Later versions have dropout kernels of their own, which count elements in 32 bits.
_DROPOUT_DEVICES = ["mps"] if torch.__version__ >= "2.15.0.dev" else []


def _dropout_is_safe(tensor: Tensor, *others: Any) -> bool:
    return limits_for(_MPS).admits(tensor)


@override("dropout", "native_dropout", is_safe=_dropout_is_safe, devices=_DROPOUT_DEVICES)
def dropout(tensor: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    share = 1.0 if train is False else 1 - p
    kept = bernoulli(allocate("dropout", tensor.shape, torch.bool, tensor.device), share)
    return _masked_and_scaled(tensor, kept, 1 / share if share else 0.0), kept


@override("dropout", "native_dropout_backward", is_safe=_dropout_is_safe, devices=_DROPOUT_DEVICES)
def _masked_and_scaled(tensor: Tensor, kept: Tensor, scale: float) -> Tensor:
    return (tensor * kept).mul_(scale)
