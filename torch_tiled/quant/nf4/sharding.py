"""NF4 weights whose rows are spread over ranks, as `fully_shard` leaves them.

Each shard is a weight of its own, so a gather is right whatever was written to it. What the ranks
agree on makes its values those of one process too.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.portable import nf4 as portable
from torch_tiled.backends.shared.nf4_layout import GROUP_SIZE, Packed, divide_up
from torch_tiled.ops import nf4 as ops
from torch_tiled.tiling import ranks

_SCALES_AT_ONCE = 256 * GROUP_SIZE


@dataclass(frozen=True)
class Shard:
    """What a part of a weight knows of the whole."""

    whole_shape: tuple[int, ...]
    double_quant: bool  # A shard that ends inside a group holds those very scales, as float32.
    mesh: Any = None  # The DeviceMesh, which torch tells only the module that owns the weight.
    mesh_dim: int = 0  # That along which the rows are spread.

    @property
    def is_spread(self) -> bool:
        return self.mesh is not None


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and needless until then.
    return module is not None and isinstance(value, module.DTensor)


def misaligned(element: int, shape: Sequence[int], block_size: int) -> ValueError:
    rows = block_size // math.gcd(math.prod(shape[1:]), block_size)
    return ValueError(
        f"NF4Tensor: a shard of a weight of shape {list(shape)} would start at element "
        f"{element}, inside a block of {block_size}. Cut it at multiples of {rows} rows, use a "
        "block_size that divides the rows' length, or pass the weight to fully_shard in "
        "ignored_params."
    )


@contextmanager
def agreeing(shard: Shard | None) -> Iterator[None]:
    """If the block raises on any rank that holds a part or a replica, it raises on all."""
    with ExitStack() as stack:
        if shard is not None and shard.is_spread:
            for group in shard.mesh.get_all_groups():
                stack.enter_context(ranks.failing_together(group))
        yield


def encode_into(
    source: ops.Source, dtype: torch.dtype, packed: Packed, own: ops.ScaleSum, shard: Shard | None
) -> None:
    """Quantizes a weight or a shard of one, given the sum of its own scales."""
    sums = [(own.sum_of_scales, len(packed.scales))]
    group = None
    if shard is not None and shard.is_spread and shard.double_quant:
        group = shard.mesh.get_group(shard.mesh_dim)
        sums = ranks.gather_objects(sums[0], group)
    totals, counts = zip(*sums, strict=True)
    mean = Fraction(sum(totals), max(sum(counts), 1))
    ops.uninterrupted(ops.encode_into, "copy_", source, dtype, packed, mean, own.is_near_overflow)
    if group is not None and not packed.is_nested:
        _round_as_nested(packed.scales, dtype, sum(counts[: group.rank()]), mean, group)


def _round_as_nested(
    scales: Tensor, dtype: torch.dtype, first_block: int, mean: Fraction, group: Any
) -> None:
    """Gives float32 scales the values that double quantization of the whole weight would."""
    head, tail = scales[:GROUP_SIZE].tolist(), scales[-GROUP_SIZE:].tolist()
    edges, rank = ranks.gather_objects((head, tail), group), group.rank()
    earlier = [scale for _, tail in edges[:rank] for scale in tail]
    later = [scale for head, _ in edges[rank + 1 :] for scale in head]
    lead = first_block % GROUP_SIZE
    offset = scales.new_tensor([float(mean)])
    for start in range(-lead, len(scales), _SCALES_AT_ONCE):
        stop = start + _SCALES_AT_ONCE
        own = scales[max(start, 0) : stop]
        before = earlier[len(earlier) - lead :] if start < 0 else []
        after = later[: -(lead + len(scales)) % GROUP_SIZE] if stop > len(scales) else []
        exact = torch.cat([scales.new_tensor(before), own, scales.new_tensor(after)])
        codes = torch.empty_like(exact, dtype=torch.uint8)
        group_scales = exact.new_empty(divide_up(len(exact), GROUP_SIZE))
        portable.encode_scales(exact, offset, codes, group_scales)
        codes = portable.finite_scale_codes(codes, group_scales, offset, 0, dtype)
        rounded = portable.decoded_scales(codes, group_scales, offset)
        own.copy_(rounded[len(before) : len(before) + len(own)])


def extended(packed: Packed, count: int) -> Packed:
    """With room for `count` elements."""
    if len(packed.codes) == divide_up(count, 2):
        return packed
    room = ops.zeros(count, packed.block_size, packed.is_nested, packed.codes.device)
    for target, source in zip(room.tensors(), packed.tensors(), strict=True):
        target[: len(source)].copy_(source)
    return room


def joined_scales(gathered: Sequence[Tensor], rank_count: int) -> Tensor:
    """The float32 scales of the whole weight, each rank's decoded with its own offset."""
    if len(gathered) == 2:
        return gathered[1]
    shards = zip(*(tensor.chunk(rank_count) for tensor in gathered[1:]), strict=True)
    return torch.cat([portable.decoded_scales(*shard) for shard in shards])
