"""The public interface stays as released, and imports run one way."""

import ast
import inspect
from pathlib import Path

import pytest

import torch_tiled

PACKAGE = Path(torch_tiled.__file__).parent
# A layer imports from those before it. Modules at the top of the package belong to none.
LAYERS = [
    "common",
    "table",
    "tiling",
    "backends",
    "ops",
    "deferring",
    "batching",
    "quant",
    "overrides",
    "cli",
]


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return f"{name}{inspect.Signature(bare)}"


def describe(name, value):
    if inspect.ismodule(value):
        prefix = f"{name}." if name else ""
        for each in value.__all__:
            yield from describe(prefix + each, getattr(value, each))
    elif not inspect.isclass(value):
        yield signature(name, value)
    elif issubclass(value, Exception):
        yield name
    else:
        # A tensor subclass is made by functions, and its constructor is internal.
        yield name if hasattr(value, "__torch_dispatch__") else signature(name, value)
        for member in sorted(each for each in vars(value) if not each.startswith("_")):
            found = getattr(value, member)
            yield signature(f"{name}.{member}", found) if callable(found) else f"{name}.{member}"


def test_public_names_and_signatures():
    """Add a line for each new name. Changing a line may break a user's program."""
    pinned = Path(__file__).with_name("public_interface.txt").read_text().splitlines()
    assert list(describe("", torch_tiled)) == pinned


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch_tiled"):
            for alias in node.names:
                yield f"{node.module}.{alias.name}".split(".")[1]


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_run_one_way(layer):
    higher = set(LAYERS[LAYERS.index(layer) + 1 :])
    files = list((PACKAGE / layer).rglob("*.py"))
    assert files
    assert [file.name for file in files if higher & set(imported_layers(file))] == []
