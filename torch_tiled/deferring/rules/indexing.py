"""Reading chosen elements, rows and diagonals, writing through masks and indices, and joining."""

from typing import Any

import torch
from torch import Tensor

from torch_tiled.deferring import passes, reducers, views
from torch_tiled.deferring.recipe import Recipe, is_plain
from torch_tiled.deferring.rules import trials
from torch_tiled.deferring.rules.calls import Call, Written, rule
from torch_tiled.tiling import layout

_FEW = 16  # Each index of a scatter, and each part of a join, is one more step for every block.


@rule("gather")
def gather(call: Call, input: Recipe, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if not is_plain(index) or sparse_grad or not index.numel() or trials.result_of(call) is None:
        return NotImplemented
    dim %= len(input.shape)
    lengths = [input.shape[d] if d == dim else n for d, n in enumerate(index.shape)]
    outline = views.outline_of(input)[tuple(map(slice, lengths))]
    part = views.viewed(input, outline)
    if part is None or list(part.shape) != lengths:
        return NotImplemented
    check_range("gather", index, input.shape[dim])
    return pick("gather", part, dim, index)


def pick(op: str, x: Recipe, dim: int, index: Tensor) -> Tensor:
    """`gather`, for a valid index that is as long as `x` along the other dimensions."""
    operand = index.long().unsqueeze(-1).transpose(dim, -1)
    [found] = passes.reduce(op, x, reducers.Gather(dim, index.shape[dim]), operand.clone())
    return found.transpose(dim, -1).squeeze(-1).clone(memory_format=torch.contiguous_format)


def check_range(op: str, index: Tensor, length: int) -> None:
    is_outside = (index < 0) | (index >= length)
    if is_outside.any():
        error = RuntimeError if op in ("gather", "scatter") else IndexError  # As in torch.
        raise error(
            f"{op}: index {index[is_outside][0].item()} is out of bounds for a dimension of "
            f"size {length}."
        )


@rule("diagonal")
def diagonal(call: Call, input: Recipe, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    ndim = len(input.shape)
    outline = views.outline_of(input)
    length = outline.diagonal(offset, dim1, dim2).shape[-1]
    rows, columns, first = dim1 % ndim, dim2 % ndim, max(-offset, 0)
    part = views.viewed(input, outline.narrow(rows, first, length)) if length else None
    if part is None:
        return NotImplemented
    reducer = reducers.Diagonal(rows, columns, offset + first)
    [found] = passes.reduce(
        "diagonal", part, reducer, part.positions(rows)[..., None] + offset + first
    )
    return found.squeeze(-1).movedim((rows, columns), (-2, -1)).squeeze(-1)


@rule("diag trace")
def diag(call: Call, input: Recipe, diagonal_: int = 0) -> Any:
    like: Any = trials.result_of(call) if len(input.shape) == 2 else None
    found = NotImplemented if like is None else diagonal(call, input, diagonal_)
    if found is NotImplemented:
        return found
    return found.clone() if call.name == "diag" else found.sum().to(like.dtype)


@rule("fill_diagonal_")
def fill_diagonal_(call: Call, input: Recipe, fill_value: Any, wrap: bool = False) -> Any:
    if len(input.shape) != 2 or wrap or len(call.operands()) > 1 or trials.result_of(call) is None:
        return NotImplemented
    places = input.positions(0), input.positions(1)
    return Written(input, input.then(lambda x, i, j: x.masked_fill(i == j, fill_value), *places))


@rule("tril tril_ triu triu_")
def triangle(call: Call, input: Recipe, diagonal: int = 0) -> Any:
    if len(input.shape) < 2:
        return NotImplemented
    is_cut = torch.gt if call.name.startswith("tril") else torch.lt
    places = input.positions(-2) + diagonal, input.positions(-1)
    result = input.then(lambda x, i, j: x.masked_fill(is_cut(j, i), 0), *places)
    if call.name.endswith("_"):
        return Written(input, result)
    return result.laid_out(range(len(input.shape)))


@rule("__setitem__")
def setitem(call: Call, input: Recipe, key: Any, value: Any) -> Any:
    if isinstance(input, Recipe) and isinstance(key, tuple) and len(key) == len(input.shape) == 2:
        return _set_one_in_each_row(input, key, value)
    is_mask = isinstance(key, (Tensor, Recipe)) and key.dtype == torch.bool
    if not (isinstance(input, Recipe) and is_mask and isinstance(value, (int, float))):
        return NotImplemented
    if tuple(key.shape) != input.shape or key.device != input.device:
        return NotImplemented
    return Written(input, input.then(lambda x, mask: x.masked_fill(mask, value), key))


def _set_one_in_each_row(x: Recipe, key: tuple[Any, ...], value: Any) -> Any:
    if not all(isinstance(each, (Tensor, list, range)) for each in key) or isinstance(
        value, Recipe
    ):
        return NotImplemented
    rows, columns = (x.positions(dim).flatten()[key[dim],] for dim in (0, 1))
    if not rows.shape == columns.shape == rows.unique().shape:
        return NotImplemented
    index = rows.new_full(x.shape[:1], -1).index_put((rows,), columns)
    values = torch.zeros(x.shape[0], dtype=x.dtype, device=x.device)
    values[rows] = value
    return Written(x, _put(x, 1, index[:, None], values[:, None]))


@rule("scatter scatter_")
def scatter(
    call: Call, input: Recipe, dim: int, index: Tensor, src: Any = None, value: Any = None
) -> Any:
    like = trials.result_of(call) if isinstance(input, Recipe) and is_plain(index) else None
    if like is None or isinstance(src, Recipe) or index.dim() != len(input.shape):
        return NotImplemented
    dim, value = dim % index.dim(), value if src is None else src
    count, is_number = index.shape[dim], not isinstance(value, Tensor)
    is_across = index.shape == (*input.shape[:dim], count, *input.shape[dim + 1 :])
    if not (is_across and (0 < count <= _FEW if is_number else count == 1)):
        return NotImplemented
    if not is_number and value.shape != index.shape:
        return NotImplemented
    check_range("scatter", index, input.shape[dim])
    result, values = input, like.new_full((1,), value) if is_number else value
    for each in index.split(1, dim):
        result = _put(result, dim, each, values)
    is_in_place = call.name.endswith("_")
    return Written(input, result) if is_in_place else result.laid_out(layout.storage_order(like))


def _put(x: Recipe, dim: int, index: Tensor, values: Tensor) -> Recipe:
    return x.then(lambda x, i, j, new: torch.where(i == j, new, x), x.positions(dim), index, values)


@rule("cat concat concatenate")
def cat(call: Call, tensors: Any, dim: int = 0) -> Any:
    """Each part is stretched over the whole, and shows only in its own place."""
    like = trials.result_of(call) if len(tensors) <= _FEW else None
    if like is None or any(0 in each.shape for each in tensors):
        return NotImplemented
    dim %= like.dim()
    if len({(*each.shape[:dim], *each.shape[dim + 1 :]) for each in tensors}) > 1:
        return NotImplemented
    places = torch.arange(sum(each.shape[dim] for each in tensors), device=like.device)
    parts, start = [], 0
    for each in tensors:
        if isinstance(each, Recipe):
            part = views.taken(each, dim, [(places - start).clamp(0, each.shape[dim] - 1)])
        else:
            part = each if each.shape[dim] == 1 else None
        if part is None:
            return NotImplemented
        parts.append((start, part.to(like.dtype)))
        start += each.shape[dim]
    whole = next(part for _, part in parts if isinstance(part, Recipe))
    result, places = parts[0][1], whole.positions(dim)
    for start, part in parts[1:]:
        result = whole.combining(torch.where, places < start, result, part)
    return result.laid_out(layout.storage_order(like))


@rule("index_select")
def index_select(call: Call, input: Recipe, dim: int, index: Tensor) -> Any:
    if not is_plain(index) or trials.result_of(call) is None:
        return NotImplemented
    check_range("index_select", index, input.shape[dim])
    return _take("index_select", input, dim % len(input.shape), [index.reshape(-1)])


@rule("__getitem__")
def getitem(call: Call, input: Recipe, key: tuple[Any, ...]) -> Any:
    """For indices that stand together. As in torch, numbers and slices come first."""
    if not isinstance(key, tuple) or any(isinstance(each, (Recipe, bool)) for each in key):
        return NotImplemented
    entries = [torch.tensor(x) if hasattr(x, "__len__") and not is_plain(x) else x for x in key]
    places = [place for place, each in enumerate(entries) if isinstance(each, Tensor)]
    if not places or places[-1] - places[0] >= len(places):
        return NotImplemented
    before, after = entries[: places[0]], entries[places[-1] + 1 :]
    given = entries[places[0] : places[-1] + 1]
    if (... in before and ... in after) or not all(
        each.dim() and each.dtype in (torch.bool, torch.int32, torch.int64) for each in given
    ):
        return NotImplemented
    count = sum(each.dim() if each.dtype == torch.bool else 1 for each in given)
    outline = views.outline_of(input)[(*before, *[slice(None)] * count, *after)]
    part = views.viewed(input, outline) if outline.numel() else None
    if part is None or (count == outline.dim() and len(given) < count):
        return NotImplemented
    kept = [sum(x is None or isinstance(x, slice) for x in side) for side in (before, after)]
    first = outline.dim() - count - kept[1] if ... in before else kept[0]
    input, lengths = part, part.shape[first : first + count]
    # Torch checks and broadcasts the indices as it looks up each dimension's positions.
    grids = torch.meshgrid(*(torch.arange(n, device=input.device) for n in lengths), indexing="ij")
    indices = [grid[tuple(given)] for grid in grids]
    if count == len(input.shape) > 1 and 0 < indices[0].numel() <= input.shape[0]:
        # One element of each of some rows: from whole blocks, to the bit as other passes see it.
        rows = views.taken(input, 0, indices[:-1])
        if rows is not None:
            return pick("getitem", rows, indices[0].dim(), indices[-1][..., None]).squeeze(-1)
    return _take("getitem", input, first, indices)


def _take(op: str, x: Recipe, first: int, indices: list[Tensor]) -> Any:
    part = views.taken(x, first, indices)
    if part is None or part.nbytes > part.budget:
        return part or NotImplemented
    values = torch.empty(part.shape, dtype=part.dtype, device=part.device)
    passes.fill(op, part, values, "deferred")
    return values
