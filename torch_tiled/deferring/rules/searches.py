"""The best few values along a dimension. For plain distances, that is `knn`."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_tiled.deferring import passes, reducers
from torch_tiled.deferring.pairing import Distances, Pairing
from torch_tiled.deferring.recipe import Leaf, Recipe, Step, node_of
from torch_tiled.deferring.rules import trials
from torch_tiled.deferring.rules.calls import Call, rule
from torch_tiled.ops.neighbours import knn

_METRICS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
_MOST_KNOWN = 4  # Enough for the nearest and the last, along rows and along columns.


@rule("topk")
def topk(
    call: Call, input: Recipe, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    if not isinstance(input, Recipe):
        return NotImplemented
    is_valid = trials.result_of(replace(call, args=(input, 1, dim), kwargs={})) is not None
    if not is_valid or not 0 < k <= input.shape[dim]:
        return NotImplemented
    return torch.return_types.topk(best("topk", input, dim % len(input.shape), int(k), largest))


def best(op: str, x: Recipe, dim: int, k: int | None, largest: bool) -> tuple[Tensor, Tensor]:
    """Values and indices, with `dim` kept. Without `k` they are those of `max` or `min`."""
    found = None if largest else _nearest(x, dim, k or 1, shows_values=op != "argmin")
    if found is None:
        results = passes.reduce(op, x, reducers.Best(dim, k, largest=largest))
        found = [each.transpose(dim, -1).squeeze(-1) for each in results]
    values, indices = (each.clone(memory_format=torch.contiguous_format) for each in found)
    return values, indices


def _nearest(x: Recipe, dim: int, k: int, *, shows_values: bool) -> list[Tensor] | None:
    step = x.root
    while isinstance(step, Step) and step.compute is Tensor.detach:
        step = step.operands[0]
    if not isinstance(step, Step) or not isinstance(step.compute, Distances):
        return None
    sides = [each.tensor for each in step.operands[:2] if isinstance(each, Leaf)]
    queries, points = sorted(sides, key=lambda side: side.shape[dim])
    pairing = Pairing(queries, points, [-1])
    is_complete = tuple(map(max, queries.shape[:-1], points.shape)) == x.shape
    if not is_complete or pairing.columns != [dim] or step.compute.p not in _METRICS:
        return None
    if not all(end.isfinite() for side in sides for end in side.detach().aminmax()):
        return None  # `min` takes a NaN first, and `knn` last.
    with torch.set_grad_enabled(x.requires_grad), torch.autocast(x.device.type, enabled=False):
        found = knn(pairing.left, pairing.right, k, metric=_METRICS[step.compute.p])
    distances, indices = map(pairing.restore, found)
    # `knn` rounds otherwise than blocks do, and `d <= kth` must still hold where it was found.
    if shows_values and len(step.operands) < 2 + _MOST_KNOWN * 3:
        for ndim in {0, k - 1}:
            known = x.positions(dim), *(each.narrow(dim, ndim, 1) for each in (indices, distances))
            step.operands = [*step.operands, *(node_of(each.detach(), x.device) for each in known)]
    return [distances, indices]
