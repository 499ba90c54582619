"""Chooses the range to quantize from a histogram. All of it is small float64 work on the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_tiled.quant.histogram import Histogram

METHODS = ("minmax", "percentile", "mse", "entropy")

Range = tuple[float, float]

_CANDIDATES = 32  # In one sweep. Each is then narrowed around its best, and swept again.
_SWEEPS = 3
_ROUNDS = 2
_MOST_PAIRS = 2**17  # Of candidates and bins, at once.
_HALF_STEP = 0.501  # With a margin, as a symmetric range ends just half a step past its last level.
_LEAST_COUNT = 1e-3  # Stands for none, where a logarithm is taken.


@dataclass(frozen=True)
class Quantizer:
    """How a range becomes evenly spaced values, as torch.ao's observers have it."""

    steps: int  # quant_max - quant_min
    symmetric: bool
    steps_below_zero: int  # If it is symmetric.

    def grids(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """For each range: the scale, and how many steps lie below zero."""
        low, high = low.clamp(max=0), high.clamp(min=0)
        width = 2 * torch.maximum(-low, high) if self.symmetric else high - low
        scale = (width / self.steps).clamp(min=torch.finfo(torch.float32).tiny)
        if self.symmetric:
            return scale, torch.full_like(scale, self.steps_below_zero)
        return scale, (-low / scale).round()


def choose_range(
    histogram: Histogram, method: str, quantizer: Quantizer, percentile: float
) -> Range:
    """A range within the values' own."""
    if method == "minmax" or histogram.least == histogram.most:
        return histogram.least, histogram.most
    if method == "percentile":
        return _by_percentile(histogram, percentile / 100, quantizer.symmetric)
    return _search(histogram, quantizer, _squared_error if method == "mse" else _divergence)


def _by_percentile(histogram: Histogram, share: float, symmetric: bool) -> Range:
    edges, counts = histogram.edges, histogram.counts
    if symmetric:
        numbers = torch.arange(len(counts), device="cpu") + histogram.first
        folded = torch.zeros_like(counts).index_add_(0, torch.maximum(numbers, ~numbers), counts)
        high = _value_at(edges - edges[0], folded, share)
        low = -high
    else:
        low = -_value_at(-edges.flip(0), counts.flip(0), share)
        high = _value_at(edges, counts, share)
    low, high = (min(max(end, histogram.least), histogram.most) for end in (low, high))
    return min(low, high), max(low, high)


def _value_at(edges: Tensor, counts: Tensor, share: float) -> float:
    """The value that `share` of all are below, taking each bin's to be evenly spread."""
    passed = counts.cumsum(0).double()
    wanted = passed[-1] * share
    bin = int(torch.searchsorted(passed, wanted))
    return float(torch.lerp(edges[bin + 1], edges[bin], (passed[bin] - wanted) / counts[bin]))


def _squared_error(histogram: Histogram, steps: int, scale: Tensor, below: Tensor) -> Tensor:
    """Of rounding and clipping, integrated over each bin as if its values were evenly spread."""
    edges, is_used = histogram.edges.clamp(histogram.least, histogram.most), histogram.counts > 0
    start, stop, counts = (each[is_used] for each in (edges[:-1], edges[1:], histogram.counts))
    stop = torch.maximum(stop, start + 2.0 ** (histogram.exponent - 10))

    def thrice_integral(end: Tensor) -> Tensor:
        place = end / scale + below
        nearest = place.round().clamp_(0, steps)
        return place.sub_(nearest).pow_(3).add_(nearest, alpha=1 / 4)

    errors = thrice_integral(stop).sub_(thrice_integral(start))
    return errors @ (counts.double() / (stop - start)) * scale[:, 0] ** 3


def _divergence(histogram: Histogram, steps: int, scale: Tensor, below: Tensor) -> Tensor:
    """Kullback-Leibler, from the clipped values' distribution to what quantization keeps of it."""
    counts, zero = histogram.counts.double(), -histogram.first
    # Zero is always represented exactly, so a ReLU's spike there says nothing about the range.
    neighbours = counts[max(zero - 1, 0) : zero + 2].sort().values
    counts[zero] = counts[zero].clamp(max=max(float(neighbours[-2]), 1.0))
    edges, width = histogram.edges, 2.0**histogram.exponent
    bins = torch.arange(len(counts), device="cpu")

    level = (edges[:-1] + width / 2).clamp_(histogram.least, histogram.most) / scale + below
    first = (level < -_HALF_STEP).sum(1, keepdim=True).clamp_(max=zero)
    last = (level <= steps + _HALF_STEP).sum(1, keepdim=True).sub_(1).clamp_(min=zero)
    nearest_kept = torch.minimum(torch.maximum(bins, first), last)
    kept = counts * (nearest_kept == bins)
    clipped = torch.zeros_like(kept).scatter_add_(1, nearest_kept, counts.expand_as(kept))

    # Each level's values are spread over its occupied bins. What was clipped is simply missing.
    level = level.round_().clamp_(0, steps).long()
    level = level.diff(dim=1, prepend=level[:, :1]).clamp_(max=1).cumsum_(1)  # Numbered densely.
    totals = torch.zeros_like(kept).scatter_add_(1, level, kept)
    shares = torch.zeros_like(kept).scatter_add_(1, level, (clipped > 0).double())
    quantized = totals.div_(shares.clamp_(min=1)).gather(1, level).clamp_(min=_LEAST_COUNT)
    divergence = torch.xlogy(clipped, clipped / quantized).sum(1)
    # Steps narrower than the bins would seem to lose nothing.
    return divergence.masked_fill_(scale[:, 0] < width, torch.inf)


Loss = Callable[[Histogram, int, Tensor, Tensor], Tensor]


def _search(histogram: Histogram, quantizer: Quantizer, loss: Loss) -> Range:
    """Pulls in both ends together, and then each in turn, keeping whatever loses least."""
    best = torch.tensor([histogram.least, histogram.most], dtype=torch.float64, device="cpu")
    extremes = best.clone()
    at_once = max(_MOST_PAIRS // len(histogram.counts), 1)

    def losses(candidates: Tensor) -> Tensor:
        grids = [quantizer.grids(*part.split(1, dim=1)) for part in candidates.split(at_once)]
        return torch.cat([loss(histogram, quantizer.steps, *grid) for grid in grids])

    moves = [[True, True]]
    if not quantizer.symmetric and histogram.least < 0 < histogram.most:
        moves += [[False, True], [True, False]] * _ROUNDS
    for move in moves:
        is_moving = torch.tensor(move, device="cpu")
        # From the widest, which wins a tie, down to one bin, in even ratios.
        wide, narrow = 0.0, -math.log(len(histogram.counts))
        for _ in range(_SWEEPS):
            logarithms = torch.linspace(wide, narrow, _CANDIDATES, dtype=best.dtype, device="cpu")
            shrunk = (extremes * logarithms.exp()[:, None]).clamp(histogram.least, histogram.most)
            candidates = torch.where(is_moving, shrunk, best)
            found = losses(torch.cat([best[None], candidates]))
            index = int(found[1:].argmin())
            best = candidates[index] if found[1 + index] < found[0] else best
            wide = float(logarithms[max(index - 1, 0)])
            narrow = float(logarithms[min(index + 1, _CANDIDATES - 1)])
    if quantizer.symmetric:
        best = extremes.clamp(-best.abs().max(), best.abs().max())
    return float(best[0]), float(best[1])
