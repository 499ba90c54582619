"""Reads and writes by indices.

Indices that fit are kept on the host, and name entries. Those that are too large go by blocks.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared.reducers import SPELLINGS, neutral_of
from torch_tiled.deferring.graph import boxes, passes, views, writes
from torch_tiled.deferring.graph.node import Leaf
from torch_tiled.deferring.graph.picks import Nonzeros, Picked, Picks, pick
from torch_tiled.deferring.graph.slices import Slicewise
from torch_tiled.deferring.rules import slices
from torch_tiled.deferring.rules.trials import trial
from torch_tiled.deferring.tensor import is_large, lift, node_of, result, wrap
from torch_tiled.deferring.tensor import read as values_of
from torch_tiled.deferring.thresholds import thread
from torch_tiled.ops import checks
from torch_tiled.tiling import allocate, inside_op, layout
from torch_tiled.tiling.call import Call

_ELEMENTWISE = "gather", "scatter"  # These have an index for each element that they move.


class _Index(NamedTuple):
    """Advanced indexing, which every op here is a case of."""

    axes: list[int]
    tensors: list[Tensor]  # They broadcast to `shape`.
    shape: list[int]
    place: int  # Where `shape` stands among the dimensions that are not indexed.

    def result_shape(self, x: Tensor) -> list[int]:
        others = [n for dim, n in enumerate(x.shape) if dim not in self.axes]
        return [*others[: self.place], *self.shape, *others[self.place :]]

    @property
    def dims(self) -> list[int]:
        """Those of `shape` in a result."""
        return [*range(self.place, self.place + len(self.shape))]

    def fits_on_host(self) -> bool:
        """Entries are kept there, so a deferred index must first be built."""
        nbytes, host = 8 * math.prod(self.shape) * len(self.axes), torch.device("cpu")
        return not any(map(is_large, self.tensors)) or passes.has_room(nbytes, host, 0.1)


def _index_of(call: Call, x: Tensor) -> _Index:
    dim = checks.dimension(call.label, call.get("dim", 0), x)
    given: list[Tensor | None] = []
    if call.name == "embedding":
        given = [call["indices"]]
    elif (index := call.get("index")) is None:
        for each in call["indices"]:
            is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
            if is_mask and each.shape != x.shape[len(given) : len(given) + each.dim()]:
                raise IndexError(f"A mask of shape {[*each.shape]} does not match {[*x.shape]}.")
            given += each.nonzero().unbind(1) if is_mask else [each]
    elif call.name.startswith(_ELEMENTWISE):
        longer = {d for d, n in enumerate(index.shape[: x.dim()]) if n > x.shape[d]}
        if index.dim() != x.dim() or longer - {dim}:
            raise RuntimeError(
                f"{call.label}: an index of shape {[*index.shape]} does not fit {[*x.shape]}."
            )
        given = [_along(torch.arange(n, device=x.device), d, x) for d, n in enumerate(index.shape)]
        given[dim] = index
    elif index.dim() > 1:
        raise IndexError(f"{call.label}: the index must be a vector, not {[*index.shape]}.")
    else:
        given = [*[None] * dim, index.reshape(-1)]
    axes = [axis for axis, each in enumerate(given) if each is not None]
    tensors = [each for each in given if each is not None]
    if len(given) > x.dim() or any(t.dtype not in (torch.int64, torch.int32) for t in tensors):
        raise IndexError(f"{call.label}: it needs integer indices, for up to {x.dim()} dimensions.")
    shape = reduce(partial(checks.broadcast, call.label), [[*t.shape] for t in tensors])
    are_adjacent = axes[-1] - axes[0] < len(axes)
    return _Index(axes, tensors, shape, axes[0] if are_adjacent else 0)


def _along(vector: Tensor, dim: int, x: Tensor) -> Tensor:
    """A view that runs along that dimension when it is broadcast against `x`."""
    return vector.reshape(-1, *[1] * (x.dim() - 1 - dim))


def _check_range(call: Call, index: _Index, x: Tensor) -> None:
    """Now, since a block that met a bad index might be computed long after the call, or never."""
    wraps = call.name in ("index", "index_put", "_index_put_impl", "index_fill")
    for axis, tensor in zip(index.axes, index.tensors, strict=True):
        ends = layout.unexpanded(tensor).aminmax() if tensor.numel() else ()
        for end in map(int, ends):
            if not -x.shape[axis] * wraps <= end < x.shape[axis]:
                error = RuntimeError if call.name.startswith(_ELEMENTWISE) else IndexError
                raise error(
                    f"{call.label}: index {end} is out of bounds for dimension {axis} "
                    f"with size {x.shape[axis]}."
                )


def _on_host(index: _Index, x: Tensor) -> Tensor:
    """With a row for each axis, and nothing negative."""
    rows = [values_of(each).cpu().expand(index.shape).reshape(-1) for each in index.tensors]
    with inside_op():
        return torch.stack([r.long() % x.shape[a] for r, a in zip(rows, index.axes, strict=True)])


def _goes_by_slices(call: Call, x: Tensor) -> bool:
    """As the `gather` or `scatter` after a sort does, whose index is as large as `x`."""
    is_elementwise = call.name.startswith(_ELEMENTWISE)
    return is_elementwise and is_large(x) and call["index"].numel() * 8 > thread.terms.threshold


def _reach(call: Call) -> tuple[int, tuple[slice, ...]]:
    """The dimension of a `gather` or `scatter`, and the whole slices that its index can reach."""
    dim, shape = call["dim"] % call["self"].dim(), call["index"].shape
    return dim, tuple(slice(None if axis == dim else n) for axis, n in enumerate(shape))


def read(call: Call) -> Any:
    x = call.inputs[0]
    if call.name == "gather" and not call["index"].numel():
        return x.new_empty(call["index"].shape)
    if not x.dim():
        return NotImplemented
    index = _index_of(call, x)
    shape = index.result_shape(x)
    if not math.prod(shape):
        return x.new_empty(shape)
    if not is_large(x):
        node = _gathered(call) if call.name == "gather" else _looked_up(x, index, shape)
        found = result(node)  # First, as it may leave the call to torch.
        _check_range(call, index, x)
        return found
    _check_range(call, index, x)
    if _goes_by_slices(call, x):
        dim, part = _reach(call)
        return slices.by_slices(call, [dim], [(shape, x.dtype)], rounds=False, self=x[part])
    if not index.fits_on_host():
        return NotImplemented
    picked = Picked(node_of(x), Picks(index.axes, _on_host(index, x)))
    if picked.nbytes > thread.terms.threshold:
        picked.picks.keep_if_scattered(picked.source)
        found = result(picked)
    else:
        found = allocate(call.label, picked.shape, x.dtype, x.device)
        pick(picked.source, picked.picks, picked.everything[1:], found, is_part=False)
    found = found.view([*index.shape, *found.shape[1:]])
    return found.movedim([*range(len(index.dims))], index.dims).contiguous()


def _gathered(call: Call) -> Slicewise:
    """As `_looked_up`, by a kernel that is several times as quick."""
    (dim, part), table, index = _reach(call), call["self"], call["index"]
    dims = range(index.dim())
    operands: list[Any] = [
        (node_of(table[part]), [None if each == dim else each for each in dims]),
        (node_of(index.to(table.device, torch.int64)), [*dims]),
    ]
    return Slicewise(
        lambda x, at: x.gather(dim, at), operands, index.shape, table.dtype, rounds=False
    )


def _looked_up(table: Tensor, index: _Index, shape: Sequence[int]) -> Slicewise:
    """A large result of a table that fits."""
    axes, others = index.axes, (dim for dim in range(len(shape)) if dim not in index.dims)
    along = [None if axis in axes else next(others) for axis in range(table.dim())]
    operands: list[Any] = [(node_of(table), along)]
    for each in index.tensors:
        dims = index.dims[len(index.dims) - each.dim() :]
        operands.append((node_of(each.to(table.device)), dims))

    def look_up(block: Tensor, *indices: Tensor) -> Tensor:
        given = dict(zip(axes, indices, strict=True))
        return torch.ops.aten.index.Tensor(block, [given.get(axis) for axis in range(axes[-1] + 1)])

    return Slicewise(look_up, operands, shape, table.dtype, rounds=False)


def _as_mask(indices: list[Any]) -> list[Any]:
    """The mask itself, if the indices are all the columns of its deferred `nonzero`."""
    nodes = [node_of(each) for each in indices if is_large(each)]
    source = nodes[0].operands[0] if nodes and isinstance(nodes[0], views.Strided) else None
    if not isinstance(source, Nonzeros) or not len(nodes) == len(indices) == source.shape[1]:
        return indices
    for dim, node in enumerate(nodes):
        column = views.Affine(source.shape[:1], (0, dim), ((1, 0),))
        if not (isinstance(node, views.Strided) and (node.source, node.affine) == (source, column)):
            return indices
    return [wrap(source.mask, is_large=True).bool()]


def write(call: Call) -> Any:
    x, is_scatter = call["self"], call.name.startswith("scatter")
    if is_scatter and not call["index"].numel():
        return x.clone()
    if not x.dim():
        return NotImplemented
    values = next(call[n] for n in ("values", "src", "source", "value") if n in call.arguments)
    if not isinstance(values, Tensor):
        values = torch.full((), values, dtype=x.dtype, device=x.device)
    elif call.name != "index_fill":
        checks.same_dtype(call.label, self=x, source=values)
    values = values.to(x.device, x.dtype)
    accumulates = call.name.endswith("_add") or bool(call.get("accumulate"))
    mask, *others = _as_mask(call.get("indices", [None]))
    is_mask = mask is not None and mask.dtype == torch.bool and mask.shape == x.shape[: mask.dim()]
    if is_mask and not others and values.numel() == 1:  # It needs no entries.
        mask = mask.to(x.device)[(..., *[None] * (x.dim() - mask.dim()))]
        return (x + values.reshape(()) if accumulates else values.reshape(())).where(mask, x)
    index = _index_of(call, x)
    _check_range(call, index, x)
    values = _fitted(call, values, index.result_shape(x))
    is_sum = call.name == "scatter_add" and not is_large(x)  # Far quicker than `index_put`.
    if "reduce" in call.arguments or is_sum or _goes_by_slices(call, x):
        return _scatter(call, x, values)
    found = _put(x, index, values, accumulates)
    keeps_layout = call.signature.destinations or call.name.endswith(("put", "impl", "fill"))
    return found if keeps_layout or found is NotImplemented else found.contiguous()


def _fitted(call: Call, values: Tensor, shape: list[int]) -> Tensor:
    """The values of a write, in the shape of what its indices select."""
    is_source = "src" in call.arguments or "source" in call.arguments  # Those do not broadcast.
    if "src" in call.arguments and values.dim():
        values = values[tuple(map(slice, shape))]
    is_exact = [*values.shape] == shape or (not values.dim() and math.prod(shape) == 1)
    if (is_source and not is_exact) or (call.name == "index_fill" and values.dim()):
        raise RuntimeError(f"{call.label}: values of shape {[*values.shape]} do not fit {shape}.")
    values = values * call["alpha"] if call.get("alpha", 1) != 1 else values
    values = values.reshape(values.shape[max(values.dim() - len(shape), 0) :])
    checks.expands_to(call.label, "the values", values, shape)
    return values.expand(shape)


def _scatter(call: Call, x: Tensor, values: Tensor) -> Any:
    """One that reduces, or whose index is too large for entries."""
    index, includes_self = call["index"], call.get("include_self", True)
    how = SPELLINGS.get(call.get("reduce", "add"), call.get("reduce"))
    trial(call, index=torch.zeros([min(n, 2) for n in index.shape], device="cpu").long())
    if call.name == "index_reduce":
        index = _along(index.long(), call["dim"] % x.dim(), x).expand(values.shape)
        return x.scatter_reduce(call["dim"], index, values, how, include_self=includes_self)
    dim, part = _reach(call)
    if not is_large(x):
        return _reduce_blocks(values_of(x), dim, index, values, how, includes_self)
    outline, changes = (x[part].shape, x.dtype), {"self": x[part], "src": values}
    found = slices.by_slices(call, [dim], [outline], rounds=False, **changes)
    if found is NotImplemented or found.shape == x.shape:
        return found
    out = x.clone()
    out[part].copy_(found)
    return out


def _reduce_blocks(
    x: Tensor, dim: int, index: Tensor, values: Tensor, how: str, includes_self: bool
) -> Tensor:
    """`scatter_reduce` into a plain tensor."""
    total = x.to(accumulation_dtype(x.dtype), copy=True)
    total = total if includes_self else total.fill_(neutral_of(how, total.dtype))
    is_counted = how == "mean" or not includes_self
    counts = torch.full(
        x.shape if is_counted else (), includes_self, dtype=torch.int64, device=x.device
    )
    for box, (places, block) in passes.over(node_of(index.long()), node_of(values), copies=2):
        part = boxes.slices(boxes.widened(box, [dim], x.shape))
        total[part].scatter_reduce_(dim, places, block.to(total.dtype), how.replace("mean", "sum"))
        if is_counted:
            counts[part].scatter_add_(dim, places, counts.new_ones(()).expand(places.shape))
    if how == "mean":
        rounding = None if x.is_floating_point() or x.is_complex() else "floor"
        total = total.div(counts.clamp(min=1), rounding_mode=rounding)
    return total.to(x.dtype).where(counts > 0, x) if is_counted else total.to(x.dtype)


def _put(x: Tensor, index: _Index, values: Tensor, accumulates: bool) -> Any:
    if not values.numel():
        return x.clone()
    values = values.movedim(index.dims, [*range(len(index.dims))])
    if not is_large(x):
        return _put_blocks(values_of(x).clone(), index, values, accumulates)
    if not index.fits_on_host():
        return NotImplemented
    indices, node = _on_host(index, x), node_of(x)
    values = lift(values) if layout.is_expanded(values) else values  # Or a reshape would copy them.
    rows = values.reshape(-1, *values.shape[len(index.shape) :])
    if not accumulates:
        with inside_op():  # Of equal indices the last wins, in every block.
            strides = views.contiguous_strides(x.shape)
            flat: Any = sum(row * strides[a] for row, a in zip(indices, index.axes, strict=True))
            ordered, order = flat.sort(stable=True)
            last = order[torch.cat([ordered.diff() != 0, ordered.new_ones(1, dtype=torch.bool)])]
        if len(last) < len(order):
            indices, rows = indices[:, last], rows.index_select(0, last.to(x.device))
        # To write into zeros is to add, which lets `writes.sparse_entries` serve a later sum.
        if isinstance(node, Leaf) and not any(node.values.stride()):
            accumulates = not node.values[(0,) * x.dim()]
    bounds = list(node.everything)
    for axis, row in zip(index.axes, indices, strict=True):
        bounds[axis] = int(row.min()), int(row.max()) + 1
    entries = writes.Indexed(Picks(index.axes, indices), node_of(rows), accumulates, tuple(bounds))
    entries.picks.keep_if_scattered(entries.values)
    memory_order = layout.storage_order(x) if layout.is_dense(x) else None
    return result(writes.Written(node, [entries]), memory_order)


def _put_blocks(out: Tensor, index: _Index, values: Tensor, accumulates: bool) -> Tensor:
    """Into a plain tensor, as for the gradient of a table. The indexed dimensions lead `values`."""
    count, others = len(index.shape), [None] * (values.dim() - len(index.shape))
    target = out.movedim(index.axes, [*range(len(index.axes))])
    indices = [node_of(each.to(out.device)[(..., *others)]) for each in index.tensors]
    for box, (block, *parts) in passes.over(node_of(values), *indices, copies=2):
        local = tuple(each.reshape(each.shape[: each.dim() - len(others)]) for each in parts)
        part: Any = ..., *boxes.slices(box[count:])
        target[part].index_put_(local, block, accumulates)
    return out


def embedding_gradient(call: Call) -> Any:
    grad, indices, count, padding, is_scaled = call.inputs
    if is_scaled:
        return NotImplemented
    table = allocate(call.label, [count, grad.shape[-1]], grad.dtype, grad.device).zero_()
    _put_blocks(table, _Index([0], [indices], [*indices.shape], 0), grad, accumulates=True)
    if 0 <= padding < count:
        table[padding] = 0
    return table


def write_in_order(call: Call) -> Any:
    """`masked_scatter` and `put`, which the gradients of `masked_select` and `take` call."""
    x, index, source = call.inputs[:3]
    if call.name == "put":
        flat = x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), call["accumulate"])
        return flat.view(x.shape)
    trial(call, source=torch.ones(2 ** max(x.dim(), index.dim()), dtype=source.dtype, device="cpu"))
    x, mask = torch.broadcast_tensors(x, index)
    return x.index_put([mask], source.reshape(-1).narrow(0, 0, int(mask.sum()))).contiguous()
