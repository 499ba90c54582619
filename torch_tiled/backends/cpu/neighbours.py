"""Neighbour searches on the fused kernels of csrc/cpu: filters, and trees in few dimensions."""

import enum
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_tiled.backends.cpu import neighbour_preparation as preparation
from torch_tiled.backends.cpu.neighbour_preparation import BLOCK, DIMS_FOR_BYTES, kind_for, scratch
from torch_tiled.backends.portable.neighbour_gradients import Gradient, Matches
from torch_tiled.backends.portable.neighbour_metrics import has_product_form
from torch_tiled.backends.shared import neighbours as shared
from torch_tiled.backends.shared.best import Best
from torch_tiled.backends.shared.neighbours import METRICS, Nearest, Ragged, Search, SearchTiles
from torch_tiled.common import native
from torch_tiled.tiling import PASS, SORT, UNLIMITED, Job, Tile, limits_for

_MOST_ROWS = 2**30  # In one call, and the largest k: the kernel numbers pairs with 32 bits.
_CHUNK_BYTES = 8 * 2**20  # Of points packed together. Floats fill half, and stay in the last cache.
_QUERIES_FOR_A_THREAD = 24  # With fewer, threads share out the points instead.
_LEAST_QUERIES_TO_PACK, _MANY_QUERIES = 8, 64


class _Filter(enum.IntEnum):
    """As in csrc/cpu/neighbours/packing.h."""

    NONE = 0
    DIFFERENCES = 1
    PRODUCTS = 2
    BLAS = 3
    BYTES = 4
    DOUBLES = 5
    FEW_POINTS = 6
    WIDE = 7


def _choose_filter(search: Search, k: int) -> _Filter:
    count, (size, dims) = search.queries.shape[1], search.points.shape[1:]
    if search.working_dtype == torch.float64:
        return _Filter.WIDE
    if search.prepared is not None and dims in DIMS_FOR_BYTES and count < _MANY_QUERIES:
        return _Filter.BYTES
    if count < _LEAST_QUERIES_TO_PACK or dims >= DIMS_FOR_BYTES.stop:
        return _Filter.NONE
    has_few_points = size <= min(1024, 16 * count) and dims <= 256 and size * dims <= k << 16
    if has_product_form(search.metric) and 0 < k <= 16 and has_few_points:
        return _Filter.FEW_POINTS
    if not has_product_form(search.metric) or (dims <= 4 and "euclidean" in search.metric):
        return _Filter.DIFFERENCES
    if dims not in DIMS_FOR_BYTES:
        return _Filter.PRODUCTS
    if native.run("has_byte_products"):
        return _Filter.BYTES
    return _Filter.BLAS if native.run("has_blas") else _Filter.PRODUCTS


def _queries_sorted_at_once(pairs_each: float) -> int:
    """So few that their sort lets Ctrl-C through."""
    return int(2**22 / (pairs_each + 1)) + 1


class _Tiles(SearchTiles):
    def __init__(self, search: Search, k: int, efficient_queries: int) -> None:
        # Many queries spread the cost of preparing a point, but each step sorts their k best anew.
        queries = min(max(2**18 // max(k, 1), 128), efficient_queries)
        super().__init__(search, "cpu", search.working_dtype, queries)
        self.rows.most, self.columns.most = _queries_sorted_at_once(k or 16), _MOST_ROWS
        self._k, self._log_bytes = k, 0 if k else 8 * _log_length(search)


class _Filters(_Tiles):
    def __init__(self, search: Search, k: int) -> None:
        super().__init__(search, k, 2**12)
        self.columns.granule = 1 if search.prepared is None else BLOCK
        self._filter, threads = _choose_filter(search, k), torch.get_num_threads()
        # The finest filter takes doubles, and each row has a few numbers of its own.
        self._row_bytes = row_bytes = 8 * search.dims + 40
        chunk_bytes = min(_CHUNK_BYTES, limits_for(search.device).budget // 4)
        # A batch of small searches gives each thread whole searches.
        is_small = self.columns.extent * row_bytes * threads <= chunk_bytes
        self._at_once = threads if is_small and self.batch.extent >= 2 * threads else 1
        workers = threads // self._at_once
        chunk_points = min(max(chunk_bytes // row_bytes, 1), self.columns.extent)
        self._slices = min(-(-workers * _QUERIES_FOR_A_THREAD // self.rows.extent), workers)
        self._settings = int(self._filter), chunk_points, workers, self._slices

    def launches(self, kernel: str, step: Tile, *results: Tensor | int | None) -> Iterator[int]:
        search, size = self.search, (self._at_once, self._scratch_bytes(step.length(self.rows)))
        inputs = self.read_queries(step), step.read(self.points), search.prepared
        rule = METRICS.index(search.metric), self.self_shift(step), *self._settings
        room = torch.empty(size, dtype=torch.uint8, device="cpu")
        place = step.start(self.columns), self.first_index(step)
        yield native.run(kernel, *inputs, *rule, room, *place, *results)

    def cpu_job(self, kernel: Callable[[Tile], None], kept_share: float) -> Job:
        """`kept_share` is that of the pairs that are recomputed and sorted."""
        bytes_each = 17 * self._slices * (self._k + 2) + self._row_bytes
        self.temporary([self.rows], torch.uint8, self._at_once * bytes_each)
        # Ctrl-C must work on any data, so a pair costs what the finest filter takes: doubles, at
        # half the speed of floats, and a comparison. Unpacked rows are about five times slower.
        each_term = 10 if self._filter == _Filter.NONE else 2
        cost = each_term * self.search.dims + PASS // 2 + int(min(kept_share, 1) * SORT)
        fixed = self._at_once * (self._scratch_bytes(1) + 1024) + self._log_bytes
        return self.job(kernel, cost=cost, fixed_scratch_bytes=fixed)

    def _scratch_bytes(self, queries: int) -> int:
        shape = queries, self.search.dims, self._k
        return int(native.run("search_scratch_bytes", *self._settings, *shape))


class _Trees(_Tiles):
    def __init__(self, search: Search, k: int) -> None:
        super().__init__(search, k, 2**14)
        if search.prepared is not None:
            self.operands.remove(self.points)
            self.columns.least = UNLIMITED
        itemsize = search.working_dtype.itemsize
        self._own = torch.get_num_threads(), native.run("descent_scratch_bytes", k, itemsize == 8)
        # Of a query or a point: its values, its number, and room to sort it.
        self._row_bytes = search.dims * (16 if search.metric == "cosine" else itemsize) + 16

    def launches(self, kernel: str, step: Tile, *results: Tensor | int | None) -> Iterator[int]:
        """Some data defeats a tree, so the kernel returns whenever Ctrl-C is due a look."""
        search, done = self.search, 0
        inputs = self.read_queries(step), self._trees(step), METRICS.index(search.metric)
        rooms = scratch(step.length(self.rows) * self._row_bytes + 512), scratch(*self._own)
        first = *inputs, self.self_shift(step), search.exclude_self, *rooms
        last = step.start(self.columns), self.first_index(step), *results
        while done := native.run(f"{kernel}_in_trees", *first, done, *last):
            yield done
        yield done

    def cpu_job(self, kernel: Callable[[Tile], None], kept_share: float) -> Job:
        each = 0 if self.search.prepared is not None else self._row_bytes * 9 // 8 + 1
        self.temporary([self.rows], torch.uint8, self._row_bytes)
        self.temporary(self.of_points, torch.uint8, each)
        self.temporary([self.batch], torch.uint8, 128 * each)  # To fill up leaves and branches.
        fixed = self._own[0] * (self._own[1] + 256) + 512 + self._log_bytes
        self.details.update(untimed=[self.columns], cost=SORT * (4 + self._k // 4))
        preferred = 2**27 + 2 * each * self.columns.extent
        return self.job(kernel, fixed_scratch_bytes=fixed, preferred_scratch_bytes=preferred)

    def _trees(self, step: Tile) -> Tensor:
        search, place = self.search, (step.span(self.batch), step.span(self.columns))
        if search.prepared is not None:
            return search.prepared.expand(step.length(self.batch), -1)
        if search.kept.get("place") != place:
            search.kept.update(place=None, trees=None)  # Frees the last ones first.
            trees = preparation.prepare(step.read(self.points), search.metric)
            search.kept.update(place=place, trees=trees)
        return search.kept["trees"]


def _tiles_for(search: Search, k: int) -> _Filters | _Trees | None:
    """With k = 0 they are for lists, whose entries number both sides with 32 bits."""
    count, size = search.queries.shape[1], search.points.shape[1]
    if k > _MOST_ROWS or (k == 0 and max(count, size) >= 2**32 - 1):
        return None
    # Each dimension about doubles the leaves that a query visits.
    pays = count >= _MANY_QUERIES and size >= 2 ** (min(search.dims, 9) + 4)
    pays &= _choose_filter(search, k) != _Filter.FEW_POINTS
    # A thread takes more room for a query in a tree than a filter does.
    has_room = (k + 100) * 256 * torch.get_num_threads() + 2**16 <= limits_for(search.device).budget
    is_wanted = has_room and (pays or search.prepared is not None)
    if is_wanted and kind_for(search.points, search.metric) == "trees":
        return _Trees(search, k)
    # In float64 the portable backend is better at sorting many, and at the work of a large product.
    is_large = has_product_form(search.metric) and min(count, size, 8 * search.dims) >= 512
    is_slow = search.working_dtype == torch.float64 and (k > 128 or (k > 0 and is_large))
    return None if is_slow else _Filters(search, k)


def _add_nearest(tiles: _Filters | _Trees, best: Best, step: Tile) -> Best:
    list(tiles.launches("add_nearest", step, *best))
    return best


def nearest(search: Search, distances: Tensor, indices: Tensor) -> Job | None:
    k = indices.shape[-1]
    if not (tiles := _tiles_for(search, k)):
        return None
    general = Nearest(tiles, distances, indices, _add_nearest)

    def kernel(tile: Tile) -> None:
        distances, indices = tile.tensors(*general.outputs)
        is_plain = distances.is_contiguous() and indices.is_contiguous()
        if general.may_overflow or distances.dtype != search.working_dtype or not is_plain:
            return general(tile)
        for step in tile.steps():  # A distance that is not negative is its own key.
            _add_nearest(tiles, Best(distances.view(search.key_dtype), indices), step)

    return tiles.cpu_job(kernel, kept_share=8 * k / tiles.columns.extent)


def _log_length(search: Search) -> int:
    """See csrc/cpu/neighbours/lists.h. Beside sorting longer lists, a second search is little."""
    count, size = search.queries.shape[1], search.points.shape[1]
    pairs = count * min(size, 128) + min(count * size // 64, 2**22)
    return 1 + min(2 * pairs, limits_for(search.device).budget // 32)


def count_within(search: Search, r: float, counts: Tensor) -> Job | None:
    if not (tiles := _tiles_for(search, 0)):
        return None
    result, radius = tiles.fill(counts, axes=tiles.of_queries), search.key_of_radius(r)

    def kernel(tile: Tile) -> None:
        total, start = tile.write(result).zero_(), tile.start(tiles.rows)
        if (log := search.kept.get("log")) is None:
            log = search.kept["log"] = scratch(_log_length(search), dtype=torch.int64)
            log[0].zero_()
        for step in tile.steps():
            for _ in tiles.launches("add_within", step, radius, start, total, log, None, None):
                shared.require_room_for_pairs(int(log[0]), search.queries.dtype, search.device)

    return tiles.cpu_job(kernel, kept_share=1 / 8)


def list_within(search: Search, r: float, result: Ragged) -> Job | None:
    if not (tiles := _tiles_for(search, 0)):
        return None
    radius, mean_count = search.key_of_radius(r), len(result.indices) / tiles.rows.extent
    tiles.rows.most = _queries_sorted_at_once(mean_count)

    def kernel(tile: Tile) -> None:
        if "log" in search.kept:
            search.kept["is_listed"] = native.run("add_logged", search.kept.pop("log"), *result)
        offsets = result.offsets[tile.start(tiles.rows) :][: tile.length(tiles.rows) + 1]
        indices, distances = (each[: int(offsets[-1])] for each in result[1:])
        lists = tile.start(tiles.rows), offsets[:-1].clone(), offsets[1:], indices, distances
        for step in () if search.kept.get("is_listed") else tile.steps():
            list(tiles.launches("add_within", step, radius, *lists))
        native.run("finish_lists", offsets, indices, distances, METRICS.index(search.metric))

    tiles.temporary([tiles.rows], torch.int64)
    return tiles.cpu_job(kernel, kept_share=mean_count / tiles.columns.extent)


class _Gradient(Gradient):
    route, copies_of_rows, passes = "cpu", 0, 1

    def add_pairs(self, step: Tile, total: Tensor, *pairs: Tensor) -> None:
        rows, metric = map(step.read, (self.queries, self.points)), METRICS.index(self.found.metric)
        pairs = torch.broadcast_tensors(*pairs)
        native.run("add_neighbour_gradient", *rows, *pairs, metric, self.of_queries, total)


def gradient(found: Matches, grad: Tensor, of_queries: bool, out: Tensor) -> Job | None:
    is_fit = out.dim() <= native.MOST_DIMS
    return _Gradient(found, grad, of_queries, out).gradient_job() if is_fit else None
