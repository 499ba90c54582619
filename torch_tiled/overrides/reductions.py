"""max, min, their relatives, and vector norms. Sums are in sums.py."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.portable import reductions as portable
from torch_tiled.ops import checks
from torch_tiled.overrides.copies import packed
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import allocate, limits_for, run

Dims = Sequence[int] | None


def _is_safe(tensor: Tensor, *args: object, **kwargs: object) -> bool:
    return limits_for(tensor.device).admits(tensor) or not tensor.numel()


def _allocate(op: str, tensor: Tensor, dims: list[int], dtype: torch.dtype) -> Tensor:
    shape = [1 if dim in dims else size for dim, size in enumerate(tensor.shape)]
    return allocate(op, shape, dtype, tensor.device)


def _shaped(result: Tensor, tensor: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return result if keepdim and tensor.dim() else result.squeeze(dims)


def _override_extremes(op: str, reduce: portable.Reduce) -> None:
    @override(op, op, f"a{op}", is_safe=_is_safe, devices=["mps"])
    def extreme(tensor: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        source = torch.atleast_1d(tensor)
        dims = checks.reduced_dimensions(op, dims, source)
        out = _allocate(op, source, dims, tensor.dtype)
        run(op, portable.fold(source, dims, tensor.dtype, reduce, reduce, out))
        return _shaped(out, tensor, dims, keepdim)

    @override(op, f"{op}.dim", is_safe=_is_safe, devices=["mps"])
    def with_indices(tensor: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
        source, dim = torch.atleast_1d(tensor), checks.dimension(op, dim, tensor)
        results = [_allocate(op, source, [dim], dtype) for dtype in (tensor.dtype, torch.int64)]
        run(op, portable.locate(source, dim, op == "max", *results))
        return tuple(_shaped(result, tensor, [dim], keepdim) for result in results)

    @override(op, f"arg{op}", is_safe=_is_safe, devices=["mps"])
    def indices(tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        if dim is not None:
            return with_indices(tensor, dim, keepdim)[1]
        index = with_indices(packed(op, tensor).view(-1), 0)[1]
        return index.view([1] * tensor.dim()) if keepdim else index


_override_extremes("max", functools.partial(torch.amax, keepdim=True))
_override_extremes("min", functools.partial(torch.amin, keepdim=True))


_NORMS = "linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype"


@override("norm", *_NORMS, is_safe=_is_safe, devices=["mps"])
def _vector_norm(
    tensor: Tensor,
    order: float | None = None,
    dims: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    source, dtype = torch.atleast_1d(tensor), dtype or tensor.dtype
    if not all(each.is_floating_point or each.is_complex for each in (tensor.dtype, dtype)):
        raise RuntimeError(
            f"norm: expected a floating point or complex tensor, not {tensor.dtype}."
        )
    order, dims = 2 if order is None else order, checks.reduced_dimensions("norm", dims, source)

    def of_order(order: float) -> portable.Reduce:
        return lambda values, dims: torch.linalg.vector_norm(values, order, dims, keepdim=True)

    out, wide = _allocate("norm", source, dims, dtype.to_real()), accumulation_dtype(dtype)
    # Order 0 counts, and counts add up.
    run("norm", portable.fold(source, dims, wide, of_order(order), of_order(order or 1), out))
    return _shaped(out, tensor, dims, keepdim)
