"""`cdist`, which is replaced whole by the package's own op, so that its gradient is ours too."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared.distances import COMPUTE_MODES, NO_PRODUCTS
from torch_tiled.deferring.graph import (
    boxes,
    folds,
    foresight,
    fusion,
    passes,
    patterns,
    views,
    writes,
)
from torch_tiled.deferring.graph.node import Leaf, Node
from torch_tiled.deferring.graph.pairs import Distances
from torch_tiled.deferring.graph.pointwise import applied
from torch_tiled.deferring.tensor import is_large, node_of, read, result
from torch_tiled.ops import checks, distances
from torch_tiled.ops.neighbours import knn
from torch_tiled.tiling import inside_op
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.context import flagged

_METRICS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
_MOST_NEIGHBOURS = 1024


def whole(call: Call) -> Callable[[], Tensor] | None:
    x1, x2, p, mode = call.inputs
    if mode not in (None, 0, 1, 2):
        return None
    return lambda: distances.cdist(x1, x2, p, COMPUTE_MODES[mode or 0])


def measure(call: Call) -> Any:
    _, x1, x2, p, mode = call.inputs
    batch = checks.broadcast(call.label, x1.shape[:-2], x2.shape[:-2])
    return result(Distances(node_of(x1), node_of(x2), batch, p, mode))


def nearest(node: Node, k: int, dim: int) -> tuple[Tensor, Tensor] | None:
    """The k least along a dimension, from `knn`, if they can agree with every other read."""
    # Squaring keeps distinct distances distinct, and in order.
    if base := patterns.base_of_square(node):
        found = nearest(base, k, dim)
        return found and (found[0].square(), found[1])
    node, is_transposed = views.untransposed(node)
    ndim = len(node.shape)
    if not isinstance(node, Distances) or dim < ndim - 2 or node.dtype.itemsize < 4:
        return None
    own, sides = 2 * ndim - 3 - dim if is_transposed else dim, [node.left.values, node.right.values]
    if not node.is_read and node.p in _METRICS and k <= _MOST_NEIGHBOURS:
        queries, points = sides if own == ndim - 1 else sides[::-1]
        if queries is None or points is None:
            return None
        with inside_op(), flagged("taken_over", None):  # So that it counts as a search.
            values, indices = knn(queries, points, k, metric=_METRICS[node.p])
            # `min` takes NaN first, and `knn` last.
            if not patterns.are_finite(queries, points, values):
                return None
        node.settle(own, *(each.transpose(own, -1).contiguous() for each in (values, indices)))
    if node.nearest is None or node.nearest[0] != own or node.nearest[1].shape[own] < k:
        return None
    first = (each.narrow(own, 0, k).transpose(own, dim) for each in node.nearest[1:])
    values, indices = (each.clone(memory_format=torch.contiguous_format) for each in first)
    return values, indices


def gradient(call: Call) -> Any:
    label, x1, x2, p, grad, known = call.inputs
    if is_large(x1) or is_large(x2):
        return NotImplemented
    wants_both, x1, x2, weights = x2.requires_grad, read(x1), read(x2), node_of(grad)
    upright, is_transposed = views.untransposed(weights)
    if (held := foresight.take(upright, ("cdist", is_transposed, p), [x1, x2])) is not None:
        return held
    dtype, batch = accumulation_dtype(x1.dtype), grad.shape[:-2]
    points = [each.to(dtype).expand(*batch, -1, -1) for each in (x1, x2)]
    totals = [each.new_zeros(each.shape) for each in points[: 1 + wants_both]]

    def slopes(side: int, both: list[Tensor], *pairs: Tensor | None) -> Tensor:
        pairs = tuple(
            t if t is None else (t.mT if side else t).to(dtype) for t in (*pairs, None)[:2]
        )
        with inside_op():
            return distances.gradient.compute(label, both[side], both[1 - side], p, *pairs)

    if entries := writes.sparse_entries(weights):  # As after a search.
        *outer, rows, columns = entries[0].to(x1.device)
        indices = (*outer, rows), (*outer, columns)
        both = [each[index][:, None] for each, index in zip(points, indices, strict=True)]
        for side, total in enumerate(totals):
            terms = slopes(side, both, entries[1].view(-1, 1, 1))[:, 0]
            total.index_put_(indices[side], terms, accumulate=True)
    elif fusion.may_compile(weights) and (
        found := _fused_gradients(weights, points, p, wants_both)
    ):
        totals = found
    else:
        nodes = [weights] if known is None else [weights, node_of(known)]
        cost, width = passes.product_cost(x1.shape[-1]), x1.shape[-1]

        def effort(box: boxes.Box) -> float:
            *outer, rows, columns = boxes.lengths(box)
            return math.prod(outer) * (4 * cost * rows * columns + 8 * width * (rows + columns))

        for box, blocks in passes.over(*nodes, is_summed=True, effort=effort):
            parts = boxes.slices(box[:-1]), boxes.slices((*box[:-2], box[-1]))
            both = [each[part] for each, part in zip(points, parts, strict=True)]
            for side, total in enumerate(totals):
                total[parts[side]].add_(slopes(side, both, *blocks))
    totals = [t.sum_to_size(x.shape).to(x.dtype) for t, x in zip(totals, (x1, x2), strict=False)]
    if wants_both:
        foresight.put(upright, ("cdist", not is_transposed, p), [x2.clone(), x1.clone()], totals[1])
    return totals[0]


def _fused_gradients(
    weights: Node, points: list[Tensor], p: float, wants_both: bool
) -> list[Tensor]:
    """With few coordinates, one kernel computes the weights and sums the slopes."""
    pairs = Distances(Leaf(points[0]), Leaf(points[1]), weights.shape[:-2], p, NO_PRODUCTS)
    if pairs.formula is None or pairs.dtype != weights.dtype:
        return []
    is_zero, last = applied("eq.Scalar", *pairs.formula.operands, other=0), len(weights.shape) - 1
    ratios = applied("div.Tensor", weights, other=pairs.formula)
    ratios = applied("masked_fill.Scalar", ratios, mask=is_zero, value=0)
    slopes = [applied("mul.Tensor", ratios, other=each) for each in pairs.differences]
    sums = folds.sums([(each, [last - side]) for side in range(1 + wants_both) for each in slopes])
    first, second = sums[: len(slopes)], [-each.mT for each in sums[len(slopes) :]]
    return [torch.cat(each, -1) for each in (first, second) if each]
