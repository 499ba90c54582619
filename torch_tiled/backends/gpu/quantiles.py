"""Quantiles of long rows by the kernel of csrc/metal/quantiles.metal."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_tiled.backends.gpu import metal
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import quantiles as portable
from torch_tiled.backends.shared import quantiles as shared
from torch_tiled.backends.shared.quantiles import Rows
from torch_tiled.backends.shared.ranking import Quantiles
from torch_tiled.backends.shared.selection import Needs, Search
from torch_tiled.tiling import Job

_GROUP_SIZE = 256
_VALUES_PER_GROUP = 2**14  # Enough to pay for clearing and merging the group's own counts.
_MOST_GROUPS = 1024


class _MetalKernels(portable.PortableKernels):
    route = "metal"
    largest_table = 4096  # kLocalSlots of the kernel.
    most_values = 2**31 - 1

    def needs(self, search: Search) -> Needs:
        return Needs(cost=1000)

    def count_first_digits(self, values: Tensor, bits: int, counts: Tensor) -> None:
        _count(values, None, 32 - bits, bits, counts)

    def count_digits(
        self, values: Tensor, prefixes: Tensor, shift: int, bits: int, counts: Tensor
    ) -> None:
        _count(values, prefixes.to(values.device), shift, bits, counts)


def _count(values: Tensor, prefixes: Tensor | None, shift: int, bits: int, counts: Tensor) -> None:
    rows, length = values.shape
    found = values.new_zeros(counts.shape, dtype=torch.int32)
    sizes = length, counts.shape[1], 0 if prefixes is None else prefixes.shape[1], shift, bits
    metal.kernel("quantiles", "count_digits", SCALAR=values.dtype)(
        values,
        found.new_zeros(1) if prefixes is None else prefixes,
        found,
        sizes,
        groups=(min(metal.groups_for(length, _VALUES_PER_GROUP), _MOST_GROUPS), rows),
        group_size=(_GROUP_SIZE, 1),
    )
    counts += found.cpu()


def _cases() -> Iterator[Arguments]:
    for dtype in metal.FLOAT_DTYPES:
        values = torch.randn(2, _MetalKernels.longest_short_row + 9)
        values[0, ::3], values[1, ::50], values[1, 7] = 0, torch.nan, -torch.inf
        q = (0.5, 0.0, 0.9, 1.0) + (0.37,) * 16 * (dtype == torch.bfloat16)
        quantiles = Quantiles(q=q, interpolation="nearest", ignore_nan=True)
        yield Rows(values.to(dtype), 1), quantiles, None, torch.empty(2, len(q), dtype=dtype)


@native_route("quantiles", reference=portable.pick, cases=_cases, float64=False)
def pick(rows: Rows, quantiles: Quantiles, other: Tensor | None, out: Tensor) -> Job | None:
    if other is not None or rows.length <= _MetalKernels.longest_short_row:
        return None
    return shared.pick(_MetalKernels(), rows, quantiles, None, out)
