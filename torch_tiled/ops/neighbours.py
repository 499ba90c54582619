"""Exact neighbour searches, fused so that no distance matrix exists."""

import math
import sys
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.cpu.neighbour_preparation import prepare
from torch_tiled.backends.shared.neighbours import METRICS
from torch_tiled.common.locks import fork_safe_lock
from torch_tiled.ops import checks, neighbour_primitives, neighbour_shards
from torch_tiled.ops.repeats import replayed
from torch_tiled.tiling import allocate, inside_op, limits_for, ranks, staging

if TYPE_CHECKING:
    from numpy import ndarray

    Rows = Tensor | ndarray
else:
    Rows = Tensor  # NumPy need not be installed.

Prepared = Tensor | None  # What an `Index` keeps for searches of its points.

_INDEX_FORMAT = 1
_adding = fork_safe_lock()


class Neighbours(NamedTuple):
    distances: Tensor
    indices: Tensor


class NeighbourLists(NamedTuple):
    """The neighbours of query i are at `offsets[i]:offsets[i + 1]` in the other two."""

    offsets: Tensor
    indices: Tensor
    distances: Tensor


def knn(
    queries: Rows,
    points: Rows,
    k: int,
    *,
    metric: str = "euclidean",
    exclude_self: bool = False,
    group: ranks.Group | None = None,
) -> Neighbours:
    """The `k` nearest points to each query, nearest first, with ties going to the lower index.

    The search is exact. NaN distances come last, and the distances carry gradients. Either input
    may be a NumPy array.

    Args:
        queries: (*batch, queries, dims). The results are (*batch, queries, k), on their device.
        points: (*batch, points, dims), on that device or on the host. Batch shapes broadcast.
        metric: euclidean, sqeuclidean, manhattan, chebyshev, cosine (1 - similarity, and 1 for a
            zero vector) or inner_product (largest first).
        exclude_self: Drops point i for query i.
        group: A `torch.distributed` group whose ranks all pass the same queries, each with its own
            shard of the points. Indices then count through the shards in the order of the ranks.
    """
    queries, points = _as_tensor(queries, points), _as_tensor(points)
    if group is None:
        return _nearest(queries, points, k, metric, bool(exclude_self), None)
    with ranks.failing_together(group):
        dtype = _check_inputs("knn", queries, points, metric)
        k = _integer(k)
    settings = {"k": k, "metric": metric, "exclude_self": bool(exclude_self), "dtype": dtype}
    sizes = neighbour_shards.sizes("knn", queries, points, group, **settings)
    _check_k(k, sum(sizes), exclude_self)
    first_index = sum(sizes[: torch.distributed.get_rank(group)])
    arguments = queries, points, *settings.values(), first_index, group
    return Neighbours(*neighbour_shards.ShardedNearest.apply("knn", *arguments))


def radius(
    queries: Rows, points: Rows, r: float, *, metric: str = "euclidean", exclude_self: bool = False
) -> NeighbourLists:
    """The points at most `r` from each query, nearest first, with ties going to the lower index.

    `queries` and `points` are matrices, and the other arguments are as for `knn`. Under
    inner_product it finds the points whose product is at least `r`.
    """
    queries, points = _as_tensor(queries, points), _as_tensor(points)
    return _within(queries, points, r, metric, bool(exclude_self), None)


class Index:
    """A copy of `points`, a matrix, that is kept prepared for searches.

    Its answers are those of `knn` and `radius` on all the points added so far, bit for bit.
    """

    def __init__(self, points: Rows, metric: str = "euclidean") -> None:
        points = _as_tensor(points)
        _check_inputs("Index", points, points, metric)
        nothing = torch.empty(0, points.shape[-1], dtype=points.dtype, device=points.device)
        # The points, what is prepared, and the points' room. `add` writes only behind the first
        # two, and then replaces all three at once, so a search needs no lock.
        self._contents: tuple[Tensor, Prepared, Tensor] = nothing, None, nothing
        self._metric = metric
        self.add(points)

    def __len__(self) -> int:
        return len(self._contents[0])

    def add(self, points: Rows) -> None:
        """Copies in more points, whose indices follow on from `len(self)`."""
        checks.dense_tensors("Index", points=(new := _as_tensor(points)))
        checks.ndim("Index", 2, points=new)
        # Outside inference mode, or autograd could not save the points.
        with _adding, torch.inference_mode(False), inside_op():
            old, prepared, room = self._contents
            checks.same_dtype("Index", points=new, index=old)
            (known, dims), count = old.shape, len(old) + len(new)
            if new.shape[1] != dims:
                raise RuntimeError(f"Index: points must have {dims} columns, not {new.shape[1]}.")
            if count == known:
                return
            limits = limits_for(new.device if new.is_mps else old.device)
            if count > len(room):
                room = allocate("Index", [max(count, known * 3 // 2), dims], old.dtype, old.device)
                staging.copy(room[:known], old, limits)
            # Through `data`, or autograd would take the points of earlier searches for changed.
            staging.copy(room.data[known:count], new.detach(), limits)
            if room.is_cpu:
                prepared = prepare(room[None, :count], self._metric, known, prepared)
            self._contents = room[:count], prepared, room

    def knn(self, queries: Rows, k: int, allowed: Rows | None = None) -> Neighbours:
        """As `knn`. `allowed` has a bool for each point, and limits the search to some of them."""
        points, prepared, _ = self._contents
        queries, metric = _as_tensor(queries, points), self._metric
        if allowed is None:
            return _nearest(queries, points, k, metric, False, prepared)
        _check_inputs("knn", queries, points, metric)
        allowed, count = _checked_mask(allowed, points, k := _integer(k))
        # For a few queries, finding too many neighbours is quicker than copying the allowed points.
        rows, more = queries.shape[:-1].numel(), 2 * (k + 8) * len(points) // max(count, 1)
        if k > 0 and 0 < 4 * rows * more <= count:
            found = _nearest(queries, points, more, metric, False, prepared)
            is_allowed = allowed.to(queries.device)[found.indices]
            if (is_kept := is_allowed & (is_allowed.cumsum(-1) <= k)).count_nonzero() == rows * k:
                return Neighbours(*(each[is_kept].view(*each.shape[:-1], k) for each in found))
        chosen = allowed.nonzero().view(-1)
        distances, indices = knn(queries, points[chosen], k, metric=metric)
        return Neighbours(distances, chosen.to(indices.device)[indices])

    def radius(self, queries: Rows, r: float, allowed: Rows | None = None) -> NeighbourLists:
        """As `radius`, with `allowed` as for `Index.knn`."""
        points, prepared, _ = self._contents
        queries = _as_tensor(queries, points)
        if allowed is None:
            return _within(queries, points, r, self._metric, False, prepared)
        _check_inputs("radius", queries, points, self._metric)
        allowed, count = _checked_mask(allowed, points, 0)
        if len(queries) * len(points) <= 8 * count:  # As in `knn`.
            offsets, indices, distances = _within(queries, points, r, self._metric, False, prepared)
            is_kept = allowed.to(queries.device)[indices]
            offsets = torch.nn.functional.pad(is_kept.cumsum(0), (1, 0))[offsets]
            return NeighbourLists(offsets, indices[is_kept], distances[is_kept])
        chosen = allowed.nonzero().view(-1)
        found = radius(queries, points[chosen], r, metric=self._metric)
        return found._replace(indices=chosen.to(found.indices.device)[found.indices])

    def __getstate__(self) -> dict[str, Any]:
        points, _, room = self._contents  # A view would take all its room along.
        points = points if len(points) == len(room) else points.clone()
        return {"format": _INDEX_FORMAT, "points": points, "metric": self._metric}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (found := state.get("format")) != _INDEX_FORMAT:
            raise ValueError(f"Index: it was saved in format {found}. Upgrade torch_tiled.")
        Index.__init__(self, state["points"], state["metric"])


@replayed
def _nearest(
    queries: Tensor, points: Tensor, k: int, metric: str, exclude_self: bool, prepared: Prepared
) -> Neighbours:
    dtype = _check_inputs("knn", queries, points, metric)
    _check_k(k := _integer(k), points.shape[-2], exclude_self)
    arguments = queries, points, k, metric, exclude_self, dtype, prepared
    return Neighbours(*neighbour_primitives.nearest("knn", *arguments))


@replayed
def _within(
    queries: Tensor, points: Tensor, r: float, metric: str, exclude_self: bool, prepared: Prepared
) -> NeighbourLists:
    dtype = _check_inputs("radius", queries, points, metric)
    checks.ndim("radius", 2, queries=queries, points=points)
    r = checks.real_number("radius", "r", r)
    if not r >= (-math.inf if metric == "inner_product" else 0):
        raise ValueError(
            f"radius: r is {r}, which no {metric} distance can be. Pass a number, and one of at "
            "least 0 unless the metric is inner_product."
        )
    arguments = queries, points, r, metric, exclude_self, dtype, prepared
    return NeighbourLists(*neighbour_primitives.within("radius", *arguments))


def _as_tensor(rows: Any, beside: Any = None) -> Tensor:
    """Of a NumPy array, on its memory where torch can read that. The checks judge anything else."""
    numpy = None if isinstance(rows, Tensor) else sys.modules.get("numpy")
    if numpy is None or not isinstance(rows, numpy.ndarray):
        return rows
    if min(rows.strides, default=0) < 0 or not (rows.dtype.isnative and rows.flags.aligned):
        rows = rows.astype(rows.dtype.newbyteorder("="), order="C")
    device = beside.device if isinstance(beside, Tensor) else "cpu"
    if rows.flags.writeable:
        return torch.as_tensor(rows, device=device)
    with warnings.catch_warnings():  # Torch warns against writing to it, which no search does.
        warnings.simplefilter("ignore", UserWarning)
        return torch.as_tensor(rows, device=device)


def _checked_mask(allowed: Rows, points: Tensor, k: int) -> tuple[Tensor, int]:
    """The mask beside the points, and how many it allows."""
    checks.dense_tensors("Index", allowed=(mask := _as_tensor(allowed)))
    if mask.dtype != torch.bool or mask.shape != (len(points),):
        raise RuntimeError(
            f"Index: allowed must have one bool for each of the {len(points)} points, but is "
            f"{mask.dtype} of shape {list(mask.shape)}."
        )
    if (count := int(mask.count_nonzero())) < k:
        raise RuntimeError(f"Index: k is {k}, but only {count} points are allowed. Lower k.")
    return mask.to(points.device), count


def _check_inputs(op: str, queries: Tensor, points: Tensor, metric: str) -> torch.dtype:
    """Returns the dtype of the distances."""
    checks.point_sets(op, queries=queries, points=points)
    if metric not in METRICS:
        raise ValueError(f"{op}: unknown metric {metric!r}. Use one of {', '.join(METRICS)}.")
    if points.device.type != "cpu":
        checks.same_device(op, queries=queries, points=points)
    # Autocast runs distances in float32. Tiles are widened as they are read, so nothing is copied.
    kind = queries.device.type
    is_autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    if is_autocast and torch.float64 not in (queries.dtype, points.dtype):
        return torch.float32
    checks.same_dtype(op, queries=queries, points=points)
    return queries.dtype


def _integer(k: Any) -> int:
    if isinstance(k, (int, torch.SymInt)) and not isinstance(k, bool):
        return k  # type: ignore[return-value]
    if isinstance(k, bool) or not hasattr(k, "__index__"):
        raise TypeError(f"knn: k must be an integer, but got {type(k).__name__}.")
    return int(k.__index__())


def _check_k(k: int, point_count: int, exclude_self: bool) -> None:
    candidates = max(point_count - 1, 0) if exclude_self else point_count
    if not 0 <= k <= candidates:
        but_one = ", less the query itself" if exclude_self else ""
        raise RuntimeError(
            f"knn: k is {k}, which is out of range for {point_count} points{but_one}. Pass a k "
            f"from 0 to {candidates}."
        )
