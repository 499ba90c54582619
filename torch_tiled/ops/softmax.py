"""Softmax along any dimension of a tensor of any size, and log-softmax for the patch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.portable import softmax as portable
from torch_tiled.ops import checks
from torch_tiled.ops.primitive import Operator, Primitive, Result, as_batch
from torch_tiled.ops.repeats import replayed
from torch_tiled.ops.sums import cast, sum_to
from torch_tiled.tiling import run
from torch_tiled.tiling.context import state

_AUTOCAST_TO_FLOAT32 = ("mps", "cuda")


class _AlongDim(Primitive):
    """Its arguments are tensors of one shape, then `dim` and the result's dtype."""

    takes_out = True
    is_log = False

    def result(self, op: str, *arguments: Any) -> Result:
        return Result(arguments[-3].shape, arguments[-1])

    def vmap(self, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        op, *tensors, dim, dtype = as_batch(info, in_dims, arguments)
        rows = [each if each.dim() > 1 else each[:, None] for each in tensors]  # Of scalars.
        return self.call(op, *rows, dim + 1, dtype).view(tensors[0].shape), 0


class _Normalize(_AlongDim):
    schema = "(str op, Tensor values, int dim, ScalarType dtype) -> Tensor"
    in_place_argument = 0

    def compute(self, op: str, values: Tensor, dim: int, _: torch.dtype, out: Tensor) -> None:
        run(op, portable.normalize(values, out, dim, self.is_log))


class _Gradient(_AlongDim):
    schema = "(str op, Tensor grad, Tensor result, int dim, ScalarType dtype) -> Tensor"

    def compute(self, op: str, grad: Tensor, result: Tensor, *rest: Any, out: Tensor) -> None:
        run(op, portable.differentiate(grad, result, out, rest[0], self.is_log))


class _LogSoftmax(_Normalize):
    is_log = True


class _LogSoftmaxGradient(_Gradient):
    is_log = True


class _Softmax(_Normalize):
    saved, saved_shapes = (0,), ("values",)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (result,) = ctx.saved_tensors
        return None, _gradient(grad, result, ctx.dim, ctx.values.dtype), None, None

    def jvp(self, ctx: Any, _: None, tangent: Tensor, *others: None) -> Tensor:
        (result,) = ctx.saved_tensors
        return _gradient(tangent, result, ctx.dim, result.dtype)  # The Jacobian is symmetric.


class _SoftmaxGradient(_Gradient):
    """`result * (grad - (grad * result).sum(dim))`."""

    saved = "grad", "result"

    def backward(self, ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        grad, result = ctx.saved_tensors
        of_result = outer * (grad - _dot(ctx, grad, result)) - grad * _dot(ctx, outer, result)
        of_grad = _gradient(outer, result, ctx.dim, grad.dtype)
        return None, of_grad, cast(of_result, result.dtype), None, None

    def jvp(self, ctx: Any, _: None, d_grad: Tensor, d_result: Tensor, *others: None) -> Tensor:
        grad, result = ctx.saved_tensors
        moved = d_result * (grad - _dot(ctx, grad, result)) - result * _dot(ctx, grad, d_result)
        return _gradient(d_grad, result, ctx.dim, ctx.dtype) + cast(moved, ctx.dtype)


normalize, differentiate = Operator(_Softmax), Operator(_SoftmaxGradient)
normalize_log, differentiate_log = Operator(_LogSoftmax), Operator(_LogSoftmaxGradient)
_gradient = partial(differentiate, "softmax_backward")


def _dot(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
    products = first * second
    shape = [1 if dim == ctx.dim else n for dim, n in enumerate(products.shape)]
    return sum_to(ctx.op, products, shape, 1, products.dtype)


def check_dtype(op: str, dtype: torch.dtype) -> None:
    if not dtype.is_floating_point or dtype.itemsize == 1:
        raise NotImplementedError(f"{op}: not implemented for {dtype}. Pass dtype=torch.float32.")


@replayed
def softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`torch.softmax` at any size. `out` may be `input`, on another device, or a mapped file."""
    checks.dense_tensors("softmax", input=input)
    dim = checks.dimension("softmax", dim, input)
    if dtype is None:
        kind, dtype = input.device.type, input.dtype
        is_eligible = out is None and input.is_floating_point() and dtype != torch.float64
        if is_eligible and kind in _AUTOCAST_TO_FLOAT32 and torch.is_autocast_enabled(kind):
            dtype = torch.float32
    check_dtype("softmax", dtype)
    return normalize("softmax", input, dim, dtype, out=out)


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """For the patch: its gradient is torch's own formula, which is patched in turn."""
    check_dtype("log_softmax", dtype)
    values, dim = cast(input, dtype), checks.dimension("log_softmax", dim, input)
    if state.inside_op:
        return normalize_log("log_softmax", values, dim, dtype)
    return torch.log_softmax(values, dim)
