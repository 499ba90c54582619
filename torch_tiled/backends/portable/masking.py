"""The elementwise ops that MPS does not cut into 32-bit pieces by itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.tiling import Axis, Input, Job, Output, Temporary, Tile, axes_of, layout


def _along(tensor: Tensor, axes: Sequence[Axis]) -> Sequence[Axis]:
    """The last of the axes, as broadcasting aligns them."""
    return axes[len(axes) - tensor.dim() :]


def _job(
    kernel: Callable[[Tile], Any],
    operands: Sequence[Input | Output],
    axes: Sequence[Axis],
    temporaries: Sequence[Temporary] = (),
) -> Job:
    return Job(
        route="portable",
        device=operands[-1].tensor.device,
        axes=axes,
        operands=operands,
        temporaries=temporaries,
        kernel=kernel,
        cost=100,
    )


def masked_fill(tensor: Tensor, mask: Tensor, value: Any) -> Job:
    axes = axes_of("dim", tensor.shape)
    chosen, target = Input(mask, _along(mask, axes)), Output(tensor, axes)
    return _job(
        lambda tile: tile.update(target).masked_fill_(tile.read(chosen), value),
        [chosen, target],
        axes,
    )


def where(condition: Tensor, first: Tensor, second: Tensor, out: Tensor) -> Job:
    axes = axes_of("dim", out.shape)
    inputs = [Input(condition, _along(condition, axes))]
    inputs += [Input(each, _along(each, axes), out.dtype) for each in (first, second)]
    is_in_place = any(layout.is_same_view(each, out) for each in (condition, first, second))
    target = Output(out, axes, is_also_input=is_in_place)

    def kernel(tile: Tile) -> None:
        condition, first, second = map(tile.read, inputs)
        torch.where(condition, first, second, out=tile.write(target))

    return _job(kernel, [*inputs, target], axes)


def bernoulli(out: Tensor, p: float, generator: torch.Generator | None) -> Job:
    axes = axes_of("dim", out.shape)
    target = Output(out, axes)
    draws = Temporary(axes, torch.float32)
    return _job(
        lambda tile: tile.write(target).bernoulli_(p, generator=generator), [target], axes, [draws]
    )
