"""histc, whose stock kernels lose counts, and on MPS take scratch of values times bins."""

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import FLOAT_TYPES
from torch_tiled.ops.histograms import INPUT_DTYPES, histc
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import limits_for

# Stock counts in the input's dtype, where adding 1 stops working (pytorch#96613, #174668).
_MOST_COUNTED = {dtype: round(2 / torch.finfo(dtype).eps) for dtype in FLOAT_TYPES}
# Before 2.15, MPS keeps a row of bins for each value (pytorch#192164), and aborts once the edges
# outgrow an inline argument, at about 8,180 bins (pytorch#195446).
_KEEPS_BINS_FOR_EACH_VALUE = torch.__version__ < "2.15"
_MOST_MPS_BINS = 8000


def _is_safe(
    input: Tensor, bins: int = 100, min: float = 0, max: float = 0, out: Tensor | None = None
) -> bool:
    count, limits = input.numel(), limits_for(input.device)
    if input.dtype not in INPUT_DTYPES:
        return True
    if input.dtype in _MOST_COUNTED:
        most = _MOST_COUNTED[input.dtype]
    else:  # Only CUDA takes integers (pytorch#176879).
        most = torch.iinfo(input.dtype).max if input.is_cuda else -1
    if count > most or not (limits.admits(input) and limits.holds(bins + 1, input.itemsize)):
        return False
    if out is not None and not limits.admits(out):
        return False
    scratch = 0 if input.is_contiguous() else input.nbytes
    if input.is_mps and _KEEPS_BINS_FOR_EACH_VALUE:
        if bins > _MOST_MPS_BINS or not limits.holds(count * bins, 4):
            return False
        scratch += 4 * count * bins
    return scratch <= limits.budget


@override("histc", "histc", "histc.out", is_safe=_is_safe)
def _histc(
    input: Tensor, bins: int = 100, min: float = 0, max: float = 0, out: Tensor | None = None
) -> Tensor:
    return histc(input, bins, min, max, out=out)
