"""Histograms by the kernel of csrc/metal/histograms.metal."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import INTEGER_TYPES
from torch_tiled.backends.gpu import metal
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import histograms as portable
from torch_tiled.backends.shared.binning import Bins, FloatBins, IntegerBins
from torch_tiled.backends.shared.histograms import counting_job
from torch_tiled.tiling import Job

_GROUP_SIZE = 256
_VALUES_PER_GROUP = 2**14  # Enough to pay for clearing and merging the group's own counts.
_MOST_GROUPS = 1024


def _cases() -> Iterator[Arguments]:
    def case(values: Tensor, bins: Bins) -> Arguments:
        return values, bins, 1, torch.empty(bins.count, dtype=torch.int64)

    for count in (37, 5000):
        edges = torch.linspace(-1.3, 2.9, count + 1)
        around = [edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1)]
        odd = torch.tensor([0.0, 0.0, torch.nan, torch.inf, -torch.inf])
        values = torch.cat([*around, odd, torch.randn(2000).relu()])
        for dtype in metal.FLOAT_DTYPES if count < 100 else [torch.float32]:
            yield case(values.to(dtype)[1:], FloatBins.between(-1.3, 2.9, count, torch.float32))
    grid = FloatBins(count=64, dtype=torch.float32, low=-8.0, high=8.0, width=0.25, first=-32)
    yield case(torch.randn(2 * _VALUES_PER_GROUP + 6)[::2], grid)
    for dtype in INTEGER_TYPES:
        yield case(torch.arange(-120, 120).to(dtype), IntegerBins(-7, 100, 13))
    yield case(torch.arange(99) + 2**60, IntegerBins(2**60 + 3, 2**60 + 90, 7))


@native_route("histograms", reference=portable.count, cases=_cases, float64=False)
def count(values: Tensor, bins: Bins, repeats: int, out: Tensor) -> Job | None:
    if values.dtype not in (metal.FLOAT_DTYPES if isinstance(bins, FloatBins) else INTEGER_TYPES):
        return None

    def tally(tile: Tensor, span: slice, counts: Tensor) -> None:
        rule: list[metal.Argument]
        if isinstance(bins, FloatBins):
            kernel = metal.kernel("histograms", "count_values", SCALAR=tile.dtype)
            rule = [list(bins.formula), bins.floors(span)]
        else:
            kernel = metal.kernel("histograms", "count_values", SCALAR=tile.dtype, INTEGERS=1)
            starts, most = bins.edges(span)
            rule = [starts.to(tile.device), most]
        tile, found = tile.view(-1), torch.zeros_like(counts, dtype=torch.int32)
        groups = min(metal.groups_for(len(tile), _VALUES_PER_GROUP), _MOST_GROUPS)
        sizes = len(tile), tile.stride(0), len(counts)
        kernel(tile, found, *sizes, *rule, groups=groups, group_size=_GROUP_SIZE)
        counts.add_(found.long())

    return counting_job(
        "metal",
        values,
        bins,
        repeats,
        out,
        tally,
        cost=1000,
        most_values=2**31 - 1,
        bytes_per_bin=12,
        contiguous=values.dim() > 1,
    )
