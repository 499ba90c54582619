"""What the fake-quant backends share: the grid of levels, and the loops of a pass over a tensor."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.tiling import (
    PASS,
    Axis,
    Input,
    Job,
    Nest,
    Output,
    Tile,
    axes_of,
    device_of,
    layout,
)


class Grid(NamedTuple):
    """The values `(level - zero_point) * scale`, for whole levels in [quant_min, quant_max]."""

    scale: Tensor  # 1-D, like the zero point.
    zero_point: Tensor  # Kernels round it, and clamp it to the levels.
    quant_min: int
    quant_max: int
    axis: int | None

    @property
    def nan_code(self) -> int:
        """A code is `level - quant_min`. No clamped value has this one, so there it means NaN."""
        return 2 if self.quant_max - self.quant_min == 1 else 1


class Quantized(NamedTuple):
    """The results of a forward pass."""

    values: Tensor
    mask: Tensor | None = None  # False where the value was clamped, or is NaN.
    codes: Tensor | None = None


class Gradients(NamedTuple):
    x: Tensor
    scale: Tensor
    zero_point: Tensor


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions, outermost first, in which a pass walks the tensor and lays out results."""
    if tensor.is_contiguous() or layout.is_expanded(tensor):
        return list(range(tensor.dim()))
    return layout.storage_order(tensor)


class Pass(Nest):
    """The loops over some tensors of one shape, and the operands along them.

    One loop runs over the channels, of which a per-tensor grid has one. A native pass hands its
    kernel contiguous tiles in their own dtype; a portable one widens half types.
    """

    axes: list[Axis]

    def __init__(self, route: str, axis: int | None, *tensors: Tensor | None) -> None:
        present = [tensor for tensor in tensors if tensor is not None]
        self.dtype = accumulation_dtype(present[0].dtype)
        self._order = memory_order(present[0])
        self._dim = 0 if axis is None else 1 + self._order.index(axis)
        self._shape = [1, *(present[0].shape[dim] for dim in self._order)]
        if all(tensor.permute(self._order).is_contiguous() for tensor in present):
            self._shape, self._dim = self._folded(self._shape), 1
        axes = axes_of("dim", self._shape)
        super().__init__(device_of(present[0]), axes, route, contiguous=route != "portable")
        self.channel = self.axes[self._dim]
        self.channel.name = "channels"
        self.other_dims = [dim for dim in range(len(self.axes)) if dim != self._dim]
        self.other_axes = [self.axes[dim] for dim in self.other_dims]
        # A native kernel fuses the six or so passes that torch's ops make.
        self.details["cost"] = PASS if self.is_native else 6 * PASS

    def input(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Input:
        return self.read(self._arranged(tensor), dtype or self._dtype_for(tensor))

    def output(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Output:
        return self.fill(self._arranged(tensor), dtype or self._dtype_for(tensor))

    def channel_input(self, vector: Tensor) -> Input:
        """A vector with an element for each channel, or one for all, read as float32."""
        return self.read(self._along_channels(vector), torch.float32)

    def channel_output(self, vector: Tensor) -> Output:
        return self.fill(self._along_channels(vector), self._dtype_for(vector))

    def fold(self, tile: Tensor) -> Tensor:
        """A contiguous tile as [outer, channels, inner]."""
        return tile.view(self._folded(tile.shape))

    def _folded(self, shape: Sequence[int]) -> list[int]:
        dim = self._dim
        return [math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])]

    def _arranged(self, tensor: Tensor) -> Tensor:
        return tensor.permute(self._order).view(self._shape)

    def _along_channels(self, vector: Tensor) -> Tensor:
        return vector.view([len(vector) if axis is self.channel else 1 for axis in self.axes])

    def _dtype_for(self, tensor: Tensor) -> torch.dtype:
        return tensor.dtype if self.is_native else accumulation_dtype(tensor.dtype)


class GridPass(Pass):
    """A pass that reads a grid."""

    def __init__(self, route: str, grid: Grid, *tensors: Tensor | None) -> None:
        super().__init__(route, grid.axis, *tensors)
        self.grid = grid
        self.scale = self.channel_input(grid.scale)
        self.zero_point = self.channel_input(grid.zero_point)

    def summing_job(self, out: Gradients, factor: float, add: Callable[..., None]) -> Job:
        """A job in which `add(step, scale_sum, zero_point_sum)` adds each step's share."""
        outputs = self.channel_output(out.scale), self.channel_output(out.zero_point)
        # Torch's ops work on these, since a native job's outputs may be any view.
        shape = [axis if axis is self.channel else 1 for axis in self.axes]
        totals = [self.temporary(shape, self.dtype) for _ in outputs]

        def kernel(tile: Tile) -> None:
            sums = [tile.temporary(each).zero_() for each in totals]
            for step in tile.steps():
                add(step, *sums)
            for output, total in zip(outputs, sums, strict=True):
                tile.write(output).copy_(total.mul_(factor))

        return self.job(kernel, reduced=self.other_axes)
