"""Normalizes over the trailing dimensions, as group norm and layer norm both do.

All tensors have one rank. The statistics have length 1 in the normalized dimensions, and the
weight and bias are broadcast wherever they have length 1.
"""

import math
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
        self.reduced = self.all[first:]
        self.dims = list(range(first, input.dim()))
        self.dtype = accumulation_dtype(input.dtype)

    def read(self, tensor: Tensor) -> Input:
        return Input(tensor, self.all, self.dtype)

    def write(self, tensor: Tensor) -> Output:
        return Output(tensor, self.all, self.dtype)


class _Normalize(Reduction[_Moments | None]):
    def __init__(
        self, axes: _Axes, inputs: list[Input | None], outputs: list[Output], eps: float
    ) -> None:
        self._dims = axes.dims
        self._input, self._weight, self._bias = inputs
        self._out, self._mean, self._rstd = outputs
        self._eps = eps

    def start(self, tile: Tile) -> None:
        return None

    def add(self, state: _Moments | None, step: Tile) -> _Moments | None:
        assert self._input is not None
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
        assert state is not None and self._input is not None
        mean = tile.write(self._mean).copy_(state.mean)
        rstd = tile.write(self._rstd).copy_((state.variance + self._eps).rsqrt())
        for step in tile.steps():
            result = torch.sub(step.read(self._input), mean, out=step.write(self._out)).mul_(rstd)
            if self._weight is not None:
                result.mul_(step.read(self._weight))
            if self._bias is not None:
                result.add_(step.read(self._bias))


def normalize(
    input: Tensor,
    first: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    results: list[Tensor],
) -> Job:
    """Over the dimensions from `first` on. `results` are the output, the mean and 1 / std."""
    axes = _Axes(input, first)
    inputs = [None if each is None else axes.read(each) for each in (input, weight, bias)]
    outputs = [axes.write(each) for each in results]
    return Job(
        route="portable",
        device=device_of(input),
        axes=axes.all,
        reduced=axes.reduced,
        operands=[*filter(None, inputs), *outputs],
        temporaries=[
            Temporary(axes.all, axes.dtype),
            Temporary(axes.all[:first], axes.dtype, copies=10),
        ],
        kernel=_Normalize(axes, inputs, outputs, eps),
        cost=500,
    )


def gradients(
    saved: list[Tensor], first: int, weight: Tensor | None, results: list[Tensor | None]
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

    return Job(
        route="portable",
        device=device_of(input.tensor),
        axes=axes.all,
        reduced=axes.reduced,
        operands=[grad, input, mean, rstd, *filter(None, [scale, of_input, of_weight, of_bias])],
        temporaries=[
            Temporary(axes.all, axes.dtype, copies=4),
            Temporary(axes.all[:first], axes.dtype, copies=4),
        ],
        kernel=kernel,
        cost=1000,
    )
