"""Mask values, as attention adds to its scores: infinities, and the two ends of a float dtype.

They say nothing about the range of the other values, so observers leave them out.
"""

import torch
from torch import Tensor

from torch_tiled.quant.notices import warn_once
from torch_tiled.tiling import Input, Job, Temporary, Tile, axes_of, device_of, inside_op, stream

_ELEMENT_COST = 600  # About six passes over a tile.


def least_mask(dtype: torch.dtype) -> float:
    """The magnitude from which a value is a mask. Observers work in float32."""
    return torch.finfo(dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32).max


def extremes_without_masks(op: str, x: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """On the host, each channel's least and greatest value: inf and -inf if it has only masks."""
    warn_once(
        f"{op}: infinity and the largest magnitude of a float dtype are taken for mask values, and "
        "left out of the range. A quantizer clamps them, so put it before the mask is applied."
    )
    limit = least_mask(x.dtype)
    x = x[None, None] if axis is None else x.movedim(axis, 0)[:, None]
    axes, within_channel = axes_of("dim", x.shape), list(range(1, x.dim()))
    source = Input(x, axes, torch.float32)

    def find(tile: Tile) -> tuple[slice, Tensor, Tensor]:
        values = tile.read(source)
        is_mask = values.abs() >= limit
        low = values.masked_fill(is_mask, torch.inf).amin(within_channel)
        high = values.masked_fill(is_mask, -torch.inf).amax(within_channel)
        return tile.span(axes[0]), low.cpu(), high.cpu()

    job = Job(
        route="portable",
        device=device_of(x),
        axes=axes,
        operands=[source],
        temporaries=[Temporary(axes, torch.float32, 2), Temporary(axes, torch.bool)],
        kernel=find,
        cost=_ELEMENT_COST,
        preparatory=True,
    )
    lowest = torch.full(x.shape[:1], torch.inf, dtype=torch.float32, device="cpu")
    highest = -lowest
    with inside_op():
        for channels, low, high in stream(op, job):
            lowest[channels].clamp_(max=low)
            highest[channels].clamp_(min=high)
    return lowest, highest
