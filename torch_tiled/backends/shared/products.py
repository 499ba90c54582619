"""The one form in which every product reaches a backend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_tiled.tiling import UNLIMITED, Axis, Nest, axes_of, device_of, layout, limits_for

Scalar = int | float | complex

_EFFICIENT_SIDE = 256  # A matrix product nears its peak from about here.


@dataclass(frozen=True)
class Contraction:
    """out = beta * addend + alpha * (a @ b), summed over every inner dimension.

    There is at least one batch and one inner dimension, and more only where strides forbid
    viewing them as one.
    """

    a: Tensor  # (*batch, rows, *inner)
    b: Tensor  # (*batch, *inner, columns)
    addend: Tensor | None  # (*batch, rows, columns); it may be `out`'s own memory.
    out: Tensor  # (*batch, rows, columns)
    alpha: Scalar
    beta: Scalar

    @property
    def device(self) -> torch.device:
        return device_of(self.a)

    @property
    def is_plain_bmm(self) -> bool:
        return self.a.dim() == 3

    @property
    def is_in_place(self) -> bool:
        return self.addend is not None and layout.is_same_view(self.addend, self.out)


def contract(
    a: Tensor, b: Tensor, addend: Tensor | None, out: Tensor, alpha: Scalar, beta: Scalar
) -> Contraction:
    """Views a broadcast product as a contraction. Batch dimensions that `out` lacks are summed."""
    ndim = max(a.dim(), b.dim(), out.dim())
    a, b, out = (tensor[(None,) * (ndim - tensor.dim())] for tensor in (a, b, out))
    sizes = zip(a.shape[:-2], b.shape[:-2], out.shape[:-2], strict=True)
    batch = [0 if 0 in each else max(each) for each in sizes]
    summed = [dim for dim, size in enumerate(batch) if out.shape[dim] != size]
    kept = [dim for dim in range(ndim - 2) if dim not in summed]
    a = a.expand(*batch, -1, -1).permute(*kept, -2, *summed, -1)[None]
    b = b.expand(*batch, -1, -1).permute(*kept, *summed, -2, -1)[None]
    results = [out] if addend is None else [out, addend.expand(out.shape)]
    results = [result.squeeze(summed)[None] for result in results]

    a, b, *results = layout.coalesce([a, b, *results], stop=1 + len(kept))
    rows = results[0].dim() - 2
    if summed:
        a, b = layout.coalesce([a, b.movedim(-1, rows)], start=rows + 1)
        b = b.movedim(rows, -1)
    # Matrices that share their right-hand side are one taller matrix.
    last = rows - 1
    shares_b = b.shape[last] > 1 and b.stride(last) == 0
    if shares_b and all(layout.can_merge(tensor, last) for tensor in (a, *results)):
        a, *results = (tensor.flatten(last, rows).unsqueeze(last) for tensor in (a, *results))
        b = b.narrow(last, 0, 1)
        a, b, *results = layout.coalesce([a, b, *results], stop=rows)
    return Contraction(a, b, None if addend is None else results[1], results[0], alpha, beta)


def declare_packing(nest: Nest, inner: Sequence[Axis], dtype: torch.dtype) -> None:
    """The CPU multiplies bfloat16 with oneDNN, whose threads each pack about 64 rows."""
    if nest.device.type == "cpu" and dtype == torch.bfloat16:
        nest.temporary(inner, dtype, copies=72 * torch.get_num_threads())


class ProductNest(Nest):
    """The loops of a contraction, in the order in which they are split."""

    def __init__(self, product: Contraction, route: str, *, whole_inner: bool = True) -> None:
        *batch, rows, columns = product.out.shape
        inner = product.a.shape[len(batch) + 1 :]
        # Thin tiles would cost more than keeping the inner dimension whole saves.
        least = _EFFICIENT_SIDE if whole_inner else 1
        self.batch = axes_of("batch", batch)
        self.rows = Axis("rows", rows, least=least, efficient=_EFFICIENT_SIDE, granule=16)
        self.columns = Axis("columns", columns, least=least, efficient=_EFFICIENT_SIDE, granule=16)
        self.inner = axes_of("inner", inner)
        self.inner[-1].efficient = _EFFICIENT_SIDE
        for axis in self.inner:
            axis.least = UNLIMITED if whole_inner else 1

        self.of_a = [*self.batch, self.rows, *self.inner]
        self.of_b = [*self.batch, *self.inner, self.columns]
        self.of_out = [*self.batch, self.rows, self.columns]
        super().__init__(product.device, [*self.of_out, *self.inner], route)
        limits = limits_for(product.device)
        longest = limits.longest_inner(rows, math.prod(inner), columns, product.a.dtype)
        self.bound("an inner dimension", self.inner, longest)
