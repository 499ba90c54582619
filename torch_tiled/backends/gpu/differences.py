"""Distances and their gradient from differences, for every p: one launch, and no temporary.

Tensors here are tiles with one batch dimension. Points are float32.
"""

import math

from torch import Tensor

from torch_tiled.backends.gpu.kernels import FLOAT_DTYPES, Family, is_aligned
from torch_tiled.backends.gpu.launching import SIMD_WIDTH, groups_for

SIDE, BLOCK = 16, 64  # As in blocks.metal.
NORMS = (0, 1, 2, math.inf)  # Each has a variant, and all other p share the next.
_BUSY_GROUPS = 2048  # Enough for any GPU.

_KERNELS = Family("differences", SCALAR=FLOAT_DTYPES, NORM=range(len(NORMS) + 1))


def fill_distances(
    x1: Tensor, x2: Tensor, out: Tensor, p: float, wanted: Tensor | None = None
) -> None:
    """`wanted` has a byte for each block of `out`, and limits the work to those that are set."""
    groups = blocks = block_count(out)
    if wanted is not None:  # Most are not, and even a group that does nothing takes time.
        groups = max(groups_for(blocks, SIMD_WIDTH), min(blocks, _BUSY_GROUPS))
    turns = groups, blocks, wanted is not None
    arguments = x1, x2, out, wanted, turns, pair_sizes(x1, x2, out), float(p)
    _KERNELS.launch("distances", (out.dtype, _norm(p)), *arguments, groups=groups)


def add_gradient(
    x1: Tensor, x2: Tensor, grad: Tensor, lengths: Tensor, out: Tensor, p: float, is_first: bool
) -> None:
    """Adds the gradient of x1 to `out`, or replaces what that held if `is_first`."""
    sizes = gradient_sizes(x1, x2, grad, lengths, out, is_first)
    arguments = x1, x2, grad, lengths, out, sizes, float(p)
    groups = block_count(out, width=SIDE)
    _KERNELS.launch("add_gradient", (grad.dtype, _norm(p)), *arguments, groups=groups)


def block_count(matrices: Tensor, width: int = BLOCK) -> int:
    batch, rows, columns = matrices.shape
    return batch * groups_for(rows, BLOCK) * groups_for(columns, width)


def pair_sizes(x1: Tensor, x2: Tensor, out: Tensor) -> tuple[int, ...]:
    """`Pairs` of blocks.metal."""
    return *out.shape[1:], x1.shape[2], *_strides(x1, x2, out), is_aligned(out)


def gradient_sizes(
    x1: Tensor, x2: Tensor, grad: Tensor, lengths: Tensor, out: Tensor, is_first: bool
) -> tuple[int, ...]:
    """`Gradient` of blocks.metal."""
    summed = len(grad) // len(out)
    return *grad.shape, x1.shape[2], summed, is_first, *_strides(x1, x2, grad, lengths, out)


def _strides(*tensors: Tensor) -> list[int]:
    return [stride for tensor in tensors for stride in tensor.stride()]


def _norm(p: float) -> int:
    return NORMS.index(p) if p in NORMS else len(NORMS)
