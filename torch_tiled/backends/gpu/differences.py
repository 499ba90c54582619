"""Distances and their gradient from differences, for every p.

Tensors here are tiles with one batch dimension. Points are float32.
"""

import math

from torch import Tensor

from torch_tiled.backends.gpu.kernels import FLOAT_DTYPES, Family, is_aligned
from torch_tiled.backends.gpu.launching import SIMD_WIDTH, groups_for
from torch_tiled.tiling import device_of, limits_for

SIDE, BLOCK = 16, 64  # As in blocks.metal.
NORMS = (0, 1, 2, math.inf)  # Each has a variant, and all other p share the next.
_BUSY_GROUPS = 2048  # Enough for any GPU.
_LEAST_COLUMNS_OF_A_PART, _MOST_BYTES_OF_PARTS = 256, 2**23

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
    tensors, variant = (x1, x2, grad, lengths), (grad.dtype, _norm(p))
    blocks, room = block_count(out, width=SIDE), room_for_parts(x2) // out.nbytes
    parts = max(min(_BUSY_GROUPS // blocks, x2.shape[1] // _LEAST_COLUMNS_OF_A_PART, room), 1)
    totals = out if parts == 1 else out.new_empty(len(out) * parts, *out.shape[1:])
    sizes = gradient_sizes(*tensors, totals, is_first or parts > 1, parts)
    given = *tensors, totals, sizes, parts, float(p)
    _KERNELS.launch("add_gradient", variant, *given, groups=blocks * parts)
    if parts > 1:
        arguments = totals, out, gradient_sizes(*tensors, out, is_first), parts
        _KERNELS.launch("add_parts", variant, *arguments, groups=groups_for(out.numel()))


def room_for_parts(x2: Tensor) -> int:
    """In bytes. Few points would leave the GPU idle, so their sums over many others are cut up."""
    limits, is_cut = limits_for(device_of(x2)), x2.shape[-2] >= 2 * _LEAST_COLUMNS_OF_A_PART
    return is_cut * min(_MOST_BYTES_OF_PARTS, limits.budget // 8, 4 * limits.max_elements)


def block_count(matrices: Tensor, width: int = BLOCK) -> int:
    batch, rows, columns = matrices.shape
    return batch * groups_for(rows, BLOCK) * groups_for(columns, width)


def pair_sizes(x1: Tensor, x2: Tensor, out: Tensor) -> tuple[int, ...]:
    """`Pairs` of blocks.metal."""
    return *out.shape[1:], x1.shape[2], *_strides(x1, x2, out), is_aligned(out)


def gradient_sizes(
    x1: Tensor,
    x2: Tensor,
    grad: Tensor,
    lengths: Tensor,
    out: Tensor,
    is_first: bool,
    parts: int = 1,
) -> tuple[int, ...]:
    """`Gradient` of blocks.metal."""
    summed = len(grad) * parts // len(out)
    return *grad.shape, x1.shape[2], summed, is_first, *_strides(x1, x2, grad, lengths, out)


def _strides(*tensors: Tensor) -> list[int]:
    return [stride for tensor in tensors for stride in tensor.stride()]


def _norm(p: float) -> int:
    return NORMS.index(p) if p in NORMS else len(NORMS)
