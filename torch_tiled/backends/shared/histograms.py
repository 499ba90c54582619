"""The loops of a histogram, which its backends share. Each supplies the way to count one tile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.binning import Bins, IntegerBins
from torch_tiled.tiling import Axis, Job, Nest, Tile, axes_of, device_of

# Takes some values and a span of the bins, and adds to the int64 counts of that span.
Tally = Callable[[Tensor, slice, Tensor], None]

_SCRATCH_FOR_VALUES = 8 * 2**20
_EFFICIENT_VALUES = 2**16
_COPIES_TO_ROUND, _COPIES_TO_FIND_EDGES = 4, 8


def ready_to_round(counts: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor whose cast to `dtype` is that of `counts` with a single rounding.

    Torch casts to bfloat16 by way of float32. Rounding that first step to odd makes it harmless.
    """
    if dtype != torch.bfloat16:
        return counts
    near = counts.float()
    lost = (counts - near.long()).sign_().int()
    bits = near.view(torch.int32)
    return bits.add_(lost.mul_(1 - (bits & 1))).view(torch.float32)


class Counting(Nest):
    """Bins that do not fit at once are done a span at a time, each with a pass over the values."""

    def __init__(self, route: str, values: Tensor, bins: Bins, out: Tensor, **reading: Any) -> None:
        """`reading` says how the kernel takes the values, as for `Nest.read`."""
        self.of_values = axes_of("values", values.shape)
        self.of_values[-1].efficient = _EFFICIENT_VALUES
        self._bins = bin_axis = Axis("bins", bins.count, efficient=bins.count)
        super().__init__(device_of(values), [*self.of_values, bin_axis], route)
        self._source = self.read(values, axes=self.of_values, **reading)
        self._result = self.fill(out)
        self._counts = self.temporary([bin_axis], torch.int64)
        if out.dtype == torch.bfloat16:
            self.temporary([bin_axis], torch.int64, _COPIES_TO_ROUND)
        if isinstance(bins, IntegerBins):
            self.temporary([bin_axis], torch.int64, _COPIES_TO_FIND_EDGES)

    def counting_job(self, tally: Tally, repeats: int, most_values: int, bytes_per_bin: int) -> Job:
        """out = `repeats` times the histogram. One call of `tally` takes up to `most_values`."""
        bins, result = self._bins, self._result

        def count(tile: Tile) -> None:
            totals = tile.temporary(self._counts).zero_()
            for step in tile.steps():
                tally(step.read(self._source), step.span(bins), totals)
            if repeats != 1:
                totals.mul_(repeats)
            tile.write(result).copy_(ready_to_round(totals, result.working_dtype))

        self.bound("a count", self.of_values, most_values)
        self.temporary([bins], torch.uint8, bytes_per_bin)
        per_bin = sum(t.dtype.itemsize * t.copies for t in self.temporaries if bins in t.shape)
        whole_bins = bins.extent * (result.tensor.itemsize + per_bin)
        self.details["preferred_scratch_bytes"] = _SCRATCH_FOR_VALUES + whole_bins
        return self.job(count, reduced=self.of_values, untimed=[bins])
