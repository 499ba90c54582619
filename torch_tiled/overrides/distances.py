"""torch.cdist. It is replaced whole, autograd included, as its backward has no op to override."""

import math

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import HALF_TYPES
from torch_tiled.backends.shared.distances import COMPUTE_MODES
from torch_tiled.ops import distances
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import Limits, limits_for

_MOST_ROWS_WITHOUT_PRODUCTS = 25  # Stock's rule for p=2, in its default mode.
_MPS_HAS_BACKWARD = torch._C._dispatch_has_kernel_for_dispatch_key("aten::_cdist_backward", "MPS")


def _is_safe(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> bool:
    """Whether stock's operands and temporaries, backward's included, keep the limits."""
    if x1.dtype in HALF_TYPES and not x1.is_mps:
        return False  # Stock refuses them, or sums their squares as they are (pytorch#136748).
    limits = limits_for(x1.device)
    if limits.restricts_tensors and not (limits.admits(x1) and limits.admits(x2)):
        return False
    size1, size2 = x1.numel(), x2.numel()
    # A cheap, sufficient test: all that stock allocates comes to fewer elements than this.
    bound = 21 * size1 * size2
    is_small = 0 < bound <= limits.safe_count and 8 * bound <= limits.budget
    if is_small and size1 + size2 < limits.safe_inner and (_MPS_HAS_BACKWARD or not x1.is_mps):
        return True
    return _temporaries_fit(limits, x1, x2, p, compute_mode)


def _temporaries_fit(
    limits: Limits, x1: Tensor, x2: Tensor, p: float, compute_mode: int | None
) -> bool:
    first, second = x1.shape, x2.shape
    rows, columns, dims = first[-2], second[-2], first[-1]
    count = 1 if len(first) == len(second) == 2 else _batch_count(first[:-2], second[:-2])
    pairs = count * rows * columns
    # Stock expands and copies both inputs, and for products pads them with two more columns.
    points = count * (rows + columns) * (dims + 2)
    is_differentiated = x1.requires_grad or x2.requires_grad
    if p == 2 and (
        compute_mode == 1 or (not compute_mode and max(rows, columns) > _MOST_ROWS_WITHOUT_PRODUCTS)
    ):
        # The products that it is made of have overrides of their own, but may be excluded.
        inner = max(dims + 2, rows, columns) if is_differentiated else dims + 2
        if inner > limits.safe_inner and not _products_are_safe(limits, x1, rows, dims, columns):
            return False
        largest, scratch = pairs, 3 * points + (3 if is_differentiated else 1) * pairs
    elif is_differentiated and x1.is_mps and not _MPS_HAS_BACKWARD:
        return False
    elif x1.is_mps or (is_differentiated and x1.is_cuda):
        largest, scratch = pairs * max(dims, 1), points + 2 * pairs * dims  # Every difference.
    else:
        largest, scratch = pairs, points + (pairs if is_differentiated else 0)
    largest = max(largest, count * max(rows, columns) * (dims + 2))
    return scratch * x1.itemsize <= limits.budget and limits.holds(largest, x1.itemsize)


def _batch_count(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    if len(first) < len(second):
        first, second = second, first
    padded = (1,) * (len(first) - len(second)) + tuple(second)
    return math.prod([n if m == 1 else m for m, n in zip(first, padded, strict=True)])


def _products_are_safe(limits: Limits, x1: Tensor, rows: int, dims: int, columns: int) -> bool:
    shapes = (rows, dims + 2, columns), (rows, columns, dims), (columns, rows, dims)
    return all(shape[1] <= limits.longest_inner(*shape, x1.dtype) for shape in shapes)


@override("cdist", "cdist", is_safe=_is_safe, differentiable=True)
def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    if compute_mode not in (None, 0, 1, 2):
        raise RuntimeError(f"cdist: possible modes are 0, 1 and 2, but got {compute_mode}.")
    return distances.cdist(x1, x2, p, COMPUTE_MODES[compute_mode or 0])
