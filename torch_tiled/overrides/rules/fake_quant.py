"""Torch's fake-quant ops, which have no MPS kernels. Their autograd formulas stay torch's."""

from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.fake_quant import Grid
from torch_tiled.ops import checks, fake_quant
from torch_tiled.ops.extremes import extremes
from torch_tiled.ops.quant_grid import make_grid
from torch_tiled.tiling import inside_op
from torch_tiled.tiling.call import Call

# Both as in torch's ChooseQuantizationParams.
_SCALE_OF_NO_RANGE, _LEAST_SCALE = 0.1, 6.1e-5


def _grid(call: Call, zero_point: Tensor | int, axis: int | None) -> Grid:
    bounds = call["quant_min"], call["quant_max"]
    return make_grid(call.label, call["self"], call["scale"], zero_point, *bounds, axis)


def _run(call: Call, grid: Grid, enabled: Tensor | None, **options: Any) -> tuple[Any, ...]:
    options["enabled"] = None if enabled is None else enabled.view(1)
    return fake_quant.run_forward(call.label, call["self"], grid, mask=True, **options)[:2]


def with_mask(call: Call) -> tuple[Tensor, Tensor | None]:
    zero_point, axis, enabled = call["zero_point"], call.get("axis"), call.get("fake_quant_enabled")
    with inside_op():
        if enabled is not None:
            zero_point = zero_point.int()  # Here torch truncates.
        fractional = axis is not None and zero_point.is_floating_point()
        return _run(call, _grid(call, zero_point, axis), enabled, fractional=fractional)


def learnable(call: Call) -> Tensor:
    with inside_op():
        grid = _grid(call, call["zero_point"].float(), call.get("axis"))
        return fake_quant.run_forward(call.label, call["self"], grid).values


def learnable_gradients(call: Call) -> tuple[Tensor, ...]:
    grad, x, scale, zero_point = call.inputs[:4]
    if grad.shape != x.shape:
        raise RuntimeError(
            f"{call.label}: `X` and `dY` are not the same size: {list(x.shape)} and "
            f"{list(grad.shape)}."
        )
    with inside_op():
        grid = _grid(call, zero_point, call.get("axis"))
        by_x, *by_grid = fake_quant.gradients(call.label, x, *grid, call["grad_factor"], grad)
        return by_x, by_grid[0].to(scale.device), by_grid[1].to(zero_point.device)


def observe(call: Call) -> tuple[Tensor, Tensor | None]:
    """Torch's fused observer: a moving average of the range, and its grid, all on the device."""
    x, observer_on, fake_quant_on, least, most, scale, zero_point, averaging = call.inputs[:8]
    op, running = call.label, (least, most)
    checks.same_device(op, x=x, running_min=least, running_max=most, scale=scale)
    axis = checks.dimension(op, call["ch_axis"], x) if call["per_row_fake_quant"] else None
    with inside_op():
        if axis is not None and least.numel() == 0:  # The first call tells how many channels.
            starts = zip((*running, scale, zero_point), (torch.inf, -torch.inf, 1, 0), strict=True)
            for tensor, start in starts:
                tensor.resize_(x.shape[axis]).fill_(start)
        _grid(call, zero_point, axis)  # It checks the call before any state changes.
        grid = Grid(scale.view(-1), zero_point.view(-1), call["quant_min"], call["quant_max"], axis)
        _update_range(op, x, axis, running, averaging, observer_on.to(x.device))
        _update_grid(grid, running, call["symmetric_quant"], fake_quant_on.to(x.device))
        return _run(call, grid, fake_quant_on)


def _update_range(
    op: str, x: Tensor, axis: int | None, running: tuple[Tensor, Tensor], rate: float, on: Tensor
) -> None:
    """Moves the running least and greatest values towards those of `x`, unless `on` holds 0."""
    if x.numel() == 0:
        return
    for end, found in zip(running, extremes(op, x, axis), strict=True):
        old = end.view(-1)
        moved = torch.where(old.isinf(), found, (found - old).mul_(rate).add_(old))
        old.copy_(torch.where(on != 0, moved, old))


def _update_grid(grid: Grid, running: tuple[Tensor, Tensor], symmetric: bool, on: Tensor) -> None:
    """Fits the grid's scale and zero point to the running range, unless `on` holds 0."""
    low, high = running[0].view(-1).float().clamp(max=0), running[1].view(-1).float().clamp(min=0)
    steps = grid.quant_max - grid.quant_min
    is_centred = (low < 0) & (high > 0) & symmetric
    below, above = steps // 2 + 1, steps // 2
    centred_width = torch.maximum(-low / below, high / max(above, 1)) * (below + above)
    scale = torch.where(is_centred, centred_width, high - low) / steps
    scale = torch.where(scale.reciprocal().isinf(), _SCALE_OF_NO_RANGE, scale)
    # Before the scale is raised, since torch widens both ends of a tiny range in proportion.
    zero_point = grid.quant_min - low / scale
    zero_point = torch.where(low == high, min(grid.quant_max, grid.quant_min, key=abs), zero_point)
    zero_point = torch.where(is_centred, (grid.quant_min + grid.quant_max) / 2, zero_point)
    zero_point = zero_point.round_().clamp_(grid.quant_min, grid.quant_max)
    for old, new in ((grid.scale, scale.clamp_(min=_LEAST_SCALE)), (grid.zero_point, zero_point)):
        old.copy_(torch.where(on != 0, new.to(old.dtype), old))
