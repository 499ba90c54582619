"""Loads each family of ops when it is first needed, so that importing the package stays quick."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

# Our operators so far. Torch looks one up while defining it, which must not trigger an import.
declared_operators: set[str] = set()


def exports(
    namespace: dict[str, Any], names_by_module: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, given the names that each submodule exports.

    No submodule may have one of these names, since importing it would overwrite the attribute.
    """
    package = namespace["__name__"]
    modules = {name: key for key, names in names_by_module.items() for name in names.split()}

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{modules[name]}")
        return namespace.setdefault(name, getattr(module, name))

    return get, lambda: sorted({*namespace, *modules})


def after_import(wanted: str, action: Callable[[], object]) -> None:
    """Runs `action` once a module has been imported, and does not import it."""

    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path, target) if name == wanted else None
        if spec is not None:
            execute = spec.loader.exec_module  # Each file has a loader of its own.
            spec.loader.exec_module = lambda module: (execute(module), action())
        return spec

    if wanted in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def export_operators() -> None:
    """Makes `torch.ops.torch_tiled` define operators on demand, as a saved program needs."""
    vars(torch.ops.torch_tiled)["__getattr__"] = _load_operators


def _load_operators(name: str) -> NoReturn:
    """A module's `__getattr__`. Torch looks for the operator after this has raised."""
    if not name.startswith("_") and name not in declared_operators:
        for family in pkgutil.iter_modules(importlib.import_module("torch_tiled.ops").__path__):
            importlib.import_module(f"torch_tiled.ops.{family.name}")
    raise AttributeError(name)
