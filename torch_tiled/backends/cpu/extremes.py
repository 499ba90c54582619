"""The least and the greatest value of a tensor, by the kernel in csrc/cpu/histograms.cpp."""

import torch
from torch import Tensor

from torch_tiled.backends.costs import PASS
from torch_tiled.backends.dtypes import FLOAT_TYPES
from torch_tiled.common import native
from torch_tiled.tiling import Input, Job, Output, Tile, axes_of, device_of

_MOST_DIMS = 8  # kMaxDims in csrc/tensor_view.h.


def extremes(x: Tensor, axis: int | None, lowest: Tensor, highest: Tensor) -> Job | None:
    if axis is not None or x.dtype not in FLOAT_TYPES or x.dim() > _MOST_DIMS:
        return None
    axes = axes_of("values", x.shape)
    source, outputs = Input(x, axes), [Output(each, [None]) for each in (lowest, highest)]

    def kernel(tile: Tile) -> None:
        ends = torch.tensor([torch.inf, -torch.inf], dtype=torch.float64, device="cpu")
        for step in tile.steps():
            native.run("widen_extremes", step.read(source), ends)
        for output, end in zip(outputs, ends, strict=True):
            tile.write(output).copy_(end)

    return Job(
        route="cpu",
        device=device_of(x),
        axes=axes,
        reduced=axes,
        operands=[source, *outputs],
        kernel=kernel,
        cost=PASS // 3,  # It only reads.
        native=True,
        fixed_scratch_bytes=32,
        preparatory=True,
    )
