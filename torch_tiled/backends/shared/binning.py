"""Which bin a value belongs to: the one definition that every backend follows."""

import ctypes
import math
from dataclasses import dataclass

import torch
from torch import Tensor

_INT64 = torch.iinfo(torch.int64)


@dataclass(frozen=True)
class FloatBins:
    """A value in [low, high] is in bin `floor((value * shrink - origin) * times / width) - first`.

    Each step rounds to `dtype`, and what lands past the last bin is in the last.
    """

    count: int
    dtype: torch.dtype
    low: float
    high: float
    width: float
    shrink: float = 1.0
    origin: float = 0.0
    times: float = 1.0
    first: int = 0

    @classmethod
    def between(cls, low: float, high: float, count: int, dtype: torch.dtype) -> "FloatBins":
        """The bins of torch's CPU kernel, which does these same steps in this order."""
        low, high, times = rounded_to(dtype, low, high, count)
        # Where torch's product would overflow, a power of two makes room and changes no digit.
        is_roomy = (high - low) * times <= torch.finfo(dtype).max / 2
        shrink = 1.0 if is_roomy else 0.25 / 2 ** count.bit_length()
        origin, end = rounded_to(dtype, low * shrink, high * shrink)
        (width,) = rounded_to(dtype, end - origin)
        return cls(count, dtype, low, high, width or 1.0, shrink, origin, times)

    @property
    def formula(self) -> tuple[float, ...]:
        """In the order in which the kernels take it."""
        return self.low, self.high, self.shrink, self.origin, self.times, self.width

    def floors(self, span: slice) -> tuple[int, int]:
        """What the floor comes to in the first bin of `span`, and in the last bin of all."""
        return self.first + span.start, self.first + self.count - 1


@dataclass(frozen=True)
class IntegerBins:
    """Equal bins over [low, high]. Kernels look values up among the edges, so none is rounded."""

    low: float
    high: float
    count: int
    dtype = torch.int64

    def edges(self, span: slice) -> tuple[Tensor, int]:
        """On the host: the least integer in or past each bin of `span`, and the most in them."""
        least, most = max(math.ceil(self.low), _INT64.min), min(math.floor(self.high), _INT64.max)
        numbers = torch.arange(span.start, min(span.stop + 1, self.count), device="cpu")
        if least == self.low and most == self.high:
            starts = self._exact_starts(numbers, least, most - least)
        elif least <= most:
            starts = self._searched_starts(numbers, least, most)
        else:
            return numbers[: span.stop - span.start].fill_(1), 0
        if span.stop == self.count:
            return starts, most
        return starts[:-1], max(int(starts[-1]) - 1, _INT64.min)

    def _exact_starts(self, numbers: Tensor, least: int, width: int) -> Tensor:
        # The width may need 64 bits. A partial sum that wraps around comes back by the end.
        whole, rest = divmod(width, self.count)
        starts = numbers.mul(rest).add_(self.count - 1).div_(self.count, rounding_mode="floor")
        return starts.add_(numbers, alpha=min(whole, _INT64.max)).add_(least)

    def _searched_starts(self, numbers: Tensor, least: int, most: int) -> Tensor:
        """Bisects for where torch's float64 formula, which never decreases, reaches each bin."""
        bins = FloatBins.between(self.low, self.high, self.count, torch.float64)
        below = torch.full_like(numbers, least)
        above = torch.full_like(numbers, min(most + 1, _INT64.max))
        for _ in range((most + 1 - least).bit_length()):
            middle = (below & above).add_((below ^ above) >> 1)
            place = middle.double().mul_(bins.shrink).sub_(bins.origin).mul_(bins.times)
            is_reached = place.div_(bins.width) >= numbers
            above = torch.where(is_reached, middle, above)
            below = torch.where(is_reached | (below == above), below, middle.add_(1))
        return above


Bins = FloatBins | IntegerBins


def rounded_to(dtype: torch.dtype, *numbers: float) -> list[float]:
    kind = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}[dtype]
    return [kind(float(number)).value for number in numbers]
