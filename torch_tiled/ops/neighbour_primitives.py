"""The primitives behind `knn` and `radius`, on arguments that are already checked."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.cpu import neighbours as cpu
from torch_tiled.backends.gpu import neighbours as gpu
from torch_tiled.backends.portable import neighbour_metrics as metrics
from torch_tiled.backends.portable import neighbours as portable
from torch_tiled.backends.portable.neighbour_gradients import Matches
from torch_tiled.backends.routes import Routes
from torch_tiled.backends.shared import neighbours as shared
from torch_tiled.backends.shared.neighbours import OF_PRODUCTS, Ragged, Search, TooManyPairs, signed
from torch_tiled.common.units import format_bytes
from torch_tiled.errors import ResultTooLargeError
from torch_tiled.ops import checks
from torch_tiled.ops.extremes import range_of
from torch_tiled.ops.neighbour_gradients import gradients
from torch_tiled.ops.primitive import Operator, Primitive, Result, or_zeros, samples_first
from torch_tiled.tiling import allocate, device_of, layout, limits_for

_NEAREST = Routes(portable=portable.nearest, cpu=cpu.nearest, gpu=gpu.nearest)
_COUNT_WITHIN = Routes(portable=portable.count_within, cpu=cpu.count_within, gpu=gpu.count_within)
_LIST_WITHIN = Routes(portable=portable.list_within, cpu=cpu.list_within, gpu=gpu.list_within)


def _refusal(op: str, count: int, dtype: torch.dtype, device: torch.device) -> ResultTooLargeError:
    smaller = "a smaller k" if op == "knn" else "a radius that takes in fewer points, or knn"
    return ResultTooLargeError(
        f"{op}: the result has {'' if op == 'knn' else 'at least '}{count:,} neighbours and needs "
        f"{format_bytes(count * (dtype.itemsize + torch.int64.itemsize))}, which {device.type} "
        f"has no room for. Pass fewer queries at a time, or use {smaller}."
    )


def allocate_pairs(
    op: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Distances and indices, which must fit together."""
    try:
        if device.type == "cpu":  # Pages that are not yet written still show as free.
            shared.require_room_for_pairs(math.prod(shape), dtype, device)
        return allocate(op, shape, dtype, device), allocate(op, shape, torch.int64, device)
    except (TooManyPairs, ResultTooLargeError):
        raise _refusal(op, math.prod(shape), dtype, device) from None


def find_nearest(
    op: str, queries: Tensor, points: Tensor, out: Sequence[Tensor], *fields: Any, **more: Any
) -> None:
    """Fills `out`, the distances and the indices. The other arguments are those of a `Search`."""
    if out[0].numel() == 0:
        return
    batch = out[0].shape[:-2]
    inputs = [_with_a_dimension(each).expand(*batch, -1, -1) for each in (queries, points)]
    views = layout.coalesce([each[None] for each in (*inputs, *out)], stop=len(batch) + 1)
    for index in itertools.product(*map(range, views[0].shape[:-3])):
        queries, points, *results = (view[index] for view in views)
        search = Search(queries, points, *fields, **more)
        if points.stride(0) == 0 and not search.exclude_self and layout.can_merge(queries, 0):
            # Queries that share their points are one search, which prepares each point once.
            queries, *results = (each.flatten(0, 1)[None] for each in (queries, *results))
            search = Search(queries, points[:1], *fields, **more)
        _NEAREST.run(op, search.device, search, *results)


def _with_a_dimension(rows: Tensor) -> Tensor:
    """Points with no coordinates all lie at the origin."""
    return rows if rows.shape[-1] else rows.new_zeros(()).expand(*rows.shape[:-1], 1)


def _surely_within(search: Search, r: float) -> int:
    """Fewer pairs than the result has, by eight standard deviations of a random sample."""
    sides, metric = (search.queries[0], search.points[0]), search.metric
    pairs, limits = len(sides[0]) * len(sides[1]), limits_for(search.device)
    drawn = min(pairs // 2**20, 2**16, min(limits.budget, 2**29) // (64 * search.dims))
    is_safe = drawn * search.dims <= limits.max_elements and all(map(limits.admits, sides))
    if pairs < 2**29 or not drawn or not is_safe or sides[0].is_meta:
        return 0
    draw = partial(torch.randint, size=[drawn], generator=torch.Generator(), device="cpu")
    rows = (side[draw(len(side))].cpu().to(search.working_dtype) for side in sides)
    queries, points = (metrics.prepared(each, metric) for each in rows)
    hits = int((metrics.exact_scores_(queries, points, metric) <= signed(r, metric)).sum())
    return max(int(hits - 8 * math.sqrt(hits)), 0) * pairs // drawn


def _order_overflows(op: str, search: Search, found: Ragged) -> None:
    """Distances that overflow tie. But a list is its query's nearest, which `knn` puts in order."""
    may_overflow = search.metric in OF_PRODUCTS and search.points.dtype != torch.float16
    if not may_overflow or math.inf not in map(abs, range_of(op, found.distances) or ()):
        return
    counts, distances = found.offsets.diff(), found.distances.cpu()
    ends = torch.stack([found.offsets[:-1], found.offsets[1:] - 1]).clamp_(0, len(distances) - 1)
    stop = 0
    for k, run in itertools.groupby((counts * distances[ends].isinf().any(0)).tolist()):
        start, stop = stop, stop + len(list(run))
        if k > 1:
            span = slice(int(found.offsets[start]), int(found.offsets[stop]))
            out = [each[span].view(-1, k) for each in (found.distances, found.indices)]
            rows = search.queries[0, start:stop], search.points[0]
            find_nearest(op, *rows, out, search.metric, search.exclude_self, first_query=start)


def _with_default(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The dispatcher leaves out `prepared` if it is None."""
    return (*arguments, None)[:7]


def _matches(ctx: Any) -> Matches:
    queries, points, indices, *offsets = ctx.saved_tensors
    return Matches(queries, points, indices, offsets[0] if offsets else None, ctx.metric)


class _Searching(Primitive):
    """Only the distances among its results have a gradient."""

    materializes_grads = False  # Or the indices get a gradient of zeros, as large as they.
    distances_at: int
    result_count: int

    def backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if (grad := grads[self.distances_at]) is None:
            return (None,) * 8
        return None, *gradients(ctx.op, _matches(ctx), ctx.needs_input_grad[1:3], grad), *[None] * 5

    def jvp(self, ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        matches = _matches(ctx)
        slopes = matches.slopes(*map(or_zeros, tangents, matches[:2])).to(ctx.dtype)
        return tuple(slopes if n == self.distances_at else None for n in range(self.result_count))


class _Nearest(_Searching):
    schema = (
        "(str op, Tensor queries, Tensor points, SymInt k, str metric, bool exclude_self, "
        "ScalarType dtype, Tensor? prepared=None) -> (Tensor, Tensor)"
    )
    saved = "queries", "points", 1
    distances_at, result_count = 0, 2

    def result(self, op: str, queries: Tensor, points: Tensor, *others: Any) -> list[Result]:
        k, _, _, dtype = others[:4]
        shape = [*checks.broadcast(op, queries.shape[:-2], points.shape[:-2]), queries.shape[-2], k]
        return [Result(shape, dtype), Result(shape, torch.int64)]

    def forward(self, op: str, *arguments: Any) -> tuple[Tensor, Tensor]:
        queries, points, _, metric, exclude_self, _, prepared = _with_default(arguments)
        out = allocate_pairs(op, *self.result(op, *arguments)[0], device_of(queries))
        find_nearest(op, queries, points, out, metric, exclude_self, prepared=prepared)
        return out

    def vmap(self, info: Any, in_dims: Sequence[Any], op: str, *arguments: Any) -> Any:
        """Unlike `as_batch` it expands nothing, so shared points get one gradient for all."""
        inputs = list(zip(arguments[:2], in_dims[1:3], strict=True))
        ndim = max(tensor.dim() - (dim is not None) for tensor, dim in inputs)
        queries, points = (samples_first(tensor, dim, ndim) for tensor, dim in inputs)
        return nearest(op, queries, points, *arguments[2:6]), 0


class _Within(_Searching):
    """Counts, allocates, then lists: a result that cannot fit is refused before it is built."""

    schema = (
        "(str op, Tensor queries, Tensor points, float r, str metric, bool exclude_self, "
        "ScalarType dtype, Tensor? prepared=None) -> (Tensor, Tensor, Tensor)"
    )
    saved = "queries", "points", 1, 0
    distances_at, result_count = 2, 3

    def forward(self, op: str, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        queries, points, r, metric, exclude_self, dtype, prepared = _with_default(arguments)
        inputs = (_with_a_dimension(each)[None] for each in (queries, points))
        search = Search(next(inputs), next(inputs), metric, exclude_self, prepared=prepared)
        offsets = allocate(op, [len(queries) + 1], torch.int64, torch.device("cpu")).zero_()
        if len(queries) and len(points):
            try:
                shared.require_room_for_pairs(_surely_within(search, r), dtype, search.device)
                _COUNT_WITHIN.run(op, search.device, search, r, offsets[None, 1:])
            except TooManyPairs as error:
                raise _refusal(op, error.args[0], dtype, search.device) from None
        total = 0 if offsets.is_meta else int(offsets.cumsum_(0)[-1])
        distances, indices = allocate_pairs(op, [total], dtype, search.device)
        if total:
            found = Ragged(offsets, indices, distances)
            _LIST_WITHIN.run(op, search.device, search, r, found)
            search.kept.clear()
            _order_overflows(op, search, found)
        return offsets.to(queries.device), indices, distances

    def fake(self, op: str, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        queries, total = arguments[0], torch.library.get_ctx().new_dynamic_size()
        offsets = queries.new_empty(queries.shape[0] + 1, dtype=torch.int64)
        return offsets, offsets.new_empty(total), queries.new_empty(total, dtype=arguments[5])

    def vmap(self, info: Any, in_dims: Sequence[Any], op: str, *arguments: Any) -> Any:
        raise RuntimeError(
            f"{op}: vmap cannot stack results whose lengths depend on the data. Pass all the "
            "queries in one call, loop over the samples, or use knn."
        )


nearest = Operator(_Nearest)
within = Operator(_Within)
