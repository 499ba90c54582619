"""Dropout for attention, as a hash of each weight's position.

So backward finds the same mask whatever its tiles, and nothing is stored.
"""

import torch
from torch import Tensor

from torch_tiled.backends.shared.attention import AttentionNest
from torch_tiled.tiling import Axis, Tile

_ODD_FACTORS = 0x7FEB352D, 0x2C1B3C6D


def _scramble(bits: Tensor, spare: Tensor) -> Tensor:
    """Permutes the int32 values in place. The high bits of a result depend on every input bit."""
    bits.mul_(_ODD_FACTORS[0])
    bits.bitwise_xor_(torch.bitwise_right_shift(bits, 16, out=spare).bitwise_and_(0xFFFF))
    return bits.mul_(_ODD_FACTORS[1])


class Dropout:
    def __init__(self, nest: AttentionNest, seeds: Tensor, p: float) -> None:
        self._seeds = nest.read(seeds, seeds.dtype, [*nest.matrices, None, None])
        self.gain = 1 / (1 - p) if p < 1 else 0.0
        self._queries, self._keys = nest.queries, nest.keys
        self._threshold = min(round(p * 2**32), 2**32 - 1) - 2**31
        self._bits, self._spare = (nest.temporary(nest.of_scores, torch.int32) for _ in range(2))
        self._kept = nest.temporary(nest.of_scores)
        for axis in (nest.queries, nest.keys):
            nest.temporary([*nest.matrices, axis], torch.int32, 3)  # For `_codes`.

    def kept(self, step: Tile) -> Tensor:
        """1 for each weight that stays, and 0 for the others."""
        seeds = step.read(self._seeds)
        rows = self._codes(step, self._queries, seeds).mT
        columns = self._codes(step, self._keys, ~seeds)
        bits = step.temporary(self._bits)
        torch.bitwise_xor(rows.expand(bits.shape), columns, out=bits)
        _scramble(bits, step.temporary(self._spare))
        return step.temporary(self._kept).copy_(bits.ge_(self._threshold))

    @staticmethod
    def _codes(step: Tile, axis: Axis, seeds: Tensor) -> Tensor:
        """Random bits for each position along the axis."""
        codes = torch.arange(step.length(axis), dtype=torch.int32, device=seeds.device)
        codes = codes.add_((step.start(axis) + 2**31) % 2**32 - 2**31) + seeds
        spare = torch.empty_like(codes)
        return _scramble(_scramble(codes, spare).bitwise_xor_(seeds), spare)
