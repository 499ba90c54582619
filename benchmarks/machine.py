"""The machine under the benchmarks: what it is, and what it can do at best."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_tiled.common import native

from . import fairness

PACKAGES = ("torch_tiled", "numpy", "scipy", "faiss-cpu", "scikit-learn", "torchao", "bitsandbytes")


def describe(device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "cpu": _cpu_name(),
        "simd": native.simd_level(),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.startswith("cuda") else device,
        "system": f"{platform.system()} {platform.machine()}",
        "pages": fairness.pages(),
        "blas": fairness.blas_kernels(),
        "versions": versions,
    }


def _cpu_name() -> str:
    if sys.platform == "darwin":
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.get_device_module(torch.device(device)).synchronize()


def wait_until_idle(device: str) -> None:
    """Thread pools spin for a while after a call, and would take cores from the next library."""
    synchronize(device)
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return


@functools.cache
def peak_flops(device: str) -> float:
    """The best float32 rate of a square product, in torch or NumPy: their BLAS may differ."""
    size = 1536 if device == "cpu" else 4096
    a, out = torch.randn(size, size, device=device), torch.empty(size, size, device=device)
    products: list[Callable[[], object]] = [lambda: torch.mm(a, a, out=out)]
    if device == "cpu" and importlib.util.find_spec("numpy"):
        import numpy

        products.append(lambda: numpy.matmul(a.numpy(), a.numpy(), out=out.numpy()))
    with fairness.same_threads_everywhere():
        return 2 * size**3 / min(_best_seconds(product, device) for product in products)


@functools.cache
def peak_bandwidth(device: str) -> float:
    """The best rate, in bytes a second, of reading or copying more than the caches hold."""
    source, target = torch.ones(2, 2**26, device=device)
    return max(
        source.nbytes / _best_seconds(source.sum, device),
        2 * source.nbytes / _best_seconds(lambda: target.copy_(source), device),
    )


def _best_seconds(call: Callable[[], object], device: str) -> float:
    wait_until_idle(device)
    times = []
    for _ in range(12):
        start = time.perf_counter()
        call()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
