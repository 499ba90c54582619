"""The differentiable primitives of fake quantization. `quant.fake_quantize` chooses among them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.cpu import fake_quant as cpu
from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.gpu import fake_quant as gpu
from torch_tiled.backends.portable import fake_quant as portable
from torch_tiled.backends.routes import Routes
from torch_tiled.backends.shared.fake_quant import Gradients, Grid, Quantized, memory_order
from torch_tiled.ops.primitive import Operator, Primitive, or_zeros
from torch_tiled.ops.quant_grid import check_host_values
from torch_tiled.ops.repeats import replayed
from torch_tiled.tiling import allocate, device_of, inside_op, layout, run

_QUANTIZE = Routes(portable=portable.quantize, cpu=cpu.quantize, gpu=gpu.quantize)
_GRADIENTS = Routes(portable=portable.gradients, cpu=cpu.gradients, gpu=gpu.gradients)
_APPLY_MASK = Routes(portable=portable.apply_mask, cpu=cpu.apply_mask, gpu=gpu.apply_mask)
_DECODE = Routes(portable=portable.decode, cpu=cpu.decode, gpu=gpu.decode)

_GRID = "Tensor scale, Tensor zero_point, int quant_min, int quant_max, int? axis"
_or_zeros = partial(or_zeros, dtype=torch.float32)  # The zero point may be an integer.


def _allocate_like(op: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    """As in torch, a result keeps its input's memory format, such as channels last."""
    order = memory_order(x)
    result = allocate(op, [x.shape[dim] for dim in order], dtype, device_of(x))
    if order == sorted(order):
        return result
    # Detached, since autograd forbids in-place changes to a view that an op returns.
    return result.permute(layout.inverse(order)).detach()


def _fake_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(x.shape, memory_order(x), dtype=dtype, device=x.device)


@replayed
def run_forward(
    op: str,
    x: Tensor,
    grid: Grid,
    *,
    mask: bool = False,
    codes: bool = False,
    enabled: Tensor | None = None,
    fractional: bool = False,
) -> Quantized:
    """The forward pass, without autograd."""
    check_host_values(op, grid)
    wanted = ((x.dtype, True), (torch.bool, mask), (torch.uint8, codes))
    out = Quantized._make(_allocate_like(op, x, dtype) if on else None for dtype, on in wanted)
    _QUANTIZE.run(op, device_of(x), x, grid, out, enabled, fractional)
    return out


def decode(op: str, codes: Tensor, mask: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    """The values that came with these codes and this mask, without autograd."""
    with inside_op():
        out = _allocate_like(op, codes, dtype)
        _DECODE.run(op, device_of(codes), codes, mask, grid, out)
    return out


def _saved(ctx: Any) -> tuple[Tensor, Grid, list[Tensor]]:
    x, scale, zero_point, *more = ctx.saved_tensors
    return x, Grid(scale, zero_point, ctx.quant_min, ctx.quant_max, ctx.axis), more


def _as_gradient_of(tensor: Tensor, grad: Tensor) -> Tensor | None:
    return grad.to(tensor.device, tensor.dtype) if tensor.is_floating_point() else None


def _fake_values(op: str, x: Tensor, *others: Any) -> Tensor:
    return _fake_like(x, x.dtype)


class _FakeQuantize(Primitive):
    """Keeps its input for backward. `factor` scales the gradients of the scale and zero point."""

    schema = f"(str op, Tensor x, {_GRID}, float factor) -> Tensor"
    fake = staticmethod(_fake_values)
    saved = "x", "scale", "zero_point"

    def forward(self, op: str, x: Tensor, *others: Any) -> Tensor:
        return run_forward(op, x, Grid(*others[:-1])).values

    def vmap(self, info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
        op, x, *grid, axis, factor = arguments
        if in_dims[2] is not None or in_dims[3] is not None:
            return super().vmap(info, in_dims, *arguments)
        shifted = None if axis is None else axis + 1
        return quantize(op, x.movedim(in_dims[1], 0), *grid, shifted, factor), 0

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, grid, _ = _saved(ctx)
        by_x, *by_grid = gradients(f"{ctx.op}_backward", x, *grid, ctx.factor, grad)
        return None, by_x, *map(_as_gradient_of, grid[:2], by_grid), None, None, None, None

    def jvp(self, ctx: Any, _op: None, *changes: Tensor | None) -> Tensor:
        x, grid, _ = _saved(ctx)
        return _tangent(ctx.op, x, *grid, ctx.factor, *map(_or_zeros, changes, (x, *grid[:2])))


class _FakeQuantizeGradients(Primitive):
    """Linear in `grad`. With rounding as the identity, its only other derivatives are those that
    tie the scale to the zero point where values are clamped."""

    schema = f"(str op, Tensor x, {_GRID}, float factor, Tensor grad) -> (Tensor, Tensor, Tensor)"
    saved = "x", "scale", "zero_point", 2

    def forward(self, op: str, *arguments: Any) -> tuple[Tensor, ...]:
        x, *fields, factor, grad = arguments
        grid, device = Grid(*fields), device_of(x)
        grid_sum = partial(allocate, op, grid.scale.shape, accumulation_dtype(x.dtype), device)
        out = Gradients(_allocate_like(op, x, x.dtype), grid_sum(), grid_sum())
        _GRADIENTS.run(op, device, grad, x, grid, factor, out)
        return tuple(out)

    def fake(self, op: str, x: Tensor, scale: Tensor, *others: Any) -> tuple[Tensor, ...]:
        sums = x.new_empty(scale.shape, dtype=accumulation_dtype(x.dtype))
        return _fake_like(x, x.dtype), sums, torch.empty_like(sums)

    def backward(self, ctx: Any, *changes: Tensor) -> tuple[Tensor | None, ...]:
        x, grid, (by_zero_point,) = _saved(ctx)
        tie = by_zero_point / grid.scale.to(x.device)
        by_grid = map(_as_gradient_of, grid[:2], (tie * changes[2], tie * changes[1]))
        by_grad = _tangent(ctx.op, x, *grid, ctx.factor, *changes)
        return None, None, *by_grid, None, None, None, None, by_grad

    def jvp(self, ctx: Any, *changes: Any) -> tuple[Tensor, ...]:
        x, grid, (by_zero_point,) = _saved(ctx)
        tie = by_zero_point / grid.scale.to(x.device)
        scale, zero_point = (each.to(x.device) for each in map(_or_zeros, changes[2:4], grid[:2]))
        moved = gradients(ctx.op, x, *grid, ctx.factor, _or_zeros(changes[-1], x))
        return moved[0], moved[1] + tie * zero_point, moved[2] + tie * scale


class _FakeQuantizeTangent(Primitive):
    """The transpose of `gradients`."""

    schema = (
        f"(str op, Tensor x, {_GRID}, float factor, Tensor dx, Tensor dscale, Tensor dzero_point)"
        " -> Tensor"
    )
    fake = staticmethod(_fake_values)
    saved = "x", "scale", "zero_point", "dscale", "dzero_point"

    def forward(self, op: str, *arguments: Any) -> Tensor:
        x, *grid, factor, dx, dscale, dzero_point = arguments
        changes = Gradients(dx, dscale * factor, dzero_point * factor)
        out = _allocate_like(op, x, x.dtype)
        run(op, portable.tangent(changes, x, Grid(*grid), out))
        return out

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, grid, changes = _saved(ctx)
        by_x, *by_grid = gradients(ctx.op, x, *grid, ctx.factor, grad)
        by_changes = list(map(_as_gradient_of, changes, by_grid))
        tie = by_grid[1] / grid.scale.to(x.device)
        tied = map(_as_gradient_of, grid[:2], (tie * each.to(x.device) for each in changes[::-1]))
        return None, None, *tied, None, None, None, None, by_x, *by_changes


class _FakeQuantizeWithMask(Primitive):
    """For a fixed grid: keeps a byte an element for backward. The codes are empty unless wanted."""

    schema = f"(str op, Tensor x, {_GRID}, bool with_codes) -> (Tensor, Tensor, Tensor)"

    def forward(self, op: str, *arguments: Any) -> tuple[Any, ...]:
        x, *grid, with_codes = arguments
        values, mask, codes = run_forward(op, x, Grid(*grid), mask=True, codes=with_codes)
        return values, mask, codes if with_codes else x.new_empty(0, dtype=torch.uint8)

    def fake(self, op: str, *arguments: Any) -> tuple[Tensor, ...]:
        x, *_, with_codes = arguments
        codes = _fake_like(x if with_codes else x.new_empty(0), torch.uint8)
        return _fake_like(x, x.dtype), _fake_like(x, torch.bool), codes

    def setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.op = inputs[0]  # It needs none of the grid, which the default would take time to keep.
        ctx.set_materialize_grads(False)  # The mask and codes would each get one, full size.
        ctx.save_for_backward(output[1])

    def backward(self, ctx: Any, grad: Tensor | None, *others: None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            grad = _apply_mask(f"{ctx.op}_backward", grad, *ctx.saved_tensors)
        return None, grad, *[None] * 6


class _ApplyMask(Primitive):
    schema = "(str op, Tensor grad, Tensor mask) -> Tensor"
    saved = ("mask",)

    def forward(self, op: str, grad: Tensor, mask: Tensor) -> Tensor:
        out = _allocate_like(op, mask, grad.dtype)
        _APPLY_MASK.run(op, device_of(mask), grad, mask, out)
        return out

    def fake(self, op: str, grad: Tensor, mask: Tensor) -> Tensor:
        return _fake_like(mask, grad.dtype)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, _apply_mask(ctx.op, grad, *ctx.saved_tensors), None


quantize = Operator(_FakeQuantize)
quantize_with_mask = Operator(_FakeQuantizeWithMask)
gradients = Operator(_FakeQuantizeGradients)
_tangent = Operator(_FakeQuantizeTangent)
_apply_mask = Operator(_ApplyMask)
