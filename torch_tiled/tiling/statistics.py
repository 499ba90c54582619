"""Counts what the executor has done."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch_tiled.locks import fork_safe_lock


@dataclass(frozen=True)
class OpStats:
    calls: int  # That reached the executor. Safe calls of patched ops do not.
    calls_tiled: int  # That were cut into several tiles.
    tiles: int
    route: str  # Of the latest call.


@dataclass(frozen=True, eq=False)
class Stats(Mapping[str, OpStats]):
    """Maps the name of each op that has run to its counts."""

    _ops: Mapping[str, OpStats]

    def __getitem__(self, op: str) -> OpStats:
        return self._ops[op]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ops)

    def __len__(self) -> int:
        return len(self._ops)

    def __str__(self) -> str:
        width = max(map(len, ["op", *self]))
        rows = [f"{'op':{width}} {'calls':>8} {'tiled':>8} {'tiles':>10}  route"]
        rows += [
            f"{op:{width}} {each.calls:8,} {each.calls_tiled:8,} {each.tiles:10,}  {each.route}"
            for op, each in self.items()
        ]
        return "\n".join(rows)


_lock = fork_safe_lock()
_counts: dict[str, OpStats] = {}
_NONE = OpStats(0, 0, 0, "")


def record(op: str, route: str, tiles: int, was_cut: bool) -> None:
    with _lock:
        old = _counts.get(op, _NONE)
        _counts[op] = OpStats(old.calls + 1, old.calls_tiled + was_cut, old.tiles + tiles, route)


def stats(*, reset: bool = False) -> Stats:
    """Calls, tiles and route for each op so far. With `reset`, counting then starts again."""
    with _lock:
        snapshot = Stats(dict(sorted(_counts.items())))
        if reset:
            _counts.clear()
    return snapshot
