"""Records what happens on the simulated device."""

import contextlib
from dataclasses import dataclass, field

from .state import state

# Their result, or its size, is needed on the host, which must therefore wait for the device.
READ_ON_HOST = {"_local_scalar_dense", "equal", "nonzero", "_unique2", "bincount"}


@dataclass(eq=False)
class Seen:
    """`ops` and `host_reads` grow as the block runs. The others are set when it ends."""

    peak_bytes: int = 0  # above what was allocated at the start
    allocations: int = 0
    synchronizations: int = 0
    host_reads: int = 0
    ops: list[str] = field(default_factory=list)  # without overloads or views: "bmm", "copy_"


_watchers = []


def record(op, arguments):
    if op == "copy_":
        return  # `_copy_from` follows.
    is_copy = op.startswith("_copy_from")
    for seen in _watchers:
        seen.ops.append("copy_" if is_copy else op)
        seen.host_reads += not arguments[1].is_mps if is_copy else op in READ_ON_HOST


@contextlib.contextmanager
def watch():
    """Yield a `Seen` for the block. Blocks may nest."""
    now = state()
    start = type(now).from_buffer_copy(now)
    now.peak_bytes = now.live_bytes
    seen = Seen()
    _watchers.append(seen)
    now.watchers = len(_watchers)
    try:
        yield seen
    finally:
        _watchers.remove(seen)
        now.watchers = len(_watchers)
        seen.peak_bytes = now.peak_bytes - start.live_bytes
        seen.allocations = now.allocations - start.allocations
        seen.synchronizations = now.synchronizations - start.synchronizations
        now.peak_bytes = max(now.peak_bytes, start.peak_bytes)
