"""The derivatives of the distances that `knn` and `radius` return. The choice of points has none.

The gradient is tiled. Forward mode and higher derivatives gather both rows of every pair at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.cpu import neighbours as cpu
from torch_tiled.backends.portable import neighbour_gradients as portable
from torch_tiled.backends.portable.neighbour_gradients import Matches
from torch_tiled.backends.routes import Routes
from torch_tiled.ops.primitive import Operator, Primitive, Result
from torch_tiled.ops.sums import write_zeros
from torch_tiled.tiling import device_of

_GRADIENT = Routes(portable=portable.gradient, cpu=cpu.gradient)


def gradients(op: str, found: Matches, wanted: Sequence[bool], grad: Tensor) -> list[Tensor | None]:
    """Of the queries and of the points."""
    name, (queries, points, *lists) = f"{op}_backward", found
    return [
        _gradient(name, queries, points, grad, *lists, True) if wanted[0] else None,
        _gradient(name, points, queries, grad, *lists, False) if wanted[1] else None,
    ]


class _NeighbourGradient(Primitive):
    """The gradient of `own`, which is the queries or else the points."""

    schema = (
        "(str op, Tensor own, Tensor other, Tensor grad, Tensor indices, Tensor? offsets, "
        "str metric, int first_index, bool of_queries) -> Tensor"
    )
    saved = "own", "other", "grad", "indices", "offsets"

    def result(self, op: str, own: Tensor, *others: Any) -> Result:
        return Result(own.shape, own.dtype)

    def compute(self, op: str, own: Tensor, other: Tensor, *rest: Any, out: Tensor) -> None:
        grad, indices, offsets, metric, first_index, of_queries = rest
        if 0 in (out.numel(), indices.numel(), other.numel()):
            return write_zeros(op, out, own)
        own, other, out = (x[(None,) * (indices.dim() - x.dim())] for x in (own, other, out))
        queries, points = (own, other) if of_queries else (other, own)
        offsets = None if offsets is None else offsets.cpu()
        found = Matches(queries, points, indices, offsets, metric, first_index)
        _GRADIENT.run(op, device_of(queries), found, grad, of_queries, out)

    def backward(self, ctx: Any, direction: Tensor) -> tuple[Tensor | None, ...]:
        still = torch.zeros_like(ctx.saved_tensors[1])
        return None, *_second_derivatives(ctx, direction, still), *[None] * 5

    def jvp(self, ctx: Any, *tangents: Any) -> Tensor:
        of_own, of_other, of_grad = tangents[1:4]
        own, other, _grad, *lists = ctx.saved_tensors
        linear = _gradient(ctx.op, own, other, of_grad, *lists, ctx.metric, 0, ctx.of_queries)
        return linear + _second_derivatives(ctx, of_own, of_other)[0]


def _second_derivatives(ctx: Any, of_own: Tensor, of_other: Tensor) -> tuple[Tensor, ...]:
    """The gradient, by own, other and grad, of the loss's slope along the given directions."""
    own, other, grad, indices, offsets = ctx.saved_tensors
    order = slice(None, None, 1 if ctx.of_queries else -1)

    def slope(own: Tensor, other: Tensor, grad: Tensor) -> Tensor:
        queries, points = (own, other)[order]
        matches = Matches(queries, points, indices, offsets, ctx.metric)
        return (grad * matches.slopes(*(of_own, of_other)[order])).sum()

    return torch.func.grad(slope, argnums=(0, 1, 2))(own, other, grad)


_gradient = Operator(_NeighbourGradient)
