"""Matrix products, a tile at a time, on the device's own GEMM."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import HALF_TYPES, accumulation_dtype, factor_dtype, has_fast_gemm
from torch_tiled.backends.shared.products import Contraction, ProductNest, Scalar, declare_packing
from torch_tiled.tiling import Job, Tile, fits


def multiply(product: Contraction) -> Job:
    dtype, device = product.out.dtype, product.device
    wide, is_alike = accumulation_dtype(dtype), product.a.dtype == product.b.dtype
    # A half-precision GEMM sums in float32 itself, but rounds each partial result it returns. That
    # of CUDA also adds in float32.
    is_added_once = product.beta == 1 and device.type == "cuda"
    is_one_sum = product.alpha == 1 if product.addend is None else is_added_once
    suits = is_one_sum and is_alike and product.a.dtype == dtype != wide
    job = _multiply_in(dtype, dtype, product) if suits and has_fast_gemm(device, dtype) else None
    if job and fits(job):
        return job
    has_halves = is_alike and product.a.dtype in HALF_TYPES and wide == torch.float32
    factors = factor_dtype(device, product.a.dtype) if has_halves else wide
    return _multiply_in(factors, wide, product)


def add_product(
    left: Tensor, right: Tensor, total: Tensor, is_first: bool, alpha: Scalar = 1
) -> None:
    """Of 3-D tensors. The first product replaces what `total` held."""
    widening: Any = {} if left.dtype == total.dtype else {"out_dtype": total.dtype}
    if is_first:  # Not baddbmm with beta=0, which on MPS keeps NaN (pytorch#194442).
        torch.bmm(left, right, **widening, out=total)
        if alpha != 1:
            total.mul_(alpha)
    elif widening:
        torch.baddbmm(total, left, right, **widening, alpha=alpha, out=total)
    else:
        total.baddbmm_(left, right, alpha=alpha)


def _multiply_in(factors: torch.dtype, dtype: torch.dtype, product: Contraction) -> Job:
    nest = ProductNest(product, "portable", whole_inner=dtype != accumulation_dtype(dtype))
    declare_packing(nest, nest.inner, factors)
    flattens = not product.is_plain_bmm
    a = nest.read(product.a, factors, nest.of_a, contiguous=flattens)
    b = nest.read(product.b, factors, nest.of_b, contiguous=flattens)
    addend = None if product.addend is None else nest.read(product.addend, axes=nest.of_out)
    out = nest.fill(product.out, dtype, nest.of_out, is_also_input=product.is_in_place)
    out.contiguous = len(nest.batch) > 1

    def kernel(tile: Tile) -> None:
        count = math.prod([tile.length(axis) for axis in nest.batch])
        rows, columns = tile.length(nest.rows), tile.length(nest.columns)
        result = tile.write(out)
        total = result.view(count, rows, columns)
        is_started = addend is not None
        if addend is not None:
            result.copy_(tile.read(addend))
            if product.beta != 1:
                result.mul_(product.beta)
        for step in tile.steps():
            left = step.read(a).view(count, rows, -1)
            right = step.read(b).view(count, -1, columns)
            add_product(left, right, total, not is_started, product.alpha)
            is_started = True
        if not is_started:
            total.zero_()

    return nest.job(kernel, reduced=nest.inner, cost=_cost(dtype))


def _cost(dtype: torch.dtype) -> int:
    """In float32 multiply-adds. A double takes two, and a complex product is four real ones."""
    if dtype.is_complex:
        return dtype.itemsize // 2
    # No BLAS multiplies integers.
    return max(dtype.itemsize // 4, 1) if dtype.is_floating_point else 32
