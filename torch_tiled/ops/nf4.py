"""Quantizes to NF4 and back, on the packed tensors. quant/nf4 puts them behind a Tensor."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.cpu import nf4 as cpu
from torch_tiled.backends.gpu import nf4 as gpu
from torch_tiled.backends.portable import nf4 as portable
from torch_tiled.backends.routes import Routes
from torch_tiled.backends.shared.nf4 import EXPONENTS
from torch_tiled.backends.shared.nf4_layout import ZERO_BYTE, Packed, divide_up, lay_out
from torch_tiled.ops.primitive import Operator, Primitive, Result
from torch_tiled.tiling import Axis, Nest, Tile, allocate, device_of, limits_for, run, staging

PACKED_SCHEMA = (
    "Tensor codes, Tensor scales, Tensor? group_scales, Tensor? offset, SymInt block_size,"
    " SymInt first"
)

_SUM_SCALES = Routes(
    portable=portable.CODEC.sum_scales, cpu=cpu.CODEC.sum_scales, gpu=gpu.sum_scales
)
_ENCODE = Routes(portable=portable.CODEC.encode, cpu=cpu.CODEC.encode, gpu=gpu.encode)
_DECODE = Routes(portable=portable.CODEC.decode, cpu=cpu.CODEC.decode, gpu=gpu.decode)

# The most scratch that the job on a gathered piece takes for each element, staging included.
_PIECE_SCRATCH_BYTES = 40
_GLANCE = 4096  # So many values tell most sources from the weight that they replace.
_SMALLEST_FLOAT, _EXPONENT_BIAS = Fraction(1, 2**149), 127  # Of float32.


class Quantized(NamedTuple):
    """A packed weight as a source of values."""

    packed: Packed
    length: int
    dtype: torch.dtype


Source = Tensor | Quantized


class ScaleSum(NamedTuple):
    """What a first pass over a source finds."""

    sum_of_scales: Fraction
    is_near_overflow: bool  # A scale is over half the largest value of the dtype.


def _copy_range(buffer: Tensor, source: Tensor, start: int) -> None:
    """`buffer.copy_(source.flatten()[start : start + len(buffer)])`, without flattening."""
    row = math.prod(source.shape[1:])
    while len(buffer):
        index, skip = divmod(start, row)
        rows = 0 if skip else len(buffer) // row
        count = rows * row or min(row - skip, len(buffer))
        if rows:
            part = source[index : index + rows]
            staging.copy(buffer[:count].view(part.shape), part, limits_for(buffer.device))
        else:
            _copy_range(buffer[:count], source[index], skip)
        buffer, start = buffer[count:], start + count


def _gather(op: str, source: Source, start: int, out: Tensor) -> None:
    if isinstance(source, Quantized):
        decode_into(op, source.packed.window(start, len(out)), out)
    else:
        _copy_range(out, source.view(-1) if source.is_contiguous() else source, start)


def _in_pieces(
    op: str, source: Source, unit: int, visit: Callable[[int, Tensor], None], *, is_first_pass: bool
) -> None:
    """Calls `visit(start, values)` for flat, contiguous pieces that start at multiples of `unit`.

    A contiguous tensor is its own one piece. Any other source is gathered on its own device.
    """
    if isinstance(source, Tensor) and source.is_contiguous():
        visit(0, source.view(-1))
        return
    count = source.length if isinstance(source, Quantized) else source.numel()
    axis = Axis("blocks", divide_up(count, unit))
    device = device_of(source.packed.codes if isinstance(source, Quantized) else source)
    nest = Nest(device, [axis], "gathered")
    piece = nest.temporary([axis, min(unit, count)], source.dtype)
    nest.temporary(piece.shape, torch.uint8, _PIECE_SCRATCH_BYTES)

    def kernel(tile: Tile) -> None:
        start = tile.start(axis) * unit
        values = tile.temporary(piece).view(-1)[: count - start]
        _gather(op, source, start, values)
        visit(start, values)

    cost = portable.CODEC.cost * unit  # A piece is coded or decoded, on the slowest route.
    run(op, nest.job(kernel, cost=cost, preparatory=is_first_pass))


def are_equal(op: str, weight: Quantized, dense: Tensor) -> bool:
    """Whether the weight's values are those of `dense`, cast to its dtype."""
    count = min(weight.length, _GLANCE)
    ours, theirs = (weight.packed.codes.new_empty(count, dtype=weight.dtype) for _ in range(2))
    _gather(op, weight, 0, ours)
    _gather(op, dense, 0, theirs)
    if not torch.equal(ours, theirs):
        return False
    verdicts = []

    def compare(start: int, values: Tensor) -> None:
        others = torch.empty_like(values)
        _gather(op, dense, start, others)
        verdicts.append(torch.equal(values, others))

    _in_pieces(op, weight, weight.packed.block_size, compare, is_first_pass=True)
    return all(verdicts)


def sum_scales(op: str, source: Source, dtype: torch.dtype, block_size: int) -> ScaleSum:
    """Raises ValueError unless every value is finite in `dtype`."""
    sums = torch.zeros(EXPONENTS, dtype=torch.int64, device="cpu")

    def add(start: int, values: Tensor) -> None:
        own = torch.zeros_like(sums)  # Apart, since a piece that fails is visited again.
        _SUM_SCALES.run(op, device_of(values), values, dtype, block_size, own)
        sums.add_(own)

    _in_pieces(op, source, block_size, add, is_first_pass=True)
    *finite, non_finite = sums.tolist()
    if non_finite:
        raise ValueError(
            f"{op}: the source holds NaN or infinity, or a value too large for {dtype}, which NF4 "
            "cannot store. Nothing was written. Find them with ~torch.isfinite(source)."
        )
    shifted = (total << max(exponent - 1, 0) for exponent, total in enumerate(finite) if total)
    top_exponent = math.floor(math.log2(torch.finfo(dtype).max)) + _EXPONENT_BIAS
    return ScaleSum(sum(shifted) * _SMALLEST_FLOAT, finite[top_exponent] > 0)


def encode_into(
    op: str,
    source: Source,
    dtype: torch.dtype,
    packed: Packed,
    mean_scale: Fraction,
    is_near_overflow: bool,
) -> None:
    """Quantizes finite values on the device of `packed`."""
    if (offset := packed.offset) is not None:  # Set last, as the plan may still be refused.
        packed = packed._replace(offset=torch.full_like(offset, float(mean_scale)))

    def encode(start: int, values: Tensor) -> None:
        window = packed.window(start, len(values))
        _ENCODE.run(op, device_of(packed.codes), values, dtype, window)

    unit = packed.group_elements if packed.is_nested else packed.block_size
    _in_pieces(op, source, unit, encode, is_first_pass=False)
    if packed.is_nested and is_near_overflow:
        run(op, portable.keep_scales_finite(packed, dtype))
    if offset is not None and packed.offset is not None:
        offset.copy_(packed.offset)


def uninterrupted(write: Callable[..., None], *arguments: Any) -> None:
    """Holds Ctrl-C back until a write is whole, which it does by starting the write again."""
    try:
        write(*arguments)
    except KeyboardInterrupt:
        uninterrupted(write, *arguments)
        raise


def decode_into(op: str, packed: Packed, out: Tensor) -> None:
    _DECODE.run(op, device_of(packed.codes), packed, out)


def decode_scales_into(op: str, packed: Packed, out: Tensor) -> None:
    if not out.is_meta:
        run(op, portable.fill_scales(packed, out))


def zeros(count: int, block_size: int, double_quant: bool, device: torch.device) -> Packed:
    def make(length: int, dtype: torch.dtype) -> Tensor:
        filling = 0 if dtype.is_floating_point else ZERO_BYTE
        return torch.full((length,), filling, dtype=dtype, device=device)

    return lay_out(count, block_size, double_quant, make)


class _Nf4Quantize(Primitive):
    schema = (
        "(str op, Tensor weight, ScalarType dtype, SymInt block_size, bool double_quant,"
        " Device device) -> (Tensor, Tensor, Tensor, Tensor)"
    )

    def forward(self, op: str, weight: Tensor, dtype: torch.dtype, *arguments: Any) -> Any:
        block_size, double_quant, device = arguments
        count = weight.numel()
        packed = lay_out(count, block_size, double_quant, lambda n, t: allocate(op, [n], t, device))
        total, is_near_overflow = sum_scales(op, weight, dtype, block_size)
        encode_into(op, weight, dtype, packed, total / max(len(packed.scales), 1), is_near_overflow)
        return _four_tensors(packed)

    def fake(self, op: str, weight: Tensor, dtype: torch.dtype, *arguments: Any) -> Any:
        return _four_tensors(zeros(weight.numel(), *arguments))


def _four_tensors(packed: Packed) -> tuple[Tensor, ...]:
    return tuple(packed.scales.new_empty(0) if each is None else each for each in packed[:4])


_quantize = Operator(_Nf4Quantize)


def quantize(
    op: str,
    weight: Tensor,
    dtype: torch.dtype,
    block_size: int,
    double_quant: bool,
    device: torch.device,
) -> Packed:
    """New packed tensors on `device`, for the weight cast to `dtype`."""
    codes, scales, *nested = _quantize(op, weight.detach(), dtype, block_size, double_quant, device)
    group_scales, offset = nested if double_quant else (None, None)
    return Packed(codes, scales, group_scales, offset, block_size)


class _Nf4Dequantize(Primitive):
    schema = f"(str op, {PACKED_SCHEMA}, SymInt[] shape, ScalarType dtype) -> Tensor"

    def result(self, op: str, *arguments: Any) -> Result:
        return Result(*arguments[-2:])

    def compute(self, op: str, *arguments: Any, out: Tensor) -> None:
        decode_into(op, Packed(*arguments[:-2]), out.view(-1))


dequantize = Operator(_Nf4Dequantize)
