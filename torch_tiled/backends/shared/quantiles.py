"""The jobs of quantiles and their derivatives, which all backends share.

Derivatives select again, so nothing is kept for them but the input.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared.keys import floats_of, key_bits, key_dtype
from torch_tiled.backends.shared.quantile_ordinals import Quantiles
from torch_tiled.backends.shared.quantile_selection import Kernels, Selector, ledger_device
from torch_tiled.tiling import (
    UNLIMITED,
    Accumulator,
    Axis,
    Bound,
    Input,
    Job,
    Output,
    Temporary,
    Tile,
    axes_of,
    device_of,
    fits,
    limits_for,
)
from torch_tiled.tiling.job import Operand

_MOST_QUANTILES = 1024  # In a tile: kMostTargets of csrc/cpu/quantiles.cpp, at two ends each.
_LEAST_BITS, _MOST_BITS = 8, 16
_EFFICIENT_VALUES = 2**16
_ROWS_IN_A_CACHE_LINE = 16
_NUMBERS_PER_TARGET = 16  # Ordinals, weights, keys, positions and such that are alive at once.
_BUDGET_PER_COUNT = 256  # Leaves most of a small budget to the values.


@dataclass(frozen=True)
class Rows:
    """A tensor whose first `dims` dimensions number the rows, and whose others make up each."""

    tensor: Tensor
    dims: int

    @property
    def length(self) -> int:
        return self.tensor.shape[self.dims :].numel()


Kind = TypeVar("Kind", bound=Operand)
Work = tuple[Sequence[Operand], Callable[[Tile], None]]


def pick(
    kernels: Kernels, rows: Rows, quantiles: Quantiles, other: Tensor | None, out: Tensor
) -> Job:
    """out[row, quantile] = the rows' quantiles, or else those of `other` in the rows' order."""

    def describe(selector: Selector) -> Work:
        result = Output(out, [*selector.rows, selector.quantile_axis])
        taken = None if other is None else _dense(Input, other, selector.source.axes)

        def kernel(tile: Tile) -> None:
            selection = selector.select(tile)
            ends = selection.by_quantile(selection.keys)
            ends = floats_of(ends) if rows.tensor.is_floating_point() else ends
            if taken is not None:
                for step, positions in selector.positions(tile, selection):
                    values = selector.as_rows(step.read(taken))
                    found = values.gather(1, positions.clamp(min=0).to(values.device))
                    ends = torch.where(positions >= 0, found.to(selector.ledger), ends)
            target = tile.write(result)
            blended = quantiles.blend(ends, selection.weights).to(target.dtype)
            target.copy_(blended.view(target.shape))

        return [result, *filter(None, [taken])], kernel

    return _job(kernels, rows, quantiles, describe, locates=other is not None)


def spread(kernels: Kernels, rows: Rows, quantiles: Quantiles, grad: Tensor, out: Tensor) -> Job:
    """The transpose of `pick`: out has the rows' shape, and is zero but where it picked."""

    def describe(selector: Selector) -> Work:
        given = _dense(Input, grad, [*selector.rows, selector.quantile_axis])
        total = _dense(Accumulator, out, selector.source.axes)

        def kernel(tile: Tile) -> None:
            selection = selector.select(tile)
            grads = selector.as_rows(tile.read(given)).to(selector.ledger).double()
            shares = quantiles.share_out(grads, selection.weights).to(total.working_dtype)
            for step, positions in selector.positions(tile, selection):
                target = selector.as_rows(step.update(total))
                own = shares.masked_fill(positions < 0, 0).to(target.device)
                target.scatter_add_(1, positions.clamp_(min=0).to(target.device), own)

        return [given, total], kernel

    return _job(kernels, rows, quantiles, describe, locates=True)


def _dense(kind: type[Kind], tensor: Tensor, axes: Sequence[Axis | None]) -> Kind:
    return kind(tensor, axes, accumulation_dtype(tensor.dtype), contiguous=True)


def _job(
    kernels: Kernels,
    rows: Rows,
    quantiles: Quantiles,
    describe: Callable[[Selector], Work],
    *,
    locates: bool,
) -> Job:
    def job_for(selector: Selector) -> Job:
        operands, kernel = describe(selector)
        needs = kernels.needs(selector)
        targets: list[Axis | int] = [*selector.rows, selector.quantile_axis, quantiles.ends]
        ledger = [Temporary(targets, torch.int64, _NUMBERS_PER_TARGET)]
        if selector.digit_bits is not None:
            table = max(quantiles.ends << selector.digit_bits, 2**selector.digit_bits + 1)
            ledger.append(
                Temporary([*selector.rows, selector.quantile_axis, table], torch.int64, 3)
            )
        return Job(
            route=kernels.route,
            device=device_of(rows.tensor),
            axes=[*selector.rows, *selector.values, selector.quantile_axis],
            reduced=selector.values,
            passes=selector.counting_passes + locates,
            untimed=[selector.quantile_axis],
            operands=[selector.source, *operands],
            temporaries=[*ledger, *needs.temporaries],
            bounds=[Bound("a count", [*selector.rows, *selector.values], kernels.most_values)],
            kernel=kernel,
            cost=needs.cost,
            native=kernels.route != "portable",
            fixed_scratch_bytes=needs.fixed_scratch_bytes,
        )

    if rows.length <= kernels.longest_short_row:
        job = job_for(_selector(kernels, rows, quantiles, is_short=True))
        if fits(job):
            return job
    return job_for(_selector(kernels, rows, quantiles, is_short=False))


def _selector(kernels: Kernels, rows: Rows, quantiles: Quantiles, *, is_short: bool) -> Selector:
    tensor, count = rows.tensor, len(quantiles.q)
    row_axes = axes_of("rows", tensor.shape[: rows.dims])
    value_axes = axes_of("values", tensor.shape[rows.dims :])
    value_axes[-1].efficient = _EFFICIENT_VALUES
    for axis in value_axes:
        axis.least = UNLIMITED if is_short else 1
    for axis, stride in zip(row_axes, tensor.stride(), strict=False):
        axis.efficient = min(_ROWS_IN_A_CACHE_LINE, axis.extent) if stride == 1 else 1
    tables = math.prod([axis.efficient for axis in row_axes]) * min(count, _MOST_QUANTILES)

    # A contiguous tensor is cut into contiguous tiles, and CPU kernels need no room to stage them.
    is_in_place = kernels.route == "cpu" and tensor.is_contiguous()
    dtype = accumulation_dtype(tensor.dtype) if kernels.route == "portable" else None
    if not tensor.is_floating_point():
        dtype = key_dtype(tensor.dtype)
        is_in_place &= dtype == tensor.dtype
    source = Input(tensor, [*row_axes, *value_axes], dtype, contiguous=not is_in_place)
    return Selector(
        kernels=kernels,
        quantiles=quantiles,
        source=source,
        rows=row_axes,
        values=value_axes,
        quantile_axis=Axis("quantiles", count, efficient=count, most=_MOST_QUANTILES),
        digit_bits=None if is_short else _digit_bits(kernels, rows, quantiles.ends, tables),
        ledger=ledger_device(device_of(tensor)),
    )


def _digit_bits(kernels: Kernels, rows: Rows, ends: int, tables: int) -> int:
    """For the fewest passes whose counts are small beside the rows and within the limits."""
    limits = limits_for(device_of(rows.tensor))
    wished = min(kernels.largest_table, rows.length // 4) // max(tables * ends, 1)
    allowed = min(limits.max_elements - 1, limits.budget // _BUDGET_PER_COUNT) // ends
    counts = min(max(wished, 2**_LEAST_BITS), 2**_MOST_BITS, max(allowed, 2))
    bits = key_bits(rows.tensor.dtype)
    passes = math.ceil(bits / (counts.bit_length() - 1))
    return math.ceil(bits / passes)
