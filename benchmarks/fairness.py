"""Gives every contender the same threads, the same memory pages and a BLAS that suits the CPU."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .case import Peer

# We and NumPy ask Linux for huge pages. These make torch ask too, and whatever else calls malloc.
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_PR_SET_THP_DISABLE = 41

# OpenBLAS's kernels for each width of vectors. Every version that a peer ships knows the first.
_AVX512_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")
_SUITABLE_KERNELS = {"AVX512": _AVX512_KERNELS, "AVX2": ("Haswell", "Zen", *_AVX512_KERNELS)}


def restart_on_equal_terms() -> None:
    """Libraries read these variables as they load, so the command starts again with them."""
    missing = {name: value for name, value in environment().items() if name not in os.environ}
    if missing:
        os.execve(sys.executable, sys.orig_argv, os.environ | missing)


def environment() -> dict[str, str]:
    variables = dict(_HUGE_PAGES) if sys.platform == "linux" else {}
    # An old OpenBLAS, such as faiss's, falls back on SSE on a CPU that it does not know.
    suitable = _SUITABLE_KERNELS.get(torch.backends.cpu.get_cpu_capability())
    if suitable and not set(_openblas_kernels().values()) <= set(suitable):
        variables["OPENBLAS_CORETYPE"] = suitable[0]
    return variables


def pages() -> str:
    if sys.platform != "linux":
        return "the system's pages for all"
    is_equal = all(os.environ.get(name) == value for name, value in _HUGE_PAGES.items())
    return "huge pages for all" if is_equal else "each library's own choice of pages"


def also_on_small_pages(peer: Peer) -> list[Peer]:
    """The peer, and on Linux the same without huge pages, for which torch does not ask itself."""
    twin = dataclasses.replace(
        peer, name=f"{peer.name} on small pages", floor=None, context=_small_pages, cpu_only=True
    )
    return [peer, twin] if sys.platform == "linux" else [peer]


@contextlib.contextmanager
def _small_pages() -> Iterator[None]:
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)


def same_threads_everywhere() -> contextlib.AbstractContextManager[Any]:
    """Hold each BLAS and OpenMP library that is loaded to torch's number of threads."""
    if not importlib.util.find_spec("threadpoolctl"):
        return contextlib.nullcontext()
    from threadpoolctl import threadpool_limits

    return threadpool_limits(torch.get_num_threads())


def blas_kernels() -> dict[str, str]:
    """The BLAS of each library, and the kernels that it chose for this CPU."""
    others = {name: f"OpenBLAS for {kernel}" for name, kernel in _openblas_kernels().items()}
    return {"torch": _torch_blas(), **others}


@functools.cache
def _openblas_kernels() -> dict[str, str]:
    if not importlib.util.find_spec("threadpoolctl"):
        return {}
    libraries = json.loads(_ask("-m", "threadpoolctl", "-i", "numpy", "scipy.linalg", "faiss"))
    return {
        Path(library["filepath"]).parent.stem: library["architecture"]
        for library in sorted(libraries, key=lambda library: library["filepath"])
        if library["internal_api"] == "openblas"
    }


@functools.cache
def _torch_blas() -> str:
    if not torch.backends.mkl.is_available():
        return "".join(re.findall(r"BLAS_INFO=(\w+)", torch.__config__.show()))
    log = _ask("-c", "import torch; x = torch.ones(99, 99); x @ x", MKL_VERBOSE="1")
    return "MKL for " + "".join(re.findall(r"64 architecture (.*? processors)", log))


def _ask(*arguments: str, **variables: str) -> str:
    """Runs another Python, so that a peer is loaded here only if a case needs it."""
    command = [sys.executable, *arguments]
    return subprocess.check_output(
        command, env=os.environ | variables, text=True, stderr=subprocess.DEVNULL
    )
