"""What a deferred result shares with its views: each write, and the values once they are built."""

import weakref
from dataclasses import dataclass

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
    is_detached: bool = False


@dataclass(eq=False)
class _Excerpt:
    """A part that was computed alone. In stock torch it is a view, so writes must go both ways."""

    view: View
    values: Tensor
    own_users: int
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
        self.tensors: list[weakref.ref[Tensor]] = []  # Each `Deferred` over it.
        self._excerpts: list[_Excerpt] = []
        self._version = 0  # Of `dense`, when the excerpts last agreed with it.

    def recipe_of(self, view: View) -> Recipe | None:
        recipe = views.viewed(self.recipe, view.outline)
        return recipe and (recipe.detached() if view.is_detached else recipe)

    def values_of(self, op: str, view: View) -> Tensor:
        """A view of the whole result, which is built if it has not been."""
        with recording():
            if self.dense is None:
                note_materialized(op, self.recipe)
                dense = _room_like(op, views.outline_of(self.recipe), self.recipe.device)
                passes.fill(op, self.recipe, dense, "materialized")
                self.dense, self._version = dense, internals.version_of(dense)
            dense, outline = self.dense.detach() if view.is_detached else self.dense, view.outline
            if views.is_whole(self.recipe, outline):
                return dense
            return dense.as_strided(outline.shape, outline.stride(), outline.storage_offset())

    def excerpt(self, view: View, values: Tensor) -> Tensor:
        """What to give the user for the values of a view."""
        self._excerpts.append(_Excerpt(view, values, internals.users_of_storage(values)))
        self._excerpts[-1].settle(self.recipe.budget)
        with recording():
            return values.view_as(values)

    def read(self, op: str, view: View) -> Tensor:
        """The values of a view, built alone where that is possible."""
        # With no dimension left, every leaf would count as a number in type promotion.
        outline = view.outline if view.outline.dim() else view.outline[None]
        recipe = self.recipe_of(View(outline, view.is_detached))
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
        with recording(not view.is_detached):
            return _room_like(op, view.outline, values.device).copy_(values)

    def take_in_writes(self, op: str, is_thorough: bool = True) -> bool:
        """Carries over what was written to excerpts, and says if anything has been written.

        A loop over the rows cannot afford to be thorough, and compare all the rows that it keeps.
        """
        kept = {
            x: None for x in self._excerpts if internals.users_of_storage(x.values) > x.own_users
        }
        written = [x for x in self._excerpts if x.is_written(is_thorough or x not in kept)]
        for each in written:
            with recording(not each.view.is_detached):
                self.values_of(op, each.view).copy_(each.values)
        self._excerpts = list(kept)
        return self.dense is not None and internals.version_of(self.dense) != self._version

    def update_excerpts(self, op: str) -> None:
        for each in self._excerpts:
            with recording(not each.view.is_detached):
                each.values.copy_(self.read(op, each.view))
            each.settle(self.recipe.budget)
        self._version = 0 if self.dense is None else internals.version_of(self.dense)


def _room_like(op: str, outline: Tensor, device: torch.device) -> Tensor:
    """It has a small gap where the outline has one, so that `reshape` copies when it should."""
    strides, step, expected = [1] * outline.dim(), 1, 1
    for dim in reversed(layout.storage_order(outline)):
        length = outline.shape[dim]
        strides[dim] = step = step + (length > 1 and outline.stride(dim) != expected)
        if length != 1:
            step, expected = step * length, outline.stride(dim) * length
    return allocate(op, [step], outline.dtype, device).as_strided(outline.shape, strides).detach()
