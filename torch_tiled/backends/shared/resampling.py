"""The geometry of upsampling, adaptive averages and padding from the edges.

Each is a sparse linear map along each spatial dimension in turn, and its gradient is the transposed
map. The maps are read off torch's CPU kernels, so every mode and option means what it does there.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared.sliding import spatial_ndim
from torch_tiled.errors import NoTileFits
from torch_tiled.tiling import inside_op
from torch_tiled.tiling.call import Call

_MOST_PROBED = 2**26  # Elements on the host, for one dimension.
_SUPPORT = 4  # No filter reaches further, in pixels of the coarser side.


class _Entries(NamedTuple):
    """Of a sparse matrix, by rows."""

    rows: Tensor
    columns: Tensor
    weights: Tensor


def _entries(call: Call, dim: int, before: int, after: int) -> _Entries:
    """Of the forward map along a spatial dimension, from `before` to `after` elements."""
    ndim, rows = spatial_ndim(call), torch.arange(after)
    if "pad" in call.name:
        sides = call["padding"][2 * (ndim - 1 - dim) :][:2]
        mode = "reflect" if "reflection" in call.name else "replicate"
        columns = torch.nn.functional.pad(torch.arange(before).double()[None], sides, mode)[0]
        return _Entries(rows, columns.long(), torch.ones(after, dtype=torch.float32))
    # Each comb has a tooth in every band, so one output meets just one tooth of it.
    radius = math.ceil(_SUPPORT * max(before / after, 1)) + 2
    band = min(2 * radius + 1, before)
    if band * max(before, after) > _MOST_PROBED:
        raise NoTileFits("one of its lines is too long")
    teeth = torch.arange(band)
    dtype = accumulation_dtype(call.inputs[0].dtype).to_real()
    is_tooth = torch.arange(before) % band == teeth[:, None]
    combs = is_tooth.to(dtype if dtype.is_floating_point else torch.float32)
    # Always along the last dimension: the CPU's antialiasing is wrong for a result of width 1.
    shape, size = ([*[1] * (ndim - 1), length] for length in (before, after))
    scales = [name for name in call.arguments if name.startswith("scales")]
    options = {scales[-1]: call[scales[dim]]} if scales else {}
    if "align_corners" in call.arguments:
        options["align_corners"] = call["align_corners"]
    forward = getattr(torch.ops.aten, call.name.removesuffix("_backward")).default
    weights = forward(combs.view(1, band, *shape), size, **options).reshape(band, after).T
    first = (((rows.double() + 0.5) * before / after).long() - radius).clamp(0, before - band)
    rows, tooth = weights.nonzero().unbind(1)
    return _Entries(rows, first[rows] + (tooth - first[rows]) % band, weights[rows, tooth])


class LineMap:
    """The same number of taps for each element of the result, some of them with weight 0."""

    def __init__(self, entries: _Entries, length: int, source_length: int) -> None:
        order = entries.rows.argsort(stable=True)
        rows, columns, weights = (each[order] for each in entries)
        counts = rows.bincount(minlength=length)
        taps = torch.arange(len(rows)) - (counts.cumsum(0) - counts)[rows]
        slope = source_length / length
        expected = (torch.arange(length).double() * slope).long()
        self.indices = expected.index_put((rows,), columns).repeat(max(int(counts.max()), 1), 1)
        self.indices[taps, rows] = columns
        self.weights = weights.new_zeros(self.indices.shape).index_put_((taps, rows), weights)
        self.is_copy = len(self.weights) == 1 and bool((self.weights == 1).all())
        least, most = (self.indices - expected).aminmax()
        self.slope, self.spread = slope, int(most - least) + 2  # Bound the length of a part.

    def part(self, start: int, stop: int) -> slice:
        least, most = self.indices[:, start:stop].aminmax()
        return slice(int(least), int(most) + 1)

    def __call__(self, window: Tensor, dim: int, span: slice) -> Tensor:
        first, total = self.part(span.start, span.stop).start, None
        for index, weight in zip(self.indices[:, span], self.weights[:, span], strict=True):
            term = window.index_select(dim, (index - first).to(window.device))
            if not self.is_copy:
                weight = weight.view(-1, *[1] * (-1 - dim))
                term.mul_(weight.to(window.device))
                if not weight.all():  # Or an infinity there would give NaN.
                    term.masked_fill_((weight == 0).to(window.device), 0)
            total = term if total is None else total.add_(term)
        assert total is not None
        return total


def line_maps(call: Call, shape: Sequence[int]) -> list[LineMap]:
    """One for each spatial dimension of a result of this shape."""
    source, ndim = call.inputs[0], spatial_ndim(call)
    maps = []
    for dim, lengths in enumerate(zip(source.shape[-ndim:], shape[-ndim:], strict=True)):
        with inside_op():  # The CPU may be patched too.
            if "backward" in call.name:
                columns, rows, weights = _entries(call, dim, *lengths[::-1])
            else:
                rows, columns, weights = _entries(call, dim, *lengths)
            maps.append(LineMap(_Entries(rows, columns, weights), *lengths[::-1]))
    return maps
