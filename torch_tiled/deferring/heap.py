"""Has glibc reuse the memory of one block for the next, since autograd takes no `out=`."""

import ctypes
import sys
from functools import cache
from typing import Any

import torch

_MOST_KEPT = 30 * 2**20  # glibc always gives a larger tensor back to the system.
_SCRAP_SIZES, _CACHED_EACH = range(24, 105, 16), 7


def keep_freed_blocks(budget: int) -> None:
    """Once glibc has freed a large tensor it keeps smaller ones, which spares their page faults."""
    torch.empty(min(_MOST_KEPT, budget // 2), dtype=torch.uint8, device="cpu")


def join_freed_blocks() -> None:
    """An aligned tensor needs a little more room than it leaves behind when it is freed.

    The scraps that were cut from its ends sit in the thread's cache, where they join no neighbour,
    so the heap would grow by some twenty blocks. This puts older chunks there in their place.
    """
    if libc := _glibc():
        for size in _SCRAP_SIZES:
            for address in sorted([libc.malloc(size) for _ in range(2 * _CACHED_EACH)]):
                libc.free(address)


@cache
def _glibc() -> Any:
    libc = ctypes.PyDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "gnu_get_libc_version"):
        return None
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None
    return libc
