"""Histograms by the kernels of csrc/gpu/histograms.metal."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import INTEGER_TYPES
from torch_tiled.backends.gpu import counting
from torch_tiled.backends.gpu.kernels import FLOAT_DTYPES, Family, route_for
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import histograms as portable
from torch_tiled.backends.shared.binning import Bins, FloatBins, IntegerBins
from torch_tiled.backends.shared.histograms import Counting
from torch_tiled.tiling import Job

_KERNELS = Family("histograms", SCALAR=(*FLOAT_DTYPES, *INTEGER_TYPES))
_MOST_BINS = 2**30  # Counted from the bin of 0. The kernels number them in 32 bits.


def _cases() -> Iterator[Arguments]:
    def case(values: Tensor, bins: Bins) -> Arguments:
        return values, bins, 1, torch.empty(bins.count, dtype=torch.int64)

    for count in (37, 5000):
        edges = torch.linspace(-1.3, 2.9, count + 1)
        around = [edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1)]
        odd = torch.tensor([0.0, 0.0, torch.nan, torch.inf, -torch.inf])
        values = torch.cat([*around, odd, torch.randn(2000).relu()])
        for dtype in FLOAT_DTYPES if count < 100 else [torch.float32]:
            yield case(values.to(dtype)[1:], FloatBins.between(-1.3, 2.9, count, torch.float32))
    grid = FloatBins(count=64, dtype=torch.float32, low=-8.0, high=8.0, width=0.25, first=-32)
    yield case(torch.randn(2**16 + 6)[::2], grid)
    for dtype in INTEGER_TYPES:
        yield case(torch.arange(-120, 120).to(dtype), IntegerBins(-7, 100, 13))
    yield case(torch.arange(99) + 2**60, IntegerBins(2**60 + 3, 2**60 + 90, 7))


@native_route("histograms", portable.count, _cases, float64=False)
def count(values: Tensor, bins: Bins, repeats: int, out: Tensor) -> Job | None:
    if values.dtype not in (FLOAT_DTYPES if isinstance(bins, FloatBins) else INTEGER_TYPES):
        return None
    if bins.count + (abs(bins.first) if isinstance(bins, FloatBins) else 0) > _MOST_BINS:
        return None

    def tally(tile: Tensor, span: slice, counts: Tensor) -> None:
        tensors = tile.view(1, -1), counts[None]
        if isinstance(bins, FloatBins):
            formula = tuple(map(float, bins.formula))
            counting.count(_KERNELS, "count_floats", *tensors, formula, *bins.floors(span))
        else:
            starts, most = bins.edges(span)
            counting.count(_KERNELS, "count_integers", *tensors, starts.to(tile.device), most)

    nest = Counting(route_for(values), values, bins, out, contiguous=values.dim() > 1)
    nest.details["cost"] = counting.COST
    return nest.counting_job(tally, repeats, counting.MOST_VALUES, bytes_per_bin=1)
