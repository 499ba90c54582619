"""The kernels behind F.interpolate, forward and backward."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.portable.upsampling import by_planes
from torch_tiled.overrides import results
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import limits_for, run

_KERNELS = (
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "upsample_bicubic2d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
)


def _is_safe(input: Tensor, size: Sequence[int], *options: Any) -> bool:
    limits, count = limits_for(input.device), math.prod([*input.shape[:2], *size])
    is_malformed = input.dim() != len(size) + 2 or min(count, input.numel(), *size) <= 0
    return is_malformed or (limits.admits(input) and limits.holds(count, input.itemsize))


def _backward_is_safe(grad: Tensor, size: Any, input_shape: Sequence[int], *options: Any) -> bool:
    return _is_safe(grad, input_shape[2:])


def _resampled(
    op: str, resample: Callable[[Tensor], Tensor], input: Tensor, size: Sequence[int]
) -> Tensor:
    out = results.in_format_of(op, input, [*input.shape[:2], *size])
    run(op, by_planes(resample, input, out))
    return out


def _override_kernel(name: str) -> None:
    @override("upsample", name, is_safe=_is_safe, devices=["mps"])
    def forward(input: Tensor, size: list[int], *options: Any) -> Tensor:
        stock = getattr(torch.ops.aten, name).default
        return _resampled("upsample", lambda part: stock(part, size, *options), input, size)

    @override("upsample", f"{name}_backward", is_safe=_backward_is_safe, devices=["mps"])
    def backward(grad: Tensor, size: list[int], input_shape: list[int], *options: Any) -> Tensor:
        stock, input_size = getattr(torch.ops.aten, f"{name}_backward").default, input_shape[2:]

        def resample(part: Tensor) -> Tensor:
            return stock(part, size, [*part.shape[:2], *input_size], *options)

        return _resampled("upsample_backward", resample, grad, input_size)


for _name in _KERNELS:
    _override_kernel(_name)
