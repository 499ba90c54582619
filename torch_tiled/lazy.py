"""Loads each family of ops when it is first needed, so that importing the package stays quick."""

import gc
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch._ops import _OpNamespace

# Torch looks an operator up while it defines it, and that must load nothing.
declared_operators: set[str] = set()


def load(module: str) -> ModuleType:
    # An import makes no garbage, yet can set off a collection over all of torch's objects.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        if was_collecting:
            gc.enable()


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
        value = namespace[name] = getattr(load(f"{package}.{modules[name]}"), name)
        return value

    return get, lambda: sorted({*namespace, *modules})


class _Operators(_OpNamespace):
    """`torch.ops.torch_tiled`. A loaded program may name an operator that nothing has used yet."""

    __module__ = _OpNamespace.__module__  # Saved programs name operators by it.

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name in declared_operators:
                raise
        for family in pkgutil.iter_modules(load("torch_tiled.ops").__path__):
            load(f"torch_tiled.ops.{family.name}")
        return super().__getattr__(name)


def export_operators() -> None:
    torch.ops.torch_tiled.__class__ = _Operators
