"""Quantiles by the kernels of csrc/cpu/quantiles.cpp."""

from typing import Any, cast

import torch
from torch import Tensor

from torch_tiled.backends.shared import quantiles as shared
from torch_tiled.backends.shared.keys import key_dtype
from torch_tiled.backends.shared.quantile_ordinals import INTERPOLATIONS, Quantiles
from torch_tiled.backends.shared.quantile_selection import Kernels, Rows, Selector
from torch_tiled.common import native
from torch_tiled.tiling import PASS, UNLIMITED, Job, Tile

_VALUES_PER_WORKER = 2**15
_COPIES = 4  # Of each first digit's count, as kCopies in the kernel.
_PADDING = 16  # Numbers between the scratch of workers, which keep them off each other's lines.


class _CpuKernels(Kernels):
    route = "cpu"
    longest_short_row = 2**18
    largest_table = 2**19
    most_values = 2**32 - 1

    def __init__(self, rows: Rows) -> None:
        shares = rows.tensor.numel() // _VALUES_PER_WORKER
        self._length = rows.length
        self._workers = max(min(torch.get_num_threads(), shares), 1)

    def declare_needs(self, selector: Selector) -> None:
        if (bits := selector.digit_bits) is None:
            key_bytes = key_dtype(selector.source.tensor.dtype).itemsize
            bytes_each = (2 * self._length + 2 * _PADDING) * key_bytes
            cost = 3 * PASS  # Make the keys, count them, keep some.
        else:
            selector.temporary([selector.quantile_axis], torch.int32, self._workers * 2 << bits)
            bytes_each = 4 * (_COPIES * (2**bits + 1) + _PADDING)
            # A few targets are compared as fast as values are read. More are looked up one by one.
            cost = PASS // 2 if selector.quantile_axis.extent <= 4 else 3 * PASS
        selector.details.update(cost=cost, fixed_scratch_bytes=self._workers * bytes_each)

    def count_nans(self, values: Tensor) -> Tensor:
        counts = values.new_empty(len(values), 1, dtype=torch.int64)
        native.run("count_nans", values, counts)
        return counts

    def select(self, values: Tensor, ordinals: Tensor) -> tuple[Tensor, Tensor]:
        keys = ordinals.new_empty(ordinals.shape, dtype=key_dtype(values.dtype))
        occurrences = ordinals.new_empty(ordinals.shape)
        native.run("select_ordinals", values, ordinals, keys, occurrences, self._rooms(values))
        return keys, occurrences

    def count_first_digits(self, values: Tensor, bits: int, counts: Tensor) -> None:
        scratch = self._tallies(values, _COPIES * counts.shape[1])
        native.run("count_first_digits", values, bits, counts, scratch)

    def count_digits(
        self, values: Tensor, prefixes: Tensor, shift: int, bits: int, counts: Tensor
    ) -> None:
        scratch = self._tallies(values, counts.shape[1])
        native.run("count_digits", values, prefixes, shift, bits, counts, scratch)

    def locate(self, values: Tensor, keys: Tensor, occurrences: Tensor) -> Tensor:
        positions = torch.full_like(occurrences, -1)
        native.run("locate_keys", values, keys, occurrences, positions)
        return positions

    def in_one_kernel(self, job: Job, quantiles: Quantiles) -> Job:
        """A few quantiles of short rows of floats, or their gradient, need no ledger."""
        source, each, *total = cast(list[Any], job.operands)
        is_plain = source.tensor.is_floating_point() and not quantiles.slope and len(job.axes) <= 8

        def kernel(tile: Tile) -> None:
            values = tile.read(source).view(-1, self._length)
            q = values.new_tensor(quantiles.q[tile.span(job.axes[-1])], dtype=torch.float64)
            rule = q, INTERPOLATIONS.index(quantiles.interpolation), quantiles.ignore_nan
            ends = (tile.read(each), tile.update(*total)) if total else (tile.write(each), None)
            native.run("take_quantiles", values, *rule, *ends, self._rooms(values))

        if is_plain and len(quantiles.q) <= 8 and job.reduced[-1].least == UNLIMITED:
            job.kernel = kernel
        return job

    def _rooms(self, values: Tensor) -> Tensor:
        shape = min(self._workers, len(values)), 2 * (values.shape[1] + _PADDING)
        return values.new_empty(shape, dtype=key_dtype(values.dtype))

    def _tallies(self, values: Tensor, slots: int) -> Tensor:
        shares = values.shape[1] // max(_VALUES_PER_WORKER, slots)
        workers = max(min(self._workers, shares), 1)
        return values.new_empty(workers, slots + _PADDING, dtype=torch.int32)


def pick(rows: Rows, quantiles: Quantiles, other: Tensor | None, out: Tensor) -> Job:
    job = shared.pick(kernels := _CpuKernels(rows), rows, quantiles, other, out)
    is_own = other is None and out.dtype == rows.tensor.dtype
    return kernels.in_one_kernel(job, quantiles) if is_own else job


def spread(rows: Rows, quantiles: Quantiles, grad: Tensor, out: Tensor) -> Job:
    job = shared.spread(kernels := _CpuKernels(rows), rows, quantiles, grad, out)
    return kernels.in_one_kernel(job, quantiles)
