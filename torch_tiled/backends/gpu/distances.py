"""The jobs of pairwise distances and their gradient. Results are written in place."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.gpu import differences, euclidean
from torch_tiled.backends.gpu.differences import BLOCK, SIDE
from torch_tiled.backends.gpu.kernels import FLOAT_DTYPES, route_name
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import distances as portable
from torch_tiled.backends.shared.distances import UNCHECKED_PRODUCTS, PairAxes, Pairs
from torch_tiled.tiling import UNLIMITED, Bound, Input, Job, Output, Temporary, Tile, fits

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
    pairs = Pairs(torch.randn(1, 9, 3), torch.randn(1, 21, 3), 2.0)
    yield pairs, _matrix_of(pairs), torch.cdist(pairs.x1, pairs.x2), torch.zeros_like(pairs.x1)


def _checked_distances(pairs: Pairs, out: Tensor) -> Job:
    """The kernels check their products in every mode, so their reference must too."""
    is_unchecked = pairs.compute_mode == UNCHECKED_PRODUCTS
    return portable.distances(Pairs(pairs.x1, pairs.x2, pairs.p) if is_unchecked else pairs, out)


@native_route("cdist", reference=_checked_distances, cases=_distance_cases)
def distances(pairs: Pairs, out: Tensor) -> Job | None:
    if not _is_expressible(pairs):
        return None
    if euclidean.suits(pairs) and fits(job := _distances(pairs, out, by_products=True)):
        return job
    return _distances(pairs, out, by_products=False)


@native_route("cdist_backward", reference=portable.gradient, cases=_gradient_cases)
def gradient(pairs: Pairs, grad: Tensor, known: Tensor | None, out: Tensor) -> Job | None:
    if not _is_expressible(pairs):
        return None
    if euclidean.suits(pairs) and fits(job := _gradient(pairs, grad, known, out, by_products=True)):
        return job
    return _gradient(pairs, grad, known, out, by_products=False)


class _Tiles:
    def __init__(self, pairs: Pairs, by_products: bool) -> None:
        self.pairs, self.by_products = pairs, by_products
        self.axes = axes = PairAxes(
            pairs, side=(32 if by_products else 16) * BLOCK, least_dims=UNLIMITED
        )
        for axis in axes.batch[:-1]:
            axis.most = 1  # The kernels have one batch dimension.
        axes.rows.granule = axes.columns.granule = BLOCK
        self.x1 = Input(pairs.x1, axes.of_x1, torch.float32)
        self.x2 = Input(pairs.x2, axes.of_x2, torch.float32)
        # A group takes as long for one pair as for a full block.
        used = min(axes.rows.extent, BLOCK) * min(axes.columns.extent, BLOCK)
        self.cost = _COSTS.get(pairs.p, _POWER_COST) * BLOCK**2 // used
        self.cost *= -(-SIDE // axes.dims.extent)

    def points(self, tile: Tile) -> tuple[Tensor, Tensor]:
        return _matrices(tile.read(self.x1)), _matrices(tile.read(self.x2))

    def fill(self, x1: Tensor, x2: Tensor, out: Tensor) -> None:
        if self.by_products:
            euclidean.fill_distances(x1, x2, out)
        else:
            differences.fill_distances(x1, x2, out, self.pairs.p)

    def fill_temporaries(self) -> list[Temporary]:
        device = self.pairs.device
        return euclidean.distance_temporaries(self.axes, device) if self.by_products else []

    def job(self, operands: list[Input | Output], bounds: list[Bound], **details: Any) -> Job:
        device, axes = self.pairs.device, self.axes
        if self.by_products:
            sides = [axes.rows, axes.columns, axes.dims]
            bounds += [Bound("a grid", [*axes.batch, side], _MOST_POINTS) for side in sides]
        return Job(
            route=route_name(device) + ", products" * self.by_products,
            device=device,
            axes=axes.all,
            operands=[self.x1, self.x2, *operands],
            bounds=bounds,
            native=True,
            preferred_scratch_bytes=_PRODUCT_SCRATCH if self.by_products else None,
            **details,
        )


def _distances(pairs: Pairs, out: Tensor, *, by_products: bool) -> Job:
    tiles = _Tiles(pairs, by_products)
    result = Output(out, tiles.axes.of_pairs)

    def kernel(tile: Tile) -> None:
        tiles.fill(*tiles.points(tile), _matrices(tile.write(result)))

    temporaries = tiles.fill_temporaries()
    return tiles.job([result], [], kernel=kernel, temporaries=temporaries, cost=tiles.cost)


def _gradient(
    pairs: Pairs, grad: Tensor, known: Tensor | None, out: Tensor, *, by_products: bool
) -> Job:
    tiles = _Tiles(pairs, by_products)
    axes = tiles.axes
    weights, total = Input(grad, axes.of_pairs), Output(out, axes.of_x1, torch.float32)
    given = None if known is None else Input(known, axes.of_pairs, torch.float32)
    recomputes = known is None and pairs.gradient_needs_distances
    room = Temporary(axes.of_pairs, torch.float32)

    def lengths_in(step: Tile, x1: Tensor, x2: Tensor, like: Tensor) -> Tensor:
        if not recomputes:
            return _matrices(step.read(given or tiles.x1))  # For p=1 the kernel reads none.
        lengths = _matrices(step.temporary(room))
        if like.stride(1) >= like.stride(2):
            tiles.fill(x1, x2, lengths)
            return lengths
        lengths = lengths.view(like.mT.shape)  # So that both run along memory the same way.
        tiles.fill(x2, x1, lengths)
        return lengths.mT

    def kernel(tile: Tile) -> None:
        result = _matrices(tile.write(total))  # Perhaps a view of a huge tensor, unfit for zero_.
        for number, step in enumerate(tile.steps()):
            points, grads = tiles.points(step), _matrices(step.read(weights))
            tensors = *points, grads, lengths_in(step, *points, grads), result
            if by_products:
                euclidean.add_gradient(*tensors, is_first=number == 0)
            else:
                differences.add_gradient(*tensors, pairs.p, is_first=number == 0)

    summed = axes.summed_into(out)
    temporaries = [room, *tiles.fill_temporaries()] if recomputes else []
    if by_products:
        temporaries += euclidean.gradient_temporaries(axes, pairs.device)
    return tiles.job(
        [weights, total, *filter(None, [given])],
        [Bound("a sum in one thread", summed, _LONGEST_LOOP)],
        reduced=summed,
        temporaries=temporaries,
        kernel=kernel,
        cost=tiles.cost * (2 + recomputes),  # A slope is about twice the work of a distance.
    )


def _is_expressible(pairs: Pairs) -> bool:
    (rows, dims), columns = pairs.x1.shape[-2:], pairs.x2.shape[-2]
    return (
        pairs.x1.dtype in FLOAT_DTYPES
        and dims <= _LONGEST_LOOP
        and rows * columns >= _FEWEST_PAIRS
        and (pairs.p in differences.NORMS or 1e-30 < pairs.p < 1e30)
    )


def _matrices(tile: Tensor) -> Tensor:
    """Without the leading batch dimensions, which have length 1."""
    return tile[(0,) * (tile.dim() - 3)]
