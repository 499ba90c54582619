"""The one adapter between tensors and the C++ kernels, which know nothing of torch."""

import ctypes
import functools
import os
import sys
from typing import Any

import torch

from torch_tiled import _C, internals
from torch_tiled.common import tape

_KNOWN_LEVELS = ("baseline", "avx2", "avx512", "neon")

# In the order of DType in csrc/tensor_view.h.
_DTYPES = (
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.bool,
)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}

MOST_DIMS = 8  # Of a kernel's tensor: kMaxDims in csrc/tensor_view.h.

_Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # A dtype's code, sizes and strides.

_HUGE_PAGE_BYTES = 2 << 20

_ACCELERATE = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
_blas_library = _ACCELERATE if sys.platform == "darwin" else None


def simd_levels() -> tuple[str, ...]:
    """The SIMD levels that this CPU can run, slowest first."""
    return tuple(_C.simd_levels())


@functools.cache
def simd_level() -> str:
    """The level that kernels run at: the fastest, unless TORCH_TILED_SIMD names another."""
    level = os.environ.get("TORCH_TILED_SIMD", "").strip().lower() or simd_levels()[-1]
    if level not in simd_levels():
        problem = "this CPU cannot run" if level in _KNOWN_LEVELS else "there is no SIMD level"
        cure = f"Use one of {', '.join(simd_levels())}."
        raise ValueError(f"TORCH_TILED_SIMD: {problem} {level!r}. {cure}")
    return level


def run(kernel: str, *arguments: torch.Tensor | float | None) -> Any:
    """Calls a kernel of csrc/cpu on torch's threads, without the GIL, and returns its result.

    Kernels write straight to memory: autograd and version counters are the caller's business.
    """
    _share_threads()
    _share_blas()
    layouts = [_layout_of(kernel, x) if isinstance(x, torch.Tensor) else None for x in arguments]
    # A kernel with no tensor only answers a question, such as a size, and needs no replay.
    return (_taped_launch if any(layouts) else _launch)(kernel, simd_level(), layouts, *arguments)


def _launch(kernel: str, level: str, layouts: list[_Layout | None], *arguments: Any) -> Any:
    """The part of `run` that a replay repeats, since only the addresses change."""
    pairs = zip(arguments, layouts, strict=True)
    described = [x if layout is None else (x.data_ptr(), *layout) for x, layout in pairs]
    return _C.run_kernel(kernel, level, described)


_taped_launch = tape.step(_launch, takes_addresses=True)


def advise_huge_pages(tensor: torch.Tensor) -> None:
    """Asks Linux to back a fresh CPU tensor with huge pages, which spares most page faults."""
    if tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE_BYTES:
        storage = tensor.untyped_storage()
        _C.advise_huge_pages(storage.data_ptr(), storage.nbytes())


def _layout_of(kernel: str, tensor: torch.Tensor) -> _Layout:
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise ValueError(
            f"{kernel}: a CPU kernel takes dense CPU tensors, "
            f"but got a {tensor.layout} tensor on {tensor.device}"
        )
    if (code := _DTYPE_CODES.get(tensor.dtype)) is None:
        raise TypeError(f"{kernel}: no CPU kernel takes {tensor.dtype}")
    has_no_memory = not (tensor.data_ptr() and tensor.untyped_storage().nbytes())
    if tensor.is_neg() or (has_no_memory and tensor.numel()):
        raise ValueError(
            f"{kernel}: got a tensor whose values are not in its memory, such as a lazily negated "
            "view, a wrapper subclass or one whose storage was freed. Pass a plain copy of it."
        )
    return code, tuple(tensor.shape), tensor.stride()


@functools.cache
def _share_threads() -> None:
    """Lends the kernels torch's thread pool, and MKL's square root if torch has it."""
    # A lookup in torch's extension module also searches what it links, libtorch_cpu included.
    library = ctypes.CDLL(internals.TORCH_LIBRARY)
    functions = library.torch_parallel_for, library.torch_get_num_threads
    _C.use_threads(*map(_address, functions))
    _C.use_roots(_address(library.vmdSqrt) if hasattr(library, "vmdSqrt") else 0)


@functools.cache
def _share_blas() -> None:
    _C.use_blas(_address(ctypes.CDLL(_blas_library).cblas_sgemm) if _blas_library else 0)


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value
