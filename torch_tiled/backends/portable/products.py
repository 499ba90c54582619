"""Matrix products, a tile at a time, on the device's own GEMM."""

import math

import torch

from torch_tiled.backends.dtypes import accumulation_dtype, has_fast_gemm
from torch_tiled.backends.shared.products import Contraction, ProductNest
from torch_tiled.tiling import Job, Tile, fits


def multiply(product: Contraction) -> Job:
    dtype = product.out.dtype
    wide = accumulation_dtype(dtype)
    # A half-precision GEMM sums in float32 itself, but rounds each partial result it returns.
    is_one_sum = product.addend is None and product.alpha == 1
    is_uniform = product.a.dtype == product.b.dtype == dtype
    suits = wide != dtype and is_one_sum and is_uniform and has_fast_gemm(product.device, dtype)
    if suits and fits(job := _multiply_in(dtype, product, whole_inner=True)):
        return job
    return _multiply_in(wide, product, whole_inner=False)


def _multiply_in(dtype: torch.dtype, product: Contraction, *, whole_inner: bool) -> Job:
    nest = ProductNest(product, "portable", whole_inner=whole_inner)
    flattens = not product.is_plain_bmm
    a = nest.read(product.a, dtype, nest.of_a, contiguous=flattens)
    b = nest.read(product.b, dtype, nest.of_b, contiguous=flattens)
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
            if is_started:
                total.baddbmm_(left, right, alpha=product.alpha)
                continue
            # Not baddbmm with beta=0, which on MPS keeps NaN (pytorch#194442).
            torch.bmm(left, right, out=total)
            if product.alpha != 1:
                total.mul_(product.alpha)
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
