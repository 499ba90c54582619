"""`knn` over points that are shared out among the ranks of a `torch.distributed` group."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.portable.neighbour_gradients import Matches
from torch_tiled.backends.shared.best import Best, best_of
from torch_tiled.backends.shared.keys import floats_of, keys_of
from torch_tiled.backends.shared.neighbours import NO_POINT, empty_key, signed
from torch_tiled.ops import checks
from torch_tiled.ops.neighbour_gradients import gradients
from torch_tiled.ops.neighbour_primitives import allocate_pairs, find_nearest
from torch_tiled.ops.sums import cast
from torch_tiled.tiling import SORT, Axis, Nest, Tile, inside_op, plan_job, ranks, run
from torch_tiled.tiling.ranks import Group
from torch_tiled.tiling.sampling import fetch

_COMPARED_QUERIES = 16


def sizes(op: str, queries: Tensor, points: Tensor, group: Group, **settings: Any) -> list[int]:
    """How many points each rank has. Raises on all ranks unless they ask the same question."""
    question = settings | {
        "the shape of queries": list(queries.shape),
        "the batch shape of points": list(points.shape[:-2]),
        "queries.requires_grad": queries.requires_grad and torch.is_grad_enabled(),
        "the checksum of queries": _checksum(queries),
    }
    answers = ranks.gather_objects((question, points.shape[-2]), group)
    for name in question:
        values = [theirs[name] for theirs, _ in answers]
        if any(value != values[0] for value in values):
            raise ValueError(
                f"{op}: {name} differs between the ranks of the group: {values}. Every rank must "
                "pass the same queries and settings, with its own shard of the points."
            )
    return [size for _, size in answers]


def _checksum(queries: Tensor) -> int:
    """Of a few rows: enough to catch ranks that each drew or loaded queries of their own."""
    if queries.numel() == 0:
        return 0
    with inside_op():
        matrix = queries.detach()[(0,) * (queries.dim() - 2)]
        sample = fetch(matrix[:: max(len(matrix) // _COMPARED_QUERIES, 1), :64])
    return zlib.crc32(repr(sample.tolist()).encode())


class ShardedNearest(torch.autograd.Function):
    """Backward takes the loss to be one and the same on every rank, as the distances are."""

    @staticmethod
    def forward(ctx: Any, op: str, queries: Tensor, points: Tensor, *others: Any) -> Any:
        k, metric, exclude_self, dtype, first_index, group = others
        shape = [*checks.broadcast(op, queries.shape[:-2], points.shape[:-2]), queries.shape[-2], k]
        has_points = points.shape[-2] > 0
        with inside_op():
            with ranks.failing_together(group):
                # Rounded to a half type, distinct distances would tie between ranks.
                out = allocate_pairs(op, shape, accumulation_dtype(dtype), queries.device)
                if has_points:
                    find_nearest(op, queries, points, out, metric, exclude_self, first_index)
            if out[0].numel():
                _merge(op, out, metric, has_points, group)
            distances, indices = cast(out[0], dtype), out[1]
        ctx.op, ctx.metric, ctx.first_index, ctx.group = op, metric, first_index, group
        ctx.save_for_backward(queries, points, indices)
        ctx.mark_non_differentiable(indices)
        ctx.set_materialize_grads(False)  # Or the indices get a gradient of zeros.
        return distances, indices

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        queries, points, indices = ctx.saved_tensors
        if grad is None:  # The other ranks still wait for this one's share.
            grad = queries.new_zeros(()).expand(indices.shape)
        matches = Matches(queries, points, indices, None, ctx.metric, ctx.first_index)
        of_queries, of_points = gradients(ctx.op, matches, ctx.needs_input_grad[1:3], grad)
        if of_queries is not None:
            sent = of_queries.cpu() if of_queries.is_mps else of_queries
            of_queries = ranks.sum_tensors(sent, ctx.group).to(queries.device)
        return None, of_queries, of_points, *[None] * 6


def _merge(op: str, out: Sequence[Tensor], metric: str, has_points: bool, group: Group) -> None:
    """Replaces each rank's own nearest by the group's."""
    k = out[0].shape[-1]
    rows = Axis("queries", out[0].numel() // k)
    nest = Nest(out[0].device, [rows, None])
    outputs = [nest.fill(each.view(-1, k)) for each in out]
    nest.temporary([rows, k * torch.distributed.get_world_size(group)], torch.int64, copies=9)

    def kernel(tile: Tile) -> None:
        distances, indices = map(tile.update, outputs)
        if not has_points:
            indices.fill_(NO_POINT)
        own = keys_of(signed(distances, metric))
        own.masked_fill_(indices == NO_POINT, empty_key(own.dtype))
        lists = (ranks.gather_tensors(each, group) for each in (own, indices))
        best = best_of([Best(*parts) for parts in zip(*lists, strict=True)], k)
        distances.copy_(signed(floats_of(best.values), metric))
        indices.copy_(best.indices)

    job = nest.job(kernel, cost=SORT * k, preparatory=True)  # The gathered lists are sorted.
    # Each tile is a collective, so all ranks take the tiles of the one with least room.
    with ranks.failing_together(group):
        longest = plan_job(op, job).tile_shape[0]
    rows.least = rows.most = min(ranks.gather_objects(longest, group))
    run(op, job)
