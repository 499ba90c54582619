"""gather, index_select and embedding, and the scatters that make their gradients and topk's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.portable import indexing as portable
from torch_tiled.ops import checks
from torch_tiled.overrides import results
from torch_tiled.overrides.copies import clone, packed, zero
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import allocate, limits_for, run


def _are_admitted(table: Tensor, *others: Any, **options: Any) -> bool:
    admits = limits_for(table.device).admits
    tensors = [each for each in (*others, *options.values()) if isinstance(each, Tensor)]
    return admits(table) and all(map(admits, tensors))


def _select_is_safe(table: Tensor, dim: int, index: Tensor, out: Tensor | None = None) -> bool:
    """From a table past 2**31 elements torch 2.12 and 2.13 return zeros (pytorch#188756)."""
    count = table.numel() // table.shape[dim] * index.numel()
    return limits_for(table.device).holds(count, table.itemsize) and _are_admitted(
        table, index, out
    )


def _check_index(op: str, table: Tensor, dim: int, index: Tensor) -> None:
    checks.same_device(op, input=table, index=index)
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"{op}: the index must be int32 or int64, but is {index.dtype}.")

    def inspect(value: int) -> None:
        if not 0 <= value < table.shape[dim]:
            raise (IndexError if op.startswith(("index", "embedding")) else RuntimeError)(
                f"{op}: index {value} is out of bounds for dimension {dim} with size "
                f"{table.shape[dim]}."
            )

    if index.numel():
        run(op, portable.inspect_range(index, inspect))


def _part_under(op: str, tensor: Tensor, index: Tensor, but: int | None = None) -> Tensor:
    """The part of `tensor` that has the index's lengths, in every dimension but one."""
    lengths = [None if dim == but else length for dim, length in enumerate(index.shape)]
    if tensor.dim() != index.dim() or any(
        (length or 0) > size for length, size in zip(lengths, tensor.shape, strict=True)
    ):
        raise RuntimeError(
            f"{op}: an index of shape {list(index.shape)} does not fit a tensor of shape "
            f"{list(tensor.shape)}. It must have as many dimensions, and be no larger."
        )
    return tensor[tuple(slice(length) for length in lengths)]


def _along(op: str, index: Tensor, dim: int, rank: int) -> Tensor:
    """A vector of indices, as an index that is broadcast along the other dimensions."""
    if index.dim() > 1:
        raise IndexError(f"{op}: the index must be a vector, but has shape {list(index.shape)}.")
    return torch.atleast_1d(index)[tuple(slice(None) if d == dim else None for d in range(rank))]


@override("gather", "gather", "gather.out", is_safe=_are_admitted, devices=["mps"])
def _gather(
    table: Tensor, dim: int, index: Tensor, sparse_grad: bool = False, out: Tensor | None = None
) -> Tensor:
    dim = checks.dimension("gather", dim, table)
    out = results.out_or_new("gather", out, index.shape, table.dtype, [table, index])
    if index.numel():
        table, index, written = torch.atleast_1d(table, index, out)
        table = _part_under("gather", table, index, but=dim)
        _check_index("gather", table, dim, index)
        run("gather", portable.gather(table, dim, index, written))
    return out


@override(
    "index_select", "index_select", "index_select.out", is_safe=_select_is_safe, devices=["mps"]
)
def _index_select(table: Tensor, dim: int, index: Tensor, out: Tensor | None = None) -> Tensor:
    op, dim = "index_select", checks.dimension("index_select", dim, table)
    index = _along(op, index, dim, table.dim())
    _check_index(op, table, dim, index)
    shape = [index.numel() if each == dim else size for each, size in enumerate(table.shape)]
    out = results.out_or_new(op, out, shape, table.dtype, [table, index])
    if out.numel():
        run(op, portable.gather(table, dim, index, out))
    return out


def _put(op: str, table: Tensor, dim: int, index: Tensor, values: Tensor, scale: Any) -> None:
    checks.same_device(op, input=table, source=values)
    checks.same_dtype(op, input=table, source=values)
    _check_index(op, table, dim, index)
    results.out_or_new(op, table, table.shape, table.dtype, [index, values])
    if values.numel():
        run(op, portable.scatter(table, dim, index, values, scale))


def _scatter(op: str, table: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    dim = checks.dimension(op, dim, table)
    if index.numel():
        table, index, source = torch.atleast_1d(table, index, source)
        table, source = _part_under(op, table, index, but=dim), _part_under(op, source, index)
        _put(op, table, dim, index, source, 1 if op == "scatter_add" else None)


def _index_add(
    op: str, table: Tensor, dim: int, index: Tensor, source: Tensor, alpha: complex = 1
) -> None:
    dim = checks.dimension(op, dim, table)
    table, source = torch.atleast_1d(table, source)
    index = _along(op, index, dim, table.dim())
    shape = [index.numel() if each == dim else size for each, size in enumerate(table.shape)]
    if list(source.shape) != shape:
        raise RuntimeError(f"{op}: source must have shape {shape}, but has {list(source.shape)}.")
    _put(op, table, dim, index, source, alpha)


def _override_update(name: str, variant: str, update: Callable[..., None]) -> None:
    """Declares the functional and the in-place form."""

    @override(name, f"{name}_{variant}", is_safe=_are_admitted, devices=["mps"])
    def in_place(table: Tensor, *arguments: Any, **options: Any) -> Tensor:
        update(name, table, *arguments, **options)
        return table

    @override(name, f"{name}{variant}", is_safe=_are_admitted, devices=["mps"])
    def functional(table: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return in_place(clone(table, torch.contiguous_format, name), *arguments, **options)


_override_update("scatter", ".src", _scatter)
_override_update("scatter_add", "", _scatter)
_override_update("index_add", "", _index_add)


def _embedding_backward_is_safe(
    grad: Tensor, indices: Tensor, rows: int, padding: int, scales_by_frequency: bool
) -> bool:
    fits = limits_for(grad.device).holds(rows * grad.shape[-1], grad.itemsize)
    return scales_by_frequency or (fits and _are_admitted(grad, indices))


@override(
    "index_select", "embedding_dense_backward", is_safe=_embedding_backward_is_safe, devices=["mps"]
)
def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, _: bool) -> Tensor:
    op, width = "embedding_backward", grad.shape[-1]
    table = allocate(op, (rows, width), grad.dtype, grad.device)
    zero(table, op)
    grad, indices = (packed(op, each) for each in (grad, indices))
    _index_add(op, table, 0, indices.view(-1), grad.view(-1, width))
    if padding >= 0:
        zero(table[padding], op)
    return table
