"""Reductions: each tile gives a small state, and states merge."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.portable import topk as portable
from torch_tiled.ops import checks
from torch_tiled.overrides.call import Call
from torch_tiled.overrides.rules.nest import Start, State, apply, fold, new, wide
from torch_tiled.tiling import layout, run

Merge = Callable[[State, State], State]


class _Reduction:
    """A call's input and dimensions, and its results with those dimensions kept."""

    def __init__(self, call: Call) -> None:
        self.x, dims = call["self"], call.get("dim")
        dims = [dims] if isinstance(dims, int) else dims
        self.dims = sorted(checks.reduced_dimensions(call.label, dims, self.x))
        if call.name == "nansum" and not dims:  # Its meta kernel takes [] for no reduction.
            call.arguments["dim"] = None
        self.outs = list(call.results)
        if not self.x.dim():
            self.x, self.dims = self.x[None], [0]
        for dim in self.dims if self.outs[0].dim() < self.x.dim() else ():
            self.outs = [out.unsqueeze(dim) for out in self.outs]
        self.count = math.prod(self.x.shape[dim] for dim in self.dims)

    def run(self, part: Callable[[Tensor], Any], **options: Any) -> None:
        def as_state(start: Start, values: Tensor) -> State:
            return found if isinstance(found := part(values), tuple) else (found,)

        fold(as_state, [self.x], self.dims, self.outs, **options)


def _by(*functions: Callable[[Tensor, Tensor], Tensor]) -> Merge:
    return lambda *states: tuple(f(a, b) for f, a, b in zip(functions, *states, strict=True))


def add_up(call: Call) -> None:
    r = _Reduction(call)
    if call.name == "count_nonzero" and len(r.dims) == r.x.dim():  # Far faster than with `dim`.
        return r.run(torch.count_nonzero, dtype=r.x.dtype, copies=9)
    if call.name == "count_nonzero":
        return r.run(lambda x: x.ne(0).sum(r.dims, keepdim=True), dtype=r.x.dtype, copies=9)
    add, dtype = torch.nansum if call.name == "nansum" else torch.sum, wide(r.outs[0])
    r.run(
        lambda x: add(x, r.dims, keepdim=True, dtype=dtype),
        finish=lambda total: (total / r.count if call.name == "mean" else total,),
        dtype=None if call.name == "nansum" else dtype,
    )


def multiply(call: Call) -> None:
    r = _Reduction(call)

    def part(x: Tensor) -> Tensor:
        for dim in r.dims:
            x = x.prod(dim, keepdim=True, dtype=x.dtype)
        return x

    r.run(part, merge=_by(torch.mul), dtype=wide(r.outs[0]), copies=1)


def logical(call: Call) -> None:
    if call.get("dim") == []:  # Only here does that mean no reduction.
        return apply(lambda x: x.ne(0), [call["self"]], call.results[0])
    r = _Reduction(call)
    reduce, merge = (
        (torch.amax, torch.maximum) if call.name == "any" else (torch.amin, torch.minimum)
    )
    if not r.count:
        r.outs[0].fill_(call.name == "all")
        return
    r.run(lambda x: reduce(x, r.dims, keepdim=True), merge=_by(merge), dtype=torch.bool)


def equal(call: Call) -> bool:
    first, second = call.inputs
    if first.shape != second.shape:
        return False
    same, dims = new([1] * (first.dim() + 1), first, torch.bool), range(first.dim() + 1)
    parts = lambda _, a, b: (a.eq(b).all(),)  # noqa: E731
    fold(parts, [first[None], second[None]], dims, [same], merge=_by(torch.mul), copies=1)
    return bool(same)


def trace(call: Call) -> Tensor:
    checks.ndim(call.label, 2, input=call["self"])
    return call["self"].diagonal().sum()


def extremes(call: Call) -> None:
    r = _Reduction(call)
    sides = ["min", "max"] if call.name == "aminmax" else [call.name[-3:]]
    if not r.count and r.outs[0].numel():
        raise IndexError(f"{call.label}: cannot reduce a dimension of length 0.")
    if call.name.startswith("arg") or (len(sides), len(r.outs)) == (1, 2):
        return _locate(r, largest=sides == ["max"])
    r.run(
        lambda x: tuple(getattr(x, f"a{side}")(r.dims, keepdim=True) for side in sides),
        merge=_by(*(getattr(torch, f"{side}imum") for side in sides)),
        dtype=r.x.dtype,
    )


def _locate(r: _Reduction, *, largest: bool) -> None:
    """Along one dimension, or in the flattened tensor."""
    extreme, first, last = torch.max if largest else torch.min, r.dims[0], r.dims[-1]

    def part(start: Start, x: Tensor) -> State:
        values, local = extreme(x.flatten(first, last), first, keepdim=True)
        index, stride = torch.zeros_like(local), 1
        for dim in reversed(r.dims):
            index += (local % x.shape[dim] + start[dim]) * stride
            local, stride = local // x.shape[dim], stride * r.x.shape[dim]
        return values, index

    def merge(held: State, other: State) -> State:
        """As in torch, NaN beats every number, and the first of equals wins."""
        is_nan, was_nan = other[0].isnan(), held[0].isnan()
        wins = (other[0] > held[0] if largest else other[0] < held[0]) | (is_nan & ~was_nan)
        wins |= ((other[0] == held[0]) | (is_nan & was_nan)) & (other[1] < held[1])
        return other[0].where(wins, held[0]), other[1].where(wins, held[1])

    def finish(*state: Tensor) -> State:
        return state[-len(r.outs) :]

    fold(part, [r.x], r.dims, r.outs, merge=merge, finish=finish, dtype=r.x.dtype, copies=1)


def norm(call: Call) -> None:
    r = _Reduction(call)
    order = next((each for each in (call.get("ord"), call.get("p")) if each is not None), 2)
    power = 1 if order in (0, math.inf, -math.inf) else order
    merge = {math.inf: torch.maximum, -math.inf: torch.minimum}.get(order, torch.add)
    r.run(
        lambda x: torch.linalg.vector_norm(x, order, r.dims, keepdim=True) ** power,
        merge=_by(merge),
        finish=lambda total: (total ** (1 / power),),
        dtype=torch.promote_types(wide(r.x), wide(r.outs[0])),
    )


def moments(x: Tensor, dims: list[int], outs: Sequence[Tensor], finish: Any) -> None:
    """Fills `outs` with `finish(count, mean, variance)`, where the variance is the biased one."""

    def part(start: Start, x: Tensor) -> State:
        # Two passes over the tile, which on the CPU are many times faster than var_mean's one.
        count, mean = math.prod(x.shape[dim] for dim in dims), x.mean(dims, keepdim=True)
        deviations = (x - mean).abs() if x.is_complex() else x - mean
        return count, mean, deviations.square_().mean(dims, keepdim=True)

    def merge(first: State, second: State) -> State:
        """Without sums of squares, which cancel where the mean is far from 0."""
        count = first[0] + second[0]
        share, gap = second[0] / count, second[1] - first[1]
        variance = (1 - share) * (first[2] + share * gap.abs().square()) + share * second[2]
        return count, first[1] + share * gap, variance

    fold(part, [x], dims, outs, merge=merge, finish=finish, copies=2)


def spread(call: Call) -> None:
    r = _Reduction(call)
    correction = 1 if call["correction"] is None else call["correction"]

    def finish(count: int, mean: Tensor, variance: Tensor) -> State:
        variance = variance * count / max(count - correction, 0)
        return (variance.sqrt() if "std" in call.name else variance, mean)[: len(r.outs)]

    moments(r.x, r.dims, r.outs, finish)


def topk(call: Call) -> None:
    x, k, dim, largest, _ = call.inputs
    if not 0 <= k <= torch.atleast_1d(x).shape[checks.dimension(call.label, dim, x)]:
        raise RuntimeError(f"topk: k out of range: {k}, for dimension {dim} of {list(x.shape)}.")
    if x.is_complex() or x.dtype == torch.bool:
        raise RuntimeError(f"topk does not support {x.dtype}. Cast it to a real number type.")
    if call.results[0].numel():
        views = [torch.atleast_1d(each).movedim(dim, -1) for each in (x, *call.results)]
        source, values, indices = layout.coalesce(views, stop=views[0].dim() - 1)
        run(call.label, portable.topk(source, values, indices, largest))
