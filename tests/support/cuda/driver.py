"""The functions of the driver that our launcher calls, with the driver's rules for contexts."""

import contextlib
import ctypes
import functools
import re
import threading
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

from tests.support.gpu import forget_kernels
from torch_tiled import internals
from torch_tiled.backends.gpu import cuda, kernels

from ..toolchain import cached, clang, run

CAPABILITY = (9, 0)
OUT_OF_MEMORY, INVALID_IMAGE, INVALID_CONTEXT, NOT_FOUND, OUT_OF_RESOURCES = 2, 200, 201, 500, 701

_HERE = Path(__file__).parent
_SCHEDULER = [_HERE.parent / "metal" / name for name in ("scheduler.cpp", "include/scheduler.h")]
_SHARED = ("-std=c++17", "-shared", "-fPIC")
CONTEXT = 0xC0DE
_SIGNATURES = {
    "cuGetProcAddress": (c_char_p, POINTER(c_void_p), c_int, c_uint64, POINTER(c_int)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxPushCurrent": (c_void_p,),
    "cuCtxPopCurrent": (POINTER(c_void_p),),
    "cuModuleLoadData": (POINTER(c_void_p), c_void_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
}
_PTX = {
    r'asm\("cvt\.rn\.f16\.f32.*?\);': "bits = stand_in::to_half(x);",
    r'asm\("cvt\.f32\.f16.*?\);': "x = stand_in::from_half(bits);",
}
_drivers = []


class Launch(NamedTuple):
    name: str
    grid: tuple
    block: tuple
    stream: int


class Driver:
    def __init__(self):
        self.launches = []
        self.failures = {}  # The status that a function returns in place of doing its work.
        self.stream = 0
        self.sources = {}  # By cubin.
        self._handles = [None]
        self._thread = threading.local()

    @property
    def contexts(self):
        """The calling thread's stack."""
        return vars(self._thread).setdefault("contexts", [])

    def call(self, name, *arguments):
        if name.startswith(("cuModule", "cuLaunch")) and self.contexts[-1:] != [CONTEXT]:
            return INVALID_CONTEXT
        return self.failures.get(name) or getattr(self, name)(*arguments) or 0

    def cuGetProcAddress(self, name, address, version, flags, status):
        address[0], status[0] = _load_libcuda()[1](name), 0

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXT + device

    def cuCtxGetCurrent(self, context):
        context[0] = self.contexts[-1] if self.contexts else 0

    def cuCtxSetCurrent(self, context):
        self.contexts[-1:] = [context] if context else []

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop()

    def cuModuleLoadData(self, module, image):
        cubin, source = next(reversed(self.sources.items()))
        if ctypes.string_at(image, len(cubin)) != cubin:
            return INVALID_IMAGE
        module[0] = self._handle((cubin, source))

    def cuModuleGetFunction(self, function, module, name):
        cubin, source = self._handles[module]
        if b".text." + name + b"\0" not in cubin:
            return NOT_FOUND
        function[0] = self._handle((name.decode(), source))

    def cuLaunchKernel(self, function, *others):
        *shape, shared_bytes, stream, arguments, extra = others
        assert not shared_bytes and not extra
        name, source = self._handles[function]
        self.launches.append(Launch(name, tuple(shape[:3]), tuple(shape[3:]), stream or 0))
        getattr(_on_the_host(source), f"launch_{name}")(c_void_p(arguments), *shape[::3])

    def _handle(self, thing):
        self._handles.append(thing)
        return len(self._handles) - 1


@contextlib.contextmanager
def standing_in():
    """Sends the kernels of the simulated device through CUDA's launcher, and yields the driver."""
    _load_libcuda()
    driver, compile_cubin = Driver(), cuda.compile_cubin

    def recording(source, capability):
        cubin = compile_cubin(source, capability)
        driver.sources.pop(cubin, None)
        driver.sources[cubin] = source
        return cubin

    replacements = [
        patch.dict(kernels.PLATFORMS, mps=cuda),
        patch.object(cuda, "compile_cubin", recording),
        patch.object(torch.cuda, "get_device_capability", lambda device: CAPABILITY),
        patch.object(internals, "cuda_stream", lambda index: driver.stream),
    ]
    with contextlib.ExitStack() as restore:
        for replacement in replacements:
            restore.enter_context(replacement)
        forget_kernels()
        restore.callback(forget_kernels)
        _drivers.append(driver)
        restore.callback(_drivers.pop)
        yield driver


@functools.cache
def _load_libcuda():
    """Returns what must stay alive. The binding takes a library of this name that is loaded."""

    def build(folder):
        run(
            clang(), *_SHARED, "-O2", *sources, "-Wl,-soname,libcuda.so.1", "-o", folder / "cuda.so"
        )

    def forward(name):
        def function(*arguments):
            return _drivers[-1].call(name, *arguments)

        return ctypes.CFUNCTYPE(c_int, *_SIGNATURES[name])(function)

    sources = [_HERE / "libcuda.cpp", _SCHEDULER[0]]
    library = ctypes.CDLL(
        cached("cuda", [*sources, *_SCHEDULER], build) / "cuda.so", ctypes.RTLD_GLOBAL
    )
    functions = {name.encode(): forward(name) for name in _SIGNATURES}
    find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
        lambda name: ctypes.cast(functions.get(name), c_void_p).value
    )
    c_void_p.in_dll(library, "find_function").value = ctypes.cast(find, c_void_p).value
    return functions, find


@functools.cache
def _on_the_host(source):
    def build(folder):
        text = source
        for pattern, replacement in _PTX.items():
            text = re.sub(pattern, replacement, text)
        names = re.findall(r"^(?:\w+_)?KERNEL\((\w+),", text, re.MULTILINE)
        flags = ["-w", "-mf16c", "-ffp-contract=off", "-Wl,-Bsymbolic", "-include", header]
        program = "\n".join([text, *map(_launcher, names)])
        run(clang(), *_SHARED, *flags, "-o", folder / "kernels.so", "-x", "c++", "-", stdin=program)

    header = _HERE / "builtins.h"
    folder = cached("cuda-kernels", [source, header, Path(__file__), *_SCHEDULER], build)
    return ctypes.PyDLL(folder / "kernels.so")  # It keeps the GIL: there is one set of fibers.


def _launcher(name):
    return f"""
extern "C" void launch_{name}(void* const* arguments, unsigned groups, unsigned size) {{
  const unsigned threads[] = {{groups * size, 1, 1}}, group[] = {{size, 1, 1}};
  const auto entry = [](void* const* own, const stand_in::Position&) {{
    stand_in::call({name}, own);
  }};
  stand_in::dispatch(entry, arguments, threads, group, 0);
}}"""
