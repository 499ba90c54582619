"""Sums over some dimensions, or over none, which is a scaled and cast copy."""

from torch import Tensor

from torch_tiled.backends.costs import PASS
from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.tiling import (
    Input,
    Job,
    Output,
    Reduction,
    Temporary,
    Tile,
    axes_of,
    device_of,
)


class _Sum(Reduction[Tensor]):
    def __init__(self, values: Input, out: Output, dims: list[int], scale: complex) -> None:
        self._values = values
        self._out = out
        self._dims = dims
        self._scale = scale

    def start(self, tile: Tile) -> Tensor:
        return tile.write(self._out).zero_()

    def add(self, state: Tensor, step: Tile) -> Tensor:
        values = step.read(self._values)
        if not self._dims:
            return state.copy_(values)
        return state.add_(values.sum(self._dims, keepdim=True, dtype=state.dtype))

    def finish(self, state: Tensor, tile: Tile) -> None:
        if self._scale != 1:
            state.mul_(self._scale)


def sum_to(tensor: Tensor, out: Tensor, scale: complex) -> Job:
    """out = scale * tensor, summed along each dimension where `out` has length 1."""
    axes = axes_of("dim", tensor.shape)
    dims = [dim for dim in range(tensor.dim()) if out.shape[dim] != tensor.shape[dim]]
    dtype = accumulation_dtype(out.dtype)
    values, total = Input(tensor, axes, dtype), Output(out, axes, dtype)
    return Job(
        route="portable",
        device=device_of(tensor),
        axes=axes,
        reduced=[axes[dim] for dim in dims],
        operands=[values, total],
        temporaries=[Temporary([axis or 1 for axis in total.cuts], dtype)] if dims else [],
        kernel=_Sum(values, total, dims, scale),
        cost=PASS,
    )
