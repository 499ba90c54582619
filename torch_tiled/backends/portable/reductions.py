"""Extremes and norms: reductions whose partial results are reduced like the values themselves."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_tiled.tiling import (
    Axis,
    Input,
    Job,
    Output,
    Reduction,
    Temporary,
    Tile,
    axes_of,
    device_of,
)

Reduce = Callable[[Tensor, Sequence[int]], Tensor]  # Keeps the dimensions, at length 1.
Best = tuple[Tensor, Tensor]  # Values, and their indices.


class _Fold(Reduction[Tensor | None]):
    def __init__(
        self, source: Input, out: Output, dims: list[int], reduce: Reduce, combine: Reduce
    ) -> None:
        self._source = source
        self._out = out
        self._dims = dims
        self._reduce = reduce
        self._combine = combine

    def start(self, tile: Tile) -> None:
        return None

    def add(self, state: Tensor | None, step: Tile) -> Tensor | None:
        return self.merge(state, self._reduce(step.read(self._source), self._dims))

    def merge(self, first: Tensor | None, second: Tensor | None) -> Tensor | None:
        if first is None or second is None:
            return second if first is None else first
        return self._combine(torch.cat([first, second], self._dims[0]), self._dims)

    def finish(self, state: Tensor | None, tile: Tile) -> None:
        assert state is not None
        tile.write(self._out).copy_(state)


class _Locate(Reduction[Best | None]):
    def __init__(self, source: Input, results: list[Output], dim: int, largest: bool) -> None:
        self._source = source
        self._results = results
        self._dim = dim
        self._largest = largest

    def start(self, tile: Tile) -> None:
        return None

    def add(self, state: Best | None, step: Tile) -> Best | None:
        extreme, axis = torch.max if self._largest else torch.min, self._source.axes[self._dim]
        assert axis is not None
        values, indices = extreme(step.read(self._source), self._dim, keepdim=True)
        return self.merge(state, (values, indices + step.start(axis)))

    def merge(self, first: Best | None, second: Best | None) -> Best | None:
        """As in torch, NaN beats every number, and the first of equals wins."""
        if first is None or second is None:
            return first or second
        wins = second[0] > first[0] if self._largest else second[0] < first[0]
        wins |= second[0].isnan() & ~first[0].isnan()
        return second[0].where(wins, first[0]), second[1].where(wins, first[1])

    def finish(self, state: Best | None, tile: Tile) -> None:
        assert state is not None
        for result, found in zip(self._results, state, strict=True):
            tile.write(result).copy_(found)


def _job(
    kernel: Callable[[Tile], None],
    axes: list[Axis],
    dims: list[int],
    source: Input,
    *results: Output,
) -> Job:
    kept = [axis for dim, axis in enumerate(axes) if dim not in dims]
    return Job(
        route="portable",
        device=device_of(source.tensor),
        axes=axes,
        reduced=[axes[dim] for dim in dims],
        operands=[source, *results],
        temporaries=[Temporary([*kept, 2], torch.int64, copies=4)],
        kernel=kernel,
        cost=200,
    )


def fold(
    tensor: Tensor,
    dims: list[int],
    dtype: torch.dtype,
    reduce: Reduce,
    combine: Reduce,
    out: Tensor,
) -> Job:
    """Applies `reduce` to tiles of the tensor in `dtype`, and `combine` to what it gives."""
    axes = axes_of("dim", tensor.shape)
    source, written = Input(tensor, axes, dtype), Output(out, axes)
    return _job(_Fold(source, written, dims, reduce, combine), axes, dims, source, written)


def locate(tensor: Tensor, dim: int, largest: bool, values: Tensor, indices: Tensor) -> Job:
    """The extremes along `dim`, and where they are."""
    axes = axes_of("dim", tensor.shape)
    source, written = Input(tensor, axes), [Output(values, axes), Output(indices, axes)]
    return _job(_Locate(source, written, dim, largest), axes, [dim], source, *written)
