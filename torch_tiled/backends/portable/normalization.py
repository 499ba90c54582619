"""Normalizes over the trailing dimensions, as group, layer and batch norm all can.

All tensors have one rank. The statistics have length 1 in the normalized dimensions, and the
weight and bias are broadcast wherever they have length 1.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.tiling import (
    Accumulator,
    Axis,
    Input,
    Job,
    Output,
    Reduction,
    Temporary,
    Tile,
    axes_of,
    device_of,
)


class _Moments(NamedTuple):
    seen: int
    mean: Tensor
    variance: Tensor


class _Axes:
    def __init__(self, input: Tensor, first: int) -> None:
        self.all: list[Axis] = axes_of("dim", input.shape)
        self.dims = list(range(first, input.dim()))
        self._first = first
        self._input = input
        self._dtype = accumulation_dtype(input.dtype)

    def read(self, tensor: Tensor) -> Input:
        return Input(tensor, self.all, self._dtype)

    def write(self, tensor: Tensor) -> Output:
        return Output(tensor, self.all, self._dtype)

    def job(
        self, kernel: Callable[[Tile], None], operands: Sequence[Input | Output | None], copies: int
    ) -> Job:
        """For a kernel that holds `copies` temporaries as large as a step."""
        return Job(
            route="portable",
            device=device_of(self._input),
            axes=self.all,
            reduced=self.all[self._first :],
            operands=[each for each in operands if each is not None],
            temporaries=[
                Temporary(self.all, self._dtype, copies=copies),
                Temporary(self.all[: self._first], self._dtype, copies=10),
            ],
            kernel=kernel,
            cost=500 * copies,
        )


class _Measure(Reduction[_Moments | None]):
    def __init__(self, input: Input, dims: list[int], use: Callable[..., None]) -> None:
        self._input = input
        self._dims = dims
        self._use = use

    def start(self, tile: Tile) -> None:
        return None

    def add(self, state: _Moments | None, step: Tile) -> _Moments | None:
        values = step.read(self._input)
        variance, mean = torch.var_mean(values, self._dims, correction=0, keepdim=True)
        return self.merge(state, _Moments(values.numel() // mean.numel(), mean, variance))

    def merge(self, first: _Moments | None, second: _Moments | None) -> _Moments | None:
        """Without sums of squares, which cancel where the mean is far from 0."""
        if first is None or second is None:
            return first or second
        seen = first.seen + second.seen
        share, gap = second.seen / seen, second.mean - first.mean
        variance = (1 - share) * (first.variance + share * gap * gap) + share * second.variance
        return _Moments(seen, first.mean + share * gap, variance)

    def finish(self, state: _Moments | None, tile: Tile) -> None:
        assert state is not None
        self._use(tile, state.mean, state.variance)


class _Rescale:
    """out = (input - mean) * rstd * weight + bias."""

    def __init__(
        self, axes: _Axes, input: Tensor, parameters: Sequence[Tensor | None], out: Tensor
    ) -> None:
        self.input, self._out = axes.read(input), axes.write(out)
        self._weight, self._bias = (
            None if each is None else axes.read(each) for each in parameters
        )
        self.operands = [self.input, self._weight, self._bias, self._out]

    def __call__(self, tile: Tile, mean: Tensor, rstd: Tensor) -> None:
        for step in tile.steps():
            result = torch.sub(step.read(self.input), mean, out=step.write(self._out)).mul_(rstd)
            if self._weight is not None:
                result.mul_(step.read(self._weight))
            if self._bias is not None:
                result.add_(step.read(self._bias))


def measure(input: Tensor, first: int, results: Sequence[Tensor]) -> Job:
    """The mean and the biased variance over the dimensions from `first` on."""
    axes = _Axes(input, first)
    read, written = axes.read(input), [axes.write(each) for each in results]

    def store(tile: Tile, *moments: Tensor) -> None:
        for result, moment in zip(written, moments, strict=True):
            tile.write(result).copy_(moment)

    return axes.job(_Measure(read, axes.dims, store), [read, *written], copies=1)


def rescale(
    saved: Sequence[Tensor], first: int, parameters: Sequence[Tensor | None], out: Tensor
) -> Job:
    """Normalizes an input by a given mean and 1 / std, which are the three in `saved`."""
    axes = _Axes(saved[0], first)
    apply, statistics = _Rescale(axes, saved[0], parameters, out), [*map(axes.read, saved[1:])]
    operands = [*apply.operands, *statistics]
    return axes.job(lambda tile: apply(tile, *map(tile.read, statistics)), operands, copies=1)


def normalize(
    input: Tensor,
    first: int,
    parameters: Sequence[Tensor | None],
    eps: float,
    results: Sequence[Tensor],
) -> Job:
    """By the input's own statistics. `results` are the output, the mean and 1 / std."""
    axes = _Axes(input, first)
    apply = _Rescale(axes, input, parameters, results[0])
    means, rstds = map(axes.write, results[1:])

    def use(tile: Tile, mean: Tensor, variance: Tensor) -> None:
        rstd = tile.write(rstds).copy_((variance + eps).rsqrt())
        apply(tile, tile.write(means).copy_(mean), rstd)

    return axes.job(
        _Measure(apply.input, axes.dims, use), [*apply.operands, means, rstds], copies=1
    )


def gradients(
    saved: list[Tensor],
    first: int,
    weight: Tensor | None,
    results: list[Tensor | None],
    *,
    are_statistics_constant: bool = False,
) -> Job:
    """From the gradient, the input, the mean and 1 / std, those of input, weight and bias."""
    axes = _Axes(saved[1], first)
    grad, input, mean, rstd = map(axes.read, saved)
    scale = None if weight is None else axes.read(weight)
    of_input = None if results[0] is None else axes.write(results[0])
    of_weight, of_bias = (None if t is None else Accumulator(t, axes.all) for t in results[1:])
    count = math.prod(input.tensor.shape[first:])

    def terms(step: Tile) -> tuple[Tensor, Tensor]:
        """The normalized input, and its gradient."""
        normalized = (step.read(input) - step.read(mean)).mul_(step.read(rstd))
        return normalized, step.read(grad) if scale is None else step.read(grad) * step.read(scale)

    def accumulate(step: Tile, total: Accumulator, values: Tensor) -> None:
        part = step.update(total)
        part += values.sum_to_size(part.shape)

    def kernel(tile: Tile) -> None:
        along_mean, along_spread = (torch.zeros_like(tile.read(mean)) for _ in range(2))
        for step in tile.steps():
            normalized, its_grad = terms(step)
            if not are_statistics_constant:
                along_mean += its_grad.sum(axes.dims, keepdim=True) / count
                along_spread += (its_grad * normalized).sum(axes.dims, keepdim=True) / count
            if of_weight is not None:
                accumulate(step, of_weight, normalized.mul_(step.read(grad)))
            if of_bias is not None:
                accumulate(step, of_bias, step.read(grad))
        if of_input is None:
            return
        for step in tile.steps():
            normalized, its_grad = terms(step)
            result = torch.sub(its_grad, along_mean, out=step.write(of_input))
            result.sub_(normalized.mul_(along_spread)).mul_(step.read(rstd))

    operands = [grad, input, mean, rstd, scale, of_input, of_weight, of_bias]
    return axes.job(kernel, operands, copies=4)
