"""The product with a packed NF4 weight, which is frozen: gradients reach the input and the bias."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.cpu import nf4 as cpu
from torch_tiled.backends.gpu import nf4 as gpu
from torch_tiled.backends.portable import nf4 as portable
from torch_tiled.backends.routes import Routes
from torch_tiled.backends.shared.nf4 import Product
from torch_tiled.backends.shared.nf4_layout import Packed
from torch_tiled.ops import checks
from torch_tiled.ops.nf4 import PACKED_SCHEMA
from torch_tiled.ops.primitive import Operator, Primitive, Result, backward_name, samples_first
from torch_tiled.ops.repeats import replayed
from torch_tiled.ops.sums import autocast, sum_to
from torch_tiled.tiling import device_of, layout

_MULTIPLY = Routes(portable=portable.CODEC.multiply, cpu=cpu.multiply, gpu=gpu.multiply)


def _as_rows(x: Tensor, out: Tensor) -> Sequence[Tensor]:
    """Views with at least one dimension of rows, and as few as the strides allow."""
    if x.is_contiguous():
        return x.view(-1, x.shape[-1]), out.view(-1, out.shape[-1])
    return layout.coalesce([x[None], out[None]], stop=x.dim())


class _Nf4Linear(Primitive):
    """`x @ weight.T + bias`, or `x @ weight` if `is_reversed`. The result has `width` columns."""

    schema = (
        f"(str op, Tensor x, Tensor? bias, SymInt width, bool is_reversed, {PACKED_SCHEMA})"
        " -> Tensor"
    )
    saved, saved_shapes = ("codes", "scales", "group_scales", "offset"), ("x",)

    def result(self, op: str, x: Tensor, bias: Tensor | None, width: int, *others: Any) -> Result:
        return Result([*x.shape[:-1], width], x.dtype)

    def compute(self, op: str, x: Tensor, bias: Tensor | None, *others: Any, out: Tensor) -> None:
        _, is_reversed, *weight = others
        if x.numel() and out.numel():
            x, out = _as_rows(x, out)
            _MULTIPLY.run(op, device_of(x), Product(x, Packed(*weight), bias, out, is_reversed))
        elif bias is None:
            out.zero_()
        else:
            out.copy_(bias)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        op, weight = backward_name(ctx.op), (*ctx.saved_tensors, ctx.block_size, ctx.first)
        grad_x = grad_bias = None
        if ctx.needs_input_grad[1]:
            grad_x = multiply(op, grad, None, ctx.x.shape[-1], not ctx.is_reversed, *weight)
        if ctx.needs_input_grad[2]:
            grad_bias = sum_to(op, grad, [ctx.width], 1, grad.dtype)
        return None, grad_x, grad_bias, *[None] * (2 + len(weight))

    def jvp(self, ctx: Any, _: None, dx: Tensor, d_bias: Tensor | None, *others: Any) -> Tensor:
        weight = *ctx.saved_tensors, ctx.block_size, ctx.first
        return multiply(ctx.op, dx, d_bias, ctx.width, ctx.is_reversed, *weight)

    def vmap(self, info: Any, in_dims: Sequence[Any], op: str, *arguments: Any) -> Any:
        x, bias, *others = arguments
        x_dim, bias_dim, *other_dims = in_dims[1:]
        if any(dim is not None for dim in other_dims):
            raise NotImplementedError(
                f"{op}: vmap cannot map over an NF4 weight. Map over weight.dequantize()."
            )
        x = samples_first(x, x_dim, x.dim() - (x_dim is not None))
        if bias_dim is None:
            return multiply(op, x, bias, *others), 0
        return multiply(op, x, None, *others) + samples_first(bias, bias_dim, x.dim() - 1), 0


multiply = Operator(_Nf4Linear)


@replayed
def linear(
    op: str,
    input: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    codes: Tensor,
    *others: Any,
) -> Tensor:
    """As `F.linear`, for a weight of this shape and dtype, given as the fields of `Packed`."""
    tensors = {"input": input} if bias is None else {"input": input, "bias": bias}
    checks.dense_tensors(op, **tensors)
    if len(shape) != 2 or input.shape[-1:] != shape[1:]:
        raise RuntimeError(
            f"{op}: input of shape {list(input.shape)} and weight of shape {list(shape)} cannot "
            "be multiplied. The weight must be 2-D, with rows as long as the input's."
        )
    if bias is not None and bias.shape != shape[:1]:
        checks.expands_to(op, "bias", bias, shape[:1])
        bias = bias.expand(shape[:1])
    checks.same_device(op, weight=codes, **tensors)
    if not input.is_meta and torch.is_autocast_enabled(kind := input.device.type):
        dtype = torch.get_autocast_dtype(kind)
        input, bias = autocast(input), None if bias is None else autocast(bias)
    if input.dtype != dtype or (bias is not None and bias.dtype != dtype):
        checks.same_dtype(op, weight=codes.new_empty(0, dtype=dtype), **tensors)
    return multiply(op, input, bias, shape[0], False, codes, *others)
