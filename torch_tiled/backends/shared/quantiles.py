"""The jobs of quantiles and their derivatives, which all backends share.

Derivatives select again, so nothing is kept for them but the input.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared.keys import floats_of
from torch_tiled.backends.shared.quantile_ordinals import Quantiles
from torch_tiled.backends.shared.quantile_selection import Kernels, Rows, Selector
from torch_tiled.tiling import Accumulator, Input, Job, Tile, fits
from torch_tiled.tiling.nest import Axes, Kind


def pick(
    kernels: Kernels, rows: Rows, quantiles: Quantiles, other: Tensor | None, out: Tensor
) -> Job:
    """out[row, quantile] = the rows' quantiles, or else those of `other` in the rows' order."""

    def describe(selector: Selector) -> Job:
        result = selector.fill(out, axes=selector.of_quantiles)
        taken = None if other is None else _dense(selector, Input, other, selector.of_values)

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

        return selector.selecting_job(kernel, locates=other is not None)

    return _job(kernels, rows, quantiles, describe)


def spread(kernels: Kernels, rows: Rows, quantiles: Quantiles, grad: Tensor, out: Tensor) -> Job:
    """The transpose of `pick`: out has the rows' shape, and is zero but where it picked."""

    def describe(selector: Selector) -> Job:
        given = _dense(selector, Input, grad, selector.of_quantiles)
        total = _dense(selector, Accumulator, out, selector.of_values)

        def kernel(tile: Tile) -> None:
            selection = selector.select(tile)
            grads = selector.as_rows(tile.read(given)).to(selector.ledger).double()
            shares = quantiles.share_out(grads, selection.weights).to(total.working_dtype)
            for step, positions in selector.positions(tile, selection):
                target = selector.as_rows(step.update(total))
                own = shares.masked_fill(positions < 0, 0).to(target.device)
                target.scatter_add_(1, positions.clamp_(min=0).to(target.device), own)

        return selector.selecting_job(kernel, locates=True)

    return _job(kernels, rows, quantiles, describe)


def _dense(selector: Selector, kind: type[Kind], tensor: Tensor, axes: Axes) -> Kind:
    return selector.add(kind, tensor, accumulation_dtype(tensor.dtype), axes, contiguous=True)


def _job(kernels: Kernels, rows: Rows, quantiles: Quantiles, describe: Callable[..., Job]) -> Job:
    is_short = rows.length <= kernels.longest_short_row
    if is_short and fits(job := describe(Selector(kernels, rows, quantiles, is_short=True))):
        return job
    return describe(Selector(kernels, rows, quantiles, is_short=False))
