"""Every reduction, as a state for each part of the values, a merge of two states, and a finish.

The patch folds a tensor's tiles with these, and deferral folds a result's blocks. A state keeps the
reduced dimensions. Parts merge in the order of their positions, and ties go to the lower index.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype as wide
from torch_tiled.backends.shared.best import Best, best_of

Start = Sequence[int]  # Where a part starts in each dimension.
State = tuple[Any, ...]
Merge = Callable[[State, State], State]

# Other names of the reductions that `scatter_reduce` takes.
SPELLINGS = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}
_RUN, _LEAST_RUNS_EACH = 32, 8
_LOG2_E = math.log2(math.e)


def exp_(tensor: Tensor) -> Tensor:
    """As `tensor.exp_()`, which on the CPU is slower, and far slower for masked scores."""
    return tensor.mul_(_LOG2_E).exp2_() if tensor.is_cpu else tensor.exp_()


def neutral_of(how: str, dtype: torch.dtype) -> Any:
    if how not in ("amax", "amin"):
        return int(how == "prod")
    if dtype == torch.bool:
        return how == "amin"
    if dtype.is_floating_point:
        return torch.inf if how == "amin" else -torch.inf
    return torch.iinfo(dtype).max if how == "amin" else torch.iinfo(dtype).min


def add(first: State, second: State) -> State:
    return tuple(a + b for a, b in zip(first, second, strict=True))


def _by(*functions: Callable[[Tensor, Tensor], Tensor]) -> Merge:
    return lambda *states: tuple(f(a, b) for f, a, b in zip(functions, *states, strict=True))


class Reducer(NamedTuple):
    part: Callable[..., State]  # Takes a `Start` and the part's tensors.
    merge: Merge = add
    finish: Callable[..., State] = lambda *state: state
    dtype: torch.dtype | None = None  # Of the parts. By default, half types come in float32.
    copies: int = 0  # How many tensors as large as a part it allocates.
    kind: str = ""  # "sum" or "softmax" if a part's state is one, which a compiler can then make.


class Reduced(NamedTuple):
    """What a reducer needs to know of a call."""

    name: str
    arguments: Mapping[str, Any]
    shape: Sequence[int]
    dtype: torch.dtype
    dims: list[int]
    results: Sequence[torch.dtype]

    @property
    def terms(self) -> int:
        return math.prod(self.shape[dim] for dim in self.dims)


def add_up(r: Reduced) -> Reducer:
    if r.name == "count_nonzero" and len(r.dims) == len(r.shape):  # Far faster than with `dim`.
        return Reducer(lambda _, x: (x.count_nonzero(),), dtype=r.dtype, copies=9)
    total, dtype = torch.nansum if r.name == "nansum" else torch.sum, wide(r.results[0])
    is_count = r.name == "count_nonzero" or (r.dtype, dtype) == (torch.bool, torch.int64)
    dtype = torch.int32 if is_count and r.terms < 2**31 else dtype  # It is many times as quick.
    if r.name == "count_nonzero":
        count = partial(torch.sum, dim=r.dims, keepdim=True, dtype=dtype)
        return Reducer(lambda _, x: (count(x.bool()),), dtype=r.dtype, copies=9)
    return Reducer(
        lambda _, x: (total(x, r.dims, keepdim=True, dtype=dtype),),
        finish=lambda total: (total / r.terms if r.name == "mean" else total,),
        dtype=None if r.name == "nansum" else dtype,
        kind="" if r.name == "nansum" else "sum",
    )


def multiply(r: Reduced) -> Reducer:
    def part(_: Start, x: Tensor) -> State:
        for dim in r.dims:
            x = x.prod(dim, keepdim=True, dtype=x.dtype)
        return (x,)

    return Reducer(part, _by(torch.mul), dtype=wide(r.results[0]), copies=1)


def logical(r: Reduced) -> Reducer:
    reduce, merge = (torch.amax, torch.maximum) if r.name == "any" else (torch.amin, torch.minimum)
    return Reducer(lambda _, x: (reduce(x, r.dims, True),), _by(merge), dtype=torch.bool)


def extremes(r: Reduced) -> Reducer:
    sides = ["min", "max"] if r.name == "aminmax" else [r.name[-3:]]
    if r.name.startswith("arg") or (len(sides), len(r.results)) == (1, 2):
        return _locate(r, largest=sides == ["max"])
    return Reducer(
        lambda _, x: tuple(getattr(x, f"a{side}")(r.dims, keepdim=True) for side in sides),
        _by(*(getattr(torch, f"{side}imum") for side in sides)),
        dtype=r.dtype,
    )


def flat_index(
    local: Tensor, start: Start, part: Sequence[int], whole: Sequence[int], dims: Sequence[int]
) -> Tensor:
    """An index in the flattened `dims` of the whole, from one in those of a part."""
    index, stride = torch.zeros_like(local), 1
    for dim in reversed(dims):
        index += (local % part[dim] + start[dim]) * stride
        local, stride = local // part[dim], stride * whole[dim]
    return index


def _locate(r: Reduced, *, largest: bool) -> Reducer:
    """Along one dimension, or in the flattened tensor."""
    extreme, first, last = torch.max if largest else torch.min, r.dims[0], r.dims[-1]

    def part(start: Start, x: Tensor) -> State:
        values, local = extreme(x.flatten(first, last), first, keepdim=True)
        if first == last:
            return values, local.add_(start[first])
        return values, flat_index(local, start, x.shape, r.shape, r.dims)

    def merge(held: State, other: State) -> State:
        """As in torch, NaN beats every number, and the first of equals wins."""
        wins = (other[0] > held[0] if largest else other[0] < held[0]) | other[0].isnan()
        wins = torch.where(are_tied(other[0], held[0]), other[1] < held[1], wins)
        return other[0].where(wins, held[0]), other[1].where(wins, held[1])

    return Reducer(part, merge, lambda *state: state[-len(r.results) :], r.dtype, copies=1)


def order_of(arguments: Mapping[str, Any]) -> float:
    """That of a norm."""
    return next((each for each in map(arguments.get, ("ord", "p")) if each is not None), 2)


def norm(r: Reduced) -> Reducer:
    order = order_of(r.arguments)
    power = 1 if order in (0, math.inf, -math.inf) else order
    return Reducer(
        lambda _, x: (torch.linalg.vector_norm(x, order, r.dims, keepdim=True) ** power,),
        _by({math.inf: torch.maximum, -math.inf: torch.minimum}.get(order, torch.add)),
        lambda total: (total ** (1 / power),),
        torch.promote_types(wide(r.dtype), wide(r.results[0])),
    )


def moments(dims: list[int], finish: Callable[..., State]) -> Reducer:
    """Gives `finish(count, mean, variance)`, where the variance is the biased one."""

    def part(_: Start, x: Tensor) -> State:
        # Two passes over the part, which on the CPU are many times faster than var_mean's one.
        count, mean = math.prod(x.shape[dim] for dim in dims), x.mean(dims, keepdim=True)
        deviations = (x - mean).abs() if x.is_complex() else x - mean
        return count, mean, deviations.square_().mean(dims, keepdim=True)

    def merge(first: State, second: State) -> State:
        """Without sums of squares, which cancel where the mean is far from 0."""
        count = first[0] + second[0]
        share, gap = second[0] / count, second[1] - first[1]
        variance = (1 - share) * (first[2] + share * gap.abs().square()) + share * second[2]
        return count, first[1] + share * gap, variance

    return Reducer(part, merge, finish, copies=2)


def spread(r: Reduced) -> Reducer:
    correction = 1 if r.arguments["correction"] is None else r.arguments["correction"]

    def finish(count: int, mean: Tensor, variance: Tensor) -> State:
        variance = variance * count / max(count - correction, 0)
        return (variance.sqrt() if "std" in r.name else variance, mean)[: len(r.results)]

    return moments(r.dims, finish)


def join_weighted(first: State, second: State) -> State:
    """The online softmax. A state is a peak, and then sums with weights of exp(value - peak)."""
    peak = torch.maximum(first[0], second[0])
    decay, other_decay = exp_(first[0] - peak), exp_(second[0] - peak)
    pairs = zip(first[1:], second[1:], strict=True)
    return peak, *(a.mul_(decay).addcmul_(b, other_decay) for a, b in pairs)


def peaks_of(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Finite ones, since in a part that is wholly masked, -inf - -inf would be NaN."""
    return x.amax([*dims], keepdim=True).clamp_(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)


def normalizer(dims: Sequence[int]) -> Reducer:
    """Gives the peak, and the sum of exp(value - peak)."""

    def part(_: Start, x: Tensor) -> State:
        peaks = peaks_of(x, dims)
        return peaks, exp_(x - peaks).sum([*dims], keepdim=True)

    def finish(peaks: Tensor, totals: Tensor) -> State:
        return peaks, totals.masked_fill_(totals == math.inf, math.nan)  # As inf - inf is.

    return Reducer(part, join_weighted, finish, copies=1, kind="softmax")


def logsumexp(r: Reduced) -> Reducer:
    found = normalizer(r.dims)._replace(dtype=wide(r.results[0]))
    return found._replace(finish=lambda peak, total: (total.log() + peak,))


def are_tied(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def best(k: int, dim: int, dtype: torch.dtype, *, largest: bool) -> Reducer:
    """As `topk`."""

    def from_best_runs(x: Tensor) -> Best:
        """The best k lie in the k runs with the best peaks, which a GPU finds quickly."""
        ramp, whole = torch.arange(x.shape[-1], device=x.device), x.shape[-1] // _RUN * _RUN
        peaks = x[..., :whole].unflatten(-1, (-1, _RUN))
        while peaks.shape[-1] > 1:  # NaN is the largest, so `fmin` must skip it.
            peaks = (torch.maximum if largest else torch.fmin)(*peaks.chunk(2, -1))
        starts = select(peaks[..., 0]).indices.sort().values * _RUN
        rest = ramp[whole:].expand(*x.shape[:-1], -1)
        places = torch.cat([(starts[..., None] + ramp[:_RUN]).flatten(-2), rest], -1)
        values, order = select(x.gather(-1, places))
        return Best(values, places.gather(-1, order))

    def select(x: Tensor) -> Best:
        length, places = x.shape[-1], None
        if length >= _LEAST_RUNS_EACH * _RUN * k > 0 and not x.is_cpu:
            return from_best_runs(x)
        if length > k and not x.is_mps:  # MPS sorts whole rows even for a topk.
            values, places = x.topk(k + 1, largest=largest)
            # Torch orders ties as it likes. On a GPU, asking whether there are any would wait.
            if x.is_cpu and not are_tied(values[..., :-1], values[..., 1:]).any():
                return Best(values[..., :k], places[..., :k])
            last, ramp = values[..., k - 1 : k], torch.arange(length, device=x.device).int()
            first_tied = ramp.where(are_tied(x, last), length).topk(k, largest=False).values
            is_tied = are_tied(values[..., :k], last)
            ranks = is_tied.cumsum(-1).sub_(1).clamp_min_(0)
            places = first_tied.gather(-1, ranks).where(is_tied, places[..., :k]).sort().values
            x = x.gather(-1, places)
        values, order = x.sort(stable=True, descending=largest)
        values, order = values[..., :k].contiguous(), order[..., :k].contiguous()
        return Best(values, order if places is None else places.gather(-1, order))

    def part(start: Start, x: Tensor) -> State:
        values, indices = select(x.movedim(dim, -1))
        return Best(values, indices + start[dim])

    return Reducer(
        part,
        lambda *parts: best_of([Best(*each) for each in parts], k, largest=largest),
        lambda *state: tuple(each.movedim(-1, dim) for each in state),
        dtype,
        copies=7,  # A sort's results and temporaries.
    )
