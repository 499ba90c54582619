"""sum and mean. Autograd sums the gradient of every broadcast argument, such as a bias."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tiled.ops import checks
from torch_tiled.ops.sums import sum_to
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import limits_for

Dims = Sequence[int] | None


def _is_safe(tensor: Tensor, *args: object, **kwargs: object) -> bool:
    return limits_for(tensor.device).admits(tensor)


def _reduce(op: str, tensor: Tensor, dims: Dims, keepdim: bool, dtype: torch.dtype) -> Tensor:
    summed = checks.reduced_dimensions(op, dims, tensor)
    shape = [1 if dim in summed else size for dim, size in enumerate(tensor.shape)]
    scale = math.prod(shape) / tensor.numel() if op == "mean" and tensor.numel() else 1
    total = sum_to(op, tensor, shape, scale, dtype)
    return total if keepdim else total.squeeze(summed)


@override("sum", "sum.dim_IntList", is_safe=_is_safe)
def _sum(
    tensor: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    is_integral = not (tensor.is_floating_point() or tensor.is_complex())
    dtype = dtype or (torch.int64 if is_integral else tensor.dtype)
    return _reduce("sum", tensor, dims, keepdim, dtype)


@override("mean", "mean.dim", is_safe=_is_safe)
def _mean(
    tensor: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    dtype = dtype or tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"mean: the dtype must be floating point or complex, but got {dtype}.")
    return _reduce("mean", tensor, dims, keepdim, dtype)
