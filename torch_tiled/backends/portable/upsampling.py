"""Resamples whole planes, a few at a time."""

import math
from collections.abc import Callable

from torch import Tensor

from torch_tiled.tiling import Axis, Input, Job, Output, Temporary, Tile, device_of


def by_planes(resample: Callable[[Tensor], Tensor], input: Tensor, out: Tensor) -> Job:
    """out = resample(input), which treats each channel of each sample by itself."""
    planes = [Axis("batch", input.shape[0]), Axis("channels", input.shape[1])]
    axes = [*planes, *[None] * (input.dim() - 2)]
    read, written = Input(input, axes, contiguous=True), Output(out, axes)

    def kernel(tile: Tile) -> None:
        tile.write(written).copy_(resample(tile.read(read)))

    return Job(
        route="portable",
        device=device_of(input),
        axes=planes,
        operands=[read, written],
        temporaries=[Temporary([*planes, *out.shape[2:]], out.dtype)],
        kernel=kernel,
        cost=500 * max(math.prod(input.shape[2:]), math.prod(out.shape[2:])),
    )
