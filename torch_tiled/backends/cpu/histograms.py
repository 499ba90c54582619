"""Histograms by the kernels of csrc/cpu/histograms.cpp."""

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import INTEGER_TYPES, accumulation_dtype
from torch_tiled.backends.shared.binning import Bins, FloatBins
from torch_tiled.backends.shared.histograms import Counting
from torch_tiled.common import native
from torch_tiled.tiling import PASS, Job

_MOST_BINS = 2**29  # The kernel numbers bins in 32 bits.
_VALUES_PER_WORKER = 2**15
# Neighbours count in different copies of a bin, so that they need not wait for each other.
_COPIES, _MOST_BINS_TO_COPY = 4, 4096


def count(values: Tensor, bins: Bins, repeats: int, out: Tensor) -> Job | None:
    if values.dim() > native.MOST_DIMS or bins.count > _MOST_BINS:
        return None
    if isinstance(bins, FloatBins):
        needs_cast = accumulation_dtype(values.dtype) != bins.dtype
    else:
        needs_cast = values.dtype not in INTEGER_TYPES
    shares = values.numel() // max(_VALUES_PER_WORKER, bins.count)
    workers = max(min(torch.get_num_threads(), shares), 1)
    copies = _COPIES if shares and bins.count <= _MOST_BINS_TO_COPY else 1

    def scratch_bytes(bin_count: int) -> int:
        return native.run("histogram_scratch_bytes", bin_count, workers, copies)

    def tally(tile: Tensor, span: slice, counts: Tensor) -> None:
        scratch = counts.new_empty(scratch_bytes(len(counts)), dtype=torch.uint8)
        common = tile, counts, scratch, workers, copies
        if isinstance(bins, FloatBins):
            native.run("count_floats", *common, *bins.formula, *bins.floors(span))
        else:
            native.run("count_integers", *common, *bins.edges(span))

    nest = Counting("cpu", values, bins, out, dtype=bins.dtype if needs_cast else None)
    # Vectors bin floats as fast as they are read. Integers and many bins go one by one.
    cost = PASS // 2 if isinstance(bins, FloatBins) and copies > 1 else 3 * PASS
    nest.details.update(cost=cost, fixed_scratch_bytes=scratch_bytes(0) + 64 * workers)
    return nest.counting_job(tally, repeats, 2**32 - 1, bytes_per_bin=4 * workers * copies)
