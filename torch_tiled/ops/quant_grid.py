"""Checks the arguments of a fake-quant call, and makes a `Grid` of them."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import FLOAT_TYPES
from torch_tiled.backends.shared.fake_quant import Grid
from torch_tiled.common import tape
from torch_tiled.ops import checks

# NumPy's scalars are only of the abstract types, which are slow to test for.
_WHOLE, _NUMBER = (int, Integral), (int, float, Real)
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny  # Its reciprocal is still finite.


def make_grid(
    op: str,
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    quant_min: int,
    quant_max: int,
    axis: int | None,
) -> Grid:
    check_input(op, x)
    _check_levels(op, quant_min, quant_max)
    if axis is not None:
        checks.least_ndim(op, 1, x=x)
        axis = checks.dimension(op, axis, x)
    scale = _per_channel(op, "scale", scale, x, axis).float()
    zero_point = _per_channel(op, "zero_point", zero_point, x, axis)
    if zero_point.is_floating_point():
        zero_point = zero_point.float()
    return Grid(scale, zero_point, int(quant_min), int(quant_max), axis)


def check_input(op: str, x: Tensor) -> None:
    checks.dense_tensors(op, x=x)
    if x.dtype not in FLOAT_TYPES:
        raise NotImplementedError(
            f"{op}: x must be floating point, but is {x.dtype}. Cast it with .float()."
        )


def _check_levels(op: str, quant_min: int, quant_max: int) -> None:
    if not isinstance(quant_min, _WHOLE) or not isinstance(quant_max, _WHOLE):
        raise TypeError(
            f"{op}: quant_min and quant_max must be ints, but got {quant_min!r} and {quant_max!r}."
        )
    if quant_min > quant_max:
        raise RuntimeError(
            f"{op}: `quant_min` should be less than or equal to `quant_max`, but got {quant_min} "
            f"and {quant_max}. Swap them."
        )


def _per_channel(op: str, name: str, given: Tensor | float, x: Tensor, axis: int | None) -> Tensor:
    channels = 1 if axis is None else x.shape[axis]
    if not isinstance(given, Tensor) and isinstance(given, _NUMBER):
        dtype = torch.int64 if isinstance(given, _WHOLE) else torch.float32
        return torch.tensor([given], dtype=dtype, device="cpu").expand(channels)
    checks.dense_tensors(op, **{name: given})
    if given.is_complex():
        raise RuntimeError(f"{op}: {name} must be real, but is {given.dtype}.")
    if not given.is_cpu:
        checks.same_device(op, **{"x": x, name: given})
    if axis is None and given.numel() != 1:
        raise RuntimeError(
            f"{op}: {name} must have one element, but has shape {list(given.shape)}. To quantize "
            "per channel, pass axis=."
        )
    if axis is not None and (given.dim() != 1 or given.numel() != channels):
        raise RuntimeError(
            f"{op}: x of shape {list(x.shape)} has {channels} channels along axis {axis}, but "
            f"{name} has shape {list(given.shape)}. Pass a 1-D tensor with one for each channel."
        )
    return given if given.dim() == 1 else given.reshape(1)


@tape.step
def check_host_values(op: str, grid: Grid) -> None:
    """Values on a GPU go unchecked, since reading them would stall it."""
    scale, zero_point, quant_min, quant_max, _ = grid
    if scale.is_cpu:
        for value in _ends(scale):
            if not _SMALLEST_SCALE <= value < math.inf:
                raise RuntimeError(
                    f"{op}: scale must be positive and finite in float32, but got {value}. Clamp "
                    "a learnt scale above zero, as quant.FakeQuantize does. If it is NaN, training "
                    "has diverged: lower the learning rate."
                )
    if zero_point.is_cpu:
        is_clamped = zero_point.is_floating_point()
        for value in _ends(zero_point):
            if math.isnan(value) or not (is_clamped or quant_min <= value <= quant_max):
                raise RuntimeError(
                    f"{op}: `zero_point` must be between `quant_min` and `quant_max` ({quant_min} "
                    f"and {quant_max}), but got {value}. Use the level that stands for zero."
                )


def _ends(vector: Tensor) -> list[float]:
    return vector.tolist() if len(vector) < 2 else [end.item() for end in vector.aminmax()]
