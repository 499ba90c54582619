"""`map_chunks`: a function of slices, gathered into one result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_tiled.batching.journal import Journal, journals
from torch_tiled.batching.sizing import Sizer, Sizes, describe
from torch_tiled.errors import is_too_big
from torch_tiled.internals import pytree
from torch_tiled.ops import checks
from torch_tiled.tiling import layout, limits_for, staging
from torch_tiled.tiling.results import require_room

_OP = "map_chunks"
_sizer = Sizer()


def map_chunks(fn: Callable[..., Any], *tensors: Tensor, dim: int = 0) -> Any:
    """`fn(*tensors)`, computed on slices along `dim` that size themselves as in `auto_batch`.

    `fn` must treat each position along `dim` independently, and return a tensor, or tuples, lists
    and dicts of tensors, as long along `dim` as its slices. Only a slice that failed is repeated.
    """
    length = _common_length(fn, tensors, dim)
    longest = min(_longest_slice(tensor, dim) for tensor in tensors)
    # By its code, since a lambda or a closure is a new object at each call.
    identity: Any = getattr(fn, "__code__", None) or getattr(fn, "__qualname__", type(fn))
    inputs = identity, dim, *map(describe, tensors)
    gathered, start = None, 0
    while gathered is None or start < length:
        attempt = functools.partial(_apply, fn, tensors, dim, start)
        count, journal, piece = _sizer.run(inputs, (max(min(longest, length - start), 1),), attempt)
        gathered = gathered or _Gathered(piece, dim, count, length)
        if count == length:
            return piece
        try:
            gathered.allocate()
        except RuntimeError as error:
            if not is_too_big(error):
                raise
        if not gathered.is_allocated:
            del piece  # It may have taken the room that the whole result needs.
            journal.undo()
            gathered.allocate()
            continue
        gathered.store(piece, start, count)
        del piece, journal
        start += count
    return gathered.result()


def _common_length(fn: Any, tensors: Sequence[Tensor], dim: int) -> int:
    if not callable(fn) or not tensors:
        raise TypeError(f"{_OP}: pass a function and at least one tensor: {_OP}(fn, x, ...).")
    named = {f"tensor {index}": tensor for index, tensor in enumerate(tensors)}
    checks.dense_tensors(_OP, **named)
    checks.least_ndim(_OP, 1, **named)
    lengths = [tensor.shape[checks.dimension(_OP, dim, tensor)] for tensor in tensors]
    if len(set(lengths)) > 1:
        raise RuntimeError(
            f"{_OP}: the tensors must be equally long along dim {dim}, but have lengths {lengths}. "
            "Let fn capture those that are not to be sliced."
        )
    return lengths[0]


def _longest_slice(tensor: Tensor, dim: int) -> int:
    each = tensor.numel() // max(tensor.shape[dim], 1)
    return limits_for(tensor.device).max_elements // max(each, 1)


def _apply(
    fn: Callable[..., Any], tensors: Sequence[Tensor], dim: int, start: int, sizes: Sizes
) -> tuple[int, Journal, Any]:
    count = min(sizes[0], tensors[0].shape[dim])
    return count, journals()[-1], fn(*[_slice(tensor, dim, start, count) for tensor in tensors])


def _slice(tensor: Tensor, dim: int, start: int, count: int) -> Tensor:
    """A view, or a copy if the device would count all the storage behind a view against it."""
    view, limits = tensor.narrow(dim, start, count), limits_for(tensor.device)
    if not limits.restricts_tensors or layout.storage_behind(view) <= limits.max_elements:
        return view
    staging.copy(copy := view.new_empty(view.shape), view, limits)
    return copy


class _Gathered:
    """The whole result, laid out after the first piece."""

    def __init__(self, first: Any, dim: int, count: int, length: int) -> None:
        self._dim = dim
        leaves, self._structure = pytree.tree_flatten(first)
        self._check_lengths(leaves, count)
        self._models = [None if leaf is None else self._model(leaf, length) for leaf in leaves]
        self.is_allocated = False

    def allocate(self) -> None:
        if not self.is_allocated:
            self._wholes = [None if each is None else _allocate(*each) for each in self._models]
            self.is_allocated = True

    def store(self, piece: Any, start: int, count: int) -> None:
        leaves, structure = pytree.tree_flatten(piece)
        self._check_lengths(leaves, count)
        parts = [w if w is None else w.narrow(self._dim, start, count) for w in self._wholes]
        expected, found = [_spell(part) for part in parts], [_spell(leaf) for leaf in leaves]
        if structure != self._structure or found != expected:
            raise RuntimeError(
                f"{_OP}: fn must return the same kind of result for every slice. At {start} that "
                f"is {pytree.tree_unflatten(expected, self._structure)}, but it returned "
                f"{pytree.tree_unflatten(found, structure)}."
            )
        for part, leaf in zip(parts, leaves, strict=True):
            if part is not None:
                staging.copy(part, leaf, limits_for(leaf.device))

    def result(self) -> Any:
        return pytree.tree_unflatten(self._wholes, self._structure)

    def _check_lengths(self, leaves: list[Any], count: int) -> None:
        for leaf in (each for each in leaves if each is not None):
            if not isinstance(leaf, Tensor):
                raise TypeError(
                    f"{_OP}: fn must return tensors, alone or in tuples, lists and dicts, but "
                    f"returned a {type(leaf).__name__}."
                )
            if not -leaf.dim() <= self._dim < leaf.dim() or leaf.shape[self._dim] != count:
                raise RuntimeError(
                    f"{_OP}: fn got slices of length {count} along dim {self._dim}, but returned "
                    f"shape {list(leaf.shape)}. Keep that dimension, and reduce the gathered "
                    "result."
                )

    def _model(self, leaf: Tensor, length: int) -> tuple[Tensor, list[int]]:
        shape = list(leaf.shape)
        shape[self._dim] = length
        return leaf.new_empty(0), shape


def _allocate(like: Tensor, shape: list[int]) -> Tensor:
    require_room(_OP, shape, like.dtype, like.device)
    return like.new_empty(shape)


def _spell(leaf: Tensor | None) -> str | None:
    return None if leaf is None else f"{leaf.dtype} {list(leaf.shape)} on {leaf.device}"
