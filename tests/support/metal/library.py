"""Plays `torch.mps.compile_shader`, binding and dispatching as torch/csrc/mps/Module.cpp does."""

import contextlib
import math
from dataclasses import dataclass

import pytest
import torch

from tests.support import simulated_mps
from tests.support.simulated_mps import failures

from .build import build_library
from .signatures import buffers_of
from .worker import KernelFault, Memory, Worker

_CASTS = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int32": torch.int32,
    "int16": torch.int16,
    "int8": torch.int8,
    "uint8": torch.uint8,
}
_MAX_SET_BYTES = 4096
_worker = Worker()
_observers = []


@dataclass
class Launch:
    name: str
    groups: int
    arguments: tuple
    atomics: int = 0


@contextlib.contextmanager
def launches(drop=lambda launch: 0):
    """Lists the block's launches. `drop(launch)` is how many of its groups the watchdog stops."""
    if not simulated_mps.is_loaded():
        pytest.skip("needs the stand-in for Metal")
    observer = [], drop
    _observers.append(observer)
    try:
        yield observer[0]
    finally:
        _observers.pop()


def compile_shader(source, *, device="mps"):
    """A library whose attributes are the kernels. They take tensors on `device`."""
    return Library(source, device)


class Library:
    def __init__(self, source, device):
        self._path, self._signatures = build_library(source)
        self._device = device

    def __dir__(self):
        return list(self._signatures)

    def __getattr__(self, name):
        if name not in self._signatures:
            raise RuntimeError(f"Failed to create function state object for: {name}")
        return Kernel(self._path, name, buffers_of(self._signatures[name]), self._device)


class Kernel:
    max_threads_per_threadgroup = 1024
    thread_execution_width = 32

    def __init__(self, path, name, buffers, device):
        self._path, self._name, self._buffers, self._device = path, name, buffers, device
        self._elements = _worker.elements(path, name)

    def __call__(self, *args, threads=None, group_size=None, arg_casts=None):
        if len(args) != len(self._buffers):
            raise KernelFault(f"{self._name} takes {len(self._buffers)} buffers, got {len(args)}")
        casts = arg_casts if isinstance(arg_casts, dict) else dict.fromkeys(range(31), arg_casts)
        tensors = [self._bind(index, arg, casts.get(index)) for index, arg in enumerate(args)]
        if threads is None:
            threads = next(arg.numel() for arg in args if isinstance(arg, torch.Tensor))
        grid = self._grid(threads, group_size)
        launch = Launch(self._name, math.prod(-(-n // m) for n, m in zip(*grid, strict=True)), args)
        dropped = sum(drop(launch) for _, drop in _observers)
        memories = [Memory(tensor) for tensor in tensors]
        launch.atomics = _worker.launch(self._path, self._name, *grid, memories, dropped)
        if dropped and self._device == "mps":
            failures.plant(failures.WATCHDOG, has_failed=True)
        for seen, _ in _observers:
            seen.append(launch)

    def _grid(self, threads, group_size):
        most = self.max_threads_per_threadgroup
        threads = _axes(threads)
        if group_size is None:
            group_size = (
                [min(threads[0], most)] if len(threads) == 1 else [most, 1, 1][: len(threads)]
            )
        group_size = _axes(group_size)
        if len(threads) != len(group_size) or not 0 < len(threads) < 4:
            raise RuntimeError("size and group_size must have same number of dimensions")
        if math.prod(group_size) > most:
            raise ValueError(f"Threadgroup size exceeds {most} limit")
        if not all(0 < count < 2**32 for count in threads + group_size):
            raise KernelFault(f"{self._name}: Metal cannot dispatch {threads} in {group_size}")
        return [*threads, 1, 1][:3], [*group_size, 1, 1][:3]

    def _bind(self, index, arg, cast):
        """Metal binds bytes without a look at their type. Here a mismatch is a fault."""
        parameter, (expected, size) = self._buffers[index], self._elements[index]
        where = f"{self._name}: {parameter.type} {parameter.name}"
        if isinstance(arg, torch.Tensor) and (arg.device.type == self._device):
            if parameter.is_constant:  # pytorch/pytorch#182839
                raise KernelFault(f"{where} got a tensor, which `constant` may misread")
            must_match = arg.is_floating_point() and "float" in expected
            tensor = arg
        else:
            tensor = _as_bytes(arg, cast)
            if not parameter.is_constant or tensor.nbytes > _MAX_SET_BYTES:
                raise KernelFault(f"{where}: host values must be `constant`, and 4 KiB at most")
            must_match = expected != ""
            if not must_match and tensor.nbytes != size:
                raise KernelFault(f"{where} has {size} bytes, but was bound to {tensor.nbytes}")
        given = str(tensor.dtype).removeprefix("torch.").removeprefix("u")
        if must_match and given != expected:
            raise KernelFault(f"{where} holds {expected}, but was bound to {given}")
        return tensor


def _axes(counts):
    return [counts] if isinstance(counts, int) else list(counts)


def _as_bytes(arg, cast):
    """An int becomes int64 and a float float32. A list or tuple follows its first element."""
    if isinstance(arg, torch.Tensor):
        if arg.dim() or arg.device.type != "cpu":
            raise RuntimeError("Passed CPU tensor to MPS op")
        return arg.float() if arg.dtype == torch.float64 else arg
    values = list(arg) if isinstance(arg, list | tuple) else [arg]
    if not values:
        raise RuntimeError("Empty list/tuple can not be an argument to metal kernel")
    if not isinstance(values[0], int | float):
        raise RuntimeError("Unsupported argument type")
    is_integer = isinstance(values[0], int)
    if is_integer and not all(isinstance(value, int) for value in values):
        raise RuntimeError("Unable to cast Python instance of type <class 'float'> to int64_t")
    tensor = torch.tensor(values, dtype=torch.int64 if is_integer else torch.float32, device="cpu")
    return tensor.to(_CASTS[cast]) if cast else tensor
