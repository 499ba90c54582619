"""What Python imports first in a program that `run` started, and in each of its children.

It waits for the program to import torch. Until then it may use only the standard library.
"""

from __future__ import annotations  # A child may be an older Python.

import atexit
import contextlib
import glob
import importlib
import json
import math
import os
import shutil
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(__file__)
_PACKAGES_FOLDER = os.path.normpath(os.path.join(_HERE, "..", "..", ".."))


class _AfterImports:
    """An import hook: torch brings torch_tiled, which then begins to keep its history."""

    def __init__(self, folder: str, defer: bool) -> None:
        self._folder, self._defer = folder, defer
        self._sequels = {"torch": self._patch, "torch_tiled": self._begin}
        self._for_ever = contextlib.ExitStack()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._sequels:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if name == "torch_tiled":  # A checkout is on the path only while it is the working folder.
            spec = spec or PathFinder.find_spec(name, [_PACKAGES_FOLDER])
        loader: Any = spec and spec.loader

        def execute(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            self._sequels.pop(name)()

        if loader:
            loader.exec_module = execute
        return spec

    def _patch(self) -> None:
        try:
            importlib.import_module("torch_tiled")
        except ImportError as error:  # A child in another environment.
            print(f"torch_tiled: {sys.executable} is not patched: {error}", file=sys.stderr)

    def _begin(self) -> None:
        from torch_tiled.common import history

        history.start(self._folder)
        if self._defer:
            from torch_tiled import deferred

            self._for_ever.enter_context(deferred())


def _summary(processes: list[list[dict[str, Any]]]) -> str:
    """One table for the entries of `history` from all processes."""
    merged: dict[tuple[str, ...], dict[str, Any]] = {}
    for entry in (entry for entries in processes for entry in entries):
        key = entry["op"], entry["why"], entry["line"], entry["route"]
        total = merged.setdefault(key, {**entry, "calls": 0})
        total["calls"] += entry["calls"]
        total["shape"] = max(total["shape"], entry["shape"], key=math.prod)
    if not merged:
        return "torch_tiled took over no call."
    rows = [["op", "why", "line", "largest shape", "calls", "route"]]
    for (op, why, line, route), total in merged.items():
        shape = "x".join(map(str, total["shape"])) or "scalar"
        rows.append([op, why, line, shape, f"{total['calls']:,}", route])
    widths = [max(map(len, column)) for column in zip(*rows)]  # noqa: B905
    where = f", in {len(processes)} processes" if len(processes) > 1 else ""
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n  ".join([f"torch_tiled took over these calls{where}:", *lines])


def _report(pid: int, folder: str) -> None:
    if os.getpid() != pid:
        return
    processes = []
    for name in sorted(glob.glob(os.path.join(glob.escape(folder), "*"))):
        # A child that still runs may be half way through its file.
        with contextlib.suppress(ValueError), open(name, "rb") as file:
            processes.append(json.loads(file.readline()))
    shutil.rmtree(folder, ignore_errors=True)
    # Past `sys.stderr`, which the program may have replaced, and after what that still holds.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    with contextlib.suppress(OSError):
        os.write(2, f"{_summary(processes)}\n".encode(errors="replace"))


def _give_way() -> None:
    """Leaves the path, and imports the `sitecustomize` that this one hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    if PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        importlib.import_module(__name__)


if _run := json.loads(os.environ.get("TORCH_TILED_RUN", "null")):
    sys.meta_path.insert(0, _AfterImports(_run["folder"], _run["defer"]))
    atexit.register(_report, _run["pid"], _run["folder"])  # The first to register runs last.
_give_way()
