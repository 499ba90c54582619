"""Tells `stats()` and the table of `run` what was deferred, and what had a result built."""

from torch_tiled.common import history
from torch_tiled.common.units import format_bytes
from torch_tiled.deferring.recipe import Recipe
from torch_tiled.errors import ResultTooLargeError
from torch_tiled.tiling import results, statistics


def note_deferred(op: str, recipe: Recipe) -> None:
    history.note(op, "the result is over the memory budget", recipe.shape, "deferred")
    statistics.record(op, "deferred", 0, False)


def note_materialized(op: str, recipe: Recipe) -> None:
    """Raises if there is no room for it."""
    history.note(op, "it needs the whole of a deferred result", recipe.shape, "materialized")
    try:
        results.require_room(op, recipe.shape, recipe.dtype, recipe.device)
    except ResultTooLargeError as error:
        raise ResultTooLargeError(
            f"{op} needs the whole of a deferred result of shape {list(recipe.shape)}, and "
            f"{recipe.device.type} has no room for its {format_bytes(recipe.nbytes)}. Reduce it "
            "first, with an op such as sum, topk or cross_entropy, or take a slice of it."
        ) from error
