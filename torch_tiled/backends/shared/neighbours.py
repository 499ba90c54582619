"""The one form in which a neighbour search reaches a backend, and the state that all of them fill.

Backends order pairs by *score*: the distance in the working dtype, or minus the inner product. They
keep each score as its key (see keys.py), and an empty slot has a key after NaN's.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared.best import Best
from torch_tiled.backends.shared.keys import floats_of, key_dtype, keys_of, power_of_two
from torch_tiled.errors import ResultTooLargeError
from torch_tiled.tiling import Axis, Input, Nest, Tile, device_of, limits_for, staging
from torch_tiled.tiling.results import require_room

# The C++ and Metal kernels number the metrics in this order.
METRICS = ("euclidean", "sqeuclidean", "manhattan", "chebyshev", "cosine", "inner_product")
NO_POINT = -1  # The index in a slot that a shard has too few points to fill.

OF_PRODUCTS = ("sqeuclidean", "inner_product")  # These overflow from values of about 1e19.
_OFFSETS_AT_ONCE = 4096  # They are read before there is a plan, so outside the budget.


@dataclass(frozen=True)
class Search:
    queries: Tensor  # (batch, queries, dims), none of them 0.
    points: Tensor  # (batch, points, dims), perhaps expanded, perhaps on the host.
    metric: str
    exclude_self: bool = False
    first_index: int = 0  # Of points[:, 0], where these points are a shard.
    first_query: int = 0  # Of queries[:, 0], for `exclude_self`.
    prepared: Tensor | None = None  # What an Index keeps of the points.
    kept: dict[str, Any] = field(default_factory=dict)  # By one job of a call, for the next.

    @property
    def device(self) -> torch.device:
        return device_of(self.queries)

    @property
    def dims(self) -> int:
        return self.queries.shape[-1]

    @property
    def working_dtype(self) -> torch.dtype:
        return accumulation_dtype(self.queries.dtype)

    @property
    def key_dtype(self) -> torch.dtype:
        return key_dtype(self.working_dtype)

    def key_of_radius(self, r: float) -> int:
        score = torch.tensor(signed(r, self.metric), dtype=torch.float64, device="cpu")
        return int(keys_of(score.to(self.working_dtype)))


class Ragged(NamedTuple):
    """The result of `radius`. Tiles cannot cut it by query, so it is no operand of a job."""

    offsets: Tensor  # On the host.
    indices: Tensor
    distances: Tensor


class TooManyPairs(Exception):
    """Holds their number. Unlike an error of memory, it makes no job try smaller tiles."""


def require_room_for_pairs(count: int, dtype: torch.dtype, device: torch.device) -> None:
    try:
        require_room("", [count * (dtype.itemsize + torch.int64.itemsize)], torch.uint8, device)
    except ResultTooLargeError:
        raise TooManyPairs(count) from None


def longest_list(offsets: Tensor) -> int:
    starts = range(0, len(offsets) - 1, _OFFSETS_AT_ONCE)
    return max(int(offsets[start:][: _OFFSETS_AT_ONCE + 1].diff().amax()) for start in starts)


def empty_key(dtype: torch.dtype) -> int:
    return torch.iinfo(dtype).max


def signed(values: Any, metric: str) -> Any:
    """Turns distances into scores, and back."""
    return 0.0 - values if metric == "inner_product" else values


def no_neighbours(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Best:
    """A search keeps the keys of its best pairs, of shape (batch, queries, k)."""
    keys = torch.full(shape, empty_key(dtype), dtype=dtype, device=device)
    return Best(keys, torch.full_like(keys, NO_POINT, dtype=torch.int64))


class SearchTiles(Nest):
    """The loops of a search and the inputs along them. Each tile of queries walks all points."""

    def __init__(self, search: Search, route: str, dtype: torch.dtype, queries: int) -> None:
        """A tile is efficient from so many `queries`."""
        batch, count, _ = search.queries.shape
        self.search = search
        self.batch = Axis("batch", batch)
        self.rows = Axis("queries", count, efficient=queries)
        self.columns = Axis("points", search.points.shape[1], efficient=1024)
        self.of_queries = [self.batch, self.rows]
        self.of_points = [self.batch, self.columns]
        self.of_pairs = [self.batch, self.rows, self.columns]
        super().__init__(search.device, self.of_pairs, route)
        self.details["reduced"] = [self.columns]

        def with_packed_rows(tensor: Tensor, axes: list[Axis]) -> Input:
            is_strided = search.dims > 1 and tensor.stride(-1) != 1
            return self.read(tensor, dtype, [*axes, None], contiguous=is_strided)

        self.queries = with_packed_rows(search.queries, self.of_queries)
        self.points = with_packed_rows(search.points, self.of_points)
        self._shrinks_queries = False

    def without_overflow(self) -> "SearchTiles":
        """A search with the same order of neighbours, but with distances that stay in range."""
        other = copy.copy(self)
        if self.search.metric == "sqeuclidean":
            other.search = replace(self.search, metric="euclidean")
        else:
            other._shrinks_queries = True
        return other

    def read_queries(self, step: Tile) -> Tensor:
        queries = step.read(self.queries)
        if not self._shrinks_queries:
            return queries
        below_two = queries / power_of_two(queries).unsqueeze(-1)
        return below_two.mul_(0.25 ** self.search.dims.bit_length())

    def first_index(self, step: Tile) -> int:
        return self.search.first_index + step.start(self.columns)

    def self_shift(self, step: Tile) -> int:
        """The step's query i must skip its point i + shift, if there is one."""
        if not self.search.exclude_self:
            return step.length(self.columns)
        return self.search.first_query + step.start(self.rows) - self.first_index(step)


class Nearest:
    """A kernel that keeps the k best pairs of each query.

    A backend supplies `add(tiles, best, step)`, which returns the best after one more step.
    """

    def __init__(
        self, tiles: SearchTiles, distances: Tensor, indices: Tensor, add: Callable[..., Best]
    ) -> None:
        self._tiles, self._add, self._k = tiles, add, indices.shape[-1]
        search, of_queries = tiles.search, tiles.of_queries
        self.outputs = [tiles.fill(each, axes=[*of_queries, None]) for each in (distances, indices)]
        self.may_overflow = search.metric in OF_PRODUCTS
        walks = 1 + self.may_overflow
        tiles.temporary([*of_queries, self._k], search.key_dtype, copies=3 + walks)
        tiles.temporary([*of_queries, self._k], torch.int64, copies=2 * walks - 1)
        if search.metric == "inner_product":
            tiles.temporary([*of_queries, search.dims + 2], search.working_dtype, copies=2)

    def __call__(self, tile: Tile) -> None:
        keys, indices = self._walk(self._tiles, tile)
        # Distances that overflow would all tie, so a second walk finds their order.
        if self.may_overflow and (is_infinite := floats_of(keys).isinf()).any():
            # A query that holds infinity has no order to find, and no scale to shrink it by.
            is_infinite &= tile.read(self._tiles.queries).abs().amax(-1, keepdim=True).isfinite()
            safe = self._tiles.without_overflow()
            indices = torch.where(is_infinite, self._walk(safe, tile).indices, indices)
        distances = signed(floats_of(keys), self._tiles.search.metric)
        for room, values in zip(tile.tensors(*self.outputs), (distances, indices), strict=True):
            # A native job is lent views of any size, which only a plain copy may touch.
            staging.copy(room, values.to(room.dtype), limits_for(room.device))

    def _walk(self, tiles: SearchTiles, tile: Tile) -> Best:
        queries = tile.read(tiles.queries)
        best = no_neighbours([*queries.shape[:2], self._k], tiles.search.key_dtype, queries.device)
        for step in tile.steps():
            best = self._add(tiles, best, step)
        return best
