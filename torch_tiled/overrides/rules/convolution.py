"""Convolutions, plain or transposed, cut along the batch, the groups, space and the channels.

The fine side is a plain one's input or a transposed one's output. The other side is the coarse.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.sliding import (
    Slide,
    convolution_slides,
    convolved_shape,
    per_dimension,
)
from torch_tiled.errors import NoTileFits
from torch_tiled.overrides.rules.shared import wide
from torch_tiled.overrides.rules.sliding import Halo
from torch_tiled.table.faults import LONGEST_CONVOLUTION
from torch_tiled.tiling import Axis, Tile
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.nest import Nest, with_halo

_LONGEST_SIDE = LONGEST_CONVOLUTION // 2  # Of a tile, so that its halo fits too.


class _Loops:
    """A job's axes, and the tensors of a convolution as they run along them."""

    def __init__(self, call: Call, fine: Tensor, coarse: Tensor, side: int, of_fine: bool) -> None:
        count = call["groups"]
        lists = per_dimension(call, "stride", "padding", "dilation")
        self.slides = convolution_slides(call, fine.shape, coarse.shape)
        most = _LONGEST_SIDE // max(lists[0])
        self.halo = Halo(self.slides, side, of_fine=of_fine, most=most)
        self.batch = Axis("batch", len(fine), most=_LONGEST_SIDE)
        self.groups = Axis("groups", count, most=_LONGEST_SIDE)
        self.fine, self.coarse = (
            Axis(name, each.shape[1] // count, most=max(_LONGEST_SIDE // count, 1))
            for name, each in [("fine channels", fine), ("coarse channels", coarse)]
        )
        self.geometry = dict(zip(("stride", "padding", "dilation"), lists, strict=True))
        self.of_weight = [self.groups, self.coarse, self.fine, *[None] * len(self.slides)]
        self.dtype = wide(fine)

    def images(self, channels: Axis) -> list[Axis]:
        return [self.batch, self.groups, channels, *self.halo.axes]

    def grouped(self, tensor: Tensor, dim: int = 1) -> Tensor:
        return tensor.unflatten(dim, (self.groups.extent, -1))


def _convolve(call: Call, source: Tensor, out: Tensor, bias: Any, to_fine: bool, side: int) -> None:
    loops = _Loops(call, *((out, source) if to_fine else (source, out)), side, to_fine)
    halo, dtype = loops.halo, loops.dtype
    made, taken = (loops.fine, loops.coarse) if to_fine else (loops.coarse, loops.fine)
    reads, makes = (halo.coarse, halo.fine) if to_fine else (halo.fine, halo.coarse)
    nest = Nest(call.device, [loops.batch, loops.groups, *halo.axes, made, taken])
    windows = nest.read_windows(loops.grouped(source), reads, dtype, loops.images(taken))
    weights = nest.read(loops.grouped(call["weight"], 0), dtype, loops.of_weight)
    of_bias = [loops.groups, made]
    biases = None if bias is None else nest.read(loops.grouped(bias, 0), dtype, of_bias)
    output = nest.write(loops.grouped(out), dtype, loops.images(made))
    nest.allocates(output, 2, reaches=makes)
    nest.allocates(windows, times=windows.entries_per_point)

    def kernel(tile: Tile) -> None:
        total = tile.write(output)
        unread = [*map(Slide.unread, loops.slides, halo.windows(tile))]
        for number, step in enumerate(tile.steps()):
            term = torch.convolution(
                step.read(windows).flatten(1, 2),
                step.read(weights).flatten(0, 1),
                step.read(biases).flatten() if biases and number == 0 else None,
                transposed=to_fine,
                output_padding=unread if to_fine else [0] * len(unread),
                groups=tile.length(loops.groups),
                **loops.geometry,
            )[halo.inside(tile)].unflatten(1, total.shape[1:3])
            total.add_(term) if number else total.copy_(term)
            del term

    nest.run(kernel, walked=[taken])


def _weight_gradient(call: Call, fine: Tensor, coarse: Tensor, out: Tensor, side: int) -> None:
    loops = _Loops(call, fine, coarse, side, of_fine=False)
    halo, dtype, walked = loops.halo, loops.dtype, [loops.batch, *loops.halo.axes]
    nest = Nest(call.device, [loops.batch, loops.groups, *halo.axes, loops.coarse, loops.fine])
    windows = nest.read_windows(loops.grouped(fine), halo.fine, dtype, loops.images(loops.fine))
    grads = nest.read(loops.grouped(coarse), dtype, loops.images(loops.coarse))
    output = nest.write(loops.grouped(out, 0), dtype, loops.of_weight)
    nest.allocates(grads, reaches=halo.coarse)
    nest.allocates(windows, times=windows.entries_per_point)
    nest.allocates(output, 2)

    def kernel(tile: Tile) -> None:
        total = tile.write(output).zero_()
        for step in tile.steps():
            window, grad = (step.read(each).flatten(1, 2) for each in (windows, grads))
            lengths = map(Slide.coarse_length, loops.slides, window.shape[2:])
            padded = grad.new_zeros(*grad.shape[:2], *lengths)
            padded[halo.inside(step)] = grad  # The halo's gradient is another tile's.
            total += torch.ops.aten.convolution_backward(
                padded,
                window,
                total.flatten(0, 1),  # Only the weight's shape matters.
                None,
                transposed=False,
                output_padding=[0] * len(loops.slides),
                groups=tile.length(loops.groups),
                output_mask=[False, True, False],
                **loops.geometry,
            )[1].view(total.shape)

    nest.run(kernel, walked=walked)


def convolve(call: Call) -> Tensor:
    out = call.new(convolved_shape(call), call["input"].dtype)
    if out.numel():
        if not call["input"].numel():
            raise NoTileFits("its input is empty")
        with_halo(partial(_convolve, call, call["input"], out, call["bias"], call["transposed"]))
    return out


def gradients(call: Call) -> tuple[Any, ...]:
    grad, input, weight = call.inputs[:3]
    wanted, is_transposed = call["output_mask"], call["transposed"]
    of_input = call.new(input.shape, input.dtype) if wanted[0] else None
    of_weight = call.new(weight.shape, input.dtype) if wanted[1] else None
    if not grad.numel():
        of_input, of_weight = (e if e is None else e.zero_() for e in (of_input, of_weight))
    if of_input is not None and grad.numel():
        with_halo(partial(_convolve, call, grad, of_input, None, not is_transposed))
    if of_weight is not None and grad.numel():
        fine, coarse = (grad, input) if is_transposed else (input, grad)
        with_halo(partial(_weight_gradient, call, fine, coarse, of_weight))
    return of_input, of_weight, grad.sum([0, *range(2, grad.dim())]) if wanted[2] else None
