"""Sums over some dimensions, or over none, which is a scaled and cast copy."""

from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.tiling import PASS, Job, Nest, Tile, axes_of, device_of


def sum_to(tensor: Tensor, out: Tensor, scale: complex) -> Job:
    """out = scale * tensor, summed along each dimension where `out` has length 1."""
    axes = axes_of("dim", tensor.shape)
    dims = [dim for dim in range(tensor.dim()) if out.shape[dim] != tensor.shape[dim]]
    dtype = accumulation_dtype(out.dtype)
    nest = Nest(device_of(tensor), axes, dtype=dtype)
    values, total = nest.read(tensor), nest.fill(out)
    if dims:
        nest.allocates(total)

    def kernel(tile: Tile) -> None:
        sums = tile.write(total).zero_()
        for step in tile.steps():
            part = step.read(values)
            sums.add_(part.sum(dims, keepdim=True, dtype=dtype)) if dims else sums.copy_(part)
        if scale != 1:
            sums.mul_(scale)

    return nest.job(kernel, reduced=[axes[dim] for dim in dims], cost=PASS)
