"""To and from NF4 in plain torch ops: the definition that the other backends match."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torch_tiled.backends.shared.nf4 import Codec, PackedInput
from torch_tiled.backends.shared.nf4_layout import GROUP_SIZE, LEVELS, Packed, divide_up, levels_on
from torch_tiled.tiling import Axis, Job, Nest, device_of

# Normal, unlike bitsandbytes' 1e-38, which a GPU would flush to zero and then divide by.
_SMALLEST_DIVISOR = 2.0**-126
_SIGNIFICAND_BITS = 23


def _in_rows(values: Tensor, length: int) -> Tensor:
    """A float32 copy in rows of `length`, the last one padded with zeros."""
    rows = values.new_zeros(divide_up(len(values), length), length, dtype=torch.float32)
    rows.view(-1)[: len(values)].copy_(values)
    return rows


def _largest_magnitudes(rows: Tensor) -> Tensor:
    """Compared as integers, so that NaN wins on every device."""
    return (rows.view(torch.int32) & 0x7FFFFFFF).amax(1).view(torch.float32)


def _nearest(values: Tensor, levels: Tensor) -> Tensor:
    midpoints = (levels[:-1] + levels[1:]) / 2
    return torch.bucketize(values, midpoints, out_int32=True)


def encode_scales(scales: Tensor, offset: Tensor, codes: Tensor, group_scales: Tensor) -> None:
    groups = _in_rows(scales - offset, GROUP_SIZE)
    group_scales.copy_(_largest_magnitudes(groups))
    groups.mul_(group_scales.clamp(min=_SMALLEST_DIVISOR).reciprocal()[:, None])
    codes.copy_(_nearest(groups, levels_on(scales.device)[len(LEVELS) :]).view(-1)[: len(codes)])


def decoded_scales(codes: Tensor, group_scales: Tensor, offset: Tensor, skip: int = 0) -> Tensor:
    """The inverse of `encode_scales`, for codes that start `skip` blocks into their group."""
    blocks = torch.arange(skip, skip + len(codes), dtype=torch.int32, device=codes.device)
    factors = group_scales.index_select(0, blocks.div_(GROUP_SIZE, rounding_mode="trunc"))
    levels = levels_on(codes.device)[len(LEVELS) :].index_select(0, codes.int())
    return levels.mul_(factors).add_(offset)


def finite_scale_codes(
    codes: Tensor, group_scales: Tensor, offset: Tensor, skip: int, dtype: torch.dtype
) -> Tensor:
    """The codes, each a level lower where the nearest level is too large for `dtype`."""
    overflows = decoded_scales(codes, group_scales, offset, skip).to(dtype).isinf()
    return codes - overflows.to(torch.uint8)


def _blocks_into_group(packed: Packed) -> int:
    return packed.first // packed.block_size % GROUP_SIZE


def _block_scales(packed: Packed) -> Tensor:
    """The float32 scale of each block."""
    if packed.group_scales is None or packed.offset is None:
        return packed.scales
    skip = _blocks_into_group(packed)
    return decoded_scales(packed.scales, packed.group_scales, packed.offset, skip)


@functools.cache
def _level_pairs(device: torch.device) -> Tensor:
    pairs = [(high, low) for high in LEVELS for low in LEVELS]
    return torch.tensor(pairs, dtype=torch.float32, device=device)


class _Codec(Codec):
    float_copies, cost = 3, 1000
    encode_scales = staticmethod(encode_scales)

    def sum_scales_tile(self, values: Tensor, block_size: int, sums: Tensor) -> None:
        bits = _largest_magnitudes(_in_rows(values, block_size)).cpu().view(torch.int32).long()
        exponents = bits >> _SIGNIFICAND_BITS
        sums.index_add_(0, exponents, bits - ((exponents - 1).clamp_(min=0) << _SIGNIFICAND_BITS))

    def encode_tile(self, values: Tensor, block_size: int, codes: Tensor, scales: Tensor) -> None:
        blocks, whole = _in_rows(values, block_size), len(values) // block_size
        divisors = scales.copy_(_largest_magnitudes(blocks)).clamp(min=_SMALLEST_DIVISOR)[:, None]
        blocks[:whole].mul_(divisors[:whole].reciprocal())
        if whole < len(blocks):  # bitsandbytes divides a short last block.
            blocks[whole:].div_(divisors[whole:])
        levels = levels_on(values.device)[: len(LEVELS)]
        pairs = _nearest(blocks, levels).view(-1, 2)[: len(codes)]
        codes.copy_(torch.add(pairs[:, 1], pairs[:, 0], alpha=16))

    def decode_tile(self, packed: Packed, out: Tensor) -> None:
        scales, skip = _block_scales(packed), packed.first % packed.block_size
        blocks = scales.new_empty(len(scales), packed.block_size)
        pairs = _level_pairs(out.device).index_select(0, packed.codes.int())
        blocks.view(-1, 2)[skip // 2 : skip // 2 + len(pairs)].copy_(pairs)
        out.copy_(blocks.mul_(scales[:, None]).view(-1)[skip : skip + len(out)])


CODEC = _Codec("portable")


def keep_scales_finite(packed: Packed, dtype: torch.dtype) -> Job:
    """Lowers each quantized scale that was rounded up past the largest value of `dtype`."""

    def lowered(part: Packed) -> Tensor:
        assert part.group_scales is not None and part.offset is not None
        skip = _blocks_into_group(part)
        return finite_scale_codes(part.scales, part.group_scales, part.offset, skip, dtype)

    return fill_scales(packed, packed.scales, lowered)


def fill_scales(packed: Packed, out: Tensor, of: Callable[[Packed], Tensor] = _block_scales) -> Job:
    """Fills `out` with a number for each block: by default, its float32 scale."""
    nest = Nest(device_of(out), [axis := Axis("blocks", len(out))])
    weight, result = PackedInput(nest, packed, axis, packed.block_size), nest.fill(out)
    nest.temporary([axis], torch.float32, 3)
    return nest.job(lambda tile: tile.write(result).copy_(of(weight.read(tile))), cost=CODEC.cost)
