"""The k nearest points in Metal, for small k, with no distance leaving its threadgroup."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_tiled.backends.gpu import metal
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import metrics
from torch_tiled.backends.portable import neighbours as portable
from torch_tiled.backends.shared.neighbours import METRICS, Best, Nearest, Search, SearchTiles
from torch_tiled.tiling import Axis, Bound, Job, Temporary, Tile

_SIDE, _TILE, _LISTS = 16, 64, 4  # As in neighbours.metal.
_MOST_K = 32  # A list is kept by insertion.
_FEWEST_QUERIES = 8  # Below this nearly every thread of a group would idle.
_BUSY_GROUPS, _MOST_SLICES = 256, 64
_LONGEST_LOOP = 2**22  # Of one group over points and dimensions, which the watchdog would end.
_LONGEST_GRID = 2**30


def _cases() -> Iterator[Arguments]:
    """Whole numbers and wide angles, so that rounding reorders nothing and ties are exact."""

    def case(search: Search, k: int) -> Arguments:
        shape = *search.queries.shape[:2], k
        return search, search.queries.new_zeros(shape), torch.zeros(shape, dtype=torch.int64)

    def whole(*shape: int) -> Tensor:
        return torch.randint(-3, 4, shape).float()

    for number, metric in enumerate(each for each in METRICS if each != "cosine"):
        dtype = metal.FLOAT_DTYPES[number % len(metal.FLOAT_DTYPES)]
        queries, points = whole(2, 68, 19).to(dtype)[:, 1:], whole(1, 19, 75).to(dtype).mT
        points[0, 5, 2] = math.nan
        yield case(Search(queries, points.expand(2, -1, -1), metric, number % 2 == 0, 3), 5)
    for scale in (2.0**-100, 2.0**100):
        yield case(Search(whole(1, 9, 1) * scale, whole(1, 200, 1) * scale, "euclidean"), _MOST_K)
    angles = torch.arange(10.0)[None] * 0.3
    queries, points = (torch.stack([x.cos(), x.sin()], -1) for x in (angles + 0.1, angles))
    points[0, 4] = 0
    yield case(Search(queries * 5, points, "cosine"), 10)


class _Nearest(Nearest):
    def __init__(self, tiles: SearchTiles, distances: Tensor, indices: Tensor) -> None:
        super().__init__(tiles, distances, indices)
        groups = tiles.batch.extent * metal.groups_for(tiles.rows.extent, _TILE)
        useful = metal.groups_for(tiles.columns.extent, 2 * _TILE)
        self.slices = min(metal.groups_for(_BUSY_GROUPS, groups), useful, _MOST_SLICES)
        shape: list[Axis | int] = [*tiles.of_queries, self.slices * _LISTS * self.k]
        self._lists = [Temporary(shape, dtype) for dtype in (torch.int32, torch.int64)]
        self.temporaries += self._lists

    def add(self, state: Best, step: Tile) -> Best:
        tiles, metric = self.tiles, self.tiles.search.metric
        queries = metrics.prepared(step.read(tiles.queries), metric)
        points = metrics.prepared(step.read(tiles.points), metric)
        batch, rows, dims = queries.shape
        lists = [step.temporary(each) for each in self._lists]
        numbering = tiles.first_index(step), tiles.self_shift(step)
        metal.kernel("neighbours", "select_nearest", METRIC=METRICS.index(metric))(
            queries,
            queries.stride(),
            points,
            points.stride(),
            state.ranks,
            *lists,
            (rows, points.shape[1], dims, self.k, *numbering),
            groups=(self.slices, metal.groups_for(rows, _TILE), batch),
            group_size=(_SIDE, _SIDE, 1),
        )
        metal.kernel("neighbours", "merge_lists", METRIC=METRICS.index(metric))(
            *lists,
            *state,
            (batch * rows, self.slices * _LISTS, self.k),
            groups=metal.groups_for(batch * rows, _TILE),
            group_size=_TILE,
        )
        return state


@native_route("knn", reference=portable.nearest, cases=_cases)
def nearest(search: Search, distances: Tensor, indices: Tensor) -> Job | None:
    count, dims = search.queries.shape[1:]
    if indices.shape[-1] > _MOST_K or count < _FEWEST_QUERIES or _TILE * dims > _LONGEST_LOOP:
        return None
    tiles = SearchTiles(search, torch.float32, efficient_queries=_BUSY_GROUPS * _TILE)
    kernel = _Nearest(tiles, distances, indices)
    tiles.rows.granule = tiles.columns.granule = _TILE
    tiles.columns.most = kernel.slices * (_LONGEST_LOOP // (dims + _SIDE))
    is_cosine = search.metric == "cosine"
    sides = (tiles.of_queries, tiles.of_points) if is_cosine else ()
    unit_rows = [Temporary([*axes, dims + 1], torch.float32, copies=3) for axes in sides]
    return tiles.job(
        "metal",
        kernel,
        kernel.outputs,
        temporaries=[*kernel.temporaries, *unit_rows],
        bounds=[Bound("a grid", tiles.of_queries, _LONGEST_GRID)],
        # A group takes as long for a few queries as for a full tile.
        cost=16 * (dims + _SIDE) * _TILE // min(count, _TILE),
        native=not is_cosine,
    )


def count_within(search: Search, r: float, counts: Tensor) -> None:
    """Left to the portable route."""


def list_within(search: Search, r: float, result: object) -> None:
    """Left to the portable route."""
