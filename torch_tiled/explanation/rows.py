"""What `explain` returns for a function or module."""

from dataclasses import dataclass, field
from typing import Literal

from torch_tiled.tiling import Plan

Action = Literal[
    "tiles", "stock", "host", "error", "deferred", "materialized", "too large", "unknown"
]


@dataclass(frozen=True)
class Step:
    """An op that is oversize, that defers or builds a result, or that could not be followed."""

    op: str
    why: str
    line: str  # Such as "train.py:12".
    shape: tuple[int, ...]  # Of its largest tensor.
    action: Action = "tiles"
    detail: str = ""
    calls: int = 1
    plan: Plan | None = field(default=None, repr=False)  # Of its first pass over tiles.


class Explanation(tuple[Step, ...]):
    """The steps in the order in which they first run."""

    __slots__ = ()

    def __str__(self) -> str:
        if not self:
            return "No op is oversize."
        rows = [["op", "why", "line", "largest shape", "calls", "action"]]
        for step in self:
            shape = "x".join(map(str, step.shape)) or "scalar"
            action = ": ".join(filter(None, [step.action, step.detail]))
            rows.append([step.op, step.why, step.line, shape, f"{step.calls:,}", action])
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))

    __repr__ = __str__
