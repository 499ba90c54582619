"""The exact peak of torch's CPU allocations."""

import contextlib
import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path

from tests.support.extension import load_extension


@dataclass
class Peak:
    bytes: int = 0


@functools.cache
def _counter():
    counter = load_extension(Path(__file__).with_suffix(".cpp"))
    counter.start_counting.restype = ctypes.c_bool
    counter.stop_counting.restype = ctypes.c_int64
    return counter


@contextlib.contextmanager
def peak_cpu_bytes():
    """After the block, `peak.bytes` is the most that tensors made in it held at once.

    It counts every thread, and results as well as temporaries. It does not see malloc or new.
    """
    if not _counter().start_counting():
        raise RuntimeError("peak_cpu_bytes() does not nest")
    peak = Peak()
    try:
        yield peak
    finally:
        peak.bytes = _counter().stop_counting()
