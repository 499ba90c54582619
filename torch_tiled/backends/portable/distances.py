"""Pairwise distances and their derivatives in plain torch ops, a tile at a time."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.portable import distance_norms, distance_products
from torch_tiled.backends.portable.distance_norms import norm_, norm_gradient_, weigh_
from torch_tiled.backends.shared.distances import UNCHECKED_PRODUCTS, PairNest, Pairs
from torch_tiled.tiling import PASS, Input, Job, Output, Tile, fits, limits_for

_PRODUCT_SIDE, _DIFFERENCE_SIDE = 1024, 32


class _Tiles(PairNest):
    """What the jobs here share. It hands out tiles with their batch dimensions viewed as one."""

    def matrices(self, tile: Tile, *operands: Input | Output | None) -> list[Any]:
        return [None if each is None else each.flatten(0, -3) for each in tile.tensors(*operands)]

    def sum_over_columns(self, out: Tensor, part: Callable[[Tile], Tensor], **details: Any) -> Job:
        """A job that adds up `part(step)`, which is (batch, rows, dims), in a result like x1."""
        total = self.fill(out, axes=self.of_x1)
        self.temporary(self.of_x1, copies=2)

        def kernel(tile: Tile) -> None:
            result = tile.write(total).zero_()
            for step in tile.steps():
                shape = [step.length(axis) for axis in self.of_x1]
                result.add_(part(step).reshape(shape).sum_to_size(result.shape))

        return self.job(kernel, reduced=self.summed_into(out), **details)


class _Products(_Tiles):
    def __init__(self, pairs: Pairs, rooms: int) -> None:
        super().__init__(pairs, "portable", _PRODUCT_SIDE)
        self._rooms = [self.temporary(self.of_pairs) for _ in range(rooms)]
        distance_products.declare_temporaries(self)
        # In multiply-adds: enough that a tile stays short if many pairs are recomputed.
        cost = 8 if self.device.type == "cpu" else 32
        self.details.update(cost=cost, preferred_scratch_bytes=96 * 2**20)

    def rooms(self, tile: Tile) -> list[Tensor]:
        return [tile.temporary(room).flatten(0, -3) for room in self._rooms]


class _Differences(_Tiles):
    def __init__(self, pairs: Pairs, copies: int, *, whole_dims: bool = True) -> None:
        """For a kernel that allocates so many `copies` of the differences."""
        side = _DIFFERENCE_SIDE if whole_dims else 1
        super().__init__(pairs, "portable", side, whole_dims=whole_dims)
        self._differences = self.temporary(self.of_terms)
        self.temporary(self.of_terms, copies=copies)
        self.temporary(self.of_pairs, copies=6)  # What taking their norms needs.

    def differences(self, tile: Tile) -> Tensor:
        """(batch, rows, columns, dims), for the caller to overwrite."""
        x1, x2 = self.matrices(tile, self.x1, self.x2)
        room = tile.temporary(self._differences).flatten(0, -4)
        return torch.sub(x1.unsqueeze(-2), x2.unsqueeze(-3), out=room)

    def lengths(self, tile: Tile) -> Tensor:
        return norm_(self.differences(tile), self.pairs.p)

    def directions(self, v1: Tensor, v2: Tensor) -> Callable[[Tile], Tensor]:
        """How each difference moves when x1 moves along v1 and x2 along v2."""
        operands = self.read(v1, axes=self.of_x1), self.read(v2, axes=self.of_x2)

        def at(tile: Tile) -> Tensor:
            first, second = self.matrices(tile, *operands)
            return first.unsqueeze(-2) - second.unsqueeze(-3)

        return at


def distances(pairs: Pairs, out: Tensor) -> Job:
    """Fills `out`, which is (*batch, rows, columns)."""
    if distance_products.suits_products(pairs) and fits(job := _distances_by_products(pairs, out)):
        return job
    job = _distances_by_differences(pairs, out, whole_dims=True)
    return job if fits(job) else _distances_by_differences(pairs, out, whole_dims=False)


def _distances_by_products(pairs: Pairs, out: Tensor) -> Job:
    tiles, checked = _Products(pairs, rooms=2), pairs.compute_mode != UNCHECKED_PRODUCTS
    result = tiles.fill(out, axes=tiles.of_pairs)

    def kernel(tile: Tile) -> None:
        x1, x2, lengths = tiles.matrices(tile, tiles.x1, tiles.x2, result)
        squares, norms = tiles.rooms(tile)
        distance_products.distances(x1, x2, lengths, squares, norms, checked=checked)

    return tiles.job(kernel)


def _distances_by_differences(pairs: Pairs, out: Tensor, *, whole_dims: bool) -> Job:
    tiles = _Differences(pairs, 0, whole_dims=whole_dims)
    result = tiles.fill(out, axes=tiles.of_pairs)
    if not whole_dims:
        tiles.temporary([*tiles.of_pairs, 2])

    def join(total: Tensor, part: Tensor) -> Tensor:
        """The norm of a row is the norm of the norms of its parts."""
        return total.add_(part) if pairs.p == 0 else norm_(torch.stack([total, part], -1), pairs.p)

    def kernel(tile: Tile) -> None:
        total = reduce(join, map(tiles.lengths, tile.steps()))
        tile.write(result).flatten(0, -3).copy_(total)

    cost = 4 * PASS  # The differences, their sizes, their powers and the sum.
    return tiles.job(kernel, cost=cost, reduced=[tiles.dims])


def gradient(pairs: Pairs, grad: Tensor, known: Tensor | None, out: Tensor) -> Job:
    """The gradient of x1, for p > 0. `out` is summed along batch dimensions of length 1.

    `known` holds the distances at full working precision; without it they are recomputed.
    """
    suits = distance_products.suits_products(pairs)
    if suits and fits(job := _gradient_by_products(pairs, grad, known, out)):
        return job
    recomputes = known is None and pairs.gradient_needs_distances
    job = _gradient_by_differences(pairs, grad, known, out, whole_dims=True)
    if recomputes or fits(job):
        return job
    return _gradient_by_differences(pairs, grad, known, out, whole_dims=False)


def _gradient_by_products(pairs: Pairs, grad: Tensor, known: Tensor | None, out: Tensor) -> Job:
    tiles = _Products(pairs, rooms=3 if known is None else 1)
    tiles.columns.most = min(2 * _PRODUCT_SIDE, limits_for(pairs.device).max_inner)
    given = [None if x is None else tiles.read(x, axes=tiles.of_pairs) for x in (grad, known)]

    def part(step: Tile) -> Tensor:
        x1, x2, weights, lengths = tiles.matrices(step, tiles.x1, tiles.x2, *given)
        spare, *others = tiles.rooms(step)
        if lengths is None:
            lengths, squares = others
            distance_products.distances(x1, x2, lengths, squares, spare)
        return distance_products.gradient(x1, x2, weights, lengths, spare)

    return tiles.sum_over_columns(out, part)


def _gradient_by_differences(
    pairs: Pairs, grad: Tensor, known: Tensor | None, out: Tensor, *, whole_dims: bool
) -> Job:
    tiles = _Differences(pairs, 0 if pairs.p == 2 else 3, whole_dims=whole_dims)
    given = [None if x is None else tiles.read(x, axes=tiles.of_pairs) for x in (grad, known)]

    def part(step: Tile) -> Tensor:
        weights, lengths = tiles.matrices(step, *given)
        if lengths is None and pairs.gradient_needs_distances:
            lengths = tiles.lengths(step)
        terms = norm_gradient_(tiles.differences(step), lengths, pairs.p)
        return weigh_(terms, weights, lengths).sum(-2)

    cost = 6 * PASS  # The differences, three ops for their slopes, the weights and the sum.
    return tiles.sum_over_columns(out, part, cost=cost)


def slopes(pairs: Pairs, v1: Tensor, v2: Tensor, out: Tensor) -> Job:
    """How fast each distance changes when x1 moves along v1 and x2 along v2, for p > 0."""
    tiles = _Differences(pairs, 3)
    directions, result = tiles.directions(v1, v2), tiles.fill(out, axes=tiles.of_pairs)

    def kernel(tile: Tile) -> None:
        lengths = tiles.lengths(tile)
        terms = norm_gradient_(tiles.differences(tile), lengths, pairs.p)
        tile.write(result).flatten(0, -3).copy_(terms.mul_(directions(tile)).sum(-1))

    return tiles.job(kernel, cost=12 * PASS)  # The distances, their gradient, and the directions.


def curvature(pairs: Pairs, grad: Tensor, v1: Tensor, v2: Tensor, out: Tensor) -> Job:
    """How fast `gradient` changes when x1 moves along v1 and x2 along v2, for 0 < p < inf."""
    tiles = _Differences(pairs, 4)
    directions, weights = tiles.directions(v1, v2), tiles.read(grad, axes=tiles.of_pairs)

    def part(step: Tile) -> Tensor:
        lengths, differences = tiles.lengths(step), tiles.differences(step)
        terms = distance_norms.norm_curvature_(differences, lengths, directions(step), pairs.p)
        return weigh_(terms, step.read(weights).flatten(0, -3), lengths).sum(-2)

    cost = 20 * PASS  # As for `slopes`, and eight more ops for the Hessian.
    return tiles.sum_over_columns(out, part, cost=cost)
