"""Sends every call of the kernels and the planner to driver.cpp, in another process.

The production Python runs unchanged, so a new kernel needs nothing here. Each call takes along just
the bytes that its tensors span, and brings them back.
"""

import contextlib
import ctypes
import os
import struct
import subprocess
import tempfile
from unittest import mock

import torch

from torch_tiled import _C
from torch_tiled.common import native

_KERNEL, _CHOOSE_TILING, _SCRATCH_BYTES, _WALK = range(4)  # Request in driver.cpp.
_NOTHING, _TENSOR, _INTEGER, _REAL = range(4)  # Value::Kind in csrc/cpu/core/runtime.h.


class DriverError(RuntimeError):
    """The driver died. The message holds what it printed."""


def _encode(value):
    """Lists and bytes go with their length, and tuples without."""
    if isinstance(value, tuple):
        return b"".join(map(_encode, value))
    if isinstance(value, list):
        return _encode((len(value), *value))
    if isinstance(value, bytes):
        return _encode(len(value)) + value
    return struct.pack("d" if isinstance(value, float) else "q", value)


def _bytes_spanned(tensor):
    address, dtype, sizes, strides = tensor
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return range(address, address + (last + 1) * native._DTYPES[dtype].itemsize)


def _regions(arguments):
    """The memory of the tensors. Those that overlap share a region."""
    tensors = [each for each in arguments if isinstance(each, tuple) and 0 not in each[2]]
    regions = []
    for span in sorted(map(_bytes_spanned, tensors), key=lambda span: span.start):
        if regions and span.start < regions[-1].stop:
            regions[-1] = range(regions[-1].start, max(regions[-1].stop, span.stop))
        else:
            regions.append(span)
    return regions


def _value(argument, regions):
    if argument is None:
        return _TENSOR, -1
    if not isinstance(argument, tuple):
        return _REAL if isinstance(argument, float) else _INTEGER, argument
    address, dtype, sizes, strides = argument
    places = [(n, address - each.start) for n, each in enumerate(regions) if address in each]
    return _TENSOR, len(sizes), dtype, *(places or [(-1, 0)])[0], *sizes, *strides


def _footprints(footprints):
    return [(list(axes), *others) for axes, *others in footprints]


class Driver:
    def __init__(self, process, log, level):
        self._process, self._log, self._level = process, log, level
        self.uses_blas = False
        self.kernels_run, self.kernels_threaded = set(), set()

    def run_kernel(self, name, _, arguments):
        regions = _regions(arguments)
        before = [ctypes.string_at(region.start, len(region)) for region in regions]
        settings = name.encode(), self._level.encode(), torch.get_num_threads(), self.uses_blas
        values = [_value(argument, regions) for argument in arguments]
        (kind, bits, used_threads), after = self._ask(_KERNEL, settings, before, values)
        for region, old, new in zip(regions, before, after, strict=True):
            if new != old:
                ctypes.memmove(region.start, new, len(new))
        self.kernels_run.add(name)
        if used_threads:
            self.kernels_threaded.add(name)
        return {_NOTHING: None, _INTEGER: bits, _REAL: struct.unpack("d", _encode(bits))[0]}[kind]

    def choose_tiling(self, axes, footprints, budget):
        numbers, _ = self._ask(_CHOOSE_TILING, list(axes), _footprints(footprints), budget)
        return (numbers[:-1], numbers[-1]) if numbers else None

    def scratch_bytes(self, lengths, footprints):
        return self._ask(_SCRATCH_BYTES, list(lengths), _footprints(footprints))[0][0]

    def walk(self, box, lengths):
        (count, *numbers), _ = self._ask(_WALK, list(box), list(lengths))
        spans = zip(numbers[::2], numbers[1::2], strict=True)
        return iter([[next(spans) for _ in box] for _ in range(count)])

    def _ask(self, *request):
        with contextlib.suppress(BrokenPipeError):  # The reading reports it.
            self._process.stdin.write(_encode(request))
            self._process.stdin.flush()
        error = self._read(self._read_number()).decode()
        numbers = [self._read_number() for _ in range(self._read_number())]
        buffers = [self._read(self._read_number()) for _ in range(self._read_number())]
        if error:
            raise ValueError(error)
        return numbers, buffers

    def _read_number(self):
        return struct.unpack("q", self._read(8))[0]

    def _read(self, count):
        data = self._process.stdout.read(count)
        if len(data) < count:
            raise self.failure()
        return data

    def failure(self):
        status = self._process.wait()
        self._log.seek(0)
        return DriverError(f"exit {status}\n{self._log.read()}")


@contextlib.contextmanager
def running_in(build):
    """For the block, the driver of `build` stands in for the native module. Yields a `Driver`."""
    environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(build.command, stderr=log, env=environment, **pipes) as process,
    ):
        driver = Driver(process, log, build.level)
        with (
            mock.patch.object(native, "simd_level", lambda: build.level),
            mock.patch.multiple(
                _C,
                run_kernel=driver.run_kernel,
                choose_tiling=driver.choose_tiling,
                scratch_bytes=driver.scratch_bytes,
                TileWalk=driver.walk,
            ),
        ):
            yield driver
        process.stdin.close()
        if process.wait():  # Leaks are reported at exit.
            raise driver.failure()
