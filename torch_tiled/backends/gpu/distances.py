"""Pairwise distances and their gradient in Metal, written in place with no difference tensor."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_tiled.backends.gpu import metal
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import distances as portable
from torch_tiled.backends.shared.distances import UNCHECKED_PRODUCTS, PairAxes, Pairs
from torch_tiled.tiling import UNLIMITED, Bound, Input, Job, Output, Temporary, Tile

_SIDE, _TILE = 16, 64  # As in distances.metal.
_GROUP = (_SIDE, _SIDE, 1)
_NORMS = {0: "NORM_COUNT", 1: "NORM_SUM", 2: "NORM_EUCLIDEAN", math.inf: "NORM_LARGEST"}
_COSTS = {0: 8, 1: 8, 2: 16, math.inf: 8}  # For p=2, room for pairs that are computed again.
_POWER_COST = 128
_LONGEST_LOOP = 2**17  # Of one thread, which the watchdog would otherwise end.
_LONGEST_GRID = 2**30
_FEWEST_PAIRS = 64  # In one matrix. Below this nearly every thread of a group would idle.
_CASE_NORMS = (0.0, 1.0, 2.0, math.inf, 0.5, 3.0)


def _case_pairs() -> Iterator[Pairs]:
    """Sizes that end inside a group, strides, offsets, a shared batch and repeated points."""
    for p, dtype in itertools.product(_CASE_NORMS, metal.FLOAT_DTYPES):
        x1 = torch.randn(2, 68, 19).to(dtype)[:, 1:]
        x2 = torch.randn(1, 19, 35).to(dtype).mT
        x2[0, :2] = x1[1, -2:]
        yield Pairs(x1, x2.expand(2, -1, -1), p)
    for p, scale in itertools.product((2.0, 3.0), (1e-30, 1e30)):
        yield Pairs(torch.randn(1, 9, 3) * scale, torch.randn(1, 70, 3) * scale, p)
    yield Pairs(torch.randn(1, 9, 1000) + 1e4, torch.randn(1, 8, 1000) + 1e4, 2.0)


def _matrix_of(pairs: Pairs) -> Tensor:
    return torch.randn(*pairs.x1.shape[:2], pairs.x2.shape[1]).to(pairs.x1.dtype)


def _distance_cases() -> Iterator[Arguments]:
    return ((pairs, _matrix_of(pairs)) for pairs in _case_pairs())


def _gradient_cases() -> Iterator[Arguments]:
    for pairs in _case_pairs():
        if pairs.p > 0:
            yield pairs, _matrix_of(pairs), None, torch.zeros_like(pairs.x1)
            swapped = Pairs(pairs.x2, pairs.x1, pairs.p)
            yield swapped, _matrix_of(pairs).mT, None, torch.zeros_like(pairs.x2[:1])
    pairs = Pairs(torch.randn(1, 9, 3), torch.randn(1, 21, 3), 2.0)
    yield pairs, _matrix_of(pairs), torch.cdist(pairs.x1, pairs.x2), torch.zeros_like(pairs.x1)


@native_route("cdist", reference=portable.distances, cases=_distance_cases)
def distances(pairs: Pairs, out: Tensor) -> Job | None:
    if not _is_expressible(pairs):
        return None
    axes, x1, x2 = _loops(pairs)
    result = Output(out, axes.of_pairs)

    def kernel(tile: Tile) -> None:
        _launch_distances(tile.read(x1), tile.read(x2), tile.write(result), pairs.p)

    return Job(
        route="metal",
        device=pairs.device,
        axes=axes.all,
        operands=[x1, x2, result],
        kernel=kernel,
        cost=_cost(pairs),
        native=True,
    )


@native_route("cdist_backward", reference=portable.gradient, cases=_gradient_cases)
def gradient(pairs: Pairs, grad: Tensor, known: Tensor | None, out: Tensor) -> Job | None:
    if not _is_expressible(pairs):
        return None
    axes, x1, x2 = _loops(pairs)
    weights = Input(grad, axes.of_pairs)
    total = Output(out, axes.of_x1, torch.float32)
    given = None if known is None else Input(known, axes.of_pairs, torch.float32)
    recomputes = known is None and pairs.gradient_needs_distances
    room = Temporary(axes.of_pairs, torch.float32)

    def lengths_in(step: Tile) -> Tensor:
        if not recomputes:
            return step.read(given or x1)  # For p=1 the kernel reads none.
        lengths = step.temporary(room)
        _launch_distances(step.read(x1), step.read(x2), lengths, pairs.p)
        return lengths

    def kernel(tile: Tile) -> None:
        result = tile.write(total)  # Perhaps a view of a huge tensor, unfit for torch's zero_.
        for number, step in enumerate(tile.steps()):
            inputs = step.read(x1), step.read(x2), step.read(weights), lengths_in(step)
            _launch_gradient(*inputs, result, pairs.p, is_first=number == 0)

    summed = axes.summed_into(out)
    return Job(
        route="metal",
        device=pairs.device,
        axes=axes.all,
        reduced=summed,
        operands=[x1, x2, weights, total, *([given] if given else [])],
        temporaries=[room] if recomputes else [],
        bounds=[Bound("a sum in one thread", summed, _LONGEST_LOOP)],
        kernel=kernel,
        cost=_cost(pairs) * (2 + recomputes) * _SIDE // min(axes.dims.extent, _SIDE),
        native=True,
    )


def _is_expressible(pairs: Pairs) -> bool:
    (rows, dims), columns = pairs.x1.shape[-2:], pairs.x2.shape[-2]
    return (
        pairs.x1.dtype in metal.FLOAT_DTYPES
        and dims <= _LONGEST_LOOP
        and rows * columns >= _FEWEST_PAIRS
        and (pairs.p in _NORMS or 1e-30 < pairs.p < 1e30)
        # That mode asks for the speed of Apple's matrix product.
        and not (pairs.p == 2 and pairs.compute_mode == UNCHECKED_PRODUCTS)
    )


def _loops(pairs: Pairs) -> tuple[PairAxes, Input, Input]:
    axes = PairAxes(pairs, side=16 * _TILE, least_dims=UNLIMITED)
    for axis in axes.batch[:-1]:
        axis.most = 1  # The kernels have one batch dimension.
    for axis in (axes.batch[-1], axes.rows, axes.columns):
        axis.most = _LONGEST_GRID
    axes.rows.granule = axes.columns.granule = _TILE
    x1, x2 = Input(pairs.x1, axes.of_x1, torch.float32), Input(pairs.x2, axes.of_x2, torch.float32)
    return axes, x1, x2


def _cost(pairs: Pairs) -> int:
    """A group takes as long for one pair as for a full block."""
    used = min(pairs.x1.shape[-2], _TILE) * min(pairs.x2.shape[-2], _TILE)
    return _COSTS.get(pairs.p, _POWER_COST) * _TILE**2 // used


def _kernel(name: str, matrix: Tensor, p: float) -> metal.Kernel:
    return metal.kernel("distances", name, SCALAR=matrix.dtype, NORM=_NORMS.get(p, "NORM_POWER"))


def _with_strides(*tensors: Tensor) -> list[metal.Argument]:
    return [argument for each in tensors for argument in (each, each.stride()[-3:])]


def _launch_distances(x1: Tensor, x2: Tensor, out: Tensor, p: float) -> None:
    batch, rows, columns = out.shape[-3:]
    _kernel("distances", out, p)(
        *_with_strides(x1, x2, out),
        (rows, columns, x1.shape[-1]),
        float(p),
        groups=(metal.groups_for(columns, _TILE), metal.groups_for(rows, _TILE), batch),
        group_size=_GROUP,
    )


def _launch_gradient(
    x1: Tensor, x2: Tensor, grad: Tensor, lengths: Tensor, out: Tensor, p: float, *, is_first: bool
) -> None:
    batch, rows, dims = out.shape[-3:]
    _kernel("add_gradient", grad, p)(
        *_with_strides(x1, x2, grad, lengths, out),
        (rows, x2.shape[-2], dims, grad.shape[-3] // batch, int(is_first)),
        float(p),
        groups=(metal.groups_for(dims, _SIDE), metal.groups_for(rows, _TILE), batch),
        group_size=_GROUP,
    )
