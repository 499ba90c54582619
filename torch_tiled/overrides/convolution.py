"""Every convolution, plain or transposed, and its backward."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_tiled.backends.portable import convolution as portable
from torch_tiled.backends.portable.convolution import Geometry
from torch_tiled.ops import checks
from torch_tiled.ops.sums import sum_to
from torch_tiled.overrides import results
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import limits_for, run

_OP = "convolution"


def _geometry(weight: Tensor, arguments: Sequence[Any]) -> Geometry:
    """A list of one number stands for that number in each dimension."""
    rank = weight.dim() - 2
    expanded: list[Any] = [
        each * rank if isinstance(each, list) and len(each) == 1 else each for each in arguments
    ]
    return Geometry(*expanded)


def _is_safe(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> bool:
    limits = limits_for(input.device)
    shape = _geometry(weight, geometry).result_shape(input, weight)
    fits = limits.admits(input) and limits.holds(math.prod(shape), input.itemsize)
    return min(shape) <= 0 or (fits and limits.admits(weight))


def _backward_is_safe(grad: Tensor, input: Tensor, weight: Tensor, *others: Any) -> bool:
    limits = limits_for(input.device)
    fits = limits.holds(input.numel(), input.itemsize)
    return not grad.numel() or (fits and all(map(limits.admits, (grad, input, weight))))


def _check(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
    tensors = {"input": input, "weight": weight} | ({} if bias is None else {"bias": bias})
    checks.same_device(_OP, **tensors)
    checks.same_dtype(_OP, **tensors)
    groups, made = geometry.groups, geometry.result_shape(input, weight)[1]
    taken = len(weight) if geometry.transposed else weight.shape[1] * groups
    if groups < 1 or len(weight) % groups or input.shape[1] != taken:
        raise RuntimeError(
            f"{_OP}: an input of shape {list(input.shape)} does not match a weight of shape "
            f"{list(weight.shape)} in {groups} groups."
        )
    if bias is not None and bias.shape != (made,):
        raise RuntimeError(f"{_OP}: the bias must have shape [{made}], but has {list(bias.shape)}.")
    if min(*geometry.stride, *geometry.dilation) < 1 or min(geometry.padding) < 0:
        raise RuntimeError(
            f"{_OP}: stride and dilation must be positive and padding not negative, but got "
            f"{geometry.stride}, {geometry.dilation} and {geometry.padding}."
        )


@override(_OP, "convolution", is_safe=_is_safe, devices=["mps"])
def _convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    geometry = _geometry(weight, arguments)
    _check(input, weight, bias, geometry)
    out = results.in_format_of(_OP, input, geometry.result_shape(input, weight), weight)
    for job in portable.convolve(input, weight, bias, geometry, out):
        run(_OP, job)
    return out


@override(_OP, "convolution_backward", is_safe=_backward_is_safe, devices=["mps"])
def _convolution_backward(
    grad: Tensor, input: Tensor, weight: Tensor, bias_shape: Any, *arguments: Any
) -> tuple[Tensor | None, ...]:
    op, geometry, wanted = "convolution_backward", _geometry(weight, arguments[:-1]), arguments[-1]
    grad_input = grad_weight = grad_bias = None
    if wanted[0]:
        grad_input = results.in_format_of(op, input, input.shape, weight)
        back = geometry.reversed(input, weight, grad)
        for job in portable.convolve(grad, weight, None, back, grad_input):
            run(op, job)
    if wanted[1]:
        grad_weight = results.in_format_of(op, weight, weight.shape, input)
        for job in portable.weight_gradient(input, grad, geometry, grad_weight):
            run(op, job)
    if wanted[2]:
        channels = [grad.shape[1], *[1] * (grad.dim() - 2)]
        grad_bias = sum_to(op, grad, channels, 1, grad.dtype).view(-1)
    return grad_input, grad_weight, grad_bias
