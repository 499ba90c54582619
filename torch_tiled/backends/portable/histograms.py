"""Histograms from plain torch ops."""

import torch
from torch import Tensor

from torch_tiled.backends.shared.binning import Bins, FloatBins, IntegerBins
from torch_tiled.backends.shared.histograms import Counting
from torch_tiled.tiling import PASS, Job

# MPS adds no 64-bit integers by index, and may add narrower ones as float32.
MOST_SCATTERED = 2**24


def _float_slots(values: Tensor, bins: FloatBins, span: slice) -> tuple[Tensor, Tensor]:
    is_inside = (values >= bins.low).logical_and_(values <= bins.high)
    # Dividing by a Python number may multiply by its reciprocal, which moves values on an edge.
    width = values.new_full((1,), bins.width)
    place = (values * bins.shrink).sub_(bins.origin).mul_(bins.times).div_(width).floor_()
    slots = place.masked_fill_(~is_inside, 0).long().sub_(bins.first).clamp_(max=bins.count - 1)
    is_inside.logical_and_(slots >= span.start).logical_and_(slots < span.stop)
    return slots.sub_(span.start), is_inside


def _integer_slots(values: Tensor, bins: IntegerBins, span: slice) -> tuple[Tensor, Tensor]:
    starts, most = bins.edges(span)
    slots = torch.searchsorted(starts.to(values.device), values, right=True).sub_(1)
    # As a tensor, since a Python number may reach the GPU as a float32.
    is_inside = values <= torch.tensor([most], device=values.device)
    return slots, is_inside.logical_and_(slots >= 0)


def count(values: Tensor, bins: Bins, repeats: int, out: Tensor) -> Job:
    def tally(tile: Tensor, span: slice, counts: Tensor) -> None:
        if isinstance(bins, FloatBins):
            slots, is_inside = _float_slots(tile.view(-1), bins, span)
        else:
            slots, is_inside = _integer_slots(tile.view(-1), bins, span)
        found = torch.zeros_like(counts, dtype=torch.int32)
        found.scatter_add_(0, slots.clamp_(0, len(counts) - 1), is_inside.int())
        counts.add_(found.long())

    nest = Counting("portable", values, bins, out, dtype=bins.dtype, contiguous=True)
    for dtype in (bins.dtype, torch.int64, torch.bool, torch.bool):
        nest.temporary(nest.of_values, dtype)
    nest.details.update(cost=8 * PASS, fixed_scratch_bytes=64)  # The ops for a bin, and a scatter.
    return nest.counting_job(tally, repeats, MOST_SCATTERED, bytes_per_bin=12)
