"""Reductions and softmax, whatever their spelling: a trial gives the aten op and its arguments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals, table
from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.deferring import passes, reducers, views
from torch_tiled.deferring.recipe import Recipe
from torch_tiled.deferring.rules import searches, trials
from torch_tiled.deferring.rules.calls import Call
from torch_tiled.tiling import layout

_MOST_COPIED = 128  # Nodes of a recipe, over all the slices of a sum.


@dataclass(frozen=True)
class Request:
    op: str  # As the user called it.
    aten: str
    x: Recipe
    dims: tuple[int, ...]
    arguments: dict[str, Any]  # By their names in the schema.
    results: Sequence[Tensor]  # Of the trial.

    def sum(self, x: Recipe) -> Tensor:
        return total(self.op, x, self.dims)

    @property
    def count(self) -> int:
        return math.prod(self.x.shape[dim] for dim in self.dims)

    @property
    def wide(self) -> Recipe:
        return self.x.to(accumulation_dtype(self.x.dtype))


def total(op: str, x: Recipe, dims: Sequence[int]) -> Tensor:
    """The sum, in the dtype that accumulates it, with the dimensions kept."""
    return passes.reduce(op, x, reducers.Sum(dims))[0].squeeze(-1)


def _add_up(r: Request) -> Any:
    if r.aten == "count_nonzero":
        return r.sum(r.x.to(torch.bool))
    x = r.x.to(r.results[0].dtype) if r.arguments.get("dtype") else r.x
    if r.aten == "nansum":
        x = x.then(lambda block: block.masked_fill(block.isnan(), 0))
    if slices := _large_slices(r, x):
        result, count = slices[0].then(lambda *terms: sum(terms), *slices[1:]), r.count
        result = result.then(lambda total: total / count) if r.aten == "mean" else result
        return result.to(r.results[0].dtype).laid_out(layout.storage_order(r.results[0]))
    return r.sum(x) / r.count if r.aten == "mean" else r.sum(x)


def _large_slices(r: Request, x: Recipe) -> list[Any]:
    """A sum of a few results that are each over the budget, as over heads, stays deferred."""
    if len(r.dims) > 1 or x.nbytes <= r.count * x.budget or r.count * len(x.nodes()) > _MOST_COPIED:
        return []
    x = x.to(*reducers.Sum().dtypes(x.dtype))
    outline = views.outline_of(x)
    parts = outline.split(1, *r.dims) if r.arguments.get("keepdim") else outline.unbind(*r.dims)
    slices = [views.viewed(x, part) for part in parts]
    return slices if all(slices) else []


def _logical(r: Request) -> Any:
    return r.sum(r.x.to(torch.bool)) >= (r.count if r.aten == "all" else 1)


def _extreme(r: Request, x: Recipe, largest: bool) -> Tensor:
    reducer = reducers.Extreme(r.dims, largest=largest, counts=x.requires_grad)
    return passes.reduce(r.op, x, reducer)[0].squeeze(-1)


def _extremes(r: Request) -> Any:
    largest = r.aten.endswith("max")
    if r.aten == "aminmax":
        return _extreme(r, r.x, largest=False), _extreme(r, r.x, largest=True)
    if not r.aten.startswith("arg"):
        if len(r.results) == 1:
            return _extreme(r, r.x, largest)
        return searches.best(r.op, r.x, r.dims[0], None, largest)
    values, indices = searches.best(r.op, r.x.detached(), r.dims[-1], None, largest)
    if len(r.dims) == 1:
        return indices
    row = (torch.argmax if largest else torch.argmin)(values)
    return row * r.x.shape[-1] + indices.flatten()[row]


def _norm(r: Request) -> Any:
    p = r.arguments.get("ord", r.arguments.get("p"))
    p, dtype = 2 if p is None else p, accumulation_dtype(r.results[0].dtype)
    x = r.x.to(r.arguments.get("dtype") or r.x.dtype)
    lengths = x.then(lambda block: block.abs().to(dtype), dtype=dtype)
    if math.isinf(p):
        return _extreme(r, lengths, largest=p > 0)
    if p == 0:
        return r.sum(lengths.then(lambda block: (block != 0) + block.nan_to_num() * 0))
    return _power(r.sum(lengths.then(lambda block: _power(block, p))), 1 / p)


def _power(x: Tensor, p: float) -> Tensor:
    """With the gradient 0 at 0, as a norm has."""
    if p >= 1:
        return x**p
    is_zero = x == 0
    return (x.masked_fill(is_zero, 1) ** p).masked_fill(is_zero, 0 if p > 0 else math.inf)


def _spread(r: Request) -> Any:
    if r.x.dtype.is_complex:
        return NotImplemented
    correction = r.arguments.get("correction")
    freedom = max(r.count - (1 if correction is None else correction), 0)
    mean = r.sum(r.x) / r.count
    spread = r.sum(r.wide.then(lambda block, centre: (block - centre).square(), mean)) / freedom
    spread = _power(spread, 0.5) if r.aten.startswith("std") else spread
    return (spread, mean) if r.aten.endswith("mean") else spread


def _exponentials(op: str, x: Recipe, dims: Sequence[int]) -> list[Tensor]:
    return [each.squeeze(-1) for each in passes.reduce(op, x, reducers.Exponentials(dims))]


def _logsumexp(r: Request) -> Any:
    if r.x.dtype.is_complex:
        return NotImplemented
    peak, terms = _exponentials(r.op, r.x.to(r.results[0].dtype), r.dims)
    return (peak + terms.log()).masked_fill(peak.isposinf(), math.inf)


def log_softmax(op: str, x: Recipe, dim: int) -> Recipe:
    """In the dtype that accumulates. The peak goes first, or a large one would absorb the rest."""
    peak, terms = _exponentials(op, x, [dim])
    return x.then(lambda x, peak, rest: (x - peak).sub_(rest), peak, terms.log(), dtype=peak.dtype)


def _softmax(r: Request) -> Any:
    logs = log_softmax(r.op, r.x, r.dims[0])
    result = logs.then(torch.exp) if r.aten == "_softmax" else logs
    return result.to(r.results[0].dtype).laid_out(range(len(r.x.shape)))


# By the rule that the patch's table gives an op, or by the op where its rule there says too little.
_WAYS: dict[str, Callable[[Request], Any]] = {
    "reductions.add_up": _add_up,
    "reductions.extremes": _extremes,
    "reductions.logical": _logical,
    "reductions.norm": _norm,
    "reductions.spread": _spread,
    "logsumexp": _logsumexp,
    "_log_softmax": _softmax,
    "_softmax": _softmax,
}


def _way_of(op: Any) -> Callable[[Request], Any] | None:
    name = internals.name_of(op)
    return _WAYS.get(name) or _WAYS.get(table.row_of(name).rules)


def is_known(op: Any) -> bool:
    return _way_of(op) is not None


def apply(call: Call, trial: trials.Trial) -> Any:
    """For a call that comes down to casts of one recipe, and then one reduction."""
    *casts, last = trial.ops
    way, results = _way_of(last.func), _as_tuple(last.result)
    [x, *others], [tiny, *_] = call.operands().values(), trial.call.operands().values()
    if way is None or others or list(map(id, _as_tuple(trial.result))) != list(map(id, results)):
        return NotImplemented
    for cast in casts:
        if internals.name_of(cast.func) != "_to_copy" or cast.args[0] is not tiny:
            return NotImplemented
        x, tiny = x.to(cast.result.dtype), cast.result
    if last.args[0] is not tiny or not isinstance(x, Recipe):
        return NotImplemented

    names = [each.name for each in internals.schema_of(last.func).arguments]
    arguments = dict(zip(names, last.args, strict=False)) | last.kwargs
    dim, ndim = arguments.get("dim"), len(x.shape)
    aten = table.base_name(internals.name_of(last.func))
    if dim == [] and aten in ("any", "all"):  # Which, for these alone, reduces nothing.
        return NotImplemented
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    request = Request(call.name, aten, x, tuple(sorted(d % ndim for d in dims)), arguments, results)
    found = way(request)
    if found is NotImplemented or isinstance(found, Recipe):
        return found
    keepdim = arguments.get("keepdim")
    shape = [
        1 if d in request.dims else n
        for d, n in enumerate(x.shape)
        if keepdim or d not in request.dims
    ]
    pairs = zip(_as_tuple(found), results, strict=True)
    final = [each.reshape(shape).to(like.dtype, copy=True) for each, like in pairs]
    return type(trial.result)(final) if isinstance(trial.result, tuple) else final[0]


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)
