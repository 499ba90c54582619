"""Pairwise distances and their derivatives in plain torch ops, a tile at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_tiled.backends.costs import PASS
from torch_tiled.backends.portable import distance_products
from torch_tiled.backends.portable.distance_norms import (
    norm_,
    norm_curvature_,
    norm_gradient_,
    weigh_,
)
from torch_tiled.backends.shared.distances import UNCHECKED_PRODUCTS, PairAxes, Pairs
from torch_tiled.tiling import (
    UNLIMITED,
    Axis,
    Input,
    Job,
    Output,
    Temporary,
    Tile,
    fits,
    limits_for,
)

_PRODUCT_SIDE, _DIFFERENCE_SIDE = 1024, 32


class _Tiles:
    """What the jobs here share. It hands out tiles with their batch dimensions viewed as one."""

    def __init__(self, pairs: Pairs, *, products: bool = False, whole_dims: bool = True) -> None:
        side = _PRODUCT_SIDE if products else _DIFFERENCE_SIDE if whole_dims else 1
        self.axes = axes = PairAxes(pairs, side=side, least_dims=UNLIMITED if whole_dims else 1)
        self.pairs = pairs
        self.dtype = pairs.working_dtype
        self.operands: list[Input | Output] = []
        self.x1, self.x2 = self.input(pairs.x1, axes.of_x1), self.input(pairs.x2, axes.of_x2)
        self._differences = Temporary(axes.all, self.dtype)

    def input(self, tensor: Tensor, axes: Sequence[Axis]) -> Input:
        operand = Input(tensor, axes, self.dtype, contiguous=len(self.axes.batch) > 1)
        self.operands.append(operand)
        return operand

    def output(self, tensor: Tensor, axes: Sequence[Axis]) -> Output:
        operand = Output(tensor, axes, self.dtype, contiguous=len(self.axes.batch) > 1)
        self.operands.append(operand)
        return operand

    def read(self, tile: Tile, operand: Input) -> Tensor:
        return tile.read(operand).flatten(0, -3)

    def differences(self, tile: Tile) -> Tensor:
        """(batch, rows, columns, dims), for the caller to overwrite."""
        x1, x2 = self.read(tile, self.x1), self.read(tile, self.x2)
        room = tile.temporary(self._differences).flatten(0, -4)
        return torch.sub(x1.unsqueeze(-2), x2.unsqueeze(-3), out=room)

    def direct_temporaries(self, copies: int) -> list[Temporary]:
        """The differences, `copies` more like them, and what taking their norms needs."""
        more = [Temporary(self.axes.all, self.dtype, copies)] if copies else []
        return [self._differences, *more, Temporary(self.axes.of_pairs, self.dtype, copies=6)]

    def job(
        self,
        kernel: Callable[[Tile], None],
        temporaries: Sequence[Temporary],
        *,
        cost: int,
        reduced: Sequence[Axis] = (),
    ) -> Job:
        return Job(
            route="portable",
            device=self.pairs.device,
            axes=self.axes.all,
            reduced=reduced,
            operands=self.operands,
            temporaries=temporaries,
            kernel=kernel,
            cost=cost,
            preferred_scratch_bytes=96 * 2**20 if cost < PASS else None,
        )

    def sum_over_columns(
        self,
        out: Tensor,
        part: Callable[[Tile], Tensor],
        temporaries: Sequence[Temporary],
        *,
        cost: int,
    ) -> Job:
        """A job that adds up `part(step)`, which is (batch, rows, dims), in a result like x1."""
        total = self.output(out, self.axes.of_x1)

        def kernel(tile: Tile) -> None:
            result = tile.write(total).zero_()
            for step in tile.steps():
                shape = [step.length(axis) for axis in self.axes.of_x1]
                result.add_(part(step).reshape(shape).sum_to_size(result.shape))

        temporaries = [*temporaries, Temporary(self.axes.of_x1, self.dtype, copies=2)]
        return self.job(kernel, temporaries, cost=cost, reduced=self.axes.summed_into(out))

    def product_cost(self) -> int:
        """In multiply-adds: enough that a tile stays short if many pairs are recomputed."""
        return 8 if self.pairs.device.type == "cpu" else 32


def distances(pairs: Pairs, out: Tensor) -> Job:
    """Fills `out`, which is (*batch, rows, columns)."""
    if distance_products.suits_products(pairs) and fits(job := _distances_by_products(pairs, out)):
        return job
    job = _distances_by_differences(_Tiles(pairs), out)
    return job if fits(job) else _distances_by_differences(_Tiles(pairs, whole_dims=False), out)


def _distances_by_products(pairs: Pairs, out: Tensor) -> Job:
    tiles = _Tiles(pairs, products=True)
    result = tiles.output(out, tiles.axes.of_pairs)
    rooms = [Temporary(tiles.axes.of_pairs, tiles.dtype) for _ in range(2)]

    def kernel(tile: Tile) -> None:
        distance_products.distances(
            tiles.read(tile, tiles.x1),
            tiles.read(tile, tiles.x2),
            tile.write(result).flatten(0, -3),
            *(tile.temporary(room).flatten(0, -3) for room in rooms),
            checked=pairs.compute_mode != UNCHECKED_PRODUCTS,
        )

    temporaries = [*rooms, *distance_products.temporaries(tiles.axes, tiles.dtype)]
    return tiles.job(kernel, temporaries, cost=tiles.product_cost())


def _distances_by_differences(tiles: _Tiles, out: Tensor) -> Job:
    p = tiles.pairs.p
    result = tiles.output(out, tiles.axes.of_pairs)

    def kernel(tile: Tile) -> None:
        total = None
        for step in tile.steps():
            part = norm_(tiles.differences(step), p)
            if total is None:
                total = part
            elif p == 0:
                total.add_(part)
            else:  # The norm of a row is the norm of the norms of its parts.
                total = norm_(torch.stack([total, part], -1), p)
        assert total is not None
        tile.write(result).flatten(0, -3).copy_(total)

    temporaries = tiles.direct_temporaries(0)
    if tiles.axes.dims.least == 1:
        temporaries.append(Temporary([*tiles.axes.of_pairs, 2], tiles.dtype))
    cost = 4 * PASS  # The differences, their sizes, their powers and the sum.
    return tiles.job(kernel, temporaries, cost=cost, reduced=[tiles.axes.dims])


def gradient(pairs: Pairs, grad: Tensor, known: Tensor | None, out: Tensor) -> Job:
    """The gradient of x1, for p > 0. `out` is summed along batch dimensions of length 1.

    `known` holds the distances at full working precision; without it they are recomputed.
    """
    if distance_products.suits_products(pairs):
        job = _gradient_by_products(pairs, grad, known, out)
        if fits(job):
            return job
    recomputes = known is None and pairs.gradient_needs_distances
    job = _gradient_by_differences(_Tiles(pairs), grad, known, out)
    if recomputes or fits(job):
        return job
    return _gradient_by_differences(_Tiles(pairs, whole_dims=False), grad, known, out)


def _gradient_by_products(pairs: Pairs, grad: Tensor, known: Tensor | None, out: Tensor) -> Job:
    tiles = _Tiles(pairs, products=True)
    axes = tiles.axes
    axes.columns.most = min(2 * _PRODUCT_SIDE, limits_for(pairs.device).max_inner)
    weights = tiles.input(grad, axes.of_pairs)
    given = None if known is None else tiles.input(known, axes.of_pairs)
    rooms = [Temporary(axes.of_pairs, tiles.dtype) for _ in range(1 if given else 3)]

    def part(step: Tile) -> Tensor:
        x1, x2 = tiles.read(step, tiles.x1), tiles.read(step, tiles.x2)
        spare, *others = (step.temporary(room).flatten(0, -3) for room in rooms)
        lengths = tiles.read(step, given) if given else others[0]
        if not given:
            distance_products.distances(x1, x2, lengths, others[1], spare)
        return distance_products.gradient(x1, x2, tiles.read(step, weights), lengths, spare)

    temporaries = [*rooms, *distance_products.temporaries(axes, tiles.dtype)]
    return tiles.sum_over_columns(out, part, temporaries, cost=tiles.product_cost())


def _gradient_by_differences(tiles: _Tiles, grad: Tensor, known: Tensor | None, out: Tensor) -> Job:
    pairs = tiles.pairs
    weights = tiles.input(grad, tiles.axes.of_pairs)
    given = None if known is None else tiles.input(known, tiles.axes.of_pairs)

    def part(step: Tile) -> Tensor:
        lengths = None if given is None else tiles.read(step, given)
        if lengths is None and pairs.gradient_needs_distances:
            lengths = norm_(tiles.differences(step), pairs.p)
        terms = norm_gradient_(tiles.differences(step), lengths, pairs.p)
        return weigh_(terms, tiles.read(step, weights), lengths).sum(-2)

    temporaries = tiles.direct_temporaries(0 if pairs.p == 2 else 3)
    cost = 6 * PASS  # The differences, three ops for their slopes, the weights and the sum.
    return tiles.sum_over_columns(out, part, temporaries, cost=cost)


def _directions(tiles: _Tiles, v1: Tensor, v2: Tensor) -> Callable[[Tile], Tensor]:
    """How each difference moves when x1 moves along v1 and x2 along v2."""
    first, second = tiles.input(v1, tiles.axes.of_x1), tiles.input(v2, tiles.axes.of_x2)
    return lambda tile: (
        tiles.read(tile, first).unsqueeze(-2) - tiles.read(tile, second).unsqueeze(-3)
    )


def slopes(pairs: Pairs, v1: Tensor, v2: Tensor, out: Tensor) -> Job:
    """How fast each distance changes when x1 moves along v1 and x2 along v2, for p > 0."""
    tiles = _Tiles(pairs)
    directions = _directions(tiles, v1, v2)
    result = tiles.output(out, tiles.axes.of_pairs)

    def kernel(tile: Tile) -> None:
        lengths = norm_(tiles.differences(tile), pairs.p)
        terms = norm_gradient_(tiles.differences(tile), lengths, pairs.p)
        tile.write(result).flatten(0, -3).copy_(terms.mul_(directions(tile)).sum(-1))

    cost = 12 * PASS  # The distances, their gradient, and the directions.
    return tiles.job(kernel, tiles.direct_temporaries(3), cost=cost)


def curvature(pairs: Pairs, grad: Tensor, v1: Tensor, v2: Tensor, out: Tensor) -> Job:
    """How fast `gradient` changes when x1 moves along v1 and x2 along v2, for 0 < p < inf."""
    tiles = _Tiles(pairs)
    directions = _directions(tiles, v1, v2)
    weights = tiles.input(grad, tiles.axes.of_pairs)

    def part(step: Tile) -> Tensor:
        lengths = norm_(tiles.differences(step), pairs.p)
        terms = norm_curvature_(tiles.differences(step), lengths, directions(step), pairs.p)
        return weigh_(terms, tiles.read(step, weights), lengths).sum(-2)

    cost = 20 * PASS  # As for `slopes`, and eight more ops for the Hessian.
    return tiles.sum_over_columns(out, part, tiles.direct_temporaries(4), cost=cost)
