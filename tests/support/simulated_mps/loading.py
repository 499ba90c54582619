"""Gives torch an `mps` device on a machine without a GPU."""

import importlib.resources
import re

import torch

from . import mac_kernels, rules, watching
from .errors import Float64Violation, MissingKernel, Violation
from .state import library, state

GIB = 2**30
# A Mac with 24 GB. Torch allows 1.7 times the recommended working set.
REAL_LIMITS = {
    "max_elements": 2**31 - 1,
    "max_inner": 0,
    "max_buffer_bytes": int(13.3 * GIB),
    "max_total_bytes": int(1.7 * 17.8 * GIB),
}

# One kernel on a Mac, where a CPU build would decompose them or not know the device.
WHOLE_OPS = {"copy_", "linear", "convolution", "_convolution", "convolution_backward"}
COMPOSITES = {"scaled_dot_product_attention": mac_kernels.route_attention}
WRITTEN_ELSEWHERE = {"empty.memory_format", "empty_strided", "native_dropout"}
LAYOUT_OPS = re.compile(
    r"(as_strided|view|view_as_real|view_as_complex|_reshape_alias|unfold|resize_|set_|is_set_to)"
    r"(\..*)?"
)

_libraries = []  # a Library that is collected takes its kernels with it


def is_loaded():
    return bool(_libraries)


def load():
    """Install the device, unless there is a real GPU. Returns whether the simulation is in use.

    Call it before importing torch_tiled, and before any MPS query or backward pass.
    """
    if is_loaded() or torch.backends.mps.is_built() or torch.cuda.is_available():
        return is_loaded()
    for name, value in REAL_LIMITS.items():
        setattr(state(), name, value)
    _define_callbacks()
    library().install()
    _register_kernels()
    torch._C._has_mps = True
    torch._C._mps_get_name = lambda: "Simulated MPS device"
    torch.backends.mps.is_available.cache_clear()
    if not torch.backends.mps.is_available():
        raise RuntimeError("simulated_mps.load() must come before torch is first asked about MPS")
    if hasattr(torch.backends.mps, "_init"):  # Before 2.13, group norm is written in Python.
        torch.backends.mps._init()
    return True


def _ops_with_a_mac_kernel():
    """Read from torch's own table of kernels, which every wheel ships."""
    table = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = table.read_text(encoding="utf-8").split("\n- func: ")[1:]
    bodies = {entry.partition("(")[0]: entry for entry in entries}
    direct = {op for op, body in bodies.items() if re.search(r"\n {4}(\w+, *)*MPS[,:]", body)}
    for op, body in bodies.items():
        delegate = re.search(r"\n  structured_delegate: (\S+)", body)
        if op in direct or (delegate and delegate[1] in direct):
            yield op


def _register_kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    ops = {op for op in _ops_with_a_mac_kernel() if has_kernel(f"aten::{op}", "CPU")}
    for op in (ops | WHOLE_OPS | set(mac_kernels.HOST_KERNELS)) - WRITTEN_ELSEWHERE:
        add = library().add_view if LAYOUT_OPS.fullmatch(op) else library().add_kernel
        add(op.encode())

    aten = torch.library.Library("aten", "IMPL")
    _libraries.append(aten)
    aten.impl("native_dropout", _hidden_from_dynamo(mac_kernels.native_dropout), "MPS")
    for op in COMPOSITES:
        library().add_composite(op.encode())


def _define_callbacks():
    """device.cpp reaches Python through these ops, and so needs no Python headers."""
    callbacks = {
        "check_call(str op, str overload, Any[] arguments) -> ()": _check_call,
        "check_result(str op, int elements) -> ()": rules.check_result,
        "refuse_allocation(int size) -> ()": _refuse_allocation,
        "refuse_float64() -> ()": _refuse_float64,
        "refuse_op(str op) -> ()": _refuse_op,
    }
    for op, kernel in (mac_kernels.HOST_KERNELS | COMPOSITES).items():
        callbacks[str(torch._C._get_schema(f"aten::{op}", "")).removeprefix("aten::")] = kernel
    ours = torch.library.Library("simulated_mps", "DEF")
    _libraries.append(ours)
    ours.define("host_view(Tensor tensor) -> Tensor")
    ours.impl("host_view", torch.library.fallthrough_kernel, "Autograd")
    for schema, callback in callbacks.items():
        ours.impl(ours.define(schema), _hidden_from_dynamo(callback), "CPU")


def _hidden_from_dynamo(function):
    """Like torch.compiler.disable, without importing the compiler."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _check_call(op, overload, arguments):
    with torch._C.DisableTorchFunction():
        rules.check_call(op, overload, arguments)
        watching.record(op, arguments)


def _format_size(size):
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size} bytes"


def _refuse_allocation(size):
    if size >= state().max_buffer_bytes:
        raise Violation(f"Invalid buffer size: {_format_size(size)}")
    raise Violation(
        f"MPS backend out of memory (MPS allocated: {_format_size(state().live_bytes)}, "
        f"other allocations: 0 bytes, max allowed: {_format_size(state().max_total_bytes)}). "
        f"Tried to allocate {_format_size(size)} on private pool."
    )


def _refuse_float64():
    raise Float64Violation(
        "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support "
        "float64. Please use float32 instead."
    )


def _refuse_op(op):
    raise MissingKernel(f"The operator '{op}' is not currently implemented for the MPS device.")
