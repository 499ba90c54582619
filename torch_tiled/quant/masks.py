"""The range of a batch, as observers record it.

They leave out mask values, as attention adds to its scores: infinities, and the two ends of a float
dtype. Those say nothing about the range of the other values.
"""

import math
import warnings

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import HALF_TYPES
from torch_tiled.ops.extremes import extremes
from torch_tiled.tiling import Nest, Tile, axes_of, device_of, inside_op, run

_ELEMENT_COST = 600  # About six passes over a tile.
_filters_when_warned: dict[str, object] = {}


def observed_extremes(op: str, x: Tensor, axis: int | None) -> Tensor:
    """On the host, a row of each channel's least value and one of its greatest.

    They are inf and -inf if the channel has only masks.
    """
    found = extremes(op, x, axis)
    with inside_op():
        ends = torch.stack(found).cpu().float()
    largest = float(ends.abs().max())
    if math.isnan(largest):
        raise RuntimeError(
            f"{op}: got NaN in a tensor of shape {list(x.shape)}. It was left out, and the "
            "earlier state is kept. Fix the batch or the layer before it, or skip it."
        )
    # Observers work in float32.
    limit = torch.finfo(x.dtype if x.dtype in HALF_TYPES else torch.float32).max
    if largest < limit:
        return ends
    # Once in a process, and in each `warnings.catch_warnings` block. Python's own record of repeats
    # will not do: any library that touches a filter clears it.
    if _filters_when_warned.get(op) is not warnings.filters:
        warnings.warn(
            f"{op}: infinity and the largest magnitude of a float dtype are taken for mask values, "
            "and left out of the range. A quantizer clamps them, so put it before the mask is "
            "applied.",
            stacklevel=1,
        )
        _filters_when_warned[op] = warnings.filters
    by_channel = x[None, None] if axis is None else x.movedim(axis, 0)[:, None]
    return _extremes_below(op, by_channel, limit)


def _extremes_below(op: str, x: Tensor, limit: float) -> Tensor:
    """For each index of the first dimension, those of the values of a smaller magnitude."""
    axes, within_channel = axes_of("dim", x.shape), list(range(1, x.dim()))
    nest = Nest(device_of(x), axes, dtype=torch.float32)
    source = nest.read(x)
    nest.allocates(source, 2)
    nest.allocates(source, 1, torch.bool)
    lowest = torch.full(x.shape[:1], torch.inf, dtype=torch.float32, device="cpu")
    highest = -lowest

    def find(tile: Tile) -> None:
        values, channels = tile.read(source), tile.span(axes[0])
        is_mask = values.abs() >= limit
        low = values.masked_fill(is_mask, torch.inf).amin(within_channel)
        high = values.masked_fill(is_mask, -torch.inf).amax(within_channel)
        lowest[channels].clamp_(max=low.cpu())
        highest[channels].clamp_(min=high.cpu())

    run(op, nest.job(find, cost=_ELEMENT_COST, preparatory=True))
    return torch.stack([lowest, highest])
