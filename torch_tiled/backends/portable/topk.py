"""The k largest or smallest along the last dimension. Ties go to the lower index."""

import torch
from torch import Tensor

from torch_tiled.backends.costs import SORT
from torch_tiled.backends.shared.best import Best, best_of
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


def sorting_bytes(dtype: torch.dtype) -> int:
    """MPS sorts between two copies of the values and 32-bit indices, even for a topk."""
    return 2 * (dtype.itemsize + torch.int32.itemsize)


class _TopK(Reduction[Best | None]):
    def __init__(
        self, source: Input, values: Output, indices: Output, columns: Axis, largest: bool
    ) -> None:
        self._source = source
        self._results = values, indices
        self._columns = columns
        self._k = values.tensor.shape[-1]
        self._largest = largest

    def start(self, tile: Tile) -> None:
        return None

    def add(self, state: Best | None, step: Tile) -> Best | None:
        values, indices = self._select(step.read(self._source))
        found = Best(values, indices + step.start(self._columns))
        return best_of([state, found], self._k, largest=self._largest) if state else found

    def finish(self, state: Best | None, tile: Tile) -> None:
        assert state is not None
        for result, found in zip(self._results, state, strict=True):
            tile.write(result).copy_(found)

    def _select(self, source: Tensor) -> Best:
        if source.shape[-1] > self._k:
            values, indices = source.topk(self._k + 1, largest=self._largest)
            earlier, later = values[..., :-1], values[..., 1:]
            # Torch orders ties as it likes, so its answer stands only if there are none.
            if not ((earlier == later) | (earlier.isnan() & later.isnan())).any():
                return Best(earlier, indices[..., :-1])
        values, indices = source.sort(stable=True, descending=self._largest)
        return Best(values[..., : self._k].contiguous(), indices[..., : self._k].contiguous())


def topk(source: Tensor, values: Tensor, indices: Tensor, largest: bool) -> Job:
    k, dtype = values.shape[-1], source.dtype
    rows = axes_of("rows", source.shape[:-1])
    columns = Axis("columns", source.shape[-1], efficient=max(16 * k, 2**16))
    read = Input(source, [*rows, columns], contiguous=True)
    written = Output(values, [*rows, None]), Output(indices, [*rows, None])
    # A sort's two results, and its temporaries.
    bytes_each = dtype.itemsize + torch.int64.itemsize + sorting_bytes(dtype)
    return Job(
        route="portable",
        device=device_of(source),
        axes=[*rows, columns],
        reduced=[columns],
        operands=[read, *written],
        temporaries=[
            Temporary([*rows, columns], torch.int64, copies=-(-bytes_each // 8)),
            Temporary([*rows, 2 * k], torch.int64, copies=-(-bytes_each // 4)),
        ],
        kernel=_TopK(read, *written, columns, largest),
        cost=SORT,  # With ties, or on MPS, a tile is sorted whole.
    )
