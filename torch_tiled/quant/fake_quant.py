"""The fake-quant function."""

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.shared.fake_quant import Grid
from torch_tiled.ops import fake_quant
from torch_tiled.ops.quant_grid import make_grid
from torch_tiled.ops.repeats import replayed
from torch_tiled.quant.packing import active_packer

_OP = "fake_quantize"


@replayed
def fake_quantize(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    quant_min: int,
    quant_max: int,
    *,
    axis: int | None = None,
) -> Tensor:
    """Rounds `x` to the nearest `(level - zero_point) * scale`, quant_min <= level <= quant_max.

    Finite values get torch's bits. NaN passes through, and infinities are clamped. `x`, `scale`
    and `zero_point` have the straight-through gradients of torch's learnable ops.

    Args:
        scale: A number, or a tensor on the host or on the device of `x`. It is used as float32.
        zero_point: Likewise. A floating-point one is rounded, and clamped to the levels.
        axis: The dimension of the channels, if each has its own scale and zero point.
    """
    return round_to_grid(x, make_grid(_OP, x, scale, zero_point, quant_min, quant_max, axis))


def round_to_grid(x: Tensor, grid: Grid, grad_factor: float = 1.0) -> Tensor:
    """Takes the form of the op that leaves the least in memory until backward."""
    # Under torch.func and in forward mode, `requires_grad` does not tell what has a gradient.
    if torch.compiler.is_compiling() or internals.is_in_transform():
        return fake_quant.quantize(_OP, x, *grid, grad_factor)
    learns = grid.scale.requires_grad or grid.zero_point.requires_grad
    packer = active_packer()
    if packer is not None and packer.takes(x):
        return packer.quantize(_OP, x, grid, grad_factor, learns)
    if x.requires_grad and torch.is_grad_enabled() and not learns:
        return fake_quant.quantize_with_mask(_OP, x, *grid, False)[0]
    return fake_quant.quantize(_OP, x, *grid, grad_factor)
