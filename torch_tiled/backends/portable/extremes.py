"""The least and the greatest value of each channel, from plain torch ops."""

import torch
from torch import Tensor

from torch_tiled.backends.shared.fake_quant import Pass
from torch_tiled.tiling import Job, Temporary, Tile


def extremes(x: Tensor, axis: int | None, lowest: Tensor, highest: Tensor) -> Job:
    walk = Pass(axis, x)
    source, outputs = walk.input(x, lowest.dtype), [*map(walk.channel_output, (lowest, highest))]

    def kernel(tile: Tile) -> None:
        low, high = map(tile.write, outputs)
        for number, step in enumerate(tile.steps()):
            values = step.read(source)
            least, most = (end(walk.other_dims, keepdim=True) for end in (values.amin, values.amax))
            torch.minimum(low if number else least, least, out=low)
            torch.maximum(high if number else most, most, out=high)

    ends = [Temporary([walk.channel], lowest.dtype, 4)]
    return walk.job("portable", kernel, reduced=walk.other_axes, temporaries=ends, preparatory=True)
