"""Peak memory of a call, as the system or the allocator reports it, for any library alike."""

import contextlib
import ctypes
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch


@dataclass
class Peak:
    bytes: int = 0


@contextlib.contextmanager
def peak_memory(device: str) -> Iterator[Peak]:
    """After the block, `peak.bytes` is the most that it held above what it started with."""
    peak = Peak()
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - start
    elif device.startswith("mps"):
        torch.mps.empty_cache()
        yield from _sampled(peak, torch.mps.driver_allocated_memory)
    elif _reset_high_water_mark():
        start = _high_water_mark()
        yield peak
        peak.bytes = max(0, _high_water_mark() - start)
    else:
        process = psutil.Process()
        yield from _sampled(peak, lambda: process.memory_info().rss)


def _reset_high_water_mark() -> bool:
    """Linux keeps the peak of resident memory, and lets a process reset it."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # Or memory that glibc kept would be reused unseen.
    try:
        Path("/proc/self/clear_refs").write_text("5")
        return _high_water_mark() > 0
    except OSError:
        return False


def _high_water_mark() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def _sampled(peak: Peak, in_use: Callable[[], int]) -> Iterator[Peak]:
    start, done = in_use(), threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            peak.bytes = max(peak.bytes, in_use() - start)

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()
    peak.bytes = max(peak.bytes, in_use() - start)
