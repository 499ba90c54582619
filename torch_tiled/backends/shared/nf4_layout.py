"""How NF4 values lie in memory. docs/nf4-format.md is the definition."""

import functools
import itertools
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.common.tensors import map_tensors

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
GROUP_SIZE = 256  # Blocks whose scales are quantized together.

# From the QLoRA paper (Dettmers and others, 2023), appendix E.
LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
ZERO_BYTE = 0x11 * LEVELS.index(0.0)


@functools.cache
def scale_levels() -> tuple[float, ...]:
    """bitsandbytes' signed dynamic map: the centres of 2**k bins of [0.1, 1], times 10**(k - 6).

    Each step rounds as torch.linspace does with fused multiply-adds, but on every machine.
    """

    def rounded(value: float) -> float:
        return struct.unpack("f", struct.pack("f", value))[0]

    low, sizes = rounded(0.1), []
    for decade in range(7):
        bins = 2**decade
        step = rounded(1 - low) / bins
        edges = [
            rounded(low + step * edge if 2 * edge < bins else 1 - step * (bins - edge))
            for edge in range(bins + 1)
        ]
        centres = [rounded(a + b) / 2 for a, b in itertools.pairwise(edges)]
        sizes += [rounded(rounded(10 ** (decade - 6)) * centre) for centre in centres]
    return tuple(sorted([*sizes, *(-size for size in sizes), 0.0, 1.0]))


@functools.cache
def levels_on(device: torch.device) -> Tensor:
    """The 16 levels of the codes, then the 256 of the quantized scales."""
    return torch.tensor([*LEVELS, *scale_levels()], dtype=torch.float32, device=device)


def divide_up(count: int, each: int) -> int:
    return (count + each - 1) // each


class Packed(NamedTuple):
    """The elements of a weight from `first` on. Each tensor starts with the entry for `first`."""

    codes: Tensor  # uint8: two elements a byte.
    scales: Tensor  # One a block: float32, or uint8 under double quantization.
    group_scales: Tensor | None  # float32: one a group, under double quantization.
    offset: Tensor | None  # float32: one in all, under double quantization.
    block_size: int
    first: int = 0

    @property
    def is_nested(self) -> bool:
        return self.group_scales is not None

    @property
    def group_elements(self) -> int:
        return self.block_size * GROUP_SIZE

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        """With `function` applied to each tensor."""
        return map_tensors(function, self)

    def tensors(self) -> list[Tensor]:
        return [each for each in self[:4] if isinstance(each, Tensor)]

    def window(self, start: int, count: int) -> "Packed":
        """A view of `count` elements, `start` further on."""
        first = self.first + start

        def entries(tensor: Tensor, each: int) -> Tensor:
            skipped = self.first // each
            begin = first // each - skipped
            return tensor[begin : divide_up(first + count, each) - skipped if count else begin]

        codes, scales = entries(self.codes, 2), entries(self.scales, self.block_size)
        groups = self.group_scales
        groups = None if groups is None else entries(groups, self.group_elements)
        period = self.group_elements if self.is_nested else self.block_size
        return Packed(codes, scales, groups, self.offset, self.block_size, first % period)


def lay_out(
    count: int, block_size: int, double_quant: bool, make: Callable[[int, torch.dtype], Tensor]
) -> Packed:
    """Room for `count` elements, with each tensor from `make(length, dtype)`."""
    codes, blocks = make(divide_up(count, 2), torch.uint8), divide_up(count, block_size)
    if not double_quant:
        return Packed(codes, make(blocks, torch.float32), None, None, block_size)
    groups, offset = make(divide_up(blocks, GROUP_SIZE), torch.float32), make(1, torch.float32)
    return Packed(codes, make(blocks, torch.uint8), groups, offset, block_size)
