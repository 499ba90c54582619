"""What quantiles are made of: the ordinals of their ends, and the weights between those."""

from dataclasses import dataclass

import torch
from torch import Tensor

_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
INTERPOLATIONS = ("linear", "midpoint", *_ROUNDINGS)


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

    def ordinals_and_weights(self, span: slice, length: int, nans: Tensor) -> tuple[Tensor, Tensor]:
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
        ordinals = torch.cat([places.floor(), places.ceil()], dim=1).long()
        if self.slope:
            return ordinals, (last - first).expand_as(places)
        return ordinals, places.frac_() if self.interpolation == "linear" else places.fill_(0.5)

    def blend(self, values: Tensor, weights: Tensor) -> Tensor:
        """The quantiles, from the values of their ends."""
        if self.ends == 1:
            return values
        below, above = values.double().chunk(2, dim=1)
        gap, are_equal = above - below, below == above
        if self.slope:
            return gap.mul_(weights).masked_fill_(are_equal | (weights == 0), 0)
        # `lerp` makes NaN of an infinite end, and of a gap that overflows.
        weighed = torch.where(are_equal, below, below * (1 - weights) + above * weights)
        return torch.where(gap.isfinite(), torch.lerp(below, above, weights), weighed)

    def share_out(self, grad: Tensor, weights: Tensor) -> Tensor:
        """The transpose of `blend`."""
        if self.ends == 1:
            return grad
        return torch.cat([grad * (-weights if self.slope else 1 - weights), grad * weights], dim=1)
