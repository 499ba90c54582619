"""A histogram whose range grows without moving any value to a wrong bin.

Bins are a power of two wide, and one of them starts at zero. A wider grid is then made of whole
bins of a narrower one, so the counts do not depend on how the values were split or ordered.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_tiled.backends.shared.binning import FloatBins
from torch_tiled.ops.histograms import count_into
from torch_tiled.tiling import inside_op

LEAST_BINS = 4
_LEAST_EXPONENT = -100  # Far below any useful scale, and clear of float32's subnormals.


@dataclass(frozen=True)
class Histogram:
    """Bin i holds the values from (first + i) * 2**exponent up to the next bin's."""

    counts: Tensor  # int64, on the host.
    exponent: int
    first: int
    least: float  # Of the values: infinity while there are none.
    most: float

    @classmethod
    def empty(cls, bins: int) -> "Histogram":
        counts = torch.zeros(bins, dtype=torch.int64, device="cpu")
        return cls(counts, _LEAST_EXPONENT, 0, math.inf, -math.inf)

    @property
    def is_empty(self) -> bool:
        return self.least > self.most

    @property
    def edges(self) -> Tensor:
        """The ends of all bins, in float64."""
        numbers = torch.arange(len(self.counts) + 1, dtype=torch.float64, device="cpu")
        return (numbers + self.first) * 2.0**self.exponent

    def flaw(self) -> str | None:
        """Why no values could have made this histogram, if so."""
        bins = len(self.counts)
        if bins < LEAST_BINS or self.counts.min() < 0:
            return f"it needs {LEAST_BINS} or more counts, none of them negative"
        expected = Histogram.empty(bins)
        if self.counts.any():
            if not -math.inf < self.least <= self.most < math.inf:
                return f"it has counts, but its values run from {self.least} to {self.most}"
            expected = expected._covering(self.least, self.most)
        if self._grid() != expected._grid():
            return f"its bins and counts do not suit values from {self.least} to {self.most}"
        return None

    def with_values(self, op: str, values: Tensor, least: float, most: float) -> "Histogram":
        """This histogram with those of `values` added that lie from `least` to `most`."""
        grown = self._covering(least, most)
        width = 2.0**grown.exponent
        bins = FloatBins(len(self.counts), torch.float32, least, most, width, first=grown.first)
        found = torch.empty_like(grown.counts)
        with inside_op():
            count_into(op, values, bins, found)
        grown.counts.add_(found)
        return grown

    def merged(self, other: "Histogram") -> "Histogram":
        if other.is_empty:
            return self
        grown = self._covering(other.least, other.most)
        grown.counts.add_(other._covering(grown.least, grown.most).counts)
        return grown

    def _grid(self) -> tuple[float, ...]:
        return self.exponent, self.first, self.least, self.most

    def _covering(self, least: float, most: float) -> "Histogram":
        """New counts of the same values, on the finest grid that also holds these two and zero."""
        least, most, bins = min(least, self.least), max(most, self.most), len(self.counts)
        low, high = min(least, 0.0), max(most, 0.0)
        exponent = _LEAST_EXPONENT
        if high > low:
            exponent = max(math.frexp((high - low) / bins)[1] - 1, exponent)
        while high // 2.0**exponent - low // 2.0**exponent >= bins:
            exponent += 1
        first = int(low // 2.0**exponent)
        if (exponent, first) == (self.exponent, self.first):  # As for nearly every later batch.
            return Histogram(self.counts.clone(), exponent, first, least, most)

        numbers = torch.arange(self.first, self.first + bins, device="cpu")
        moved = (numbers >> min(exponent - self.exponent, 62)).sub_(first).clamp_(0, bins - 1)
        counts = torch.zeros_like(self.counts).index_add_(0, moved, self.counts)
        return Histogram(counts, exponent, first, least, most)
