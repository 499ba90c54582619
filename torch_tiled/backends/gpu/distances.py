"""The jobs of pairwise distances and their gradient. Results are written in place."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_tiled.backends.gpu import differences, euclidean
from torch_tiled.backends.gpu.differences import BLOCK, NORMS, SIDE
from torch_tiled.backends.gpu.kernels import FLOAT_DTYPES, route_for
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import distances as portable
from torch_tiled.backends.shared.distances import UNCHECKED_PRODUCTS, PairNest, Pairs
from torch_tiled.tiling import Job, Tile, fits

# Costs are in multiply-adds of a product, for one dimension of one pair. A difference has no matrix
# unit, and takes a few instructions.
_COSTS = {0: 8, 1: 8, 2: 16, math.inf: 8}  # For p=2, room for pairs that are computed again.
_POWER_COST = 128  # Two sweeps, a division and a power.
_LONGEST_LOOP = 2**17  # Of one thread, which the watchdog would otherwise end.
_MOST_POINTS = 2**25  # In a tile, so that each can have a SIMD group.
_FEWEST_PAIRS = 64  # In one matrix. Below this nearly every thread of a group would idle.
_PRODUCT_SCRATCH = 512 * 2**20
_CASE_NORMS = (0.0, 1.0, 2.0, math.inf, 0.5, 3.0)


def _case_pairs() -> Iterator[Pairs]:
    """Sizes that end inside a group, strides, offsets, a shared batch and repeated points."""
    for p, dtype in itertools.product(_CASE_NORMS, FLOAT_DTYPES):
        x1 = torch.randn(2, 68, 19).to(dtype)[:, 1:]
        x2 = torch.randn(1, 19, 35).to(dtype).mT
        x2[0, :2] = x1[1, -2:]
        yield Pairs(x1, x2.expand(2, -1, -1), p)
        if p == 2:  # This mode takes products at any size.
            yield Pairs(x1, x2.expand(2, -1, -1), p, UNCHECKED_PRODUCTS)
    for p, scale in itertools.product((2.0, 3.0), (1e-30, 1e30)):
        yield Pairs(torch.randn(1, 9, 3) * scale, torch.randn(1, 70, 3) * scale, p)
    # Two clusters, whose pairs are on the edge of trust or else far too close.
    for spread, dims in ((0.6, 100), (0.01, 1100)):
        x = torch.randn(dims) * (torch.randint(2, (1, 72, 1)) * 2 - 1)
        x += spread * torch.randn(x.shape)
        yield Pairs(x[:, :36], x[:, 36:], 2.0, UNCHECKED_PRODUCTS)
    yield Pairs(torch.randn(1, 9, 1000) + 1e4, torch.randn(1, 8, 1000) + 1e4, 2.0)


def _matrix_of(pairs: Pairs) -> Tensor:
    return torch.randn(*pairs.x1.shape[:2], pairs.x2.shape[1]).to(pairs.x1.dtype)


def _distance_cases() -> Iterator[Arguments]:
    return ((pairs, _matrix_of(pairs)) for pairs in _case_pairs())


def _gradient_cases() -> Iterator[Arguments]:
    for pairs in _case_pairs():
        if pairs.p > 0:
            yield pairs, _matrix_of(pairs), None, torch.zeros_like(pairs.x1)
            swapped = Pairs(pairs.x2, pairs.x1, pairs.p, pairs.compute_mode)
            yield swapped, _matrix_of(pairs).mT, None, torch.zeros_like(pairs.x2[:1])
    pairs = Pairs(torch.randn(2, 9, 3), torch.randn(2, 777, 3), 2.0)  # Its sums have parts.
    yield pairs, _matrix_of(pairs), torch.cdist(pairs.x1, pairs.x2), torch.zeros_like(pairs.x1)


def _checked_distances(pairs: Pairs, out: Tensor) -> Job:
    """The kernels check their products in every mode, so their reference must too."""
    is_unchecked = pairs.compute_mode == UNCHECKED_PRODUCTS
    return portable.distances(Pairs(pairs.x1, pairs.x2, pairs.p) if is_unchecked else pairs, out)


@native_route("cdist", _checked_distances, _distance_cases)
def distances(pairs: Pairs, out: Tensor) -> Job | None:
    return _fastest(_distances, pairs, out)


@native_route("cdist_backward", portable.gradient, _gradient_cases)
def gradient(pairs: Pairs, grad: Tensor, known: Tensor | None, out: Tensor) -> Job | None:
    return _fastest(_gradient, pairs, grad, known, out)


def _fastest(describe: Callable[..., Job], pairs: Pairs, *tensors: Tensor | None) -> Job | None:
    rows, columns, dims = pairs.sizes
    has_kernel = pairs.x1.dtype in FLOAT_DTYPES and (pairs.p in NORMS or 1e-30 < pairs.p < 1e30)
    if not has_kernel or dims > _LONGEST_LOOP or rows * columns < _FEWEST_PAIRS:
        return None
    may_multiply = euclidean.suits(pairs, for_gradient=describe is _gradient)
    if may_multiply and fits(job := describe(_Tiles(pairs, by_products=True), *tensors)):
        return job
    return describe(_Tiles(pairs, by_products=False), *tensors)


class _Tiles(PairNest):
    def __init__(self, pairs: Pairs, by_products: bool) -> None:
        route = route_for(pairs.x1) + ", products" * by_products
        super().__init__(pairs, route, (32 if by_products else 16) * BLOCK)
        self.by_products = by_products
        for axis in self.batch[:-1]:
            axis.most = 1  # The kernels have one batch dimension.
        self.rows.granule = self.columns.granule = BLOCK
        # A group takes as long for one pair as for a full block.
        used = min(self.rows.extent, BLOCK) * min(self.columns.extent, BLOCK)
        self.cost = _COSTS.get(pairs.p, _POWER_COST) * BLOCK**2 // used
        self.cost *= -(-SIDE // self.dims.extent)
        if by_products:
            self.details["preferred_scratch_bytes"] = _PRODUCT_SCRATCH
            for side in (self.rows, self.columns, self.dims):
                self.bound("a grid", [*self.batch, side], _MOST_POINTS)

    def measurer(self) -> Callable[[Tensor, Tensor, Tensor], None]:
        """The function that fills its third tensor with the distances between the others."""
        if not self.by_products:
            return lambda x1, x2, out: differences.fill_distances(x1, x2, out, self.pairs.p)
        euclidean.declare_distance_temporaries(self)
        return euclidean.fill_distances


def _distances(tiles: _Tiles, out: Tensor) -> Job:
    operands = tiles.x1, tiles.x2, tiles.fill(out, out.dtype, tiles.of_pairs)
    measure, cost = tiles.measurer(), tiles.cost
    return tiles.job(lambda tile: measure(*map(_matrices, tile.tensors(*operands))), cost=cost)


def _gradient(tiles: _Tiles, grad: Tensor, known: Tensor | None, out: Tensor) -> Job:
    weights, total = tiles.read(grad, grad.dtype, tiles.of_pairs), tiles.fill(out, axes=tiles.of_x1)
    given = None if known is None else tiles.read(known, axes=tiles.of_pairs)
    if recomputes := known is None and tiles.pairs.gradient_needs_distances:
        room, measure = tiles.temporary(tiles.of_pairs), tiles.measurer()
    if tiles.by_products:
        euclidean.declare_gradient_temporaries(tiles)
    else:
        tiles.details["fixed_scratch_bytes"] = differences.room_for_parts(tiles.pairs.x2)

    def lengths_in(step: Tile, x1: Tensor, x2: Tensor, like: Tensor) -> Tensor:
        if not recomputes:
            return _matrices(step.read(given or tiles.x1))  # For p=1 the kernel reads none.
        lengths = _matrices(step.temporary(room))
        if like.stride(1) >= like.stride(2):
            measure(x1, x2, lengths)
            return lengths
        lengths = lengths.view(like.mT.shape)  # So that both run along memory the same way.
        measure(x2, x1, lengths)
        return lengths.mT

    def kernel(tile: Tile) -> None:
        result = _matrices(tile.write(total))  # Perhaps a view of a huge tensor, unfit for zero_.
        for step in tile.steps():
            x1, x2, grads = map(_matrices, step.tensors(tiles.x1, tiles.x2, weights))
            tensors = x1, x2, grads, lengths_in(step, x1, x2, grads), result
            if tiles.by_products:
                euclidean.add_gradient(*tensors, step.is_first)
            else:
                differences.add_gradient(*tensors, tiles.pairs.p, step.is_first)

    summed = tiles.summed_into(out)
    tiles.bound("a sum in one thread", summed, _LONGEST_LOOP)
    # A slope is about twice the work of a distance.
    return tiles.job(kernel, reduced=summed, cost=tiles.cost * (2 + recomputes))


def _matrices(tile: Tensor) -> Tensor:
    """Without the leading batch dimensions, which have length 1."""
    return tile[(0,) * (tile.dim() - 3)]
