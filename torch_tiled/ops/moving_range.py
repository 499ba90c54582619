"""Torch's fused observer: a moving average of the range, and its grid, with no read on the host."""

import torch
from torch import Tensor

from torch_tiled.backends.shared.fake_quant import Grid
from torch_tiled.ops.extremes import extremes

# Both as in torch's ChooseQuantizationParams.
_SCALE_OF_NO_RANGE, _LEAST_SCALE = 0.1, 6.1e-5


def update_range(
    op: str, x: Tensor, axis: int | None, running: tuple[Tensor, Tensor], rate: float, on: Tensor
) -> None:
    """Moves the running least and greatest values towards those of `x`, unless `on` holds 0."""
    if x.numel() == 0:
        return
    for end, found in zip(running, extremes(op, x, axis), strict=True):
        old = end.view(-1)
        moved = torch.where(old.isinf(), found, (found - old).mul_(rate).add_(old))
        old.copy_(torch.where(on != 0, moved, old))


def update_grid(grid: Grid, running: tuple[Tensor, Tensor], symmetric: bool, on: Tensor) -> None:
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
