"""How attention and its gradients move with their inputs: forward mode and second derivatives.

A name that starts with `d_` is the tangent of what follows it.
"""

from collections.abc import Iterator

from torch import Tensor

from torch_tiled.backends.portable.attention import Backward, Scores, matrices
from torch_tiled.backends.shared.attention import Tangents
from torch_tiled.backends.shared.reducers import exp_
from torch_tiled.tiling import Job, Tile

_COPIES_OF_SCORES, _COPIES_OF_ROWS = 6, 4  # That a step allocates.


class _Moving(Scores):
    """A step's operands as batches of matrices, and its weights with their tangents."""

    def declare_tangents(self, call: Tangents, *per_query: str) -> None:
        along = dict.fromkeys(["query", "d_query", "peaks", "totals", *per_query], self.of_queries)
        along |= dict.fromkeys(["d_key", "d_value"], self.of_keys)
        given = vars(call) | ({"grad": call.grads.out} if call.grads else {})
        self._inputs = {n: self.read(given[n], axes=a, contiguous=True) for n, a in along.items()}
        self._inputs |= {"key": self.key, "value": self.value}
        self._d_mask = None if call.d_mask is None else self.read(call.d_mask)
        width = max(call.key.shape[-1], call.value.shape[-1])
        self.temporary(self.of_scores, copies=_COPIES_OF_SCORES)
        self.temporary(self.per_query(width), copies=_COPIES_OF_ROWS)
        self.temporary(self.per_key(width), copies=_COPIES_OF_ROWS)

    def named(self, step: Tile, names: str) -> list[Tensor]:
        return [matrices(step.read(self._inputs[name])) for name in names.split()]

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        out = left.new_empty(len(left), 1, left.shape[1], right.shape[2])
        return matrices(self.multiply(left, right, out))

    def weights(self, step: Tile) -> tuple[Tensor, Tensor, Tensor | float]:
        """The weights, the tangents of their scores, and the factors of dropout."""
        query, d_query, key, d_key = self.named(step, "query d_query key d_key")
        peaks, totals = self.named(step, "peaks totals")
        found, _ = self.compute(step)
        d_scores = self.product(d_query, key.mT).add_(self.product(query, d_key.mT))
        d_scores.mul_(self.call.scale)
        if self._d_mask:
            d_scores.view(found.shape).add_(step.read(self._d_mask))
        kept = matrices(self.dropout.kept(step)).mul_(self.dropout.gain) if self.dropout else 1.0
        return exp_(matrices(found).sub_(peaks)).div_(totals), d_scores, kept


def move_result(call: Tangents) -> Job:
    """Fills `d_out` and `drifts`."""
    moving = _Moving(call)
    moving.declare_tangents(call, "out")
    tensors = call.d_out, call.drifts
    results = [moving.fill(each, axes=moving.of_queries, contiguous=True) for each in tensors]

    def kernel(tile: Tile) -> None:
        d_out, drifts = (matrices(tile.write(each).zero_()) for each in results)
        for step in moving.visible_steps(tile):
            weights, d_scores, kept = moving.weights(step)
            value, d_value = moving.named(step, "value d_value")
            drifts += d_scores.mul_(weights).sum(-1, keepdim=True)
            d_out += moving.product(d_scores.mul_(kept), value)
            d_out += moving.product(weights.mul_(kept), d_value)
        d_out -= drifts * moving.named(tile, "out")[0]

    return moving.job_of(kernel, [moving.keys], passes=3)


class MovingBackward(Backward, _Moving):
    """Fills `grads` with the tangents of the gradients, once `move_result` is done."""

    passes = 8

    def declare_inputs(self, call: Tangents) -> None:
        self.declare_tangents(call, "out", "d_out", "grad", "d_grad", "drifts")

    def parts(self, step: Tile) -> Iterator[tuple[str, Tensor]]:
        product, scale = self.product, self.call.scale
        query, d_query, key, d_key = self.named(step, "query d_query key d_key")
        value, d_value, grad, d_grad = self.named(step, "value d_value grad d_grad")
        out, d_out, drifts = self.named(step, "out d_out drifts")
        weights, d_scores, kept = self.weights(step)
        d_weights = d_scores.sub_(drifts).mul_(weights)
        # A score's gradient is its weight times how far that weight's gradient is over the mean.
        excess = product(grad, value.mT).mul_(kept).sub_((grad * out).sum(-1, keepdim=True))
        d_excess = product(d_grad, value.mT).add_(product(grad, d_value.mT)).mul_(kept)
        d_excess.sub_((d_grad * out).addcmul_(grad, d_out).sum(-1, keepdim=True))
        d_by_scores = d_excess.mul_(weights).addcmul_(d_weights, excess)
        by_scores = excess.mul_(weights)

        for name in self.sums.operands:
            if name == "query":
                part = product(d_by_scores, key).add_(product(by_scores, d_key)).mul_(scale)
            elif name == "key":
                part = product(d_by_scores.mT, query).add_(product(by_scores.mT, d_query))
                part.mul_(scale)
            elif name == "value":
                part = product((d_weights * kept).mT, grad)
                part.add_(product((weights * kept).mT, d_grad))
            else:
                part = d_by_scores
            yield name, part.view(step.temporary(self.room.get(name, self.room["scores"])).shape)
