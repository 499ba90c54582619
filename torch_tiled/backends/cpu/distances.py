"""Pairwise distances and their gradient, on the SIMD kernels of csrc/cpu/distances*.cpp."""

import enum
import math

import torch
from torch import Tensor

from torch_tiled.backends.shared.distances import PairNest, Pairs
from torch_tiled.common import native
from torch_tiled.tiling import Job, Tile, limits_for

_EFFICIENT_SIDE = 2048
_PLAIN_NORMS = (0, 1, 2, math.inf)  # The others take a logarithm and an exponential for each term.
_LEAST_PRODUCT_DIMS, _LEAST_PRODUCT_SIDE = 32, 48


class Form(enum.IntEnum):
    """As in csrc/cpu/distances.cpp."""

    PAIRS = 0
    DIFFERENCES = 1
    PRODUCTS = 2


def distances(pairs: Pairs, out: Tensor) -> Job | None:
    if not _is_expressible(pairs):
        return None
    nest, measure = PairNest(pairs, "cpu", _EFFICIENT_SIDE), _Measure(pairs)
    result = nest.fill(out, out.dtype, nest.of_pairs)

    def kernel(tile: Tile) -> None:
        measure(*tile.tensors(nest.x1, nest.x2, result))

    return nest.job(kernel, cost=_cost(pairs), fixed_scratch_bytes=measure.scratch_bytes)


def gradient(pairs: Pairs, grad: Tensor, known: Tensor | None, out: Tensor) -> Job | None:
    if not _is_expressible(pairs):
        return None
    nest = PairNest(pairs, "cpu", _EFFICIENT_SIDE)
    weights, total = nest.read(grad, axes=nest.of_pairs), nest.fill(out, axes=nest.of_x1)
    given = None if known is None else nest.read(known, axes=nest.of_pairs)
    measure = _Measure(pairs) if known is None and pairs.gradient_needs_distances else None
    if measure:
        room = nest.temporary(nest.of_pairs)
    bytes_each, workers = 0, torch.get_num_threads()
    has_products = pairs.p == 2 and pairs.working_dtype == torch.float32
    if has_products and fastest_form(pairs) == Form.PRODUCTS:
        needed = native.run("gradient_scratch_bytes_each", nest.dims.extent)
        most = limits_for(pairs.device).budget // (4 * workers)
        bytes_each = needed if needed <= most else 0

    def kernel(tile: Tile) -> None:
        result = tile.write(total).zero_()
        scratch = result.new_empty(workers, bytes_each, dtype=torch.uint8) if bytes_each else None
        for step in tile.steps():
            x1, x2, grads, lengths = step.tensors(nest.x1, nest.x2, weights, given)
            if measure:
                measure(x1, x2, lengths := step.temporary(room))
            native.run("add_distances_gradient", x1, x2, grads, lengths, result, pairs.p, scratch)

    cost = _cost(pairs) * (3 if measure else 2)  # A slope and its sum, after any distances.
    fixed = workers * bytes_each + (measure.scratch_bytes if measure else 0)
    return nest.job(kernel, reduced=nest.summed_into(out), cost=cost, fixed_scratch_bytes=fixed)


class _Measure:
    """The distance kernel, in the form that suits the whole call."""

    def __init__(self, pairs: Pairs) -> None:
        self._p, self._form = pairs.p, fastest_form(pairs)
        sizes = self._form, *pairs.sizes, pairs.working_dtype == torch.float64
        self._shape = torch.get_num_threads(), native.run("distances_scratch_bytes_each", *sizes)
        self.scratch_bytes = math.prod(self._shape)

    def __call__(self, x1: Tensor, x2: Tensor, out: Tensor) -> None:
        scratch = torch.empty(self._shape, dtype=torch.uint8, device="cpu")
        native.run("distances", x1, x2, out, self._p, self._form, scratch)


def fastest_form(pairs: Pairs) -> Form:
    rows, columns, dims = pairs.sizes
    # In vector steps. A patch is up to 6 x 64 pairs, and packing costs as much as another patch.
    in_patches = (_round_up(rows, 6) + 6) * _round_up(columns, 64) * (dims + 4) // 16
    in_pairs = rows * columns * (_round_up(dims, 16) // 4 + 40)
    if in_pairs < in_patches:
        return Form.PAIRS
    suits = pairs.allows_products(_LEAST_PRODUCT_DIMS, _LEAST_PRODUCT_SIDE)
    return Form.PRODUCTS if suits and pairs.working_dtype == torch.float32 else Form.DIFFERENCES


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _is_expressible(pairs: Pairs) -> bool:
    has_kernel = pairs.p in _PLAIN_NORMS or pairs.working_dtype == torch.float32
    return has_kernel and pairs.x1.dim() <= native.MOST_DIMS


def _cost(pairs: Pairs) -> int:
    """In multiply-adds: a term is two, or 16 with a power. A pair's root and store add 64."""
    return (2 if pairs.p in _PLAIN_NORMS else 16) + 64 // pairs.x1.shape[-1]
