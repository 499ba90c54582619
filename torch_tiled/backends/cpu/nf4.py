"""NF4 on the kernels of csrc/cpu/nf4*.cpp."""

import functools
import sys

import torch
from torch import Tensor

from torch_tiled.backends.shared.nf4 import Codec, Product, fused_job
from torch_tiled.backends.shared.nf4_layout import Packed, levels_on
from torch_tiled.common import native
from torch_tiled.tiling import Axis, Job, Nest, Tile, fits, limits_for

_CPU = torch.device("cpu")
# Beyond these, dequantizing once for a GEMM is faster. Beside AVX2 there is no matrix unit.
_MOST_FUSED_ROWS, _MOST_FUSED_ROWS_ON_AVX2 = 16, 48
_FUSED_COST = 4
# nf4_product reads all of x for each few columns. Once x leaves the cache, a BLAS is as fast.
_MOST_INPUT_ELEMENTS = 2**21
_WIDEST_PANEL = 64


class _Codec(Codec):
    def sum_scales_tile(self, values: Tensor, block_size: int, sums: Tensor) -> None:
        native.run("nf4_sum_scales", values, block_size, sums)

    def encode_tile(self, values: Tensor, block_size: int, codes: Tensor, scales: Tensor) -> None:
        native.run("nf4_encode", values, levels_on(_CPU), block_size, codes, scales)

    def encode_scales(self, scales: Tensor, offset: Tensor, codes: Tensor, groups: Tensor) -> None:
        native.run("nf4_encode_scales", scales, offset, levels_on(_CPU), codes, groups)

    def decode_tile(self, packed: Packed, out: Tensor) -> None:
        native.run("nf4_decode", *packed, levels_on(_CPU), out)

    def decode_panel(self, packed: Packed, inner: int, column: int, out: Tensor) -> None:
        native.run("nf4_decode_panel", *packed, levels_on(_CPU), inner, column, out)


CODEC = _Codec("cpu")


def multiply(product: Product) -> Job:
    return _fused(product) or _in_registers(product) or CODEC.multiply(product)


@functools.lru_cache(512)
def _bytes_for(kernel: str, level: str, *sizes: int) -> int:
    """What a kernel says of its scratch, which depends on the SIMD level."""
    return native.run(kernel, *sizes)


def _fused(product: Product) -> Job | None:
    x, block_size, level = product.x, product.weight.block_size, native.simd_level()
    rows, inner, workers = len(x), x.shape[-1], torch.get_num_threads()
    most = _MOST_FUSED_ROWS_ON_AVX2 if level == "avx2" else _MOST_FUSED_ROWS
    if product.is_reversed or x.dim() != 2 or not 0 < rows <= most or inner % block_size:
        return None
    size = _bytes_for("nf4_linear_scratch_bytes", level, rows, inner, block_size, workers)

    def multiply_tile(weight: Packed, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
        scratch = torch.empty(size, dtype=torch.uint8, device=_CPU)
        native.run("nf4_linear", *weight, levels_on(_CPU), x, bias, out, scratch, workers)

    cost = _FUSED_COST * inner
    job = fused_job("cpu", product, multiply_tile, cost=cost, fixed_scratch_bytes=size)
    return job if fits(job) else None


def _in_registers(product: Product) -> Job | None:
    """The product of many rows in float32, with no dense weight between the codes and the sums."""
    x, weight, bias, out, is_reversed = product
    depth, width, level = x.shape[-1], out.shape[-1], native.simd_level()
    # Only a BLAS reaches matrix units: Apple's, and those that newer x86 has for bfloat16.
    if sys.platform == "darwin" or level == "baseline" or x.dtype == torch.bfloat16:
        return None
    workers, limits = torch.get_num_threads(), limits_for(_CPU)
    bytes_each = _bytes_for("nf4_product_scratch_bytes_each", level, depth)
    if x.dim() != 2 or x.numel() > _MOST_INPUT_ELEMENTS or 2 * workers * bytes_each > limits.budget:
        return None
    rows, columns = Axis("rows", len(x)), Axis("columns", width, granule=_WIDEST_PANEL)
    nest = Nest(_CPU, [columns, rows], "cpu", torch.float32)
    source = nest.read(x, axes=[rows, None], contiguous=True)
    result = nest.fill(out, axes=[rows, columns])
    added = None if bias is None else nest.read(bias, axes=[columns])
    nest.bound("a part of the weight", [columns], max(limits.max_elements // depth, 1))

    def kernel(tile: Tile) -> None:
        scratch = torch.empty(workers, bytes_each, dtype=torch.uint8, device=_CPU)
        tensors = *tile.tensors(source, added, result), scratch
        place = is_reversed, width, tile.start(columns)
        native.run("nf4_product", *weight, levels_on(_CPU), *place, *tensors)

    return nest.job(kernel, cost=depth, fixed_scratch_bytes=workers * bytes_each)
