"""What was taken over, and at which line of the user's program."""

import math
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import NamedTuple

import torch

from torch_tiled.locks import fork_safe_lock

_OURS_AND_TORCHS = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


@cache
def _libraries() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    return ("<frozen", *(folder + os.sep for folder in folders))


def users_line() -> Line:
    """The innermost line that is neither ours nor torch's, and if possible no other library's."""
    # A GPU's backward pass has a thread of its own, while the user's thread waits for it.
    stacks = [[*_frames(frame)] for frame in sys._current_frames().values()]
    waiting = [stack for stack in stacks if stack[0].f_code.co_name == "_engine_run_backward"]
    frames = [*_frames(sys._getframe()), *(frame for stack in waiting for frame in stack)]
    lines = [Line(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
    foreign = [line for line in lines if not line.file.startswith(_OURS_AND_TORCHS)]
    own = [line for line in foreign if not line.file.startswith(_libraries())]
    installed = [line for line in foreign if "-packages" in line.file]
    return (own or installed or foreign or lines)[0]


@dataclass
class Entry:
    op: str
    why: str
    line: str
    shape: Sequence[int]  # The largest.
    calls: int
    route: str


_lock = fork_safe_lock()
_entries: dict[tuple[str, ...], Entry] | None = None


def start() -> None:
    """Nothing is kept before this, since finding a line takes a while."""
    global _entries
    _entries = {}


def note(op: str, why: str, shape: Sequence[int], route: str) -> None:
    if _entries is None:
        return
    line = str(users_line())
    with _lock:
        entry = _entries.setdefault((op, why, line, route), Entry(op, why, line, shape, 0, route))
        entry.calls += 1
        entry.shape = list(max(entry.shape, shape, key=math.prod))


def entries() -> list[Entry]:
    with _lock:
        return list((_entries or {}).values())
