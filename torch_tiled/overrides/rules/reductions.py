"""Reductions: each tile gives a small state, and states merge."""

import torch
from torch import Tensor

from torch_tiled.backends.portable import topk as portable
from torch_tiled.backends.shared import reducers
from torch_tiled.backends.shared.reducers import Reducer
from torch_tiled.ops import checks
from torch_tiled.overrides.rules.shared import apply, fold
from torch_tiled.tiling import layout, run
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.nest import new


def reduce(call: Call, reducer: str) -> None:
    """`reducer` names a function of backends/shared/reducers.py."""
    x, dims = call["self"], call.get("dim")
    if reducer == "logical" and dims == []:  # Only any and all take [] for no dims.
        apply(lambda x: x.ne(0), [x], call.results[0])
        return
    if call.name == "nansum" and dims == []:  # Its meta kernel takes [] for no reduction.
        call.arguments["dim"] = None
    dims = sorted(checks.reduced_dimensions(call.label, [dims] if type(dims) is int else dims, x))
    outs = list(call.results)
    if not x.dim():
        x, dims = x[None], [0]
    for dim in dims if outs[0].dim() < x.dim() else ():
        outs = [out.unsqueeze(dim) for out in outs]
    dtypes = [out.dtype for out in outs]
    reduced = reducers.Reduced(call.name, call.arguments, x.shape, x.dtype, dims, dtypes)
    if not reduced.terms and reducer == "logical":
        outs[0].fill_(call.name == "all")
    elif not reduced.terms and reducer == "extremes" and outs[0].numel():
        raise IndexError(f"{call.label}: cannot reduce a dimension of length 0.")
    else:
        fold(getattr(reducers, reducer)(reduced), [x], dims, outs)


def equal(call: Call) -> bool:
    first, second = call.inputs
    if first.shape != second.shape:
        return False
    same, dims = new([1] * (first.dim() + 1), first, torch.bool), range(first.dim() + 1)
    reducer = Reducer(lambda _, a, b: (a.eq(b).all(),), lambda a, b: (a[0] * b[0],), copies=1)
    fold(reducer, [first[None], second[None]], dims, [same])
    return bool(same)


def trace(call: Call) -> Tensor:
    checks.ndim(call.label, 2, input=call["self"])
    return call["self"].diagonal().sum()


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
