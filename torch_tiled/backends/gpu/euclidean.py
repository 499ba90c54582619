"""Euclidean distances and their gradient on the vendor's matrix product, with no read on the host.

`|a|^2 + |b|^2 - 2ab` cancels when two points lie much closer to each other than to the origin. So
the points are centred, and the kernel that finishes a tile computes a pair again, from its
differences, if its squared distance is a small share of its squared norms.

The gradient of a is `a * sum(w) - w @ b`, with weights `w = grad / distance`. Close pairs get the
weight 0 there, and are added one by one. Tensors here are tiles with one batch dimension.
"""

import torch
from torch import Tensor

from torch_tiled.backends.gpu import differences
from torch_tiled.backends.gpu.kernels import FLOAT_DTYPES, Family
from torch_tiled.backends.gpu.launching import SIMD_WIDTH, groups_for, groups_for_simd
from torch_tiled.backends.portable.distance_products import Centred, has_full_precision_products
from torch_tiled.backends.shared.distances import UNCHECKED_PRODUCTS, PairNest, Pairs
from torch_tiled.tiling import limits_for

_KERNELS = Family("euclidean", SCALAR=FLOAT_DTYPES)

# Under these, differences take less time than the product's passes over memory, or its launches.
_LEAST_DIMS, _LEAST_GRADIENT_DIMS, _LEAST_POINTS, _LEAST_WORK = 32, 17, 32, 2**24
# A product may add its terms one after another, so longer sums are cut into slices.
_MOST_SUMMED_DIMS, _MOST_SUMMED_COLUMNS = 1024, 2048
_LEAST_SHARE = 0.25
_DIMS_OF_A_SIMD_GROUP = 4 * SIMD_WIDTH  # In finish_gradient.


def suits(pairs: Pairs, *, for_gradient: bool) -> bool:
    if pairs.p != 2 or limits_for(pairs.device).max_inner < SIMD_WIDTH:
        return False
    if pairs.compute_mode == UNCHECKED_PRODUCTS:
        return True
    least_dims = _LEAST_GRADIENT_DIMS if for_gradient else _LEAST_DIMS
    gains = pairs.allows_products(least_dims, _LEAST_POINTS)
    is_large = pairs.x1.numel() * pairs.x2.shape[-2] >= _LEAST_WORK
    return gains and is_large and has_full_precision_products(pairs.device)


def declare_distance_temporaries(nest: PairNest) -> None:
    slices, width = _slicing(nest.dims.extent, nest.device)
    _declare_centred_points(nest, slices * width)
    nest.temporary([*nest.of_pairs, slices])
    blocks = groups_for(nest.columns.extent, 64**2) + 1
    nest.temporary([*nest.batch, nest.rows], torch.uint8, blocks)


def declare_gradient_temporaries(nest: PairNest) -> None:
    sums_of_a_pair = groups_for(nest.dims.extent, _longest(_MOST_SUMMED_COLUMNS, nest.device))
    _declare_centred_points(nest, nest.dims.extent)
    nest.temporary(nest.of_pairs)
    nest.temporary(nest.of_pairs, torch.uint8)  # The strips.
    nest.temporary([*nest.of_pairs, sums_of_a_pair])
    nest.temporary([*nest.batch, nest.rows, nest.dims.extent + 2])


def fill_distances(x1: Tensor, x2: Tensor, out: Tensor) -> None:
    slices, width = _slicing(x1.shape[2], x1.device)
    first, second = _centre(x1, x2, slices, width, out.dtype)
    products = torch.bmm(first.points, second.points.mT)
    blocks = differences.block_count(out)
    is_crowded = x1.new_empty(blocks, dtype=torch.uint8)
    tensors = x1, x2, out, products, first.squared_norms, second.squared_norms, is_crowded
    numbers = differences.pair_sizes(x1, x2, out), slices, _trusted_share(width)
    _KERNELS.launch("finish_distances", (out.dtype,), *tensors, *numbers, groups=blocks)
    differences.fill_distances(x1, x2, out, 2, wanted=is_crowded)


def add_gradient(
    x1: Tensor, x2: Tensor, grad: Tensor, lengths: Tensor, out: Tensor, is_first: bool
) -> None:
    """Adds the gradient of x1 to `out`, or replaces what that held if `is_first`."""
    columns, longest = x2.shape[1], _longest(_MOST_SUMMED_COLUMNS, x1.device)
    rest = columns % longest
    for start, stop in ((0, columns - rest), (columns - rest, columns)):
        if start < stop:
            parts = x2[:, start:stop], grad[..., start:stop], lengths[..., start:stop]
            _add_slices(x1, *parts, out, groups_for(stop - start, longest), is_first and not start)


def _add_slices(
    x1: Tensor, x2: Tensor, grad: Tensor, lengths: Tensor, out: Tensor, slices: int, is_first: bool
) -> None:
    (batch, rows, columns), dims, variant = grad.shape, x1.shape[2], (grad.dtype,)
    first, second = _centre(x1, x2, 1, dims, grad.dtype)
    width, is_transposed = columns // slices, lengths.stride(1) < lengths.stride(2)
    weights = x1.new_empty(batch * slices, *((width, rows) if is_transposed else (rows, width)))
    strips = x1.new_empty(batch, rows, groups_for(columns, SIMD_WIDTH), dtype=torch.int64)
    sizes = differences.gradient_sizes(x1, x2, grad, lengths, out, is_first)
    tensors = grad, lengths, first.squared_norms, second.squared_norms, weights, strips
    numbers = sizes, (slices, is_transposed), _LEAST_SHARE
    groups = groups_for_simd(batch * groups_for(rows, SIMD_WIDTH) * strips.shape[2])
    _KERNELS.launch("weigh_pairs", variant, *tensors, *numbers, groups=groups)
    sliced = second.points.view(batch * slices, width, dims)
    products = torch.bmm(weights.mT if is_transposed else weights, sliced)
    arguments = x1, x2, grad, lengths, out, first.points, products, strips, sizes, slices
    groups = groups_for_simd(len(out) * rows * groups_for(dims, _DIMS_OF_A_SIMD_GROUP))
    _KERNELS.launch("finish_gradient", variant, *arguments, groups=groups)


def _centre(x1: Tensor, x2: Tensor, slices: int, width: int, dtype: torch.dtype) -> list[Centred]:
    """Both sets of points, moved by the same centre. `dtype` names a variant that is in use."""

    def sizes_of(points: Tensor) -> tuple[int, ...]:
        return *points.shape, slices, width, *points.stride()

    def moved(points: Tensor) -> Centred:  # With points of shape (batch * slices, count, width).
        count = points.shape[1]
        result = Centred(x1.new_empty(batch * slices, count, width), x1.new_empty(batch, count))
        arguments = points, centre, *result, sizes_of(points)
        groups = groups_for_simd(batch * count)
        _KERNELS.launch("centre_points", (dtype,), *arguments, groups=groups)
        return result

    batch, _, dims = x2.shape
    centre, groups = x2.new_empty(batch, dims), groups_for_simd(batch * dims)
    _KERNELS.launch("find_centre", (dtype,), x2, centre, sizes_of(x2), groups=groups)
    return [moved(x1), moved(x2)]


def _declare_centred_points(nest: PairNest, width: int) -> None:
    for side in (nest.rows, nest.columns, 1):  # The last is the centre.
        nest.temporary([*nest.batch, side, width + 1])


def _trusted_share(width: int) -> float:
    """A sum of n terms may err by n / 4 roundings, and a distance by (1 - share) / (2 * share) of
    that. This keeps it under 100 roundings, or 6e-6."""
    return max(width / (width + 768), _LEAST_SHARE)


def _slicing(dims: int, device: torch.device) -> tuple[int, int]:
    """How many products share the dimensions, and how many each takes, with padding."""
    slices = groups_for(dims, _longest(_MOST_SUMMED_DIMS, device))
    return slices, 4 * groups_for(dims, 4 * slices)


def _longest(most: int, device: torch.device) -> int:
    return min(most, limits_for(device).max_inner // SIMD_WIDTH * SIMD_WIDTH)
