"""The least and the greatest value of each channel, from plain torch ops."""

import torch
from torch import Tensor

from torch_tiled.backends.shared.fake_quant import Pass
from torch_tiled.tiling import Job, Tile


def extremes(x: Tensor, axis: int | None, lowest: Tensor, highest: Tensor) -> Job:
    walk = Pass("portable", axis, x)
    source, outputs = walk.input(x, lowest.dtype), [*map(walk.channel_output, (lowest, highest))]

    def kernel(tile: Tile) -> None:
        low, high = map(tile.write, outputs)
        for step in tile.steps():
            values = step.read(source)
            least, most = (end(walk.other_dims, keepdim=True) for end in (values.amin, values.amax))
            torch.minimum(least if step.is_first else low, least, out=low)
            torch.maximum(most if step.is_first else high, most, out=high)

    walk.temporary([walk.channel], lowest.dtype, 4)
    return walk.job(kernel, reduced=walk.other_axes, preparatory=True)
