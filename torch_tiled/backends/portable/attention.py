"""Attention from plain torch ops: a running softmax over tiles of queries and keys."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.portable.dropout import Dropout
from torch_tiled.backends.shared import attention as shared
from torch_tiled.backends.shared.attention import Attention, AttentionNest, GradientSums, MaskBias
from torch_tiled.backends.shared.reducers import exp_, join_weighted, peaks_of
from torch_tiled.tiling import PASS, Axis, Job, Tile, limits_for

_EFFICIENT_SIDE = 1024
_SHORTEST_CPU_STRIP = 256
_LONGEST_SIDE = 16384  # Every Apple GPU can sum a product this deep.
_CAUSAL_STRIPS = 8  # With n tiles a side, 1/2 + 1/2n of them are needed.
# Such tiles stay in the cache from one pass over them to the next.
_CPU_SCRATCH_PER_THREAD, _MOST_CPU_SCRATCH = 6 * 2**20, 32 * 2**20


class Scores(AttentionNest):
    """What forward and backward share: the operands, and the masked scores of one step."""

    def __init__(self, call: Attention) -> None:
        super().__init__(call, "portable", accumulation_dtype(call.query.dtype))
        self._longest_inner = min(limits_for(call.device).max_inner, _LONGEST_SIDE)
        self.queries.efficient = self.keys.efficient = _EFFICIENT_SIDE
        if call.is_causal:
            shortest = _SHORTEST_CPU_STRIP if call.device.type == "cpu" else _EFFICIENT_SIDE
            strip = max(-(-self.queries.extent // _CAUSAL_STRIPS), shortest)
            self.queries.most = self.keys.most = strip
            self._triangle = self.temporary([self.queries, self.keys])

        self.query = self.read(call.query, axes=self.of_queries)
        self.key = self.read(call.key, axes=self.of_keys, contiguous=True)
        self.value = self.read(call.value, axes=self.of_keys, contiguous=True)
        self._scaled = self.temporary(self.per_query(call.query.shape[-1]))
        self._scores = self.temporary(self.of_scores)
        self._mask = None if call.mask is None else MaskBias(self, call.mask, self.dtype)
        self.dropout = None if call.seeds is None else Dropout(self, call.seeds, call.dropout_p)

    def job_of(self, kernel: Callable[[Tile], None], reduced: Sequence[Axis], passes: int) -> Job:
        """`passes` is the work, in multiples of forward's."""
        widths = self.call.query.shape[-1] + self.call.value.shape[-1]
        cost = passes * (widths + PASS)  # A score's two products, and its softmax in the cache.
        wanted = passes * _CPU_SCRATCH_PER_THREAD * torch.get_num_threads()
        preferred = min(wanted, _MOST_CPU_SCRATCH) if self.device.type == "cpu" else None
        return self.job(kernel, reduced=reduced, cost=cost, preferred_scratch_bytes=preferred)

    def visible_steps(self, tile: Tile) -> Iterator[Tile]:
        """Without those in which causality hides all the keys from all the queries."""
        for step in tile.steps():
            if not self.call.is_causal or step.start(self.keys) < step.span(self.queries).stop:
                yield step

    def compute(self, step: Tile) -> tuple[Tensor, Tensor]:
        """The scores, and the scaled queries that they come from."""
        queries, keys = step.span(self.queries), step.span(self.keys)
        scaled = torch.mul(step.read(self.query), self.call.scale, out=step.temporary(self._scaled))
        scores = step.temporary(self._scores)
        self.multiply(matrices(scaled), matrices(step.read(self.key)).mT, scores)
        if self._mask:
            scores.add_(self._mask.read(step))
        if self.call.is_causal and keys.stop - 1 > queries.start:
            room = step.temporary(self._triangle)
            scores.add_(shared.causal_bias(room, queries.start, keys.start))
        return scores, scaled

    def multiply(self, left: Tensor, right: Tensor, out: Tensor) -> Tensor:
        """out = left @ right, with no inner dimension longer than the device allows."""
        total, inner, longest = matrices(out), left.shape[-1], self._longest_inner
        if inner == 0 or out.numel() == 0:
            return out.zero_()
        if inner <= longest:
            torch.bmm(left, right, out=total)
            return out
        total.zero_()
        for pair in zip(left.split(longest, -1), right.split(longest, -2), strict=True):
            total.baddbmm_(*pair)
        return out


def matrices(tile: Tensor) -> Tensor:
    """A contiguous tile as a batch of matrices. The rows of a group form one taller matrix."""
    *batch, group, rows, columns = tile.shape
    return tile.view(math.prod(batch), group * rows, columns)


def attend(call: Attention) -> Job:
    scores = Scores(call)
    outputs = [scores.fill(x, axes=scores.of_queries) for x in (call.peaks, call.totals, call.out)]
    room = scores.temporary(scores.per_query(call.value.shape[-1]))
    scores.temporary(scores.per_query(1), copies=4)

    def part(step: Tile) -> tuple[Tensor, Tensor, Tensor]:
        """The step's peaks, and its sums of weights and of weighted values."""
        weights, _ = scores.compute(step)
        peaks = peaks_of(weights, [-1])
        totals = exp_(weights.sub_(peaks)).sum(-1, keepdim=True)
        if scores.dropout:
            weights.mul_(scores.dropout.kept(step))
        values = matrices(step.read(scores.value))
        return peaks, totals, scores.multiply(matrices(weights), values, step.temporary(room))

    def kernel(tile: Tile) -> None:
        peaks, totals, sums = map(tile.write, outputs)
        # A finite floor: in a wholly masked row, -inf - -inf would be NaN.
        state = peaks.fill_(torch.finfo(peaks.dtype).min), totals.zero_(), sums.zero_()
        for step in scores.visible_steps(tile):
            peaks.copy_(join_weighted(state, part(step))[0])
        # The peak's own weight is 1, so only a wholly masked row has less.
        sums.div_(totals.clamp_min_(1))
        if scores.dropout:
            sums.mul_(scores.dropout.gain)

    return scores.job_of(kernel, [scores.keys], passes=1)


class Backward(Scores):
    passes = 3

    def __init__(self, call: Attention, names: Sequence[str]) -> None:
        super().__init__(call)
        self.sums = GradientSums(self, names, self.of_scores)
        key_width, value_width = call.key.shape[-1], call.value.shape[-1]
        shapes: dict[str, Any] = {
            "grad": self.per_query(value_width),
            "products": self.per_query(value_width),
            "scores": self.of_scores,
            "query": self.per_query(key_width),
            "key": self.per_key(key_width),
            "value": self.per_key(value_width),
        }
        needed = ["grad", "products", "scores", *names]
        self.room = {name: self.temporary(shapes[name]) for name in needed if name in shapes}
        self.temporary(self.per_query(1))
        self.declare_inputs(call)

    def declare_inputs(self, call: Any) -> None:
        """Those that only `parts` reads."""
        tensors = call.grads.out, call.out, call.peaks, call.totals
        self._given = [self.read(tensor, axes=self.of_queries) for tensor in tensors]

    def kernel(self, tile: Tile) -> None:
        held = self.sums.start(tile)
        for step in self.visible_steps(tile):
            totals = self.sums.at(step, held)
            for name, part in self.parts(step):
                totals[name].add_(part.sum_to_size(totals[name].shape))

    def parts(self, step: Tile) -> Iterator[tuple[str, Tensor]]:
        """The step's share of each gradient."""
        wanted = self.sums.operands
        room = {name: step.temporary(temporary) for name, temporary in self.room.items()}
        grad, out, peaks, totals = map(step.read, self._given)
        weights, scaled = self.compute(step)
        exp_(weights.sub_(peaks))
        # Dividing these few numbers stands in for normalizing all the weights.
        grad = torch.div(grad, totals, out=room["grad"])
        means = torch.mul(grad, out, out=room["products"]).sum(-1, keepdim=True)
        kept = None
        if self.dropout:
            kept = self.dropout.kept(step)
            grad.mul_(self.dropout.gain)

        if wanted.keys() != {"value"}:
            values = matrices(step.read(self.value))
            grad_scores = self.multiply(matrices(grad), values.mT, room["scores"])
            if kept is not None:
                grad_scores.mul_(kept)
            grad_scores.sub_(means).mul_(weights)
            if "query" in wanted:
                self.multiply(matrices(grad_scores), matrices(step.read(self.key)), room["query"])
                yield "query", room["query"].mul_(self.call.scale)
            if "key" in wanted:
                yield "key", self.multiply(matrices(grad_scores).mT, matrices(scaled), room["key"])
            if "mask" in wanted:
                yield "mask", grad_scores
        if "value" in wanted:
            if kept is not None:
                weights.mul_(kept)
            yield "value", self.multiply(matrices(weights).mT, matrices(grad), room["value"])


def differentiate(call: Attention, kind: type[Backward] = Backward) -> Iterator[Job]:
    """One job for all gradients, or more where a half type cannot hold partial sums."""
    names = "query", "key", "value", "mask"
    pending = [name for name in names if getattr(call.grads, name) is not None]
    while pending:
        first, *others = pending
        exact = [n for n in others if not kind(call, [first, n]).sums.rounds_partial_sums]
        chosen = [first, *exact]
        pending = [name for name in pending if name not in chosen]
        backward = kind(call, chosen)
        yield backward.job_of(backward.kernel, backward.sums.reduced, backward.passes)
