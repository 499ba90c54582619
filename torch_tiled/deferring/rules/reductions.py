"""Reductions. A small result is folded from blocks at once, and a large one is one more node."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared import reducers
from torch_tiled.backends.shared.reducers import Reducer, Start, State
from torch_tiled.deferring.graph import folds, foresight, passes, patterns, views, writes
from torch_tiled.deferring.graph.node import Node, cell_volume
from torch_tiled.deferring.graph.pointwise import SHORT_ROW, opened
from torch_tiled.deferring.graph.slices import Slicewise
from torch_tiled.deferring.rules.distances import nearest
from torch_tiled.deferring.rules.trials import trial
from torch_tiled.deferring.tensor import node_of, result, results
from torch_tiled.deferring.thresholds import thread
from torch_tiled.ops import checks
from torch_tiled.tiling import allocate
from torch_tiled.tiling.call import Call

_SUMS = ("add_up", "spread", "norm")


def fold(
    reducer: Reducer,
    node: Node,
    dims: Sequence[int],
    dtypes: Sequence[torch.dtype],
    *,
    length: int = 1,
    is_sum: bool = False,
) -> list[Tensor]:
    """The results keep `dims`, of which the first has this `length`."""
    shape = [
        n if dim not in dims else length if dim == dims[0] else 1
        for dim, n in enumerate(node.shape)
    ]
    if math.prod(shape) * dtypes[0].itemsize <= thread.terms.threshold:
        outs = [allocate(passes.label(), shape, dtype, node.device) for dtype in dtypes]
        folds.fold([folds.Folding(reducer, node, dims, outs)], is_summed=is_sum)
        return outs
    places, terms = range(len(dtypes)), math.prod(node.shape[dim] for dim in dims)
    if terms > cell_volume(node.dtype, node.device):
        return results([folds.Folded(reducer, node, dims, shape, dtypes, n) for n in places])

    def part(place: int) -> Node:
        def reduce(block: Tensor) -> Tensor:
            block = block.to(reducer.dtype or accumulation_dtype(block.dtype))
            return reducer.finish(*reducer.part([0] * len(shape), block))[place].to(dtypes[place])

        along = [None if dim in dims else dim for dim in range(len(shape))]
        return Slicewise(reduce, [(node, along)], shape, dtypes[place], cost=2 * terms)

    return results([*map(part, places)])


def unmerged(node: Node, dims: list[int]) -> tuple[Node, list[int]]:
    """The dimensions of a flattened tensor as they were, which lets blocks be squares."""
    while isinstance(node, views.Merged) and node.values is None and node.dim in dims:
        dims = sorted([node.dim + 1, *(dim + (dim > node.dim) for dim in dims)])
        node = node.source
    return node, dims


def reduce(call: Call, reducer: str) -> Any:
    x, dims = call["self"], call.get("dim")
    if call.name in ("max", "min") and "other" in call.arguments:
        return getattr(torch, f"{call.name}imum")(x, call["other"])
    if reducer == "logical" and dims == []:
        return x.ne(0).to(trial(call)[0].dtype)
    likes = trial(call)
    dims = sorted(checks.reduced_dimensions(call.label, [dims] if type(dims) is int else dims, x))
    keeps = likes[0].dim() == x.dim()
    shape = [1 if dim in dims else n for dim, n in enumerate(x.shape) if keeps or dim not in dims]
    node, dtypes = node_of(x), [each.dtype for each in likes]
    found: Any = None
    if call.name in ("min", "argmin") and len(dims) == 1 and dtypes[-1] == torch.int64:
        found = (nearest(node, 1, dims[0]) or ())[-len(likes) :]
    elif dtypes == [x.dtype] and (known := _without_a_fold(call, node, dims)) is not None:
        found = [known]
    if not found:
        node, dims = unmerged(node, dims)
        reduced = reducers.Reduced(call.name, call.arguments, node.shape, x.dtype, dims, dtypes)
        is_sum = reducer in _SUMS and (dtypes[0].is_floating_point or dtypes[0].is_complex)
        is_sum &= reducer != "norm" or 0 < abs(reducers.order_of(call.arguments)) < math.inf
        found = fold(getattr(reducers, reducer)(reduced), node, dims, dtypes, is_sum=is_sum)
    found = [each.view(shape) for each in found]
    return found[0] if len(found) == 1 else tuple(found)


def _without_a_fold(call: Call, node: Node, dims: list[int]) -> Tensor | None:
    """The result, if the graph's form gives a shorter way. It may or may not keep `dims`."""
    x, name, wide = call["self"], call.name, accumulation_dtype(node.dtype)
    kept = [1 if dim in dims else n for dim, n in enumerate(x.shape)]
    if name == "sum" and (entries := writes.sparse_entries(node)):
        indices = [(row * (dim not in dims)).to(x.device) for dim, row in enumerate(entries[0])]
        total = x.new_zeros(kept, dtype=wide)
        return total.index_put_(tuple(indices), entries[1].to(wide), True).to(x.dtype)
    order = reducers.order_of(call.arguments) if "norm" in name else None
    if len(dims) == 1 and (
        found := patterns.distances(node, name.replace("mean", "sum"), order, *dims)
    ):
        return result(found) / x.shape[dims[0]] if name == "mean" else result(found)
    if name != "sum":
        return None
    if math.prod(kept) * x.itemsize <= thread.terms.threshold:
        return _as_gradient_of_a_broadcast(node, dims)
    if len(dims) == 1 and 1 < x.shape[dims[0]] <= SHORT_ROW and opened(node)[0]:
        return functools.reduce(torch.add, x.to(wide).unbind(*dims)).to(x.dtype).contiguous()
    return None


def _as_gradient_of_a_broadcast(node: Node, dims: list[int]) -> Tensor | None:
    """The backward of `a + b` or `a - b` sums one gradient to each shape. One pass gives both."""
    name, given = opened(node)
    dims = [dim for dim in dims if node.shape[dim] > 1]
    held = foresight.take(given["self"] if name == "neg" else node, ("sum", *dims))
    if held is not None:
        return (-held if name == "neg" else held).to(node.dtype)
    shapes = internals.gradient_shapes(internals.running_autograd_node(), "Add", "Sub")
    shapes = [[1] * (len(node.shape) - len(each)) + each for each in shapes]
    if len(shapes) != 2 or [*map(max, *shapes)] != [*node.shape] or len({*map(len, shapes)}) > 1:
        return None
    summed = [[d for d, n in enumerate(node.shape) if shape[d] != n] for shape in shapes]
    if (
        summed[0] != dims
        or not all(summed)
        or math.prod(shapes[1]) * node.dtype.itemsize > thread.terms.threshold
    ):
        return None
    first, second = folds.sums([(node, each) for each in summed])
    foresight.put(node, ("sum", *summed[1]), [], second)
    return first.to(node.dtype)


def topk(call: Call) -> Any:
    x, k, dim, largest, _ = call.inputs
    dim = checks.dimension(call.label, dim, x)
    trial(call, k=1)
    if not 0 <= k <= x.shape[dim]:
        raise RuntimeError(f"topk: k out of range: {k}, for dimension {dim} of {[*x.shape]}.")
    shape = [k if each == dim else n for each, n in enumerate(x.shape)]
    if not k:
        return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
    node = node_of(x)
    is_search = not largest and math.prod(shape) * 8 <= thread.terms.threshold
    if is_search and (found := nearest(node, k, dim)):
        return found
    node, dims = unmerged(node, [dim])
    reducer = reducers.best(k, dim, x.dtype, largest=largest)
    if len(dims) > 1:
        reducer = _in_flattened(reducer, node.shape, dims)
    return tuple(
        each.view(shape) for each in fold(reducer, node, dims, [x.dtype, torch.int64], length=k)
    )


def _in_flattened(best: Reducer, shape: Sequence[int], dims: list[int]) -> Reducer:
    def part(start: Start, x: Tensor) -> State:
        values, local = best.part([0] * x.dim(), x.flatten(dims[0], dims[-1]))
        return values, reducers.flat_index(local, start, x.shape, shape, dims)

    def merge(*states: State) -> State:
        """Blocks do not come in the order of their flat indices, which decides ties."""
        values, indices = (torch.cat(each, -1) for each in zip(*states, strict=True))
        indices, order = indices.sort(-1)
        values = values.gather(-1, order)
        return best.merge((values, indices), (values[..., :0], indices[..., :0]))

    def finish(*state: Tensor) -> State:
        ones = [1] * (len(dims) - 1)
        return tuple(each.unflatten(dims[0], [-1, *ones]) for each in best.finish(*state))

    return best._replace(part=part, merge=merge, finish=finish)
