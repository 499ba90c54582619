"""Gathers and scatters along one dimension.

`table[indices]` and assigning to it are safe at any size, so only the indices need tiles. A scatter
that combines values goes through windows of the table instead, in which half types are float32.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.reducers import SPELLINGS, neutral_of
from torch_tiled.ops import checks
from torch_tiled.overrides.rules.moves import copy
from torch_tiled.overrides.rules.shared import wide
from torch_tiled.tiling import Axis, Tile, aliasing, device_of, layout
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.nest import Axes, Nest, loops, new, positions, start_of

_COALESCED_RUN = 32  # Elements in a row that are worth copying together.


def check_range(call: Call, index: Tensor, table: Tensor, dim: int) -> None:
    """Raises for a bad index before anything is written. MPS may let one pass in silence."""
    if index.numel() and index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"{call.label}: the index must be int32 or int64, but is {index.dtype}.")
    values, length = layout.in_any_order(index), table.shape[dim]
    nest = Nest(device_of(index), loops(values.shape))
    source, ignored = nest.read(values), call.get("ignore_index", 0)
    nest.allocates(source, 2)

    def kernel(tile: Tile) -> None:
        counted = tile.read(source).masked_fill(tile.read(source) == ignored, 0)
        for value in map(int, (counted.min(), counted.max())):
            if not (-length if call.name == "index_fill" else 0) <= value < length:
                error = RuntimeError if call.name.startswith(("gather", "scatter")) else IndexError
                raise error(
                    f"{call.label}: index {value} is out of bounds for dimension {dim} with size "
                    f"{length}."
                )

    if index.numel():
        nest.run(kernel, passes=4, preparatory=True)


def coordinates(tile: Tile, axes: Axes, index: Tensor, dim: int, like: Any = None) -> Any:
    """Where in a table the elements of a tile lie, whose shape is that of `like` or `index`."""
    like = index if like is None else like
    return tuple(index if d == dim else positions(tile, a, like, d) for d, a in enumerate(axes))


def _as_index(call: Call, table: Tensor, dim: int) -> tuple[Tensor, list[int]]:
    """The index with as many dimensions as the table, and the shape of what it picks."""
    index = torch.atleast_1d(call["index"])
    if call.name.startswith("index"):
        if index.dim() > 1:
            raise IndexError(f"{call.label}: the index must be a vector, not {list(index.shape)}.")
        shape = [len(index) if d == dim else n for d, n in enumerate(table.shape)]
        return index[tuple(slice(None) if d == dim else None for d in range(table.dim()))], shape
    return index, list(index.shape)


def gather(call: Call) -> None:
    out, table = torch.atleast_1d(call.results[0], call["self"])
    dim = checks.dimension(call.label, call["dim"], table)
    index, shape = _as_index(call, table, dim)
    aliasing.check_memory(call.label, out, [table])
    if not out.numel():
        return
    check_range(call, index, table, dim)
    nest = Nest(call.device, axes := loops(shape))
    source, output = nest.read(index, torch.int64), nest.write(out)
    output.contiguous = True
    nest.allocates(source, len(shape))

    def kernel(tile: Tile) -> None:
        result, picks = tile.write(output), tile.read(source)
        if call.name == "gather":
            part, where = table, coordinates(tile, axes, picks, dim)
        else:  # Slices are faster than indices.
            spans = [tile.span(a) if a and d != dim else slice(None) for d, a in enumerate(axes)]
            part, where = table[tuple(spans)], [*[None] * dim, picks.flatten()]
            if dim < len(shape) - 1:
                part, result = _in_long_words(part, result)
        torch.ops.aten.index.Tensor_out(part, where, out=result)

    nest.run(kernel, passes=4)


def _in_long_words(table: Tensor, out: Tensor) -> Sequence[Tensor]:
    """Both as the widest dtype, if their rows allow it: indexing costs the same per element."""
    word = torch.int64 if table.is_mps else torch.complex128
    for tensor in (table, out):
        *outer, last = tensor.stride()
        counts = *outer, tensor.shape[-1], tensor.storage_offset()
        places = tensor.data_ptr(), *(count * tensor.itemsize for count in counts)
        is_aligned = last == 1 and not any(place % word.itemsize for place in places)
        if not is_aligned or tensor.is_neg() or tensor.is_conj():
            return table, out
    return table.view(word), out.view(word)


def scatter(call: Call) -> None:
    (result,) = call.results
    table = torch.atleast_1d(result)
    dim = checks.dimension(call.label, call["dim"], table)
    index, shape = _as_index(call, table, dim)
    values = next(call[name] for name in ("src", "source", "value") if name in call.arguments)
    if "value" in call.arguments:
        number = torch.as_tensor(values, device="cpu", dtype=table.dtype)
        values = number.to(table.device).expand(shape)
    values = torch.atleast_1d(values)
    if call.name.startswith("index") and list(values.shape) != shape:
        raise RuntimeError(
            f"{call.label}: source must have shape {shape}, not {list(values.shape)}."
        )
    checks.same_dtype(call.label, input=table, source=values)
    aliasing.check_memory(call.label, table, [index, values])
    check_range(call, index, table, dim)
    how = "sum" if call.name.endswith("_add") else call.get("reduce")
    if not index.numel() or not values.numel():
        copy(result, call["self"])
        return
    start: Tensor | None = torch.atleast_1d(call["self"])
    reached = table[tuple(slice(None if d == dim else n) for d, n in enumerate(shape))]
    if how is None or reached.shape != table.shape or aliasing.overlap(result, call["self"]):
        copy(result, call["self"])
        start = None
    values = values[tuple(map(slice, shape))]
    if how is None:
        return put(reached, dim, index, values)
    options = call.get("alpha", 1), call.get("include_self", True), start
    combine(reached, dim, index, values, SPELLINGS.get(how, how), *options)


def put(table: Tensor, dim: int, index: Tensor, values: Tensor) -> None:
    """Writes `values` into `table`, as `scatter_` does."""
    nest = Nest(device_of(table), axes := loops(values.shape))
    picks, source = nest.read(index, torch.int64), nest.read(values)
    nest.allocates(picks, values.dim())

    def kernel(tile: Tile) -> None:
        part = tile.read(source)
        table.index_put_(coordinates(tile, axes, tile.read(picks), dim, part), part)

    if values.numel():
        nest.run(kernel, passes=4)


def combine(
    table: Tensor,
    dim: int,
    index: Tensor,
    values: Tensor,
    how: str = "sum",
    scale: Any = 1,
    include_self: bool = True,
    start: Tensor | None = None,
) -> None:
    """Combines `values` with `table` as `scatter_reduce_` does.

    `start` may hold the table's earlier values, which spares a pass over them.
    """
    if not values.numel():
        return
    of_values, window = loops(values.shape), Axis("window", table.shape[dim], most=2**31)
    picked = of_values[dim] = Axis("positions", values.shape[dim], efficient=2**16)
    if (last := of_values[-1]) and last is not picked:
        last.efficient = _COALESCED_RUN
    # `picked` and `window` are split last: each cut of one repeats a pass over the other.
    nest = Nest(device_of(table), [*(a for a in of_values if a is not picked), picked, window])
    dtype, neutral = wide(table), neutral_of(how, table.dtype)
    picks, source = nest.read(index, torch.int64, of_values), nest.read(values, dtype, of_values)
    of_table = [window if a is picked else a for a in of_values]
    earlier = None if start is None else nest.read(start, dtype, of_table)
    target = (nest.write if earlier else nest.update)(table, dtype, of_table)
    nest.allocates(source, 2)
    nest.allocates(picks, 3)
    if is_counted := how == "mean" or not include_self:
        nest.allocates(source, 1, torch.int32)
        nest.allocates(target, 4)

    def kernel(tile: Tile) -> None:
        old = tile.write(target).copy_(tile.read(earlier)) if earlier else tile.update(target)
        total = old if include_self else torch.full_like(old, neutral)
        counts = torch.zeros_like(old, dtype=torch.int32) if is_counted else None
        for step in tile.steps():
            local = step.read(picks) - start_of(tile, window)
            is_outside = (local < 0) | (local >= old.shape[dim])
            if is_outside.all():
                continue
            part = step.read(source)
            part = part if scale == 1 else (part * scale).to(dtype)
            if is_outside.any():
                local.masked_fill_(is_outside, 0)
                part = part.masked_fill(is_outside, neutral)
            rows, local = local.flatten(), local.expand(part.shape)
            if how == "sum" and dtype.is_floating_point and len(rows) == part.shape[dim]:
                # Many times faster than a scatter, which the CPU makes of int64 and strided rows.
                total.index_add_(dim, rows if total.is_contiguous() else rows.int(), part)
            elif how in ("sum", "mean"):
                total.scatter_add_(dim, local, part)
            else:
                total.scatter_reduce_(dim, local, part, how)
            if counts is not None:
                counts.scatter_add_(dim, local, (~is_outside).int().expand(part.shape))
        if counts is not None:
            if how == "mean":
                rounding = None if dtype.is_floating_point or dtype.is_complex else "floor"
                total = total.div((counts + include_self).clamp_(min=1), rounding_mode=rounding)
            old.copy_(total.where(counts > 0, old))

    # Torch's kernel goes row by row, so long rows repay their scratch.
    nest.run(kernel, walked=[picked], passes=5, untimed=[window], preferred_scratch_bytes=2**28)


def embedding_gradient(call: Call) -> Tensor:
    grad, indices, rows, padding, scales_by_frequency = call.inputs
    table = new((rows, grad.shape[-1]), grad).zero_()
    index = indices.reshape(-1, 1)
    check_range(call, index, table, 0)
    combine(table, 0, index, grad.reshape(len(index), table.shape[1]))
    if scales_by_frequency:
        table /= index.view(-1).bincount(minlength=rows).clamp_(min=1)[:, None]
    if padding >= 0:
        table[padding].zero_()
    return table
