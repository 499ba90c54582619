"""What histograms and quantiles share: a launch that counts rows of values by slot."""

from torch import Tensor

from torch_tiled.backends.gpu.kernels import Family, is_aligned
from torch_tiled.backends.gpu.launching import Argument, groups_for
from torch_tiled.tiling import PASS

NEAR_SLOTS = 4096  # As in counting.metal.
MOST_VALUES = 2**31 - 1
COST = 10 * PASS  # Of one value. It allows for a queue at one counter.

_VALUES_PER_GROUP = 2**14  # Enough to pay for clearing and merging the group's own counts.
_MOST_PARTS = 2048


def count(family: Family, kernel: str, values: Tensor, counts: Tensor, *rule: Argument) -> None:
    """Adds to contiguous int64 (rows, slots) counts. Several rows of values must be contiguous."""
    rows, length = values.shape
    parts = min(groups_for(length, _VALUES_PER_GROUP), _MOST_PARTS)
    sizes = length, values.stride(1), counts.shape[1], parts, is_aligned(values)
    family.launch(kernel, (values.dtype,), values, counts, sizes, *rule, groups=rows * parts)
