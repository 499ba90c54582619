"""Matrix products on our own kernel, where it beats torch's BLAS by a tenth or more."""

import math
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import HALF_TYPES, has_fast_gemm
from torch_tiled.backends.shared.products import Contraction, ProductNest
from torch_tiled.common import native
from torch_tiled.tiling import Job, Tile

# Below these, packing the operands costs more than the kernel gains.
_LEAST_SIDE, _LEAST_WORK = 48, 2**21
# Once every side is this long, the kernel gains less than a tenth over the casts and the BLAS.
_SIDE_THAT_HIDES_CASTS = 1024
_SHORT_INNER = 64  # Up to this length, MKL is slow on AMD's processors even with AVX2.


def multiply(product: Contraction) -> Job | None:
    if not _is_faster_than_blas(product):
        return None
    nest = ProductNest(product, "cpu")
    a, b = nest.read(product.a, axes=nest.of_a), nest.read(product.b, axes=nest.of_b)
    addend = None if product.addend is None else nest.read(product.addend, axes=nest.of_out)
    out = nest.fill(product.out, axes=nest.of_out, is_also_input=product.is_in_place)

    def kernel(tile: Tile) -> None:
        _launch(*tile.tensors(a, b, addend, out), product.alpha.real, product.beta.real)

    return nest.job(kernel, fixed_scratch_bytes=math.prod(_scratch_shape(product.a)))


def multiply_block(a: Tensor, b: Tensor, out: Tensor, *, accumulates: bool) -> bool:
    """Makes a small product of 3-D tensors with no plan. False if its dtype needs one."""
    if out.dtype not in (torch.float32, torch.float64):
        return False
    addend = out if accumulates else None
    if _is_faster_than_blas(Contraction(a, b, addend, out, 1, 1)):
        _launch(a, b, addend, out, 1.0, 1.0)
    elif len(out) == 1:
        out[0].addmm_(a[0], b[0], beta=int(accumulates))
    else:
        out.baddbmm_(a, b, beta=int(accumulates))
    return True


def _scratch_shape(a: Tensor) -> tuple[int, int]:
    return torch.get_num_threads(), native.run("multiply_scratch_bytes_each", a.shape[-1])


def _launch(a: Tensor, *others: Any) -> None:
    scratch = torch.empty(_scratch_shape(a), dtype=torch.uint8, device="cpu")
    native.run("multiply", a, *others, scratch)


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
        is_short = inner <= _SHORT_INNER and _has_mkl_on_amd()
        return dtype == torch.float32 and (is_short or _blas_leaves_avx512_unused())
    casts_matter = min(rows, inner, columns) < _SIDE_THAT_HIDES_CASTS
    is_ahead = casts_matter or _blas_leaves_avx512_unused()
    return is_ahead and not has_fast_gemm(product.device, dtype)


def _blas_leaves_avx512_unused() -> bool:
    """MKL does on AMD's processors, and then takes up to twice our time."""
    return native.simd_level() == "avx512" and _has_mkl_on_amd()


@cache
def _has_mkl_on_amd() -> bool:
    return torch.backends.mkl.is_available() and native.run("is_amd")
