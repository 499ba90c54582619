"""How much memory this process may use on the host, container limits included."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")


class _Layout(NamedTuple):
    mount: str
    limit_file: str
    usage_file: str
    prefix: str  # Of the keys in memory.stat.


_V1 = _Layout("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_V2 = _Layout("", "memory.max", "memory.current", "")
_CACHE_KEYS = "inactive_file", "active_file"


class _Cgroup(NamedTuple):
    folder: Path
    layout: _Layout
    limit: int

    def free_bytes(self) -> int:
        try:
            usage = int((self.folder / self.layout.usage_file).read_text())
            lines = (self.folder / "memory.stat").read_text().splitlines()
        except (OSError, ValueError):
            return self.limit
        counters = dict(line.split() for line in lines)
        # The page cache counts as usage, but gives way to an allocation.
        cached = sum(int(counters.get(self.layout.prefix + key, 0)) for key in _CACHE_KEYS)
        return max(self.limit - usage + cached, 0)


def _own_and_parent_folders() -> Iterator[tuple[Path, _Layout]]:
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            layout = _V1 if controllers else _V2
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                yield _CGROUP_ROOT / layout.mount / folder, layout


@cache
def _limited_cgroups() -> tuple[_Cgroup, ...]:
    found = []
    for folder, layout in _own_and_parent_folders():
        try:
            found.append(_Cgroup(folder, layout, int((folder / layout.limit_file).read_text())))
        except (OSError, ValueError):  # No such file, or "max".
            continue
    return tuple(found)


def capacity_bytes() -> int:
    import psutil

    return min([psutil.virtual_memory().total, *(group.limit for group in _limited_cgroups())])


def free_bytes() -> int:
    import psutil

    available = psutil.virtual_memory().available
    return min([available, *(group.free_bytes() for group in _limited_cgroups())])
