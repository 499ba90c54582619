"""Quantiles of long rows by the kernel of csrc/gpu/quantiles.metal."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_tiled.backends.gpu import counting, watchdog
from torch_tiled.backends.gpu.kernels import FLOAT_DTYPES, Family, route_for
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import quantiles as portable
from torch_tiled.backends.shared import quantiles as shared
from torch_tiled.backends.shared.quantile_ordinals import Quantiles
from torch_tiled.backends.shared.quantile_selection import Rows, Selector
from torch_tiled.tiling import Job

_FAMILY = Family("quantiles", SCALAR=FLOAT_DTYPES)


class _Kernels(portable.PortableKernels):
    largest_table = counting.NEAR_SLOTS
    most_values = counting.MOST_VALUES

    def __init__(self, route: str) -> None:
        self.route = route

    def declare_needs(self, selector: Selector) -> None:
        selector.details["cost"] = counting.COST

    def count_first_digits(self, values: Tensor, bits: int, counts: Tensor) -> None:
        _count(values, None, 32 - bits, bits, counts)

    def count_digits(
        self, values: Tensor, prefixes: Tensor, shift: int, bits: int, counts: Tensor
    ) -> None:
        _count(values, prefixes.contiguous().to(values.device), shift, bits, counts)


def _count(values: Tensor, prefixes: Tensor | None, shift: int, bits: int, counts: Tensor) -> None:
    is_near = counts.device == values.device  # Or they are kept on the host.
    found = counts if is_near else values.new_zeros(counts.shape, dtype=torch.int64)
    digit = 0 if prefixes is None else prefixes.shape[1], shift, bits
    counting.count(_FAMILY, "count_digits", values, found, prefixes, digit)
    if not is_near:
        counts += watchdog.to_host(found)


def _cases() -> Iterator[Arguments]:
    for dtype in FLOAT_DTYPES:
        values = torch.randn(2, _Kernels.longest_short_row + 9)
        values[0, ::3], values[1, ::50], values[1, 7] = 0, torch.nan, -torch.inf
        q = (0.5, 0.0, 0.9, 1.0) + (0.37,) * 16 * (dtype == torch.bfloat16)
        quantiles = Quantiles(q=q, interpolation="nearest", ignore_nan=True)
        yield Rows(values.to(dtype), 1), quantiles, None, torch.empty(2, len(q), dtype=dtype)


@native_route("quantiles", portable.pick, _cases, float64=False)
def pick(rows: Rows, quantiles: Quantiles, other: Tensor | None, out: Tensor) -> Job | None:
    is_long = rows.length > _Kernels.longest_short_row
    if other is not None or not is_long or rows.tensor.dtype not in FLOAT_DTYPES:
        return None
    return shared.pick(_Kernels(route_for(rows.tensor)), rows, quantiles, None, out)
