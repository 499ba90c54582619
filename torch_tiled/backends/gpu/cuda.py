"""Builds and launches kernels on an NVIDIA GPU, through NVIDIA's `cuda.bindings`.

Torch's CUDA wheels bring that package and NVRTC with them. It is imported at first use.
"""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torch_tiled import _C, internals
from torch_tiled.backends.gpu.launching import GROUP_SIZE, Argument, RouteError

ROUTE, PRELUDE = "cuda", "on_cuda.h"
# A multiply and an add round apart, unless a kernel calls fma.
OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--fmad=false")
_LAUNCH_STEPS, _API_VERSION = (b"cuCtxGetCurrent", b"cuCtxSetCurrent", b"cuLaunchKernel"), 12000


def obstacle() -> str | None:
    if torch.version.hip:
        return "it needs an NVIDIA GPU"
    try:
        _binding("nvrtc").nvrtcVersion()
    except ImportError:
        return "it needs the package cuda-bindings"
    except RuntimeError:
        return "it needs NVRTC, from the package nvidia-cuda-nvrtc"
    return None


@functools.cache
def compile_cubin(source: str, capability: tuple[int, int]) -> bytes:
    """Machine code, which unlike PTX suits a driver that is older than NVRTC. It needs no GPU."""
    nvrtc = _binding("nvrtc")
    options = [*OPTIONS, "--gpu-architecture=sm_{}{}".format(*capability)]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))

    def fetch(get_size: Any, get: Any) -> bytes:
        room = bytearray(_checked(get_size(program)))
        _checked(get(program, room))
        return bytes(room)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        if status != 0:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise RouteError(f"{status.name}: {log.decode(errors='replace').strip(chr(0))}")
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def build(source: str, device: torch.device) -> Any:
    cubin = compile_cubin(source, torch.cuda.get_device_capability(device))
    with _driver_on(device) as driver:
        return _checked(driver.cuModuleLoadData(cubin))


class Kernel:
    def __init__(self, library: Any, name: str, device: torch.device) -> None:
        with _driver_on(device) as driver:
            function = _checked(driver.cuModuleGetFunction(library, name.encode()))
        steps = [_checked(driver.cuGetProcAddress(each, _API_VERSION, 0)) for each in _LAUNCH_STEPS]
        self._index, handles = device.index, map(int, (_context(device), function))
        self._launch = _C.CudaLauncher(*steps, *handles, GROUP_SIZE, device.index).launch

    def __call__(self, arguments: tuple[Argument, ...], groups: int) -> None:
        if status := self._launch(arguments, groups, internals.cuda_stream(self._index)):
            _checked((_binding("driver").CUresult(status),))


@functools.cache
def _binding(name: str) -> Any:
    return importlib.import_module(f"cuda.bindings.{name}")


@functools.cache
def _context(device: torch.device) -> Any:
    """The one that torch uses too."""
    driver = _binding("driver")
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))


@contextmanager
def _driver_on(device: torch.device) -> Iterator[Any]:
    """A thread of autograd may have no context yet, and any thread may be on another device."""
    driver = _binding("driver")
    _checked(driver.cuCtxPushCurrent(_context(device)))
    try:
        yield driver
    finally:
        driver.cuCtxPopCurrent()


def _checked(answer: tuple[Any, ...]) -> Any:
    """Every function of the binding returns a status, and then its result if it has one."""
    status, *results = answer
    if status != 0:
        is_full = status.name == "CUDA_ERROR_OUT_OF_MEMORY"
        raise (torch.OutOfMemoryError if is_full else RouteError)(status.name)
    return results[0] if results else None
