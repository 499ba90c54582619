"""The one form in which pairwise distances and their derivatives reach a backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.tiling import UNLIMITED, Axis, Nest, axes_of, device_of, layout

AUTOMATIC = "use_mm_for_euclid_dist_if_necessary"
UNCHECKED_PRODUCTS = "use_mm_for_euclid_dist"
NO_PRODUCTS = "donot_use_mm_for_euclid_dist"
COMPUTE_MODES = (AUTOMATIC, UNCHECKED_PRODUCTS, NO_PRODUCTS)  # In the order of aten's numbers.


@dataclass(frozen=True)
class Pairs:
    """Each point of x1 with each point of x2, under the p-norm. No length is zero.

    There is at least one batch dimension, and more only where strides forbid viewing them as one.
    """

    x1: Tensor  # (*batch, rows, dims), expanded where it is broadcast.
    x2: Tensor  # (*batch, columns, dims), likewise.
    p: float
    compute_mode: str = AUTOMATIC

    @property
    def device(self) -> torch.device:
        return device_of(self.x1)

    @property
    def working_dtype(self) -> torch.dtype:
        return accumulation_dtype(self.x1.dtype)

    @property
    def gradient_needs_distances(self) -> bool:
        return self.p != 1

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The rows, columns and dims of one matrix."""
        return self.x1.shape[-2], self.x2.shape[-2], self.x1.shape[-1]

    def allows_products(self, least_dims: int, least_points: int) -> bool:
        """Whether a matrix product may compute them, and they are large enough to gain by it."""
        rows, columns, dims = self.sizes
        is_large = dims >= least_dims and min(rows, columns) >= least_points
        return is_large and self.p == 2 and self.compute_mode != NO_PRODUCTS


def align_batches(inputs: Sequence[Tensor | None], out: Tensor) -> list[Any]:
    """Views of the inputs, then `out`, with the same batch dimensions, as few as can be.

    The inputs are expanded. `out` keeps length 1 along dimensions that it is summed over.
    """
    tensors = [tensor for tensor in (*inputs, out) if tensor is not None]
    ndim = 1 + max(tensor.dim() for tensor in tensors)
    tensors = [tensor[(None,) * (ndim - tensor.dim())] for tensor in tensors]
    batch = [max(sizes) for sizes in zip(*(t.shape[:-2] for t in tensors), strict=True)]
    *views, out = layout.coalesce([t.expand(*batch, -1, -1) for t in tensors], stop=ndim - 2)
    out = out[tuple(slice(0, 1) if step == 0 else slice(None) for step in out.stride()[:-2])]
    return [None if tensor is None else views.pop(0) for tensor in inputs] + [out]


class PairNest(Nest):
    """The loops over pairs, in the order in which they are split, and the points along them."""

    def __init__(self, pairs: Pairs, route: str, side: int, *, whole_dims: bool = True) -> None:
        """`side` is the number of rows and of columns from which a tile is efficient."""
        self.pairs, (rows, columns, dims) = pairs, pairs.sizes
        self.batch = axes_of("batch", pairs.x1.shape[:-2])
        self.rows = Axis("rows", rows, efficient=side, granule=16)
        self.columns = Axis("columns", columns, efficient=side, granule=16)
        self.dims = Axis("dims", dims, least=UNLIMITED if whole_dims else 1)

        self.of_x1 = [*self.batch, self.rows, self.dims]
        self.of_x2 = [*self.batch, self.columns, self.dims]
        self.of_pairs = [*self.batch, self.rows, self.columns]
        self.of_terms = [*self.of_pairs, self.dims]
        flattens = route == "portable" and len(self.batch) > 1  # Torch's ops take one batch.
        super().__init__(pairs.device, self.of_terms, route, pairs.working_dtype, flattens)
        self.x1 = self.read(pairs.x1, axes=self.of_x1)
        self.x2 = self.read(pairs.x2, axes=self.of_x2)

    def summed_into(self, out: Tensor) -> list[Axis]:
        """The axes that a result shaped like x1 is summed over."""
        lengths = zip(self.batch, out.shape, strict=False)
        return [*(axis for axis, length in lengths if length != axis.extent), self.columns]
