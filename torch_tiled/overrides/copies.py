"""cat, zero_, and clone, which `contiguous` and `reshape` reach.

`copy_` itself is left alone: a Python kernel would hold the GIL while `.cpu()` waits for the GPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tiled.backends.portable import copies as portable
from torch_tiled.ops import checks
from torch_tiled.overrides import results
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import layout, limits_for, run

_TORCH_SPLITS_FILLS = torch.__version__ >= "2.12"
_KEEP_CONTIGUOUS = (None, torch.preserve_format, torch.contiguous_format)


def _clone_is_safe(tensor: Tensor, memory_format: torch.memory_format | None = None) -> bool:
    if memory_format in _KEEP_CONTIGUOUS and tensor.is_contiguous() and not tensor.is_conj():
        return True  # A plain copy of bytes, at any size.
    return limits_for(tensor.device).admits(tensor)


@override("clone", "clone", is_safe=_clone_is_safe, devices=["mps"])
def clone(
    tensor: Tensor, memory_format: torch.memory_format | None = None, op: str = "clone"
) -> Tensor:
    form = memory_format or torch.preserve_format
    model = torch.empty_like(layout.on_meta(tensor), memory_format=form)
    result = results.laid_out_as(op, model, tensor.device)
    run(op, portable.copy(tensor, result))
    return result


def packed(op: str, tensor: Tensor) -> Tensor:
    """`tensor.contiguous()`, for a replacement, in which the patch stands aside."""
    return tensor if tensor.is_contiguous() else clone(tensor, torch.contiguous_format, op)


def _zero_is_safe(tensor: Tensor) -> bool:
    """Before 2.12 a large fill can fail silently (pytorch#161265)."""
    limits = limits_for(tensor.device)
    return limits.admits(tensor) and limits.holds(tensor.numel(), tensor.itemsize)


@override("zero", "zero_", is_safe=_zero_is_safe, devices=[] if _TORCH_SPLITS_FILLS else ["mps"])
def zero(tensor: Tensor, op: str = "zero") -> Tensor:
    run(op, portable.zero(tensor))
    return tensor


def _cat_is_safe(tensors: Sequence[Tensor], dim: int = 0, out: Tensor | None = None) -> bool:
    """Past 2**31 elements torch 2.13 writes out of bounds (pytorch#189960)."""
    limits = limits_for(tensors[0].device)
    return (
        limits.holds(sum([tensor.numel() for tensor in tensors]), tensors[0].itemsize)
        and all(map(limits.admits, tensors))
        and (out is None or limits.admits(out))
    )


@override("cat", "cat", "cat.out", is_safe=_cat_is_safe, devices=["mps"])
def _cat(tensors: Sequence[Tensor], dim: int = 0, out: Tensor | None = None) -> Tensor:
    parts = {f"tensor {index}": each for index, each in enumerate(tensors) if each.numel()}
    checks.same_device("cat", **parts)
    model = torch.cat([layout.on_meta(tensor) for tensor in tensors], dim)
    if out is None:
        out = results.laid_out_as("cat", model, tensors[0].device)
    else:
        dtype = out.dtype if torch.can_cast(model.dtype, out.dtype) else model.dtype
        results.out_or_new("cat", out, model.shape, dtype, tensors)
    start = 0
    for part in parts.values():
        run("cat", portable.copy(part, out.narrow(dim, start, part.shape[dim])))
        start += part.shape[dim]
    return out
