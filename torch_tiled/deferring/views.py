"""Views and selections of a recipe, which are the same views and selections of its leaves."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.deferring.recipe import Recipe, recording
from torch_tiled.tiling import layout


def outline_of(recipe: Recipe) -> Tensor:
    """A meta tensor with the strides that stock torch would give the result."""
    return torch.empty_permuted(recipe.shape, recipe.order, dtype=recipe.dtype, device="meta")


def is_whole(recipe: Recipe, view: Tensor) -> bool:
    """Whether a view of `outline_of(recipe)` is just that outline."""
    return view.shape == recipe.shape and view.permute(recipe.order).is_contiguous()


def viewed(recipe: Recipe, view: Tensor) -> Recipe | None:
    """The recipe of a view of `outline_of(recipe)`. None if a leaf would grow too large."""
    if is_whole(recipe, view):
        return recipe
    groups = _groups_without_carry(recipe, view)
    lengths = [math.prod(recipe.shape[dim] for dim in group) for group in groups]

    def of_leaf(tensor: Tensor) -> Tensor | None:
        tensor = _aligned(tensor, recipe)
        varies = [any(tensor.shape[dim] > 1 for dim in group) for group in groups]
        spread = [n for g, v in zip(groups, varies, strict=True) for n in _lengths(recipe, g, v)]
        if not _may_grow(tensor, math.prod(spread) * tensor.shape[-1], recipe):
            return None
        merged = [n if is_varied else 1 for n, is_varied in zip(lengths, varies, strict=True)]
        tensor = tensor.permute(*recipe.order, -1).expand(*spread, -1).reshape(*merged, -1)
        steps = [step * (n > 1) for n, step in zip(merged, tensor.stride(), strict=False)]

        def moved(distance: Any) -> int:
            return sum(i * step for i, step in zip(_digits(distance, lengths), steps, strict=True))

        strides = [moved(step) * (n > 1) for n, step in zip(view.shape, view.stride(), strict=True)]
        shape = [n if step else 1 for n, step in zip(view.shape, strides, strict=True)]
        part = tensor.as_strided(
            [*shape, tensor.shape[-1]],
            [*(step or 1 for step in strides), tensor.stride(-1)],
            tensor.storage_offset() + moved(view.storage_offset()),
        )
        order = layout.storage_order(part)
        if part.numel() != tensor.numel() or not (tensor.is_contiguous() and layout.is_dense(part)):
            return part
        # The same view, whose gradient needs no copy.
        return tensor.view(part.permute(order).shape).movedim(list(range(len(order))), order)

    return _rearranged(recipe, of_leaf, view.shape, layout.storage_order(view))


def box_of(recipe: Recipe, view: Tensor) -> list[range]:
    """Along each dimension, the indices that a view of `outline_of(recipe)` may reach."""
    lengths = [recipe.shape[dim] for dim in recipe.order]
    last = _last_digits(view, lengths)
    if any(i >= n for i, n in zip(last, lengths, strict=True)):
        return list(map(range, lengths))
    first = _digits(view.storage_offset(), lengths)
    return [range(i, j + 1) for i, j in zip(first, last, strict=True)]


def taken(recipe: Recipe, first: int, indices: Sequence[Tensor]) -> Recipe | None:
    """`recipe[:, ..., :, *indices]`, for valid indices of one shape that start at `first`."""
    stop = first + len(indices)
    zero = indices[0].new_zeros([1] * indices[0].dim())

    def of_leaf(tensor: Tensor) -> Tensor | None:
        tensor = _aligned(tensor, recipe)
        lengths = tensor.shape[first:stop]
        key: list[Any] = [
            index if n > 1 else zero for index, n in zip(indices, lengths, strict=True)
        ]
        count = tensor.numel() // math.prod(lengths) * max(index.numel() for index in key)
        key[:0] = [slice(None)] * first
        return tensor[tuple(key)] if _may_grow(tensor, count, recipe) else None

    shape = (*recipe.shape[:first], *indices[0].shape, *recipe.shape[stop:])
    return _rearranged(recipe, of_leaf, shape, range(len(shape)))


def _rearranged(
    recipe: Recipe, of_leaf: Any, shape: Sequence[int], order: Sequence[int]
) -> Recipe | None:
    with recording():
        # A number stays one, or it would take another part in type promotion.
        tensors = [
            of_leaf(leaf.tensor) if leaf.tensor.dim() > 1 else leaf.tensor
            for leaf in recipe.leaves()
        ]
    if any(tensor is None for tensor in tensors):
        return None
    return recipe.with_tensors(tensors, shape=tuple(shape), order=tuple(order))


def _groups_without_carry(recipe: Recipe, view: Tensor) -> list[list[int]]:
    """The dimensions in their order in memory, with those joined that the view runs across."""
    groups = [[dim] for dim in recipe.order]
    while True:
        lengths = [math.prod(recipe.shape[dim] for dim in group) for group in groups]
        last = _last_digits(view, lengths)
        over = next((g for g in range(len(groups) - 1, 0, -1) if last[g] >= lengths[g]), None)
        if over is None:
            return groups
        groups[over - 1 : over + 1] = [groups[over - 1] + groups[over]]


def _last_digits(view: Tensor, lengths: Sequence[int]) -> list[int]:
    """Those of its last element, added up with no carry."""
    last = _digits(view.storage_offset(), lengths)
    for n, step in zip(view.shape, view.stride(), strict=True):
        last = [i + (n - 1) * j for i, j in zip(last, _digits(step, lengths), strict=True)]
    return last


def _digits(distance: Any, lengths: Sequence[int]) -> list[int]:
    """The index of the element that lies so far into a contiguous tensor."""
    digits = []
    for length in reversed(lengths):
        distance, digit = divmod(distance, length)
        digits.append(digit)
    return digits[::-1]


def _aligned(tensor: Tensor, recipe: Recipe) -> Tensor:
    return tensor[(None,) * (len(recipe.shape) + 1 - tensor.dim())]


def _lengths(recipe: Recipe, group: Sequence[int], varies: bool) -> list[int]:
    return [recipe.shape[dim] if varies else 1 for dim in group]


def _may_grow(tensor: Tensor, count: int, recipe: Recipe) -> bool:
    return count * tensor.itemsize <= max(tensor.nbytes, recipe.budget)
