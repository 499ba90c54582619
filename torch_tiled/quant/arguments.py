"""The `model` and `skip` arguments of the functions that work on a whole model."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)
Skip = str | type | nn.Module


def check_model(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be an nn.Module, but got {type(model).__name__}.")


def unskipped(op: str, model: nn.Module, skip: Skip | Iterable[Skip]) -> dict[str, nn.Module]:
    """`model.named_modules()`, without those that `skip` matches and all inside them."""
    check_model(op, model)
    entries = [skip] if isinstance(skip, Skip) or not isinstance(skip, Iterable) else skip
    named = list(model.named_modules(remove_duplicate=False))
    skipped: set[nn.Module] = set()
    for entry in entries:
        found = [module for name, module in named if _matches(entry, name, module)]
        if not found and not isinstance(entry, type):
            raise ValueError(
                f"{op}: skip has {entry!r}, which matches nothing in the model. Pass modules, "
                "their types, or names from model.named_modules()."
            )
        skipped.update(inner for module in found for inner in module.modules())
    return {name: module for name, module in model.named_modules() if module not in skipped}


def _matches(entry: object, name: str, module: nn.Module) -> bool:
    if isinstance(entry, str):
        return name == entry or fnmatchcase(name, entry)
    return isinstance(module, entry) if isinstance(entry, type) else module is entry
