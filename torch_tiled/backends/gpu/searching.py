"""The steps of a neighbour search, each a tile of queries against a tile of points.

A kernel gives each query a group, which filters the points by a lower bound and measures the
survivors exactly (neighbours.metal). In many dimensions the bound comes from a matrix of estimates:
the vendor's product in half precision (residuals.metal), or for Manhattan and Chebyshev the
distances from differences, rounded. In few dimensions the group takes the differences itself.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_tiled.backends.dtypes import factor_dtype
from torch_tiled.backends.gpu import differences
from torch_tiled.backends.gpu.kernels import FLOAT_DTYPES, Family, is_aligned, route_for
from torch_tiled.backends.gpu.launching import SIMD_WIDTH, groups_for, groups_for_simd
from torch_tiled.backends.shared.neighbours import METRICS, Search, SearchTiles, signed
from torch_tiled.common import tape
from torch_tiled.tiling import Job, Tile, limits_for

_ENDS = Family("search_ends", SCALAR=FLOAT_DTYPES)
_KERNELS = Family("neighbours", METRIC=range(len(METRICS)))

_NORMS = {"manhattan": 1, "chebyshev": math.inf}  # The metrics that no product can filter.
_CENTRES, _AT_ONCE = SIMD_WIDTH, 8  # As in the kernels.
_MOST_DIRECT_WIDTH, _MOST_DIRECT_POINTS = 8, 64
_MOST_WIDTH_OF_ONE_LANE, _TEAM = 16, 8  # Longer rows are measured by a team of lanes.
_MOST_HALF_SUM = 256  # Past this, the margin for a sum in half precision would be too wide.
_BUSY_QUERIES = 1024  # Enough groups for any GPU, so the rest of a tile goes to the points.
_FEWEST_QUERIES = 32  # Fewer take as long, since each has one group.
_MOST_ROWS = 2**23  # In a tile, so that each can have a group.
_MOST_POINTS = _MOST_ENTRIES = 2**31 - 1
_MOST_WIDTH = 2**14  # Below the inner dimension that M1 and M2 get wrong.
_PREFERRED_SCRATCH = 2**30


class Goal(IntEnum):
    """As in neighbours.metal."""

    LIST = 0
    RAGGED_LIST = 1
    COUNT = 2


class _Split(NamedTuple):
    residuals: Tensor
    scales: Tensor
    tables: Tensor


class _Points(NamedTuple):
    rows: Tensor  # In a scattered order.
    order: Tensor
    estimated: int  # So many of the first have estimates.
    centres: Tensor | None = None
    split: _Split | None = None


class Searcher(SearchTiles):
    def __init__(self, search: Search) -> None:
        is_mixed = search.queries.dtype != search.points.dtype
        dtype = torch.float32 if is_mixed else search.queries.dtype
        super().__init__(search, route_for(search.queries), dtype, _BUSY_QUERIES)
        self.rows.granule = self.columns.granule = 64
        self._variant = (METRICS.index(search.metric),)
        self._is_cosine = search.metric == "cosine"
        needed = search.dims + self._is_cosine
        self.width = 4 if needed <= 4 else _AT_ONCE * groups_for(needed, _AT_ONCE)
        self._team = 1 if self.width <= _MOST_WIDTH_OF_ONE_LANE else _TEAM
        has_many_points = self.columns.extent > _MOST_DIRECT_POINTS
        self._has_estimates = self.width > _MOST_DIRECT_WIDTH and has_many_points
        self.uses_products = self._has_estimates and search.metric not in _NORMS
        self.route += ", products" * self.uses_products
        # Points stay prepared for as long as the executor keeps their tile.
        self._prepared = WeakIdKeyDictionary()

    def is_expressible(self) -> bool:
        longest = limits_for(self.device).max_inner if self.uses_products else _MOST_WIDTH
        is_small = self.width <= min(longest, _MOST_WIDTH) and self.columns.extent <= _MOST_POINTS
        return is_small and all(x.tensor.dtype in FLOAT_DTYPES for x in (self.queries, self.points))

    def gpu_job(self, kernel: Callable[[Tile], None], k: int) -> Job:
        """For lists of up to `k` neighbours."""
        may_be_wide = self.width > _MOST_HALF_SUM or self.batch.extent > 1
        copies = 3 if self.uses_products and may_be_wide else 1  # Also in float32.
        for axes in (self.of_queries, self.of_points):
            self.temporary([*axes, self.width], torch.float32)
            self.temporary(axes[1:], torch.int32)
            if self.uses_products:
                self.temporary([*axes, self.width], torch.float16, copies)
                self.temporary([*axes, _CENTRES + 1], torch.float32)
        if self._has_estimates:
            self.temporary(self.of_pairs, torch.float16, copies)
        if self.uses_products:
            self.temporary([self.batch, _CENTRES, self.width], torch.float32)
        self.temporary([self.rows], torch.int64, 2)  # For the offsets of ragged lists.
        self.bound("a grid", self.of_queries, max(min(_MOST_ROWS, _MOST_ENTRIES // k), 1))
        self.bound("a grid", self.of_points, _MOST_ROWS)
        # In multiply-adds of a product: to measure, sort and merge one pair, should it survive.
        cost = 16 * self.width + 100 * self._team + 400 + k // 16
        cost *= -(-_FEWEST_QUERIES // (self.batch.extent * self.rows.extent))
        return self.job(kernel, cost=cost, preferred_scratch_bytes=_PREFERRED_SCRATCH)

    def add_pairs(
        self, step: Tile, goal: Goal, results: Tensor, offsets: Tensor | None = None, r: float = 0.0
    ) -> None:
        """Adds the step's pairs to contiguous int64 `results`: entries, or else counts."""
        points = self._points(step.read(self.points))
        queries, _ = self._gather(step.read(self.queries), scatter=1)
        estimates = self._estimate(queries, points)
        batch, count, _ = queries.shape
        sizes = (
            *(count, len(points.order), points.estimated, self.search.dims, self.width // 4),
            *(self._team, step.start(self.columns), self.self_shift(step), int(goal)),
            *(results.shape[-1] if goal == Goal.LIST else 1, step.is_first),
        )
        margins = float(signed(r, self.search.metric)), _product_error(self.width)
        tensors = queries, points.rows, points.order, points.centres, *estimates
        arguments = *tensors, offsets, results, sizes, margins
        _KERNELS.launch("search_points", self._variant, *arguments, groups=batch * count)

    def finish(self, entries: Tensor, distances: Tensor) -> None:
        """Turns contiguous entries into indices, in place, and distances."""
        search, count = self.search, entries.numel()
        arguments = entries, distances, count, search.first_index, signed(1.0, search.metric)
        _ENDS.launch("write_results", (distances.dtype,), *arguments, groups=groups_for(count))

    def _points(self, tile: Tensor) -> _Points:
        if tile not in self._prepared:
            count = tile.shape[1]
            has_estimates = self._has_estimates and count > _MOST_DIRECT_POINTS
            estimated = count - count % _AT_ONCE if has_estimates else 0
            points = _Points(*self._gather(tile, scatter=_golden_step(count)), estimated)
            if self.uses_products and estimated:
                centres = self._choose_centres(points.rows)
                split = self._split(points.rows, estimated, centres, is_query=False)
                points = points._replace(centres=centres, split=split)
            self._prepared[tile] = points
        return self._prepared[tile]

    def _gather(self, tile: Tensor, scatter: int) -> tuple[Tensor, Tensor]:
        batch, count, dims = tile.shape
        rows = tile.new_empty(batch, count, self.width, dtype=torch.float32)
        order = tile.new_empty(count, dtype=torch.int32)
        sizes = batch, count, dims, self.width // 4, self._team, scatter, self._is_cosine
        arguments = tile, rows, order, (*sizes, is_aligned(tile), *tile.stride())
        groups = groups_for(batch * count * self._team)
        _ENDS.launch("gather_rows", (tile.dtype,), *arguments, groups=groups)
        return rows, order

    def _choose_centres(self, rows: Tensor) -> Tensor:
        (batch, count, _), quads = rows.shape, self.width // 4
        centres = rows.new_empty(batch, _CENTRES, self.width)
        arguments = rows, centres, (batch, count, count, quads, False)
        groups = groups_for_simd(batch * quads)
        _KERNELS.launch("choose_centres", self._variant, *arguments, groups=groups)
        return centres

    def _split(self, rows: Tensor, taken: int, centres: Tensor, *, is_query: bool) -> _Split:
        batch, count, width = rows.shape
        split = _Split(
            rows.new_empty(batch, taken, width, dtype=torch.float16),
            rows.new_empty(batch, taken),
            rows.new_empty(batch, _CENTRES, taken),
        )
        arguments = rows, centres, *split, (batch, count, taken, width // 4, is_query)
        groups = groups_for_simd(batch * taken)
        _KERNELS.launch("split_rows", self._variant, *arguments, groups=groups)
        return split

    def _estimate(self, queries: Tensor, points: _Points) -> list[Tensor | None]:
        """The estimates, and the scales and tables of the queries and then of the points."""
        if points.centres is not None and points.split is not None:
            split = self._split(queries, queries.shape[1], points.centres, is_query=True)
            products = _half_products(split.residuals, points.split.residuals)
            return [products, *split[1:], *points.split[1:]]
        if not points.estimated:
            return [None] * 5
        estimates = queries.new_empty(*queries.shape[:2], points.estimated, dtype=torch.bfloat16)
        p = _NORMS[self.search.metric]
        differences.fill_distances(queries, points.rows[:, : points.estimated], estimates, p)
        return [estimates, None, None, None, None]


def _golden_step(count: int) -> int:
    """Steps of this length visit every point, and spread evenly from the first few on."""
    step = max(int(count * 0.6180339887), 1)
    while math.gcd(step, count) != 1:
        step += 1
    return step


@tape.step  # It reads a switch.
def _half_products(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.mT` in float16, within `_product_error` whatever precision the program allows."""
    if a.shape[2] <= _MOST_HALF_SUM:
        if len(a) == 1:
            return torch.mm(a[0], b[0].T)
        if a.is_cuda:  # M5 gets batches of half matrices wrong (pytorch#180776).
            return torch.bmm(a, b.mT)
    elif factor_dtype(a.device, a.dtype) == a.dtype:
        return torch.bmm(a, b.mT, out_dtype=torch.float32).half()
    return torch.bmm(a.float(), b.float().mT).half()  # TF32 holds every float16 exactly.


def _product_error(width: int) -> float:
    """As a share of the two rows' lengths multiplied.

    Each factor and the result round to float16, and one more rounding is to spare. A short sum may
    also round to float16 after every 16 terms, and any sum may truncate each term to float32.
    """
    half_sums = width / 16 if width <= _MOST_HALF_SUM else 0
    return (4 + half_sums) * 2**-11 + width * 2**-22
