"""Two tensors that broadcast against each other, seen as two batches of points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_tiled.ops import distances, products

_OP = "deferred_block"  # What `stats()` calls the work on one block.
_NARROW = 16  # On the CPU, a product with a side shorter than this gains nothing from a plan.


class Pairing:
    """`left` is (batch, rows, inner) and `right` is (batch, columns, inner)."""

    def __init__(self, a: Tensor, b: Tensor, inner: Sequence[int]) -> None:
        ndim = max(a.dim(), b.dim())
        a, b = (each[(None,) * (ndim - each.dim())] for each in (a, b))
        inner = [dim % ndim for dim in inner]
        outer = [dim for dim in range(ndim) if dim not in inner]
        rows = [dim for dim in outer if b.shape[dim] == 1]
        self.columns = [dim for dim in outer if a.shape[dim] == 1 and dim not in rows]
        batch = [dim for dim in outer if dim not in rows + self.columns]
        lengths = [max(pair) for pair in zip(a.shape, b.shape, strict=True)]

        def points(tensor: Tensor, own: list[int], others: list[int]) -> Tensor:
            tensor = tensor.expand([1 if dim in others else n for dim, n in enumerate(lengths)])
            shape = [math.prod(lengths[dim] for dim in dims) for dims in (batch, own, inner)]
            return tensor.permute(*batch, *own, *others, *inner).reshape(shape)

        self.left, self.right = points(a, rows, self.columns), points(b, self.columns, rows)
        self._order = batch + rows + self.columns
        self._lengths = [lengths[dim] for dim in self._order]

    def restore(self, pairs: Tensor) -> Tensor:
        """From (batch, rows, columns) to the dimensions that were given, less the inner ones."""
        lengths = [*self._lengths[:-1], -1]  # A search gives fewer columns.
        back = sorted(range(len(lengths)), key=self._order.__getitem__)
        return pairs.reshape(lengths).permute(back)


def product(a: Tensor, b: Tensor, inner: Sequence[int] = (-1,)) -> Tensor:
    """`(a * b).sum(inner)`."""
    pairing = Pairing(a, b, inner)
    left, right = pairing.left, pairing.right.mT
    if left.is_cpu and min(*left.shape[1:], right.shape[2]) < _NARROW:
        return pairing.restore(left * right if left.shape[2] == 1 else torch.bmm(left, right))
    return pairing.restore(products.multiply(_OP, left, right))


@dataclass(frozen=True)
class Distances:
    p: float
    compute_mode: str

    def __call__(self, a: Tensor, b: Tensor, *known: Tensor) -> Tensor:
        """`known` has triples: positions along a dimension, one of them, and the distance there."""
        pairing = Pairing(a, b, [-1])
        block = distances.cdist(pairing.left, pairing.right, self.p, self.compute_mode)
        block = pairing.restore(block)
        for positions, found, distance in zip(known[::3], known[1::3], known[2::3], strict=True):
            block.data.copy_(block.data.where(positions != found, distance))  # Same gradient.
        return block
