"""Softmax and log-softmax: torch's own kernel on whole rows, or two passes over longer ones."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.costs import PASS
from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.tiling import (
    UNLIMITED,
    Axis,
    Input,
    Job,
    Output,
    Reduction,
    Temporary,
    Tile,
    axes_of,
    device_of,
    fits,
    layout,
)

_LOG2_E = math.log2(math.e)
_COST = 3 * PASS  # The maximum, the exponentials and the division.
_LONGEST_WHOLE_ROW = 2**24  # Torch's CPU kernel gives a row to one thread, and cannot be stopped.


def exp_(tensor: Tensor) -> Tensor:
    """As `tensor.exp_()`, which on the CPU is slower, and far slower for masked scores."""
    return tensor.mul_(_LOG2_E).exp2_() if tensor.is_cpu else tensor.exp_()


class _Rows:
    """Tensors of one shape, viewed in few dimensions, and the loops along them."""

    def __init__(self, tensors: Sequence[Tensor], dim: int) -> None:
        views = [tensor.unsqueeze(0) if tensor.dim() == 0 else tensor for tensor in tensors]
        views = layout.coalesce(views, start=dim + 1)
        inner = views[0].dim() - 1 - dim
        self.tensors = layout.coalesce(views, stop=dim)
        shape = self.tensors[0].shape
        self.dim = len(shape) - 1 - inner
        self.row = Axis("row", shape[self.dim], efficient=UNLIMITED)
        self._others = axes_of("outer", shape[: self.dim]) + axes_of("inner", shape[self.dim + 1 :])
        self.axes = [*self._others[: self.dim], self.row, *self._others[self.dim :]]
        self.device = device_of(tensors[0])

    def one_per_row(self, dtype: torch.dtype) -> Temporary:
        return Temporary(self._others, dtype, copies=5)

    def job(
        self,
        kernel: Callable[[Tile], None],
        operands: Sequence[Input | Output],
        temporaries: Sequence[Temporary],
        *,
        whole: bool,
    ) -> Job:
        self.row.least = UNLIMITED if whole else 1
        return Job(
            route="portable",
            device=self.device,
            axes=self.axes,
            reduced=[] if whole else [self.row],
            passes=1 if whole else 2,
            operands=operands,
            temporaries=temporaries,
            kernel=kernel,
            native=whole and self.device.type != "mps",  # Torch's kernel takes any view there.
            cost=_COST,
        )

    def can_run(self, whole_rows: Job) -> bool:
        return self.row.extent <= _LONGEST_WHOLE_ROW and fits(whole_rows)

    def dtype_of_torch_kernel(self) -> torch.dtype:
        """Only the CPU's kernels are known to sum half types in float32."""
        dtypes = {tensor.dtype for tensor in self.tensors}
        dtype = max(dtypes, key=lambda each: (each.is_floating_point, each.itemsize))
        return (
            dtype if self.device.type == "cpu" and len(dtypes) == 1 else accumulation_dtype(dtype)
        )


class _Normalizer(NamedTuple):
    peaks: Tensor
    totals: Tensor  # Of exp(value - peak).


class _LongRows(Reduction[_Normalizer]):
    def __init__(self, rows: _Rows, values: Input, out: Output, is_log: bool) -> None:
        self._rows = rows
        self._values = values
        self._out = out
        self._is_log = is_log
        self.weights = Temporary(rows.axes, out.working_dtype)

    def start(self, tile: Tile) -> _Normalizer:
        rows, dtype = self._rows, self._out.working_dtype
        shape = [1 if axis is rows.row else tile.length(axis) for axis in rows.axes]
        # A finite floor: in a part that is wholly masked, -inf - -inf would be NaN.
        peaks = torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=rows.device)
        return _Normalizer(peaks, torch.zeros_like(peaks))

    def add(self, state: _Normalizer, step: Tile) -> _Normalizer:
        weights, dim = step.temporary(self.weights).copy_(step.read(self._values)), self._rows.dim
        peaks = torch.maximum(state.peaks, weights.amax(dim, keepdim=True))
        totals = exp_(weights.sub_(peaks)).sum(dim, True)
        return _Normalizer(peaks, totals.addcmul_(state.totals, exp_(state.peaks - peaks)))

    def finish(self, state: _Normalizer, tile: Tile) -> None:
        totals = state.totals.log_() if self._is_log else state.totals
        for step in tile.steps():
            shifted = step.write(self._out).copy_(step.read(self._values)).sub_(state.peaks)
            if self._is_log:
                shifted.sub_(totals)
            else:
                exp_(shifted).div_(totals)


def normalize(values: Tensor, out: Tensor, dim: int, is_log: bool) -> Job:
    """As in torch, the values are first rounded to the dtype of `out`."""
    rows, is_in_place = _Rows([values, out], dim), layout.is_same_view(values, out)
    is_rounded = torch.promote_types(values.dtype, out.dtype) != out.dtype
    is_rounded |= not values.is_floating_point()

    def operands(dtype: torch.dtype) -> tuple[Input, Output]:
        source, target = rows.tensors
        return (
            Input(source, rows.axes, out.dtype if is_rounded else dtype, contiguous=True),
            Output(target, rows.axes, dtype, contiguous=True, is_also_input=is_in_place),
        )

    wide = accumulation_dtype(out.dtype)
    dtype = rows.dtype_of_torch_kernel() if values.dtype == out.dtype else wide
    source, target = operands(dtype)
    stock = (torch.ops.aten._log_softmax if is_log else torch.ops.aten._softmax).out

    def on_whole_rows(tile: Tile) -> None:
        stock(tile.read(source).to(dtype), rows.dim, False, out=tile.write(target))

    widened = [Temporary(rows.axes, dtype)] if source.dtype != dtype else []
    job = rows.job(on_whole_rows, [source, target], widened, whole=True)
    if rows.can_run(job):
        return job
    both = operands(wide)
    kernel = _LongRows(rows, *both, is_log)
    return rows.job(kernel, both, [kernel.weights, rows.one_per_row(wide)], whole=False)


def differentiate(grad: Tensor, result: Tensor, out: Tensor, dim: int, is_log: bool) -> Job:
    """The gradient of the values, from that of the `result` of `normalize`."""
    rows = _Rows([grad, result, out], dim)

    def operands(dtype: torch.dtype) -> tuple[Input, Input, Output]:
        grad, result, out = rows.tensors
        return (
            Input(grad, rows.axes, dtype, contiguous=True),
            Input(result, rows.axes, dtype, contiguous=True),
            Output(out, rows.axes, dtype, contiguous=True),
        )

    dtype = rows.dtype_of_torch_kernel()
    whole = operands(dtype)
    aten = torch.ops.aten
    stock = aten._log_softmax_backward_data.out if is_log else aten._softmax_backward_data.out

    def on_whole_rows(tile: Tile) -> None:
        destination = {"out" if is_log else "grad_input": tile.write(whole[2])}
        stock(tile.read(whole[0]), tile.read(whole[1]), rows.dim, dtype, **destination)

    job = rows.job(on_whole_rows, whole, [], whole=True)
    if rows.can_run(job):
        return job
    wide = accumulation_dtype(dtype)
    grads, results, target = operands(wide)
    products = Temporary(rows.axes, wide)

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

    temporaries = [products, rows.one_per_row(wide)]
    return rows.job(in_two_passes, [grads, results, target], temporaries, whole=False)
