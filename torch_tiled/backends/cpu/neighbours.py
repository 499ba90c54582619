"""Neighbour searches on the fused kernels of csrc/cpu/neighbours.cpp."""

import enum
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_tiled.backends.costs import PASS, SORT
from torch_tiled.backends.portable.neighbour_metrics import has_product_form
from torch_tiled.backends.shared.best import Best
from torch_tiled.backends.shared.neighbours import (
    METRICS,
    Nearest,
    Ragged,
    Search,
    SearchTiles,
    key_of_radius,
)
from torch_tiled.common import native
from torch_tiled.tiling import Job, Output, Temporary, Tile, limits_for

_MOST_ROWS = 2**30  # In one call, and the largest k: the kernel numbers pairs with 32 bits.
_CHUNK_BYTES = 8 * 2**20  # Of points packed together. Floats fill half, and stay in the last cache.
_QUERIES_FOR_A_THREAD = 24  # With fewer, threads share out the points instead.
_LEAST_QUERIES_TO_PACK, _LEAST_QUERIES_TO_SORT = 8, 64
_MOST_DIMS_TO_PACK = 2**16  # Beyond it the filters' margins rule out too little.
_MOST_DIMS_FOR_BOXES, _LEAST_DIMS_FOR_BYTES = 4, 12


class _Filter(enum.IntEnum):
    """As in csrc/cpu/neighbours/packing.h."""

    NONE = 0
    DIFFERENCES = 1
    PRODUCTS = 2
    BLAS = 3
    BYTES = 4
    DOUBLES = 5
    BOXES = 6


def _choose_filter(search: Search) -> _Filter:
    if search.queries.shape[1] < _LEAST_QUERIES_TO_PACK or search.dims > _MOST_DIMS_TO_PACK:
        return _Filter.NONE
    is_norm = search.metric not in ("cosine", "inner_product")
    if is_norm and search.dims <= _MOST_DIMS_FOR_BOXES:
        pays_to_sort = search.queries.shape[1] >= _LEAST_QUERIES_TO_SORT
        return _Filter.BOXES if pays_to_sort else _Filter.DIFFERENCES
    if not has_product_form(search.metric):
        return _Filter.DIFFERENCES
    if search.dims < _LEAST_DIMS_FOR_BYTES:
        return _Filter.PRODUCTS
    if native.run("has_byte_products"):
        return _Filter.BYTES
    return _Filter.BLAS if native.run("has_blas") else _Filter.PRODUCTS


def _packed_row_bytes(search: Search) -> int:
    """The finest filter takes doubles, and each row has a few numbers of its own."""
    return 8 * search.dims + 40


def _queries_sorted_at_once(pairs_each: float) -> int:
    """So few that their sort lets Ctrl-C through."""
    return int(2**22 / (pairs_each + 1)) + 1


class _Tiles(SearchTiles):
    def __init__(self, search: Search, k: int) -> None:
        # Many queries spread the cost of packing a point, but each step sorts their k best anew.
        self._filter = _choose_filter(search)
        most_queries = 2**14 if self._filter == _Filter.BOXES else 2**12
        queries = min(max(2**18 // max(k, 1), 128), most_queries)
        super().__init__(search, torch.float32, efficient_queries=queries)
        self.rows.most, self.columns.most = _queries_sorted_at_once(k), _MOST_ROWS
        self._k = k

        threads, row_bytes = torch.get_num_threads(), _packed_row_bytes(search)
        chunk_bytes = min(_CHUNK_BYTES, limits_for(search.device).budget // 4)
        # A batch of small searches gives each thread whole searches.
        is_small = self.columns.extent * row_bytes * threads <= chunk_bytes
        self._at_once = threads if is_small and self.batch.extent >= 2 * threads else 1
        self._workers = threads // self._at_once
        self._chunk_points = min(max(chunk_bytes // row_bytes, 1), self.columns.extent)
        wanted_slices = -(-self._workers * _QUERIES_FOR_A_THREAD // self.rows.extent)
        self._slices = 1 if self._filter == _Filter.BOXES else min(wanted_slices, self._workers)

    def call(self, kernel: str, step: Tile, *results: Tensor | int | None) -> None:
        size = self._at_once, self._scratch_bytes(step.length(self.rows))
        native.run(
            kernel,
            self.read_queries(step),
            step.read(self.points),
            METRICS.index(self.search.metric),
            self.self_shift(step),
            *self._settings(),
            torch.empty(size, dtype=torch.uint8, device="cpu"),
            step.start(self.columns),
            self.first_index(step),
            *results,
        )

    def cpu_job(
        self,
        kernel: Callable[[Tile], None],
        outputs: Sequence[Output],
        temporaries: Sequence[Temporary] = (),
        kept_share: float = 0,
    ) -> Job:
        """`kept_share` is that of the pairs which will be recomputed and sorted."""
        bytes_each = 17 * self._slices * (self._k + 2) + _packed_row_bytes(self.search)
        per_query = Temporary([self.rows], torch.uint8, copies=self._at_once * bytes_each)
        # Ctrl-C must work on any data, so a pair costs what the finest filter takes: doubles, at
        # half the speed of floats, and a comparison. Unpacked rows are about five times slower.
        each_term = 10 if self._filter == _Filter.NONE else 2
        cost = each_term * self.search.dims + PASS // 2 + int(min(kept_share, 1) * SORT)
        return self.job(
            "cpu",
            kernel,
            outputs,
            temporaries=[*temporaries, per_query],
            cost=cost,
            native=True,
            fixed_scratch_bytes=self._at_once * (self._scratch_bytes(1) + 1024),
        )

    def _settings(self) -> tuple[int, ...]:
        return int(self._filter), self._chunk_points, self._workers, self._slices

    def _scratch_bytes(self, queries: int) -> int:
        shape = queries, self.search.dims, self._k
        return int(native.run("search_scratch_bytes", *self._settings(), *shape))


class _Nearest(Nearest):
    tiles: _Tiles

    def add(self, state: Best, step: Tile) -> Best:
        self.tiles.call("add_nearest", step, *state)
        return state


def nearest(search: Search, distances: Tensor, indices: Tensor) -> Job | None:
    k = indices.shape[-1]
    if search.working_dtype != torch.float32 or k > _MOST_ROWS:
        return None
    tiles = _Tiles(search, k)
    kernel = _Nearest(tiles, distances, indices)
    kept_share = 8 * k / tiles.columns.extent
    return tiles.cpu_job(kernel, kernel.outputs, kernel.temporaries, kept_share)


def _suits_lists(search: Search) -> bool:
    return search.working_dtype == torch.float32 and search.points.shape[1] < 2**32 - 1


def count_within(search: Search, r: float, counts: Tensor) -> Job | None:
    if not _suits_lists(search):
        return None
    tiles = _Tiles(search, 0)
    result, radius = Output(counts, tiles.of_queries), key_of_radius(search, r)

    def kernel(tile: Tile) -> None:
        total = tile.write(result).zero_()
        for step in tile.steps():
            tiles.call("add_within", step, radius, total, None, None)

    return tiles.cpu_job(kernel, [result], kept_share=1 / 8)


def list_within(search: Search, r: float, result: Ragged) -> Job | None:
    if not _suits_lists(search):
        return None
    tiles, radius = _Tiles(search, 0), key_of_radius(search, r)
    mean_count = len(result.indices) / tiles.rows.extent
    tiles.rows.most = _queries_sorted_at_once(mean_count)

    def kernel(tile: Tile) -> None:
        offsets = result.offsets[tile.start(tiles.rows) :][: tile.length(tiles.rows) + 1]
        indices, distances = (each[: int(offsets[-1])] for each in result[1:])
        cursors = offsets[:-1].clone()
        for step in tile.steps():
            tiles.call("add_within", step, radius, cursors, offsets[1:], indices)
        native.run("finish_lists", offsets, indices, distances, METRICS.index(search.metric))

    cursor = Temporary([tiles.rows], torch.int64)
    return tiles.cpu_job(kernel, [], [cursor], kept_share=mean_count / tiles.columns.extent)
