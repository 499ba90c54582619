"""Gives the CPU kernels a BLAS, by the steps that give them Accelerate on macOS."""

import contextlib
import ctypes
import os
from pathlib import Path
from unittest import mock

from tests.support.toolchain import cached, run
from torch_tiled.common import native

SOURCE = Path(__file__).with_suffix(".cpp")


@contextlib.contextmanager
def stand_in_blas():
    """Yields a function that counts the stand-in's calls in the block so far."""

    def build(folder):
        flags = "-std=c++20", "-O2", "-shared", "-fPIC"
        run(os.environ.get("CXX", "c++"), *flags, SOURCE, "-o", folder / "blas.so")

    path = str(cached("blas", [SOURCE], build) / "blas.so")
    count = ctypes.CDLL(path).sgemm_calls
    before = count()
    native._share_blas.cache_clear()
    try:
        with mock.patch.object(native, "_blas_library", path):
            yield lambda: count() - before
    finally:
        native._share_blas.cache_clear()
