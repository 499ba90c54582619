"""Keys: integers that sort as the values behind them do, with NaN last.

A float's key is its magnitude's bits with its sign, so both zeros give 0. An integer is its own.
"""

import torch
from torch import Tensor

_WIDE_TYPES = (torch.float64, torch.int64, torch.uint32)
_EXPONENT_BITS = {torch.float32: 0x7F80 << 16, torch.float64: 0x7FF0 << 48}
# Half types have the keys of their float32 values, whose last bits are 0.
_LEADING_BITS = {torch.bfloat16: 16, torch.float16: 19}


def key_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if dtype in _WIDE_TYPES else torch.int32


def key_bits(dtype: torch.dtype) -> int:
    """How many leading bits of a key can be set."""
    return _LEADING_BITS.get(dtype, 8 * key_dtype(dtype).itemsize)


def nan_key(dtype: torch.dtype) -> int:
    """The key of every NaN: above infinity's, within any dtype's leading bits, and itself a NaN."""
    return 0x7FFF << 8 * dtype.itemsize - 16


def keys_of(values: Tensor) -> Tensor:
    """Of values that are 32 or 64 bits wide."""
    if not values.is_floating_point():
        return values
    bits = values.view(key_dtype(values.dtype))
    keys = (bits & torch.iinfo(bits.dtype).max).mul_(bits.sign())
    return keys.masked_fill_(values.isnan(), nan_key(keys.dtype))


def floats_of(keys: Tensor) -> Tensor:
    """The floats that have these keys."""
    bits = (keys & torch.iinfo(keys.dtype).min).bitwise_or_(keys.abs())
    return bits.view(torch.float64 if keys.dtype == torch.int64 else torch.float32)


def power_of_two(rows: Tensor) -> Tensor:
    """Near each row's largest value. Dividing by it is exact, and keeps the squares in range."""
    info = torch.finfo(rows.dtype)
    largest = rows.abs().amax(-1).nan_to_num_(nan=1.0).clamp_(info.tiny, info.max / 4)
    return (largest.view(key_dtype(rows.dtype)) & _EXPONENT_BITS[rows.dtype]).view(rows.dtype)
