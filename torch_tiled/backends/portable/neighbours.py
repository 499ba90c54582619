"""Neighbour searches in plain torch ops: a lower bound filters, and survivors are recomputed."""

import torch
from torch import Tensor

from torch_tiled.backends.portable import neighbour_metrics as metrics
from torch_tiled.backends.shared import neighbours as shared
from torch_tiled.backends.shared.best import Best, best_of
from torch_tiled.backends.shared.keys import floats_of, keys_of
from torch_tiled.backends.shared.neighbours import Nearest, Ragged, Search, SearchTiles, signed
from torch_tiled.tiling import PASS, Job, Temporary, Tile, limits_for, staging

# Bounding all pairs again takes as long as recomputing one in so many.
_PAIRS_FOR_EACH_RECOMPUTED = 48


def _comes_after(is_marked: Tensor, count: int) -> Tensor:
    """Whether so many marked points come before each point."""
    return is_marked.cumsum(-1).sub_(is_marked.long()) >= count


def _row_with_most(rows: Tensor, counts: Tensor) -> Tensor:
    chosen = counts.argmax(-1).view(-1, 1, 1)
    return rows.gather(-2, chosen.expand(-1, 1, rows.shape[-1]))


class _Step:
    """The pairs of one step. A pair's position is its place in (batch, queries, points)."""

    def __init__(self, tiles: SearchTiles, step: Tile, room: Temporary) -> None:
        self._metric = tiles.search.metric
        self._queries = metrics.prepared(tiles.read_queries(step), self._metric)
        self._points = metrics.prepared(step.read(tiles.points), self._metric)
        self._is_last = metrics.comes_last(self._points, self._metric).unsqueeze(-2)
        self._bounds = self._bounds_about(metrics.middle_of(self._queries), step.temporary(room))
        self._excludes_self = tiles.search.exclude_self
        self._self_shift = tiles.self_shift(step)
        self._first_index = tiles.first_index(step)
        batch, self._rows, self._columns = self._bounds.shape
        self._query_count = batch * self._rows
        self._row_starts = self._count_to(self._query_count) * self._columns

    def best(self, worst: Tensor, k: int) -> Best:
        """Every pair that could be among the k best and has no key over `worst`, by index."""
        survivors = self._survivors(worst)
        needed = k + self._excludes_self
        if int(survivors.count_nonzero()) > 2 * needed * self._query_count:
            del survivors
            survivors = self._fewer_survivors(worst, needed)
        positions = survivors.view(-1).nonzero().view(-1)
        del survivors
        starts, counts = self._runs(positions)
        width = int(counts.amax())
        found = shared.no_neighbours([*worst.shape[:2], width], worst.dtype, worst.device)
        if width:
            owners = positions // self._columns
            slots = self._count_to(len(positions)).sub_(starts[owners]).add_(owners.mul_(width))
            del owners
            found.values.view(-1).scatter_(0, slots, self._keys(positions))
            indices = positions.remainder_(self._columns).add_(self._first_index)
            found.indices.view(-1).scatter_(0, slots, indices)
        return found

    def count(self, worst: Tensor) -> Tensor:
        """How many pairs of each query have no key over `worst`, which is one number."""
        positions = self._survivors(worst).view(-1).nonzero().view(-1)
        if len(positions):
            positions = positions[self._keys(positions) <= worst]
        return self._runs(positions)[1]

    def _bounds_about(self, centre: Tensor, out: Tensor) -> Tensor:
        metrics.lower_bounds(self._queries, self._points, self._metric, centre, out)
        for is_last in (self._is_last, metrics.comes_last(self._queries, self._metric)[..., None]):
            if is_last.any():
                out.masked_fill_(is_last, torch.inf)
        return out

    def _fewer_survivors(self, worst: Tensor, needed: int) -> Tensor:
        """Tightens the limits, drops ties that must lose, and tries centres where many survive."""
        ties = metrics.ties_with_all(self._queries, self._metric).unsqueeze(-1)
        is_finite = self._points.isfinite().all(-1).unsqueeze(-2)
        is_wanted, last_count = self._is_not_a_spare_copy(needed), 2 * self._bounds.numel()
        while True:
            survivors = self._survivors(torch.minimum(worst, self._worst_of_likeliest(needed)))
            survivors.logical_and_(is_wanted)
            if ties.any():
                survivors.logical_and_(~(ties & _comes_after(is_finite, needed)))
            count = int(survivors.count_nonzero())
            gain, last_count = last_count - count, count
            avoidable = count - 2 * needed * self._query_count
            if min(gain, avoidable) * _PAIRS_FOR_EACH_RECOMPUTED < self._bounds.numel():
                return survivors
            point = _row_with_most(self._points, survivors.count_nonzero(-2))
            centre = _row_with_most(self._queries, survivors.count_nonzero(-1))
            del survivors
            is_copy = (self._points == point).all(-1).unsqueeze(-2)
            is_wanted.logical_and_(~(is_copy & _comes_after(is_copy, needed)))
            if metrics.uses_centre(self._metric):
                room = torch.empty_like(self._bounds)
                others = self._bounds_about(centre.nan_to_num_(0.0, 0.0, 0.0), room)
                torch.fmax(self._bounds, others, out=self._bounds)
                del room, others

    def _survivors(self, worst: Tensor) -> Tensor:
        survivors = (self._bounds > metrics.as_bound(floats_of(worst), self._metric)).logical_not_()
        if -self._rows < self._self_shift < self._columns:
            selves = self._count_to(self._rows).add_(self._self_shift).unsqueeze(-1)
            survivors.logical_and_(self._count_to(self._columns) != selves)
        return survivors

    def _worst_of_likeliest(self, count: int) -> Tensor:
        columns = self._bounds.topk(count, largest=False, sorted=False).indices
        positions = columns.view(-1, count).add_(self._row_starts.unsqueeze(-1))
        return self._keys(positions.view(-1)).view(columns.shape).amax(-1, keepdim=True)

    def _is_not_a_spare_copy(self, needed: int) -> Tensor:
        """A point that equals all `needed` before it cannot win."""
        differs = (self._points != self._points.roll(1, -2)).any(-1)
        run = differs.cumsum(-1).unsqueeze(-2)
        is_wanted = torch.ones_like(run, dtype=torch.bool)
        is_wanted[..., needed:] = run[..., needed:] != run[..., :-needed]
        return is_wanted

    def _keys(self, positions: Tensor) -> Tensor:
        """Recomputes so few pairs at a time that their rows are no larger than the bounds."""
        dims = self._queries.shape[-1]
        parts = []
        for group in positions.split(self._query_count * max(self._columns // dims, 1)):
            owners = group // self._columns
            batch = owners // self._rows
            queries = self._queries[batch, owners % self._rows]
            points = self._points[batch, group % self._columns]
            parts.append(keys_of(metrics.exact_scores_(queries, points, self._metric)))
            del queries, points
        return torch.cat(parts)

    def _runs(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Where each query's pairs start in the sorted `positions`, and how many they are."""
        if len(positions) == 0:
            return self._row_starts, torch.zeros_like(self._row_starts)
        starts = torch.searchsorted(positions, self._row_starts)
        return starts, torch.searchsorted(positions, self._row_starts + self._columns) - starts

    def _count_to(self, count: int) -> Tensor:
        return torch.arange(count, device=self._bounds.device)


class _Tiles(SearchTiles):
    def __init__(self, search: Search, k: int = 0) -> None:
        dtype, dims = search.working_dtype, search.dims
        has_products = metrics.has_product_form(search.metric)
        # Each step sorts the k best again, which only many new points make worthwhile.
        queries = min(512 if has_products else 32, 2**17 // (k + 1) + 1)
        super().__init__(search, "portable", dtype, queries)
        self.columns.efficient = max(self.columns.efficient, 4 * k)
        # The most that a step holds, which is when every pair survives.
        self._room = self.temporary(self.of_pairs, dtype)
        self.temporary(self.of_pairs, dtype, copies=5)
        self.temporary(self.of_pairs, torch.int64, copies=7)
        self.temporary([*self.of_queries, dims + 2], dtype, copies=5)
        self.temporary([*self.of_points, dims + 2], dtype, copies=4)
        self.temporary([*self.of_queries, k + 2], torch.int64, copies=7)
        # Joined for sorting, the k best and a step's pairs are at most twice the larger.
        self.temporary([*self.of_pairs, 2], torch.int8)
        self.temporary([*self.of_queries, 2 * k], torch.int8)
        if not has_products:
            self.temporary([*self.of_pairs, dims], dtype)
        # A product, allowing for more centres and for survivors, and four passes to filter it.
        # Or else three passes over all the differences.
        self.details["cost"] = 16 * dims + 4 * PASS if has_products else 3 * PASS * dims
        self.details["preferred_scratch_bytes"] = 96 * 2**20 if self.device.type == "cpu" else 2**30

    def pairs(self, step: Tile) -> _Step:
        return _Step(self, step, self._room)

    def add_nearest(self, best: Best, step: Tile) -> Best:
        k, worst = best.values.shape[-1], best.values[..., -1:].contiguous()
        return best_of([best, self.pairs(step).best(worst, k)], k)


def nearest(search: Search, distances: Tensor, indices: Tensor) -> Job:
    """Fills the two (batch, queries, k) results."""
    tiles = _Tiles(search, indices.shape[-1])
    return tiles.job(Nearest(tiles, distances, indices, _Tiles.add_nearest))


def count_within(search: Search, r: float, counts: Tensor) -> Job:
    """Fills the (1, queries) `counts`."""
    tiles = _Tiles(search)
    result, radius = tiles.fill(counts, axes=tiles.of_queries), search.key_of_radius(r)

    def kernel(tile: Tile) -> None:
        total = tile.write(result).zero_()
        worst = total.new_full((1,), radius, dtype=search.key_dtype)
        for step in tile.steps():
            total.add_(tiles.pairs(step).count(worst))

    return tiles.job(kernel)


def list_within(search: Search, r: float, result: Ragged) -> Job:
    """Fills a result whose offsets are known: each query's list is its nearest so many points."""
    tiles = _Tiles(search, shared.longest_list(result.offsets))
    radius, limits = search.key_of_radius(r), limits_for(search.device)

    def kernel(tile: Tile) -> None:
        offsets = result.offsets[tile.start(tiles.rows) :][: tile.length(tiles.rows) + 1]
        if (k := shared.longest_list(offsets)) == 0:
            return
        best = shared.no_neighbours([1, len(offsets) - 1, k], search.key_dtype, search.device)
        worst = torch.full_like(best.values[..., :1], radius)
        for step in tile.steps():
            best = best_of([best, tiles.pairs(step).best(worst, k)], k)
        # Flat, since a mask of three dimensions would take three indices for each pair.
        kept = (best.values <= radius).view(-1).nonzero().view(-1)
        distances = signed(floats_of(best.values.view(-1)[kept]), search.metric)
        span = slice(int(offsets[0]), int(offsets[-1]))
        staging.copy(result.distances[span], distances.to(result.distances.dtype), limits)
        staging.copy(result.indices[span], best.indices.view(-1)[kept], limits)

    return tiles.job(kernel)
