"""Matrix products on our own kernel, where it beats torch's BLAS by a tenth or more."""

import sys

import torch

from torch_tiled.backends.dtypes import HALF_TYPES, has_fast_gemm
from torch_tiled.backends.shared.products import Contraction, ProductNest
from torch_tiled.common import native
from torch_tiled.tiling import UNLIMITED, Job, Tile, limits_for

# Below these, packing the operands costs more than the kernel gains.
_LEAST_SIDE, _LEAST_WORK = 48, 2**21
# Once every side is this long, the kernel gains less than a tenth over the casts and the BLAS.
_SIDE_THAT_HIDES_CASTS = 1024


def multiply(product: Contraction) -> Job | None:
    if not _is_faster_than_blas(product):
        return None
    nest = ProductNest(product, "cpu")
    a, b = nest.read(product.a, axes=nest.of_a), nest.read(product.b, axes=nest.of_b)
    addend = None if product.addend is None else nest.read(product.addend, axes=nest.of_out)
    out = nest.fill(product.out, axes=nest.of_out, is_also_input=product.is_in_place)
    workers = torch.get_num_threads()
    bytes_each = native.run("multiply_scratch_bytes_each", product.a.shape[-1])

    def kernel(tile: Tile) -> None:
        scratch = torch.empty(workers, bytes_each, dtype=torch.uint8, device="cpu")
        tensors = tile.tensors(a, b, addend, out)
        native.run("multiply", *tensors, product.alpha.real, product.beta.real, scratch)

    return nest.job(kernel, fixed_scratch_bytes=workers * bytes_each)


def is_for_blas_alone(dtype: torch.dtype) -> bool:
    """Whether any product of this dtype would be one call of torch's BLAS."""
    limits = limits_for(torch.device("cpu"))
    is_free = not limits.restricts_tensors and limits.max_inner == UNLIMITED
    is_float32_blas = dtype == torch.float32 and not _blas_leaves_avx512_unused()
    return is_free and (is_float32_blas or dtype == torch.float64)


def _is_faster_than_blas(product: Contraction) -> bool:
    dtype = product.out.dtype
    tensors = [each for each in (product.a, product.b, product.addend) if each is not None]
    if not product.is_plain_bmm or any(tensor.dtype != dtype for tensor in tensors):
        return False
    (_, rows, columns), inner = product.out.shape, product.a.shape[-1]
    if min(rows, columns) < _LEAST_SIDE or product.a.numel() * columns < _LEAST_WORK:
        return False
    # Apple's matrix units are reachable only through Accelerate.
    if sys.platform == "darwin" or native.simd_level() == "baseline":
        return False
    if dtype not in HALF_TYPES:
        return dtype == torch.float32 and _blas_leaves_avx512_unused()
    casts_matter = min(rows, inner, columns) < _SIDE_THAT_HIDES_CASTS
    is_ahead = casts_matter or _blas_leaves_avx512_unused()
    return is_ahead and not has_fast_gemm(product.device, dtype)


def _blas_leaves_avx512_unused() -> bool:
    """MKL does on AMD's processors, and then takes up to twice our time."""
    has_mkl = torch.backends.mkl.is_available()
    return has_mkl and native.simd_level() == "avx512" and native.run("is_amd")
