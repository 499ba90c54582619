"""Torch's fake-quant ops, which have no MPS kernels. Their autograd formulas stay torch's."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_tiled.backends.shared.fake_quant import Grid
from torch_tiled.ops import checks, fake_quant, moving_range
from torch_tiled.ops.quant_grid import make_grid
from torch_tiled.overrides.registry import Replacement, override
from torch_tiled.tiling import limits_for

_OP = "fake_quantize"
_BACKWARD_TEMPORARIES = 2  # Torch sums the gradients of the grid from full-size float32 tensors.


def _is_safe(x: Tensor, *args: object, **kwargs: object) -> bool:
    return not x.is_mps and limits_for(x.device).admits(x)


def _backward_is_safe(grad: Tensor, x: Tensor, *args: object, **kwargs: object) -> bool:
    copies = _BACKWARD_TEMPORARIES + (0 if x.dtype == torch.float32 else 3)
    return _is_safe(x) and _is_safe(grad) and 4 * copies * x.numel() <= limits_for(x.device).budget


def _replaces(
    overload: str, is_safe: Callable[..., bool] = _is_safe
) -> Callable[[Replacement], Replacement]:
    return override(_OP, overload, is_safe=is_safe)


def _with_mask(
    x: Tensor, grid: Grid, enabled: Tensor | None = None, fractional: bool = False
) -> tuple[Tensor, Tensor | None]:
    switch = None if enabled is None else enabled.view(1)
    out = fake_quant.run_forward(_OP, x, grid, mask=True, enabled=switch, fractional=fractional)
    return out.values, out.mask


@_replaces("fake_quantize_per_tensor_affine_cachemask")
def _per_tensor(
    x: Tensor, scale: float, zero_point: int, quant_min: int, quant_max: int
) -> tuple[Tensor, Tensor | None]:
    return _with_mask(x, make_grid(_OP, x, scale, zero_point, quant_min, quant_max, None))


@_replaces("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def _per_tensor_from_tensors(
    x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, quant_min: int, quant_max: int
) -> tuple[Tensor, Tensor | None]:
    whole = zero_point.int()  # Here torch truncates.
    return _with_mask(x, make_grid(_OP, x, scale, whole, quant_min, quant_max, None), enabled)


@_replaces("fake_quantize_per_channel_affine_cachemask")
def _per_channel(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> tuple[Tensor, Tensor | None]:
    grid = make_grid(_OP, x, scale, zero_point, quant_min, quant_max, axis)
    return _with_mask(x, grid, fractional=zero_point.is_floating_point())


@_replaces("_fake_quantize_learnable_per_channel_affine")
def _learnable(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int | None,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1.0,
) -> Tensor:
    grid = make_grid(_OP, x, scale, zero_point.float(), quant_min, quant_max, axis)
    return fake_quant.run_forward(_OP, x, grid).values


@_replaces("_fake_quantize_learnable_per_tensor_affine")
def _learnable_per_tensor(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1.0,
) -> Tensor:
    return _learnable(x, scale, zero_point, None, quant_min, quant_max)


@_replaces("_fake_quantize_learnable_per_channel_affine_backward", _backward_is_safe)
def _learnable_backward(
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int | None,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1.0,
) -> tuple[Tensor, ...]:
    op = f"{_OP}_backward"
    if grad.shape != x.shape:
        raise RuntimeError(
            f"{op}: `X` and `dY` are not the same size: {list(x.shape)} and {list(grad.shape)}."
        )
    grid = make_grid(op, x, scale, zero_point, quant_min, quant_max, axis)
    by_x, by_scale, by_zero_point = fake_quant.gradients(op, x, *grid, grad_factor, grad)
    return by_x, by_scale.to(scale.device), by_zero_point.to(zero_point.device)


@_replaces("_fake_quantize_learnable_per_tensor_affine_backward", _backward_is_safe)
def _learnable_per_tensor_backward(
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1.0,
) -> tuple[Tensor, ...]:
    return _learnable_backward(grad, x, scale, zero_point, None, quant_min, quant_max, grad_factor)


@_replaces("_fused_moving_avg_obs_fq_helper")
def _fused_observer(
    x: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_channel: bool = False,
    symmetric: bool = False,
) -> tuple[Tensor, Tensor | None]:
    checks.same_device(_OP, x=x, running_min=running_min, running_max=running_max, scale=scale)
    axis = checks.dimension(_OP, ch_axis, x) if per_channel else None
    running = running_min, running_max
    if per_channel and running_min.numel() == 0:  # The first call tells how many channels.
        starts = zip((*running, scale, zero_point), (torch.inf, -torch.inf, 1, 0), strict=True)
        for tensor, start in starts:
            tensor.resize_(x.shape[ch_axis]).fill_(start)
    make_grid(_OP, x, scale, zero_point, quant_min, quant_max, axis)  # Before any state changes.
    grid = Grid(scale.view(-1), zero_point.view(-1), quant_min, quant_max, axis)
    moving_range.update_range(_OP, x, axis, running, averaging_const, observer_on.to(x.device))
    moving_range.update_grid(grid, running, symmetric, fake_quant_on.to(x.device))
    return _with_mask(x, grid, fake_quant_on)
