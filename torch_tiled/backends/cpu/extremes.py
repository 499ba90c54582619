"""The least and the greatest value of a tensor, by the kernel in csrc/cpu/histograms.cpp."""

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import FLOAT_TYPES
from torch_tiled.common import native
from torch_tiled.tiling import PASS, Job, Nest, Tile, axes_of, device_of


def extremes(x: Tensor, axis: int | None, lowest: Tensor, highest: Tensor) -> Job | None:
    if axis is not None or x.dtype not in FLOAT_TYPES or x.dim() > native.MOST_DIMS:
        return None
    nest = Nest(device_of(x), axes := axes_of("values", x.shape), "cpu")
    source, outputs = nest.read(x), [nest.fill(each, axes=[None]) for each in (lowest, highest)]

    def kernel(tile: Tile) -> None:
        ends = torch.tensor([torch.inf, -torch.inf], dtype=torch.float64, device="cpu")
        for step in tile.steps():
            native.run("widen_extremes", step.read(source), ends)
        for output, end in zip(outputs, ends, strict=True):
            tile.write(output).copy_(end)

    cost = PASS // 3  # It only reads.
    return nest.job(kernel, reduced=axes, cost=cost, fixed_scratch_bytes=32, preparatory=True)
