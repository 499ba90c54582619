"""quantile and nanquantile, which stock torch makes of a whole sort. They are replaced whole."""

from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import HALF_TYPES
from torch_tiled.ops.quantiles import nanquantile, quantile
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import limits_for

_LONGEST_ROW = 2**24  # pytorch#64947
_NUMBERS_PER_RESULT = 6  # Ranks, weights and values, below and above.


def _is_safe(
    input: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, **options: Any
) -> bool:
    count, limits = input.numel(), limits_for(input.device)
    length = count if dim is None or input.dim() == 0 else input.shape[dim]
    if input.dtype in HALF_TYPES or length > _LONGEST_ROW:
        return False
    results = count // length * (q.numel() if isinstance(q, Tensor) else 1)
    # A copy, the sorted values with their indices, and a mask of NaN that is summed as int64.
    scratch = count * (2 * input.itemsize + 17) + results * _NUMBERS_PER_RESULT * 8
    return (
        scratch <= limits.budget
        and limits.holds(max(count, results), torch.int64.itemsize)
        and limits.admits(input)
        and ("out" not in options or limits.admits(options["out"]))
    )


for _function in (quantile, nanquantile):
    _name = _function.__name__
    _overloads = [_name + variant for variant in ("", ".scalar", ".out", ".scalar_out")]
    override(_name, *_overloads, is_safe=_is_safe, differentiable=True)(_function)
