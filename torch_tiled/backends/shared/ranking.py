"""What quantiles are made of: integer keys that sort as floats do, ranks, and weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
INTERPOLATIONS = ("linear", "midpoint", *_ROUNDINGS)

# How many leading bits of a key can be set. Half types have the keys of their float32 values.
KEY_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32, torch.float64: 64}


def key_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if dtype == torch.float64 else torch.int32


def nan_key(dtype: torch.dtype) -> int:
    """The key of every NaN: above infinity's, within any dtype's leading bits, and itself a NaN."""
    return 0x7FFF << 8 * dtype.itemsize - 16


def keys_of(values: Tensor) -> Tensor:
    """Each float32 or float64's magnitude as an integer, with its sign. Both zeros give 0."""
    bits = values.view(key_dtype(values.dtype))
    keys = (bits & torch.iinfo(bits.dtype).max).mul_(bits.sign())
    return keys.masked_fill_(values.isnan(), nan_key(keys.dtype))


def values_of(keys: Tensor) -> Tensor:
    """In float64."""
    magnitudes = keys.abs().view(torch.float64 if keys.dtype == torch.int64 else torch.float32)
    return magnitudes.double().copysign_(keys)


@dataclass(frozen=True, kw_only=True)
class Quantiles:
    """What to take from each row. Tensors here are (rows, quantiles), once for each end."""

    q: tuple[float, ...]
    interpolation: str = "linear"
    ignore_nan: bool = False
    slope: bool = False  # The derivative by q, in place of the value.

    @property
    def ends(self) -> int:
        """How many of a row's values make one quantile."""
        return 1 if self.interpolation in _ROUNDINGS else 2

    def ranks_and_weights(self, span: slice, length: int, nans: Tensor) -> tuple[Tensor, Tensor]:
        """For rows with these counts of NaN. Rows without any share one row of the result."""
        nans = (nans if nans.any() else nans[:1]).double()
        q = torch.tensor(self.q[span], dtype=torch.float64, device=nans.device)
        if self.ignore_nan:
            first, last = torch.zeros_like(nans), (length - 1 - nans).clamp_(min=0)
        else:  # NaN sorts last, so that is where such a row's quantiles all are.
            first, last = nans.sign() * (length - 1), torch.full_like(nans, length - 1)
        places = (q * (last - first)).add_(first)
        if self.ends == 1:
            return _ROUNDINGS[self.interpolation](places).long(), places
        ranks = torch.cat([places.floor(), places.ceil()], dim=1).long()
        if self.slope:
            return ranks, (last - first).expand_as(places)
        return ranks, places.frac_() if self.interpolation == "linear" else places.fill_(0.5)

    def blend(self, values: Tensor, weights: Tensor) -> Tensor:
        """The quantiles, from the values of their ends."""
        if self.ends == 1:
            return values
        below, above = values.chunk(2, dim=1)
        if self.slope:
            return (above - below).mul_(weights).masked_fill_(weights == 0, 0)
        return torch.lerp(below, above, weights)

    def share_out(self, grad: Tensor, weights: Tensor) -> Tensor:
        """The transpose of `blend`."""
        if self.ends == 1:
            return grad
        return torch.cat([grad * (-weights if self.slope else 1 - weights), grad * weights], dim=1)
