"""Yields a result piece by piece, for the `iter_*` ops."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from torch_tiled.tiling import UNLIMITED, Axis, Job, Nest, Tile, axes_of, device_of, fits, stream
from torch_tiled.tiling.context import inside_op

Index = tuple[slice, ...]


def iter_matrices(
    op: str, shape: Sequence[int], like: Tensor, compute: Callable[[Index], Tensor]
) -> Iterator[tuple[Index, Tensor]]:
    """Covers a (*batch, rows, columns) result with `compute(index)`, in whole rows if one fits."""

    def job_with(least_columns: int) -> Job:
        columns = Axis("columns", shape[-1], least=least_columns)
        axes = [*axes_of("batch", shape[:-2]), Axis("rows", shape[-2], granule=16), columns]

        def kernel(tile: Tile) -> tuple[Index, Tensor]:
            index = tuple(tile.span(axis) for axis in axes)
            return index, compute(index)

        nest = Nest(device_of(like), axes, "streamed")
        nest.temporary(axes, like.dtype)
        return nest.job(kernel, preferred_scratch_bytes=128 * 2**20)

    with inside_op():
        whole_rows = job_with(UNLIMITED)
        return stream(op, whole_rows if fits(whole_rows) else job_with(1))
