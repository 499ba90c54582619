"""Softmax and log-softmax: torch's own kernel on whole rows, or two passes over longer ones."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared.reducers import exp_, normalizer
from torch_tiled.tiling import (
    PASS,
    UNLIMITED,
    Axis,
    Job,
    Nest,
    Tile,
    axes_of,
    device_of,
    fits,
    layout,
)
from torch_tiled.tiling.nest import DType

_COST = 3 * PASS  # The maximum, the exponentials and the division.
_LONGEST_WHOLE_ROW = 2**24  # Torch's CPU kernel gives a row to one thread, and cannot be stopped.


class _Rows(Nest):
    """Tensors of one shape, viewed in few dimensions, and the loops along them."""

    def __init__(self, tensors: Sequence[Tensor], dim: int, *, whole: bool) -> None:
        views = [tensor.unsqueeze(0) if tensor.dim() == 0 else tensor for tensor in tensors]
        views = layout.coalesce(views, start=dim + 1)
        inner = views[0].dim() - 1 - dim
        self.tensors = layout.coalesce(views, stop=dim)
        shape = self.tensors[0].shape
        self.dim = len(shape) - 1 - inner
        least = UNLIMITED if whole else 1
        self.row = Axis("row", shape[self.dim], least=least, efficient=UNLIMITED)
        self.others = axes_of("outer", shape[: self.dim]) + axes_of("inner", shape[self.dim + 1 :])
        self.all = [*self.others[: self.dim], self.row, *self.others[self.dim :]]
        super().__init__(device_of(tensors[0]), self.all, contiguous=True)

    def declare(self, read_as: DType, dtype: DType, in_place: bool = False) -> list[Any]:
        """An input for each tensor but the last, and then the output."""
        *sources, target = self.tensors
        inputs = [self.read(source, read_as) for source in sources]
        return [*inputs, self.fill(target, dtype, is_also_input=in_place)]

    def whole_rows_job(self, kernel: Callable[[Tile], None]) -> Job | None:
        # Torch's kernel takes any view, except on MPS.
        job = self.job(kernel, native=self.device.type != "mps", cost=_COST)
        return job if self.row.extent <= _LONGEST_WHOLE_ROW and fits(job) else None

    def two_pass_job(self, kernel: Callable[[Tile], None], dtype: torch.dtype) -> Job:
        self.temporary(self.others, dtype, copies=5)
        return self.job(kernel, reduced=[self.row], passes=2, cost=_COST)

    def dtype_of_torch_kernel(self) -> torch.dtype:
        """Those of MPS are not known to sum half types in float32."""
        dtypes = {tensor.dtype for tensor in self.tensors}
        dtype = max(dtypes, key=lambda each: (each.is_floating_point, each.itemsize))
        is_safe = self.device.type != "mps" and len(dtypes) == 1
        return dtype if is_safe else accumulation_dtype(dtype)


def normalize(values: Tensor, out: Tensor, dim: int, is_log: bool) -> Job:
    """As in torch, the values are first rounded to the dtype of `out`."""
    rows, in_place = _Rows([values, out], dim, whole=True), layout.is_same_view(values, out)
    is_rounded = torch.promote_types(values.dtype, out.dtype) != out.dtype
    is_rounded |= not values.is_floating_point()
    wide = accumulation_dtype(out.dtype)
    dtype = rows.dtype_of_torch_kernel() if values.dtype == out.dtype else wide
    source, target = rows.declare(out.dtype if is_rounded else dtype, dtype, in_place)
    stock = (torch.ops.aten._log_softmax if is_log else torch.ops.aten._softmax).out

    def on_whole_rows(tile: Tile) -> None:
        stock(tile.read(source).to(dtype), rows.dim, False, out=tile.write(target))

    if source.dtype != dtype:
        rows.temporary(rows.all, dtype)
    if job := rows.whole_rows_job(on_whole_rows):
        return job
    rows = _Rows([values, out], dim, whole=False)
    source, target = rows.declare(out.dtype if is_rounded else wide, wide, in_place)
    rows.temporary(rows.all, wide, 1 + (source.dtype != wide))
    reducer = normalizer([rows.dim])

    def in_two_passes(tile: Tile) -> None:
        parts = (reducer.part((), step.read(source).to(wide)) for step in tile.steps())
        peaks, totals = reducer.finish(*reduce(reducer.merge, parts))
        totals = totals.log_() if is_log else totals
        for step in tile.steps():
            shifted = step.write(target).copy_(step.read(source)).sub_(peaks)
            shifted.sub_(totals) if is_log else exp_(shifted).div_(totals)

    return rows.two_pass_job(in_two_passes, wide)


def differentiate(grad: Tensor, result: Tensor, out: Tensor, dim: int, is_log: bool) -> Job:
    """The gradient of the values, from that of the `result` of `normalize`."""
    rows = _Rows([grad, result, out], dim, whole=True)
    dtype = rows.dtype_of_torch_kernel()
    grads, results, target = rows.declare(dtype, dtype)
    aten = torch.ops.aten
    stock = aten._log_softmax_backward_data.out if is_log else aten._softmax_backward_data.out

    def on_whole_rows(tile: Tile) -> None:
        destination = {"out" if is_log else "grad_input": tile.write(target)}
        stock(tile.read(grads), tile.read(results), rows.dim, dtype, **destination)

    if job := rows.whole_rows_job(on_whole_rows):
        return job
    rows, wide = _Rows([grad, result, out], dim, whole=False), accumulation_dtype(dtype)
    grads, results, target = rows.declare(wide, wide)
    products = rows.temporary(rows.all, wide)

    def terms(step: Tile) -> Tensor:
        if is_log:
            return step.read(grads)
        return torch.mul(step.read(grads), step.read(results), out=step.temporary(products))

    def in_two_passes(tile: Tile) -> None:
        totals = sum(terms(step).sum(rows.dim, keepdim=True) for step in tile.steps())
        for step in tile.steps():
            room = step.write(target)
            if is_log:
                exp_(room.copy_(step.read(results))).mul_(totals).neg_().add_(step.read(grads))
            else:
                torch.sub(step.read(grads), totals, out=room).mul_(step.read(results))

    return rows.two_pass_job(in_two_passes, wide)
