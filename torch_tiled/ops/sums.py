"""Tiled sums and casts: what gradients of broadcast arguments, and autocast, are made of."""

from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.portable import sums as portable
from torch_tiled.ops.primitive import Operator, Primitive, Result, samples_first
from torch_tiled.tiling import run


class _SumTo(Primitive):
    """`(scale * tensor).sum_to_size(shape).to(dtype)`."""

    schema = "(str op, Tensor tensor, SymInt[] shape, Scalar scale, ScalarType dtype) -> Tensor"
    takes_out = True
    saved_shapes = ("tensor",)

    def result(self, op: str, tensor: Tensor, shape: Any, scale: complex, dtype: Any) -> Result:
        return Result(shape, dtype)

    def compute(self, op: str, tensor: Tensor, *others: Any, out: Tensor) -> None:
        _, scale, _ = others
        run(op, portable.sum_to(tensor, out[(None,) * (tensor.dim() - out.dim())], scale))

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = sum_to(ctx.op, grad, grad.shape, ctx.scale.conjugate(), ctx.tensor.dtype)
        return None, grad.expand(ctx.tensor.shape), None, None, None

    def jvp(self, ctx: Any, _: None, tangent: Tensor, *others: None) -> Tensor:
        return sum_to(ctx.op, tangent, ctx.shape, ctx.scale, ctx.dtype)

    def vmap(self, info: Any, in_dims: Any, op: str, tensor: Tensor, shape: Any, *rest: Any) -> Any:
        ndim = tensor.dim() - 1
        padded = [info.batch_size, *[1] * (ndim - len(shape)), *shape]
        total = sum_to(op, samples_first(tensor, in_dims[1], ndim), padded, *rest)
        return total.view(info.batch_size, *shape), 0


sum_to = Operator(_SumTo)


def write_zeros(op: str, out: Tensor, like: Tensor) -> None:
    """`out.zero_()` for a tensor of any size, as a job on the device of `like`."""
    if out.numel():
        run(op, portable.sum_to(like.new_zeros(()).expand(out.shape), out, 1))


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, for a tensor of any size."""
    if tensor.dtype == dtype:
        return tensor
    if tensor.is_mps:
        return sum_to("cast", tensor, tensor.shape, 1, dtype)
    return tensor.to(dtype)


def autocast(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor as autocast, if it is on, hands it to an op: in `dtype`, or else in its own."""
    kind = tensor.device.type
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and kind != "meta"
    if not is_eligible or not torch.is_autocast_enabled(kind):
        return tensor
    return cast(tensor, dtype or torch.get_autocast_dtype(kind))
