"""What a deferred result shares with its views: each write, and the values once they are built."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.deferring import passes, views
from torch_tiled.deferring.recipe import Recipe, recording
from torch_tiled.deferring.reporting import note_materialized
from torch_tiled.tiling import allocate, layout


@dataclass(frozen=True, eq=False)
class View:
    outline: Tensor  # On the meta device: a view of `views.outline_of` the storage's recipe.
    alias: "Alias | None" = None


class Alias:
    """What `detach` starts: views that share the result's values, but only each other's history."""


@dataclass(eq=False)
class _Excerpt:
    """A part that was computed alone. In stock torch it is a view, so writes must go both ways."""

    view: View
    values: Tensor
    own_users: int
    box: list[range]
    is_recorded: bool  # Autograd sees writes to it, and no custom function made it for its own use.
    version: int = 0
    copy: Tensor | None = None  # No counter sees a write through `.data` or NumPy.

    def settle(self, budget: int) -> None:
        self.version = internals.version_of(self.values)
        self.copy = self.values.detach().clone() if self.values.nbytes <= budget else None

    def is_written(self, is_thorough: bool) -> bool:
        if internals.version_of(self.values) != self.version:
            return True
        if self.copy is None or not is_thorough:
            return False
        return not torch.allclose(self.values.detach(), self.copy, 0, 0, equal_nan=True)


class Storage:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.dense: Tensor | None = None
        self.aliases: WeakKeyDictionary[Alias, Tensor] = WeakKeyDictionary()  # Of `dense`.
        self.tensors: WeakValueDictionary[int, Any] = WeakValueDictionary()  # Each `Deferred`.
        self._excerpts: list[_Excerpt] = []
        self._version = 0  # Of `dense`, when the excerpts last agreed with it.

    def recipe_of(self, view: View) -> Recipe | None:
        recipe = views.viewed(self.recipe, view.outline)
        return recipe and (recipe.detached() if view.alias else recipe)

    def values_of(self, op: str, view: View) -> Tensor:
        """A view of the whole result, which is built if it has not been."""
        with recording():
            if self.dense is None:
                note_materialized(op, self.recipe)
                dense = _room_like(op, views.outline_of(self.recipe), self.recipe.device)
                passes.fill(op, self.recipe, dense, "materialized")
                self.dense, self._version = dense, internals.version_of(dense)
                self.aliases = WeakKeyDictionary()
            dense, outline = self.dense, view.outline
            if view.alias:
                dense = self.aliases.setdefault(view.alias, dense.detach())
            if views.is_whole(self.recipe, outline):
                return dense
            return dense.as_strided(outline.shape, outline.stride(), outline.storage_offset())

    def excerpt(self, view: View, values: Tensor) -> Tensor:
        """What to give the user for the values of a view."""
        users, box = internals.users_of_storage(values), views.box_of(self.recipe, view.outline)
        is_recorded = torch.is_grad_enabled() and not view.alias
        self._excerpts.append(_Excerpt(view, values, users, box, is_recorded))
        self._excerpts[-1].settle(self.recipe.budget)
        with recording():
            return values.view_as(values)

    def has_twin(self, view: View, values: Tensor) -> bool:
        """Whether an excerpt may keep some of these values in memory of its own."""
        memory = values.untyped_storage()
        return any(each.values.untyped_storage() is not memory for each in self._near(view))

    def _near(self, view: View) -> list[_Excerpt]:
        box = views.box_of(self.recipe, view.outline) if self._excerpts else []
        return [each for each in self._excerpts if all(map(_meet, box, each.box))]

    def read(self, op: str, view: View) -> Tensor:
        """The values of a view, built alone where that is possible."""
        # With no dimension left, every leaf would count as a number in type promotion.
        outline = view.outline if view.outline.dim() else view.outline[None]
        recipe = self.recipe_of(View(outline, view.alias))
        if recipe is None or self.dense is not None or recipe.nbytes >= self.recipe.nbytes:
            return self.values_of(op, view)
        is_large = recipe.nbytes > recipe.budget
        if is_large:
            note_materialized(op, recipe)
        with recording():
            values = _room_like(op, outline, recipe.device)
            passes.fill(op, recipe, values, "materialized" if is_large else "deferred")
            return values if view.outline.dim() else values[0]

    def copy_like(self, op: str, view: View, values: Tensor) -> Tensor:
        with recording(not view.alias):
            return _room_like(op, view.outline, values.device).copy_(values)

    def take_in_writes(self, op: str, needed: View | None) -> bool:
        """Carries over what was written to excerpts, and says if anything has been written.

        A loop cannot afford to compare all the rows that it keeps, so only those `needed` are.
        """
        kept = {
            x: None for x in self._excerpts if internals.users_of_storage(x.values) > x.own_users
        }
        near = set(self._near(needed) if needed else ())
        written = [x for x in self._excerpts if x.is_written(x in near or x not in kept)]
        changes_history = any(each.is_recorded and each.values.requires_grad for each in written)
        if changes_history and internals.is_in_custom_forward():
            raise RuntimeError(  # Autograd has already noted the history of that function's inputs.
                f"{op}: a custom autograd.Function would miss an earlier write to a slice of this "
                "deferred result. Call materialize() on the result before taking the slice."
            )
        for each in written:
            with recording():
                self.values_of(op, each.view).copy_(each.values)
        self._excerpts = list(kept)
        return self.dense is not None and internals.version_of(self.dense) != self._version

    def update_excerpts(self, op: str) -> None:
        for each in self._excerpts:
            with recording():
                each.values.copy_(self.read(op, each.view))
            each.settle(self.recipe.budget)
        self._version = 0 if self.dense is None else internals.version_of(self.dense)


def _meet(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def _room_like(op: str, outline: Tensor, device: torch.device) -> Tensor:
    """It has a small gap where the outline has one, so that `reshape` copies when it should."""
    strides, step, expected = [1] * outline.dim(), 1, 1
    for dim in reversed(layout.storage_order(outline)):
        length = outline.shape[dim]
        strides[dim] = step = step + (length > 1 and outline.stride(dim) != expected)
        if length != 1:
            step, expected = step * length, outline.stride(dim) * length
    return allocate(op, [step], outline.dtype, device).as_strided(outline.shape, strides).detach()
