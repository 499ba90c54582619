"""The integer levels that an observer's arguments stand for, by torch.ao's conventions."""

import torch

# By name, since torch is dropping its quantized dtypes.
_FULL_RANGES = {
    **dict.fromkeys(["quint4x2", "float8_e5m2", "float8_e4m3fn"], (0, 15)),
    **dict.fromkeys(["quint8", "uint8"], (0, 255)),
    **dict.fromkeys(["qint8", "int8"], (-128, 127)),
    "uint16": (0, 2**16 - 1),
    "int16": (-(2**15), 2**15 - 1),
    **dict.fromkeys(["qint32", "int32"], (-(2**31), 2**31 - 1)),
}


def level_range(
    op: str, dtype: torch.dtype, low: int | None, high: int | None, is_reduced: bool
) -> tuple[int, int]:
    """The lowest and the highest level: those given, or else the dtype's."""
    name = str(dtype).removeprefix("torch.")
    if name not in _FULL_RANGES:
        raise ValueError(f"{op}: dtype must be one of {', '.join(_FULL_RANGES)}, but got {dtype}.")
    least, most = _FULL_RANGES[name]
    if low is None or high is None:
        low, high, is_reduced = least, most, is_reduced and name.endswith("int8")
    elif not (low <= 0 <= high and low < high):
        raise ValueError(
            f"{op}: quant_min must be below quant_max, with 0 among the levels, but got {low} and "
            f"{high}."
        )
    elif name.removeprefix("q") in ("int8", "int32") and high - low > most - least:
        raise ValueError(f"{op}: {dtype} cannot hold the levels from {low} to {high}.")
    return (low // 2, high // 2) if is_reduced else (low, high)


def symmetric_zero_point(dtype: torch.dtype, given_range: tuple[int, int] | None) -> int:
    if str(dtype).endswith("uint8"):
        return 128 if given_range is None else sum(given_range) // 2
    return 2**15 if dtype == torch.uint16 else 0
