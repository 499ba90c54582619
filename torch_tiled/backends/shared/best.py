"""The best so far of each row, which `topk` and the neighbour searches keep."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Best(NamedTuple):
    """Along the last dimension, best first."""

    values: Tensor
    indices: Tensor


def best_of(parts: Sequence[Best], k: int, *, largest: bool = False) -> Best:
    """Ties go to the earlier part, and the earlier slot."""
    joined = torch.cat([part.values for part in parts], -1)
    values, order = joined.sort(dim=-1, stable=True, descending=largest)
    indices = torch.cat([part.indices for part in parts], -1).gather(-1, order[..., :k])
    return Best(values[..., :k].contiguous(), indices)
