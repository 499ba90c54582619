"""Loads each family of ops when it is first needed, so that importing the package stays quick."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

# Torch looks an operator up while it defines it, and that must load nothing.
declared_operators: set[str] = set()


def exports(
    namespace: dict[str, Any], modules: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, given the submodule of each of its names.

    No submodule may share such a name, which importing it would rebind.
    """
    package = namespace["__name__"]

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = namespace[name] = getattr(
            importlib.import_module(f"{package}.{modules[name]}"), name
        )
        return value

    return get, lambda: sorted({*namespace, *modules})


def export_operators() -> None:
    """A loaded program may name one of `torch.ops.torch_tiled` that nothing has used yet."""
    vars(torch.ops.torch_tiled)["__getattr__"] = _load_operators


def _load_operators(name: str) -> NoReturn:
    """A module's `__getattr__`. Once it has given up, torch looks for the operator."""
    if not name.startswith("_") and name not in declared_operators:
        for family in pkgutil.iter_modules(importlib.import_module("torch_tiled.ops").__path__):
            importlib.import_module(f"torch_tiled.ops.{family.name}")
    raise AttributeError(name)
