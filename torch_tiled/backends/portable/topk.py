"""The k largest or smallest along the last dimension. Ties go to the lower index."""

from functools import reduce

import torch
from torch import Tensor

from torch_tiled.backends.shared import reducers
from torch_tiled.tiling import SORT, Axis, Job, Nest, Tile, axes_of, device_of


def sorting_bytes(dtype: torch.dtype) -> int:
    """MPS sorts between two copies of the values and 32-bit indices, even for a topk."""
    return 2 * (dtype.itemsize + torch.int32.itemsize)


def topk(source: Tensor, values: Tensor, indices: Tensor, largest: bool) -> Job:
    k, dtype = values.shape[-1], source.dtype
    rows = axes_of("rows", source.shape[:-1])
    columns = Axis("columns", source.shape[-1], efficient=max(16 * k, 2**16))
    nest = Nest(device_of(source), [*rows, columns])
    read = nest.read(source, contiguous=True)
    written = [nest.fill(each, axes=[*rows, None]) for each in (values, indices)]
    reducer = reducers.best(k, -1, dtype, largest=largest)

    def kernel(tile: Tile) -> None:
        parts = (reducer.part([step.start(columns)], step.read(read)) for step in tile.steps())
        for result, found in zip(written, reduce(reducer.merge, parts), strict=True):
            tile.write(result).copy_(found)

    # A sort's two results, and its temporaries.
    bytes_each = dtype.itemsize + torch.int64.itemsize + sorting_bytes(dtype)
    nest.temporary([*rows, columns], torch.int64, copies=-(-bytes_each // 8))
    nest.temporary([*rows, 2 * k], torch.int64, copies=-(-bytes_each // 4))
    return nest.job(kernel, reduced=[columns], cost=SORT)  # With ties, or on MPS, it sorts a tile.
