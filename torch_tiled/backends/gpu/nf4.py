"""NF4 on the kernels of csrc/metal/nf4.metal."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_tiled.backends.gpu import metal
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import nf4 as portable
from torch_tiled.backends.shared.nf4 import Codec, Product, fused_job
from torch_tiled.backends.shared.nf4_layout import DTYPES, Packed, lay_out, levels_on
from torch_tiled.tiling import Job, run

_GROUP_THREADS = 128
_CODES_PER_THREAD, _ROWS_PER_THREAD = 8, 4  # As in the kernel `multiply`.
_MOST_FUSED_ROWS = 8
_FUSED_COST = 16


def _launch(name: str, dtype: torch.dtype, *arguments: metal.Argument, threads: int) -> None:
    groups = metal.groups_for(threads, _GROUP_THREADS)
    metal.kernel("nf4", name, SCALAR=dtype)(*arguments, groups=groups, group_size=_GROUP_THREADS)


def _encode_tile(values: Tensor, block_size: int, codes: Tensor, scales: Tensor) -> None:
    arguments = values, levels_on(values.device), codes, scales, len(values), block_size
    _launch("encode", values.dtype, *arguments, threads=len(scales) * metal.SIMD_WIDTH)


def _encode_scales_tile(scales: Tensor, offset: Tensor, codes: Tensor, groups: Tensor) -> None:
    arguments = scales, offset, levels_on(scales.device), codes, groups, len(scales)
    _launch("encode_scales", torch.float32, *arguments, threads=len(groups) * metal.SIMD_WIDTH)


def _weight_arguments(packed: Packed) -> tuple[metal.Argument, ...]:
    levels = levels_on(packed.codes.device)
    if packed.group_scales is None or packed.offset is None:
        scales = packed.scales, packed.codes, levels  # Metal wants every buffer bound, read or not.
    else:
        scales = packed.group_scales, packed.scales, packed.offset
    block_shift = packed.block_size.bit_length() - 1
    return packed.codes, *scales, levels, packed.first, block_shift, packed.is_nested


def _decode_tile(packed: Packed, out: Tensor) -> None:
    arguments = *_weight_arguments(packed), out, len(out)
    _launch("decode", out.dtype, *arguments, threads=len(packed.codes))


def _multiply_tile(weight: Packed, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
    added = x if bias is None else bias
    sizes, strides = (*out.shape, x.shape[1]), (*x.stride(), added.stride(0), *out.stride())
    arguments = *_weight_arguments(weight), x, added, out, bias is not None, sizes, strides
    across = metal.groups_for(out.shape[1] * metal.SIMD_WIDTH, _GROUP_THREADS)
    groups = across, metal.groups_for(len(x), _ROWS_PER_THREAD)
    kernel = metal.kernel("nf4", "multiply", SCALAR=x.dtype)
    kernel(*arguments, groups=groups, group_size=(_GROUP_THREADS, 1))


# The cost keeps a tile, and so its grid, under 2**32 elements.
_CODEC = Codec(
    route="metal",
    native=True,
    encode_tile=_encode_tile,
    encode_scales_tile=_encode_scales_tile,
    decode_tile=_decode_tile,
    cost=256,
)


def _encode_cases() -> Iterator[Arguments]:
    shapes = [(1501, 32, False), (4999, 4096, False), (8192 + 77, 32, True)]
    for dtype, (count, block_size, is_nested) in zip(DTYPES, shapes, strict=True):
        values = torch.randn(count + 1).to(dtype)[1:]
        values[64:128] = 0
        packed = lay_out(count, block_size, is_nested, lambda n, dtype: torch.ones(n, dtype=dtype))
        yield values, dtype, packed


def _random_weight(count: int, block_size: int, is_nested: bool, first: int) -> Packed:
    total = first + count
    packed = lay_out(total, block_size, is_nested, lambda n, dtype: torch.ones(n, dtype=dtype))
    run("self-check", portable.CODEC.encode(torch.randn(total), torch.float32, packed))
    return packed.window(first, count)


def _decode_cases() -> Iterator[Arguments]:
    shapes = [(1501, 32, False, 33), (1000, 32, True, 7744), (700, 256, False, 0)]
    for dtype, (count, block_size, is_nested, first) in zip(DTYPES, shapes, strict=True):
        weight = _random_weight(count, block_size, is_nested, first)
        yield weight, torch.zeros(count + 1, dtype=dtype)[1:]


def _multiply_cases() -> Iterator[Arguments]:
    shapes = [(5, 9, 328, False), (1, 7, 64, True), (2, 13, 40, True)]
    for dtype, (rows, features, inner, is_nested) in zip(DTYPES, shapes, strict=True):
        weight = _random_weight(features * inner, 32, is_nested, 8000)
        x, bias = torch.randn(inner, rows).to(dtype).T, torch.randn(features, 2).to(dtype)[:, 1]
        out = torch.zeros(rows, features, dtype=dtype)
        yield (Product(x, weight, None if rows == 1 else bias, out, False),)
    weight = _random_weight(21 * 33, 32, True, 8000)
    yield (Product(torch.randn(11, 21), weight, None, torch.zeros(11, 33), True),)


@native_route("nf4_encode", reference=portable.CODEC.encode, cases=_encode_cases, float64=False)
def encode(values: Tensor, dtype: torch.dtype, packed: Packed) -> Job:
    return _CODEC.encode(values, dtype, packed)


@native_route("nf4_decode", reference=portable.CODEC.decode, cases=_decode_cases, float64=False)
def decode(packed: Packed, out: Tensor) -> Job:
    return _CODEC.decode(packed, out)


@native_route("nf4_linear", reference=portable.CODEC.multiply, cases=_multiply_cases, float64=False)
def multiply(product: Product) -> Job:
    x = product.x
    is_fusable = not product.is_reversed and x.dim() == 2 and x.shape[1] % _CODES_PER_THREAD == 0
    if is_fusable and len(x) <= _MOST_FUSED_ROWS:
        return fused_job("metal, fused", product, _multiply_tile, cost=_FUSED_COST)
    return _CODEC.multiply(product)


def survey(values: Tensor, dtype: torch.dtype, block_size: int, sums: Tensor) -> None:
    """Left to the portable route."""
