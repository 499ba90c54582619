"""The least and the greatest values, without autograd. A NaN among the values makes both NaN."""

import torch
from torch import Tensor

from torch_tiled.backends.cpu import extremes as cpu
from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.portable import extremes as portable
from torch_tiled.backends.routes import Routes
from torch_tiled.ops.repeats import replayed
from torch_tiled.tiling import allocate, device_of, inside_op, layout

_EXTREMES = Routes(portable=portable.extremes, cpu=cpu.extremes)
_WITHOUT_ARITHMETIC = (torch.uint16, torch.uint32)

Range = tuple[float, float]


@replayed
def extremes(op: str, x: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """Those of each channel along `axis`, on the device of `x`, which must not be empty."""
    shape = [1 if axis is None else x.shape[axis]]
    dtype = torch.int64 if x.dtype in _WITHOUT_ARITHMETIC else accumulation_dtype(x.dtype)
    with inside_op():
        lowest, highest = (allocate(op, shape, dtype, device_of(x)) for _ in range(2))
        values = layout.in_any_order(x) if axis is None else x
        _EXTREMES.run(op, device_of(x), values, axis, lowest, highest)
    return lowest, highest


def range_of(op: str, x: Tensor) -> Range | None:
    """Those of the whole tensor as numbers, or None if it has no values."""
    if x.numel() == 0:
        return None
    lowest, highest = extremes(op, x, None)
    with inside_op():
        return None if lowest.is_meta else tuple(torch.cat([lowest, highest]).tolist())
