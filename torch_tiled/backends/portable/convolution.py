"""Convolutions, cut along the batch and along one spatial dimension, called the rows.

Neighbouring tiles of a convolution overlap, which operands cannot. But each tap of the kernel
along the rows is a convolution of height 1 on a shifted view, and those treat rows independently.

The fine side is a plain convolution's input and a transposed one's output. Row `r` of the coarse
side meets row `r * stride + tap * dilation - padding` of the fine side.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.tiling import Axis, Input, Job, Output, Temporary, Tile, device_of


@dataclass(frozen=True)
class Geometry:
    """The arguments of aten's convolution that follow its tensors, in their order."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def result_shape(self, input: Tensor, weight: Tensor) -> list[int]:
        shape = [input.shape[0], weight.shape[1] * self.groups if self.transposed else len(weight)]
        for dim, (length, taps) in enumerate(zip(input.shape[2:], weight.shape[2:], strict=True)):
            reach = self.dilation[dim] * (taps - 1) + 1 - 2 * self.padding[dim]
            if self.transposed:
                shape.append((length - 1) * self.stride[dim] + reach + self.output_padding[dim])
            else:
                shape.append((length - reach) // self.stride[dim] + 1)
        return shape

    def shift(self, dim: int, tap: int) -> int:
        return tap * self.dilation[dim - 2] - self.padding[dim - 2]

    def for_one_tap(self, dim: int) -> "Geometry":
        def put(values: Sequence[int], value: int) -> list[int]:
            return [value if each == dim - 2 else old for each, old in enumerate(values)]

        return Geometry(
            put(self.stride, 1),
            put(self.padding, 0),
            put(self.dilation, 1),
            self.transposed,
            put(self.output_padding, 0),
            self.groups,
        )

    def reversed(self, input: Tensor, weight: Tensor, output: Tensor) -> "Geometry":
        """The convolution that takes the gradient of `output` to that of `input`."""
        back = replace(self, transposed=not self.transposed, output_padding=[0] * len(self.stride))
        if self.transposed:
            return back
        unread = zip(input.shape[2:], back.result_shape(output, weight)[2:], strict=True)
        return replace(back, output_padding=[length - read for length, read in unread])


class _Tap(NamedTuple):
    """Row `j` of a destination takes `weight` applied to row `j + offset` of `source`."""

    weight: Tensor
    source: Tensor
    offset: int


def _rows_dim(tensor: Tensor) -> int:
    return max(range(2, tensor.dim()), key=tensor.size)


def _every(step: int, first: int, tensor: Tensor, dim: int) -> Tensor:
    return tensor[(*[slice(None)] * dim, slice(first, None, step))]


def _taps_from_fine(fine: Tensor, weight: Tensor, geometry: Geometry, dim: int) -> Iterator[_Tap]:
    stride = geometry.stride[dim - 2]
    for tap, part in enumerate(weight.split(1, dim)):
        offset, phase = divmod(geometry.shift(dim, tap), stride)
        yield _Tap(part, _every(stride, phase, fine, dim), offset)


def _taps_to_fine(
    coarse: Tensor, weight: Tensor, geometry: Geometry, dim: int, phase: int
) -> Iterator[_Tap]:
    for tap, part in enumerate(weight.split(1, dim)):
        offset, miss = divmod(phase - geometry.shift(dim, tap), geometry.stride[dim - 2])
        if not miss:
            yield _Tap(part, coarse, offset)


def _reached(tap: _Tap, rows: int, dim: int) -> range:
    """The rows of the destination for which the tap reads no padding."""
    return range(*(min(max(end - tap.offset, 0), rows) for end in (0, tap.source.shape[dim])))


def _rows_of(tap: _Tap, rows: range, dim: int) -> Tensor:
    return tap.source.narrow(dim, rows.start + tap.offset, len(rows))


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, out: Tensor
) -> Iterator[Job]:
    """One job for each band of rows that the same taps reach."""
    dim = _rows_dim(out)
    if geometry.transposed:
        stride = geometry.stride[dim - 2]
        destinations = [
            (_every(stride, phase, out, dim), [*_taps_to_fine(input, weight, geometry, dim, phase)])
            for phase in range(stride)
        ]
    else:
        destinations = [(out, [*_taps_from_fine(input, weight, geometry, dim)])]
    for destination, taps in destinations:
        rows = destination.shape[dim]
        reached = [_reached(tap, rows, dim) for tap in taps]
        cuts = {0, rows, *(each.start for each in reached), *(each.stop for each in reached)}
        for band in itertools.starmap(range, itertools.pairwise(sorted(cuts))):
            terms = [
                (tap.weight, _rows_of(tap, band, dim))
                for tap, its_rows in zip(taps, reached, strict=True)
                if band.start in its_rows
            ]
            part = destination.narrow(dim, band.start, len(band))
            yield _band(terms, bias, geometry.for_one_tap(dim), part, dim)


class _Axes:
    def __init__(self, tensor: Tensor, dim: int) -> None:
        self.all = [Axis("batch", len(tensor)), Axis("rows", tensor.shape[dim])]
        self.of_images: list[Axis | None] = [None] * tensor.dim()
        self.of_images[0], self.of_images[dim] = self.all
        self.of_weights = [None] * tensor.dim()
        self._dim = dim

    def like(self, tensor: Tensor, dtype: torch.dtype) -> Temporary:
        pairs = zip(self.of_images, tensor.shape, strict=True)
        return Temporary([axis or length for axis, length in pairs], dtype)

    def row_length(self, tensor: Tensor) -> int:
        return math.prod(tensor.shape[2:]) // tensor.shape[self._dim]


def _band(
    terms: list[tuple[Tensor, Tensor]],
    bias: Tensor | None,
    one_tap: Geometry,
    out: Tensor,
    dim: int,
) -> Job:
    axes, dtype = _Axes(out, dim), accumulation_dtype(out.dtype)
    weights = [Input(weight, axes.of_weights, dtype, contiguous=True) for weight, _ in terms]
    sources = [Input(source, axes.of_images, dtype, contiguous=True) for _, source in terms]
    biases = [] if bias is None else [Input(bias, [None], dtype)]
    written = Output(out, axes.of_images, dtype)

    def kernel(tile: Tile) -> None:
        total = tile.write(written).zero_()
        for each in biases:
            total += tile.read(each).view(-1, *[1] * (total.dim() - 2))
        for source, weight in zip(sources, weights, strict=True):
            term = torch.convolution(tile.read(source), tile.read(weight), None, **vars(one_tap))
            total += term[tuple(map(slice, total.shape))]  # Reversing `output_padding` adds some.
            del term

    return Job(
        route="portable",
        device=device_of(out),
        axes=axes.all,
        operands=[*weights, *sources, *biases, written],
        temporaries=[axes.like(out, dtype)],
        kernel=kernel,
        cost=(100 + sum(weight.numel() for weight, _ in terms)) * axes.row_length(out),
    )


def weight_gradient(input: Tensor, grad: Tensor, geometry: Geometry, out: Tensor) -> Iterator[Job]:
    """One job for each tap."""
    fine, coarse = (grad, input) if geometry.transposed else (input, grad)
    dim = _rows_dim(coarse)
    for tap in _taps_from_fine(fine, out, geometry, dim):
        rows = _reached(tap, coarse.shape[dim], dim)
        fine_rows = _rows_of(tap, rows, dim) if rows else fine.narrow(dim, 0, 0)
        pair = fine_rows, coarse.narrow(dim, rows.start, len(rows))
        ordered = pair[::-1] if geometry.transposed else pair
        yield _tap_gradient(*ordered, geometry.for_one_tap(dim), tap.weight, dim)


def _tap_gradient(input: Tensor, grad: Tensor, one_tap: Geometry, out: Tensor, dim: int) -> Job:
    axes, dtype = _Axes(grad, dim), accumulation_dtype(out.dtype)
    inputs, grads = (Input(each, axes.of_images, dtype, contiguous=True) for each in (input, grad))
    written = Output(out, axes.of_weights, dtype)

    def kernel(tile: Tile) -> None:
        total = tile.write(written).zero_()
        for step in tile.steps():
            # Of the weight only the shape matters, so `total` can stand in for it.
            total += torch.ops.aten.convolution_backward(
                step.read(grads),
                step.read(inputs),
                total,
                None,
                **vars(one_tap),
                output_mask=[False, True, False],
            )[1]

    return Job(
        route="portable",
        device=device_of(out),
        axes=axes.all,
        reduced=axes.all,
        operands=[inputs, grads, written],
        temporaries=[Temporary(out.shape, dtype)],
        kernel=kernel,
        cost=(100 + out.numel()) * math.prod(grad.shape[2:]) // max(grad.shape[dim], 1) or 1,
    )
