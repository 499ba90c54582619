"""Gather and scatter along one dimension, in which a tile sees only a window of the table.

The index has the rank of the other tensors, and may be broadcast along every other dimension.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.tiling import (
    Axis,
    Input,
    Job,
    Output,
    Temporary,
    Tile,
    axes_of,
    device_of,
    layout,
)

_COALESCED_RUN = 32  # Elements in a row that are worth copying together.


class _Axes:
    """`picked` runs along the index, and `table` along what it points into."""

    def __init__(self, picked: Tensor, table: Tensor, dim: int) -> None:
        self.of_picked = axes_of("dim", picked.shape)
        self.of_picked[-1].efficient = _COALESCED_RUN
        self.positions = self.of_picked[dim] = Axis("positions", picked.shape[dim], efficient=2**16)
        self.window = Axis("window", table.shape[dim])
        self.of_table = [self.window if a is self.positions else a for a in self.of_picked]
        # The others are split first: each cut of these two repeats a pass over the other.
        others = [axis for axis in self.of_picked if axis is not self.positions]
        self.all = [*others, self.positions, self.window]

    def locate(self, index: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        """The index within the tile's window, and where it falls inside."""
        local = index - tile.start(self.window)
        return local, (local >= 0) & (local < tile.length(self.window))


def gather(table: Tensor, dim: int, index: Tensor, out: Tensor) -> Job:
    axes = _Axes(out, table, dim)
    source, where = Input(table, axes.of_table), Input(index, axes.of_picked, torch.int64)
    written = Output(out, axes.of_picked)

    def kernel(tile: Tile) -> None:
        result = tile.write(written)
        for step in tile.steps():
            local, is_inside = axes.locate(step.read(where), step)
            if is_inside.any():
                found = step.read(source).gather(dim, local.mul_(is_inside).expand(result.shape))
                result.copy_(torch.where(is_inside, found, result))

    return Job(
        route="portable",
        device=device_of(table),
        axes=axes.all,
        reduced=[axes.window],
        untimed=[axes.window],
        operands=[source, where, written],
        temporaries=[
            Temporary(axes.of_picked, table.dtype, copies=3),
            Temporary(axes.of_picked, torch.int64, copies=3),
        ],
        kernel=kernel,
        cost=500,
    )


def scatter(table: Tensor, dim: int, index: Tensor, values: Tensor, scale: complex | None) -> Job:
    """Writes `values` into `table`, or with a `scale` adds that multiple of them."""
    axes = _Axes(values, table, dim)
    dtype = table.dtype if scale is None else accumulation_dtype(table.dtype)
    source, where = Input(values, axes.of_picked, dtype), Input(index, axes.of_picked, torch.int64)
    target = Output(table, axes.of_table, dtype, is_also_input=True)

    def kernel(tile: Tile) -> None:
        window, length = tile.update(target), tile.length(axes.window)
        # One more place, for all that belongs to other windows.
        padded = torch.cat([window, window.narrow(dim, 0, 1)], dim)
        for step in tile.steps():
            local, is_inside = axes.locate(step.read(where), step)
            if not is_inside.any():
                continue
            part = step.read(source)
            local = local.masked_fill_(~is_inside, length).expand(part.shape)
            if scale is None:
                padded.scatter_(dim, local, part)
            else:
                padded.scatter_add_(dim, local, part if scale == 1 else part * scale)
        window.copy_(padded.narrow(dim, 0, length))

    return Job(
        route="portable",
        device=device_of(table),
        axes=axes.all,
        reduced=[axes.positions],
        untimed=[axes.window],
        operands=[source, where, target],
        temporaries=[
            Temporary([*axes.of_table, 2], dtype),
            Temporary(axes.of_picked, dtype),
            Temporary(axes.of_picked, torch.int64, copies=3),
        ],
        kernel=kernel,
        cost=500,
    )


def inspect_range(index: Tensor, inspect: Callable[[int], None]) -> Job:
    """Shows `inspect` the least and the greatest index of each tile."""
    values = layout.as_bag(index)
    axes = axes_of("dim", values.shape)
    read = Input(values, axes)

    def kernel(tile: Tile) -> None:
        inspect(int(tile.read(read).min()))
        inspect(int(tile.read(read).max()))

    return Job(
        route="portable",
        device=device_of(index),
        axes=axes,
        operands=[read],
        kernel=kernel,
        cost=100,
        preparatory=True,
    )
