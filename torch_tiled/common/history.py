"""A log of the calls that torch_tiled took over, each with its line in the user's program."""

import json
import math
import os
import sys
import sysconfig
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from types import TracebackType
from typing import NamedTuple

import torch

from torch_tiled.common.locks import fork_safe_lock

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OURS_AND_TORCHS = _PACKAGE + os.sep, os.path.dirname(torch.__file__) + os.sep


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    return ("<frozen", *(folder + os.sep for folder in folders))


def users_line(unwound: TracebackType | None = None) -> Line:
    """The innermost line that is neither ours nor torch's, and if possible no other library's.

    `unwound` is the traceback of an exception, whose frames count as if they were still running.
    """
    # A GPU's backward pass has a thread of its own, while the user's thread waits for it.
    stacks = [[*traceback.walk_stack(frame)] for frame in sys._current_frames().values()]
    waiting = [stack for stack in stacks if stack[0][0].f_code.co_name == "_engine_run_backward"]
    places = [*reversed([*traceback.walk_tb(unwound)]), *traceback.walk_stack(sys._getframe())]
    lines = [Line(frame.f_code.co_filename, number) for frame, number in chain(places, *waiting)]
    del stacks, waiting, places  # They hold this frame, and so would keep every caller's.
    foreign = [line for line in lines if not line.file.startswith(_OURS_AND_TORCHS)]
    own = [line for line in foreign if not line.file.startswith(_library_folders())]
    installed = [line for line in foreign if "-packages" in line.file]
    return (own or installed or foreign or lines)[0]


@dataclass
class Entry:
    op: str
    why: str
    line: str
    shape: Sequence[int]  # The largest among its calls.
    calls: int
    route: str


_lock = fork_safe_lock()
_entries: dict[tuple[str, ...], Entry] | None = None
_file: str | None = None


def start(folder: str | None = None) -> None:
    """Starts keeping entries. That is off by default, since finding a line is slow.

    With a `folder`, each process keeps a file there whose first line is its entries as JSON. It
    is written at every call, since worker processes often end without running exit handlers.
    """
    global _entries, _file
    _entries = {}
    _file = folder and os.path.join(folder, f"{time.time_ns()}-{os.getpid()}")


def _restart_after_fork() -> None:
    if _file:
        start(os.path.dirname(_file))


os.register_at_fork(after_in_child=_restart_after_fork)


def note(op: str, why: str, shape: Sequence[int], route: str) -> None:
    if _entries is None:
        return
    line = str(users_line())
    with _lock:
        entry = _entries.setdefault((op, why, line, route), Entry(op, why, line, shape, 0, route))
        entry.calls += 1
        entry.shape = [*map(int, max(entry.shape, shape, key=math.prod))]
        if _file:
            _overwrite(_file, json.dumps([vars(each) for each in _entries.values()]))


def _overwrite(path: str, line: str) -> None:
    """In place, since truncating waits for the disk. A failure must not end the program."""
    with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(f"{line}\n".encode())
