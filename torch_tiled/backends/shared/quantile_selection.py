"""Finds the values of given ordinals in each row of a tile, with the kernels of any backend.

A short row is selected from in one piece. A long one is never moved: each pass counts the next
digit of the keys that begin as a wanted one does, which tells that digit of the wanted key.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared.keys import key_bits, key_dtype
from torch_tiled.backends.shared.quantile_ordinals import Quantiles
from torch_tiled.tiling import UNLIMITED, Axis, Job, Nest, Tile, axes_of, device_of, limits_for

_MOST_QUANTILES = 1024  # In a tile: kMostTargets of csrc/cpu/quantiles.cpp, at two ends each.
_LEAST_BITS, _MOST_BITS = 8, 16
_EFFICIENT_VALUES = 2**16
_ROWS_IN_A_CACHE_LINE, _FEW_ROWS = 16, 8
_NUMBERS_PER_TARGET = 16  # Ordinals, weights, keys, positions and such that are alive at once.
_BUDGET_PER_COUNT = 256  # Leaves most of a small budget to the values.


class Rows(NamedTuple):
    """A tensor whose first `dims` dimensions number the rows, and whose others make up each."""

    tensor: Tensor
    dims: int

    @property
    def length(self) -> int:
        return self.tensor.shape[self.dims :].numel()


class Kernels(ABC):
    """`values` is a contiguous (rows, length) tile, and other tensors are (rows, targets).

    Ordinals, keys and prefixes rise along each row. They are on the selector's `ledger`.
    Equal keys are told apart by their occurrence: how many come before in the row.
    """

    route: str
    longest_short_row: int
    largest_table: int  # Of counts, over all targets, that is still quick to count in.
    most_values: int  # That one call can count.

    @abstractmethod
    def declare_needs(self, selector: "Selector") -> None:
        """Its temporaries, and among the `details` the cost and the fixed bytes of scratch."""

    @abstractmethod
    def count_nans(self, values: Tensor) -> Tensor:
        """Of shape (rows, 1)."""

    @abstractmethod
    def select(self, values: Tensor, ordinals: Tensor) -> tuple[Tensor, Tensor]:
        """The key and the occurrence at each ordinal."""

    @abstractmethod
    def count_first_digits(self, values: Tensor, bits: int, counts: Tensor) -> None:
        """Adds to (rows, 2**bits + 1) counts: of the leading bits from the least, then of NaN."""

    @abstractmethod
    def count_digits(
        self, values: Tensor, prefixes: Tensor, shift: int, bits: int, counts: Tensor
    ) -> None:
        """Adds to (rows, targets * 2**bits) counts of the digit that follows each prefix.

        The digit ends `shift` bits before the key. Of equal prefixes, only the first has counts.
        """

    @abstractmethod
    def locate(self, values: Tensor, keys: Tensor, occurrences: Tensor) -> Tensor:
        """The position of each occurrence, or -1. It takes those seen off `occurrences`."""


class Selection(NamedTuple):
    keys: Tensor  # In rising order.
    occurrences: Tensor
    order: Tensor  # Which end of which quantile each key is.
    weights: Tensor

    def by_quantile(self, rising: Tensor) -> Tensor:
        return torch.empty_like(rising).scatter_(1, self.order, rising)


class Selector(Nest):
    """A tile has whole rows if they are short, or else its steps walk each row in order."""

    def __init__(self, kernels: Kernels, rows: Rows, quantiles: Quantiles, is_short: bool) -> None:
        self.kernels, self.quantiles = kernels, quantiles
        tensor, count, route = rows.tensor, len(quantiles.q), kernels.route
        self.rows = axes_of("rows", tensor.shape[: rows.dims])
        self.values = axes_of("values", tensor.shape[rows.dims :])
        self.values[-1].efficient = _EFFICIENT_VALUES
        for axis in self.values:
            axis.least = UNLIMITED if is_short else 1
        for axis, stride in zip(self.rows, tensor.stride(), strict=False):
            axis.efficient = min(_ROWS_IN_A_CACHE_LINE, axis.extent) if stride == 1 else 1
        self.quantile_axis = Axis("quantiles", count, efficient=count, most=_MOST_QUANTILES)
        self.of_values = [*self.rows, *self.values]
        self.of_quantiles = [*self.rows, self.quantile_axis]
        super().__init__(device_of(tensor), [*self.of_values, self.quantile_axis], route)
        # Ordinals and counts need float64, which MPS lacks, and a few are quicker on the host.
        is_on_host = self.device.type == "mps" or tensor.shape[: rows.dims].numel() <= _FEW_ROWS
        self.ledger = torch.device("cpu") if is_on_host else self.device
        self.digit_bits = None if is_short else self._digit_bits(rows)

        # A contiguous tensor is cut into contiguous tiles, which CPU kernels need not stage.
        is_in_place = route == "cpu" and tensor.is_contiguous()
        dtype = accumulation_dtype(tensor.dtype) if route == "portable" else None
        if not tensor.is_floating_point():
            dtype = key_dtype(tensor.dtype)
            is_in_place &= dtype == tensor.dtype
        self.source = self.read(tensor, dtype, self.of_values, contiguous=not is_in_place)

    def selecting_job(self, kernel: Callable[[Tile], None], *, locates: bool) -> Job:
        """For a kernel that calls `select`, and also `positions` if it `locates`."""
        ends, passes = self.quantiles.ends, 1
        self.temporary([*self.of_quantiles, ends], torch.int64, _NUMBERS_PER_TARGET)
        if bits := self.digit_bits:
            self.temporary([*self.of_quantiles, max(ends << bits, 2**bits + 1)], torch.int64, 3)
            passes = math.ceil(key_bits(self.source.tensor.dtype) / bits)
        self.bound("a count", self.of_values, self.kernels.most_values)
        self.kernels.declare_needs(self)
        untimed = [self.quantile_axis]
        return self.job(kernel, reduced=self.values, passes=passes + locates, untimed=untimed)

    def select(self, tile: Tile) -> Selection:
        if self.digit_bits is not None:
            return self._select_by_counting(tile, self.digit_bits)
        values = self.as_rows(tile.read(self.source))
        ordinals, order, weights = self._rising_ordinals(tile, self.kernels.count_nans(values))
        return Selection(*self.kernels.select(values, ordinals), order, weights)

    def positions(self, tile: Tile, selection: Selection) -> Iterator[tuple[Tile, Tensor]]:
        """Each step that has a selected value, and where in it each is, or -1."""
        for step in tile.steps():
            values = self.as_rows(step.read(self.source))
            found = self.kernels.locate(values, selection.keys, selection.occurrences)
            if (found >= 0).any():
                yield step, selection.by_quantile(found)

    def as_rows(self, values: Tensor) -> Tensor:
        return values.view(values.shape[: len(self.rows)].numel(), -1)

    def _digit_bits(self, rows: Rows) -> int:
        """For the fewest passes whose counts are small beside the rows and within the limits."""
        limits, ends = limits_for(self.device), self.quantiles.ends
        tables = math.prod([axis.efficient for axis in self.rows])
        tables *= min(self.quantile_axis.extent, _MOST_QUANTILES)
        wished = min(self.kernels.largest_table, rows.length // 4) // max(tables * ends, 1)
        allowed = min(limits.max_elements - 1, limits.budget // _BUDGET_PER_COUNT) // ends
        counts = min(max(wished, 2**_LEAST_BITS), 2**_MOST_BITS, max(allowed, 2))
        bits = key_bits(rows.tensor.dtype)
        passes = math.ceil(bits / (counts.bit_length() - 1))
        return math.ceil(bits / passes)

    def _rising_ordinals(self, tile: Tile, nans: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        span, length = tile.span(self.quantile_axis), math.prod(map(tile.length, self.values))
        nans = nans.to(self.ledger)
        ordinals, weights = self.quantiles.ordinals_and_weights(span, length, nans)
        ordinals, order = ordinals.sort(dim=1, stable=True)
        return ordinals.expand(len(nans), -1), order.expand(len(nans), -1), weights

    def _select_by_counting(self, tile: Tile, bits: int) -> Selection:
        rows = math.prod(map(tile.length, self.rows))
        counts = torch.zeros(rows, 2**bits + 1, dtype=torch.int64, device=self.ledger)
        for step in tile.steps():
            self.kernels.count_first_digits(self.as_rows(step.read(self.source)), bits, counts)
        ordinals, order, weights = self._rising_ordinals(tile, counts[:, -1:])
        digits, ordinals = _narrow(counts, torch.zeros_like(ordinals), ordinals)
        dtype = self.source.tensor.dtype
        prefixes = (digits - 2 ** (bits - 1)).to(key_dtype(dtype))
        if (is_nan := digits == 2**bits).any():  # Counted apart, they now rejoin their digit.
            prefixes -= is_nan.to(prefixes.dtype)
            ordinals += is_nan * counts[:, -2:-1]

        width = 8 * prefixes.itemsize
        shift, unused = width - bits, width - key_bits(dtype)
        while shift > unused:
            bits = min(bits, shift - unused)
            shift -= bits
            del counts
            counts = ordinals.new_zeros(rows, ordinals.shape[1] << bits)
            for step in tile.steps():
                values = self.as_rows(step.read(self.source))
                self.kernels.count_digits(values, prefixes, shift, bits, counts)
            tables = torch.searchsorted(prefixes, prefixes) << bits
            digits, ordinals = _narrow(counts, tables, ordinals)
            prefixes = (prefixes << bits).add_(digits)
        return Selection(prefixes << unused, ordinals, order, weights)


def _narrow(counts: Tensor, tables: Tensor, ordinals: Tensor) -> tuple[Tensor, Tensor]:
    """The digit at each ordinal of the table that starts at `tables`, and the ordinal in that."""
    passed = counts.cumsum(1)

    def before(places: Tensor) -> Tensor:
        return passed.gather(1, places).sub_(counts.gather(1, places))

    ordinals = before(tables).add_(ordinals)
    places = torch.searchsorted(passed, ordinals, right=True)
    return places - tables, ordinals.sub_(before(places))
