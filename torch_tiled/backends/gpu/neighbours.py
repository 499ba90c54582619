"""The jobs of `knn` and `radius`. Each query's list is kept in the result's own indices."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_tiled.backends.gpu.kernels import FLOAT_DTYPES
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.gpu.searching import Goal, Searcher
from torch_tiled.backends.portable import neighbours as portable
from torch_tiled.backends.shared.neighbours import METRICS, Ragged, Search, longest_list
from torch_tiled.tiling import Job, Tile, inside_op, run


def _searches() -> Iterator[Search]:
    """Whole numbers and wide angles, so that rounding reorders nothing and ties are exact."""

    def whole(*shape: int) -> Tensor:
        return torch.randint(-3, 4, shape).float()

    for number, metric in enumerate(each for each in METRICS if each != "cosine"):
        dtype = FLOAT_DTYPES[number % len(FLOAT_DTYPES)]
        queries, points = whole(1, 12, 19).to(dtype)[:, 1:], whole(1, 19, 275).to(dtype).mT
        points[0, 5, 2] = math.nan
        yield Search(queries, points, metric, number % 2 == 0)
    yield Search(whole(1, 5, 300), whole(1, 130, 300), "sqeuclidean")
    angles = torch.arange(80.0)[None, :, None] * 0.035
    plane = torch.eye(2, 11)
    queries, points = (x.cos() * plane[0] + x.sin() * plane[1] for x in (angles + 0.01, angles))
    points[0, 4] = 0
    yield Search(queries[:, :6] * 5, points, "cosine")
    for scale in (2.0**-100, 2.0**100, 1.0):
        yield Search(whole(1, 5, 1) * scale, whole(1, 200, 1) * scale, "euclidean")


def _nearest_cases() -> Iterator[Arguments]:
    def case(search: Search, k: int) -> Arguments:
        shape = *search.queries.shape[:2], k
        return search, search.queries.new_zeros(shape), torch.zeros(shape, dtype=torch.int64)

    yield from (case(search, 7) for search in _searches())
    queries, points = (torch.randint(-3, 4, (2, count, 9)).float() for count in (2, 1300))
    yield case(Search(queries, points[:1].expand(2, -1, -1), "sqeuclidean", True, 1), 1100)


def _count_cases() -> Iterator[Arguments]:
    """Each radius takes in some points, and is none of the distances."""
    radii = {"euclidean": 10.1, "manhattan": 35.5, "chebyshev": 4.5, "cosine": 0.3}
    for search in _searches():
        r = (radii | {"inner_product": 13.5, "sqeuclidean": 7.3 * search.dims})[search.metric]
        yield search, r, torch.zeros(search.queries.shape[:2], dtype=torch.int64)


def _list_cases() -> Iterator[Arguments]:
    for search, r, counts in _count_cases():
        with inside_op():
            run("self-check", portable.count_within(search, r, counts))
        offsets = torch.cat([counts.new_zeros(1), counts[0].cumsum(0)])
        indices = offsets.new_zeros(int(offsets[-1]))
        yield search, r, Ragged(offsets, indices, indices.to(search.queries.dtype))


@native_route("knn", portable.nearest, _nearest_cases, breaks_ties=True)
def nearest(search: Search, distances: Tensor, indices: Tensor) -> Job | None:
    if not (tiles := Searcher(search)).is_expressible():
        return None
    axes = [*tiles.of_queries, None]
    outputs = [tiles.fill(each, axes=axes, contiguous=True) for each in (indices, distances)]

    def kernel(tile: Tile) -> None:
        entries, found = map(tile.write, outputs)
        for step in tile.steps():
            tiles.add_pairs(step, Goal.LIST, entries)
        tiles.finish(entries, found)

    return tiles.gpu_job(kernel, indices.shape[-1])


@native_route("radius_count", portable.count_within, _count_cases, breaks_ties=True)
def count_within(search: Search, r: float, counts: Tensor) -> Job | None:
    if not (tiles := Searcher(search)).is_expressible():
        return None
    result = tiles.fill(counts, axes=tiles.of_queries, contiguous=True)

    def kernel(tile: Tile) -> None:
        total = tile.write(result)
        for step in tile.steps():
            tiles.add_pairs(step, Goal.COUNT, total, r=r)

    return tiles.gpu_job(kernel, 1)


@native_route("radius_list", portable.list_within, _list_cases)
def list_within(search: Search, r: float, result: Ragged) -> Job | None:
    """Each list is the query's nearest so many points, whichever route counted them."""
    if not (tiles := Searcher(search)).is_expressible():
        return None
    all_offsets = result.offsets.cpu()

    def kernel(tile: Tile) -> None:
        offsets = all_offsets[tile.start(tiles.rows) :][: tile.length(tiles.rows) + 1]
        span = slice(int(offsets[0]), int(offsets[-1]))
        if span.start == span.stop:
            return
        entries, offsets = result.indices[span], offsets.to(search.device)
        for step in tile.steps():
            tiles.add_pairs(step, Goal.RAGGED_LIST, entries, offsets)
        tiles.finish(entries, result.distances[span])

    return tiles.gpu_job(kernel, max(longest_list(all_offsets), 1))
