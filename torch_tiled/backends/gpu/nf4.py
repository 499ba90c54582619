"""NF4 on the kernels of csrc/gpu/nf4.metal."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_tiled.backends.gpu import watchdog
from torch_tiled.backends.gpu.kernels import Family, byte_position, is_aligned, route_for
from torch_tiled.backends.gpu.launching import SIMD_WIDTH, Argument, groups_for, groups_for_simd
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import nf4 as portable
from torch_tiled.backends.shared.nf4 import EXPONENTS, Codec, Product, fused_job
from torch_tiled.backends.shared.nf4_layout import DTYPES, Packed, lay_out, levels_on
from torch_tiled.tiling import PASS, Job, run

_KERNELS = Family("nf4", SCALAR=DTYPES)
_EACH, _SUMMED_SPANS = 8, 4  # As in the kernels.
_MOST_FUSED_ROWS, _MOST_FUSED_INNER = 8, 2**30
# This cost and the codec's also keep a tile's threads under 2**32.
_FUSED_COST = 16  # Of a multiply-add, which has a code to look up and no matrix unit.


def _blocks(values: Tensor, block_size: int, *others: Tensor) -> tuple[tuple[int, ...], int]:
    """`Blocks` of the kernels, and how many spans they make."""
    sizes = len(values), block_size.bit_length() - 1, is_aligned(values, *others)
    return sizes, groups_for(len(values), max(block_size, _EACH * SIMD_WIDTH))


def _starts_on_a_run(packed: Packed, codes: int) -> bool:
    """Whether the codes can be read so many at a time, all from one block."""
    return packed.first % codes == 0 and byte_position(packed.codes) % (codes // 2) == 0


def _weight_arguments(packed: Packed) -> tuple[Argument, ...]:
    """WEIGHT_PARAMETERS of the kernels."""
    scales = (packed.group_scales, packed.scales) if packed.is_nested else (packed.scales, None)
    block_shift = packed.block_size.bit_length() - 1
    layout = packed.first, block_shift, packed.is_nested, _starts_on_a_run(packed, _EACH)
    return packed.codes, *scales, packed.offset, levels_on(packed.codes.device), layout


def _multiply_tile(weight: Packed, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
    (rows, features), inner = out.shape, x.shape[1]
    if rows == 1 and inner % (2 * _EACH) == 0 and _starts_on_a_run(weight, 2 * _EACH):
        name, simd_groups = "multiply_one_row", groups_for(features, 4)
    else:
        name, simd_groups = "multiply_rows", groups_for(rows, 4) * groups_for(features, 2)
    strides = *x.stride(), 0 if bias is None else bias.stride(0), *out.stride()
    sizes = rows, features, inner, bias is not None, is_aligned(x), *strides
    arguments = *_weight_arguments(weight), x, bias, out, sizes
    _KERNELS.launch(name, (x.dtype,), *arguments, groups=groups_for_simd(simd_groups))


class _Codec(Codec):
    cost = 3 * PASS  # A value is read for its block's scale and for its code, and written.
    to_host = staticmethod(watchdog.to_host)

    def sum_scales_tile(self, values: Tensor, block_size: int, sums: Tensor) -> None:
        sizes, spans = _blocks(values, block_size)
        groups = groups_for_simd(groups_for(spans, _SUMMED_SPANS))
        _KERNELS.launch("sum_scales", (values.dtype,), values, sums, sizes, groups=groups)

    def encode_tile(self, values: Tensor, block_size: int, codes: Tensor, scales: Tensor) -> None:
        sizes, spans = _blocks(values, block_size, codes)
        arguments = values, levels_on(values.device), codes, scales, sizes
        _KERNELS.launch("encode", (values.dtype,), *arguments, groups=groups_for_simd(spans))

    def encode_scales(self, scales: Tensor, offset: Tensor, codes: Tensor, groups: Tensor) -> None:
        arguments = scales, offset, levels_on(scales.device), codes, groups, len(scales)
        count = groups_for_simd(len(groups))
        _KERNELS.launch("encode_scales", (torch.float32,), *arguments, groups=count)

    def decode_tile(self, packed: Packed, out: Tensor) -> None:
        arguments = *_weight_arguments(packed), out, len(out), is_aligned(out)
        groups = groups_for(groups_for(len(out), _EACH))
        _KERNELS.launch("decode", (out.dtype,), *arguments, groups=groups)


def _scale_sum_cases() -> Iterator[Arguments]:
    for values, dtype, packed in _encode_cases():
        yield values, dtype, packed.block_size, torch.zeros(EXPONENTS, dtype=torch.int64)
    values = torch.full((600 * 32,), 1.9)  # Their sum needs over 32 bits.
    values[7], values[99] = torch.nan, torch.inf
    yield values, torch.float32, 32, torch.zeros(EXPONENTS, dtype=torch.int64)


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
    shapes = [(5, 9, 328, False), (1, 7, 1040, True), (2, 13, 40, True)]
    for dtype, (rows, features, inner, is_nested) in zip(DTYPES, shapes, strict=True):
        weight = _random_weight(features * inner, 32, is_nested, 8000)
        x, bias = torch.randn(inner, rows).to(dtype).T, torch.randn(features, 2).to(dtype)[:, 1]
        out = torch.zeros(rows, features, dtype=dtype)
        yield (Product(x, weight, None if rows == 1 else bias, out, False),)
    weight = _random_weight(21 * 33, 32, True, 8000)
    yield (Product(torch.randn(11, 21), weight, None, torch.zeros(11, 33), True),)


@native_route("nf4_sum_scales", portable.CODEC.sum_scales, _scale_sum_cases, float64=False)
def sum_scales(values: Tensor, dtype: torch.dtype, block_size: int, sums: Tensor) -> Job | None:
    codec = _Codec(route_for(values))
    return codec.sum_scales(values, dtype, block_size, sums) if dtype in DTYPES else None


@native_route("nf4_encode", portable.CODEC.encode, _encode_cases, float64=False)
def encode(values: Tensor, dtype: torch.dtype, packed: Packed) -> Job | None:
    codec = _Codec(route_for(packed.codes))
    return codec.encode(values, dtype, packed) if dtype in DTYPES else None


@native_route("nf4_decode", portable.CODEC.decode, _decode_cases, float64=False)
def decode(packed: Packed, out: Tensor) -> Job | None:
    return _Codec(route_for(packed.codes)).decode(packed, out) if out.dtype in DTYPES else None


@native_route("nf4_linear", portable.CODEC.multiply, _multiply_cases, float64=False)
def multiply(product: Product) -> Job | None:
    x, codec = product.x, _Codec(route_for(product.weight.codes))
    if x.dtype not in DTYPES:
        return None
    has_few_rows = not product.is_reversed and x.dim() == 2 and len(x) <= _MOST_FUSED_ROWS
    is_in_runs = x.shape[-1] % _EACH == 0 and _starts_on_a_run(product.weight, _EACH)
    if has_few_rows and is_in_runs and x.shape[1] <= _MOST_FUSED_INNER:
        return fused_job(codec.route, product, _multiply_tile, cost=_FUSED_COST * x.shape[1])
    return codec.multiply(product)
