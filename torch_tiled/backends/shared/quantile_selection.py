"""Finds the values of given ordinals in each row of a tile, with the kernels of any backend.

A short row is selected from in one piece. A long one is never moved: each pass counts the next
digit of the keys that begin as a wanted one does, which tells that digit of the wanted key.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.shared.keys import key_bits, key_dtype
from torch_tiled.backends.shared.quantile_ordinals import Quantiles
from torch_tiled.tiling import Axis, Input, Temporary, Tile


class Needs(NamedTuple):
    """What a backend's kernels add to a job."""

    cost: int  # As `Job.cost`.
    temporaries: Sequence[Temporary] = ()
    fixed_scratch_bytes: int = 0


class Kernels(ABC):
    """`values` is a contiguous (rows, length) tile, and other tensors are (rows, targets).

    Ordinals, keys and prefixes rise along each row. They and all results are on `ledger_device`.
    Equal keys are told apart by their occurrence: how many come before in the row.
    """

    route: str
    longest_short_row: int
    largest_table: int  # Of counts, over all targets, that is still quick to count in.
    most_values: int  # That one call can count.

    @abstractmethod
    def needs(self, selector: "Selector") -> Needs: ...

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


def ledger_device(device: torch.device) -> torch.device:
    """Where ordinals and counts are kept. They need float64, which MPS lacks."""
    return torch.device("cpu") if device.type == "mps" else device


class Selection(NamedTuple):
    keys: Tensor  # In rising order.
    occurrences: Tensor
    order: Tensor  # Which end of which quantile each key is.
    weights: Tensor

    def by_quantile(self, rising: Tensor) -> Tensor:
        return torch.empty_like(rising).scatter_(1, self.order, rising)


@dataclass(frozen=True, kw_only=True)
class Selector:
    """A tile has whole rows, or else its steps walk each row in order."""

    kernels: Kernels
    quantiles: Quantiles
    source: Input
    rows: Sequence[Axis]
    values: Sequence[Axis]
    quantile_axis: Axis
    digit_bits: int | None  # None for short rows.
    ledger: torch.device

    @property
    def counting_passes(self) -> int:
        bits = key_bits(self.source.tensor.dtype)
        return math.ceil(bits / (self.digit_bits or bits))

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

    def _rising_ordinals(self, tile: Tile, nans: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        span, length = tile.span(self.quantile_axis), math.prod(map(tile.length, self.values))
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
            digits, ordinals = _narrow(
                counts, torch.searchsorted(prefixes, prefixes) << bits, ordinals
            )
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
