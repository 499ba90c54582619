"""Fake quantization and its derivatives, from torch's elementwise ops."""

import torch
from torch import Tensor

from torch_tiled.backends.shared.fake_quant import Gradients, Grid, GridPass, Pass, Quantized
from torch_tiled.tiling import Job, Tile


def _pass_over(grid: Grid, *tensors: Tensor | None, copies: int) -> GridPass:
    """For a kernel that allocates so many `copies` of a tile."""
    walk = GridPass("portable", grid, *tensors)
    walk.temporary(walk.axes, walk.dtype, copies)
    walk.temporary([walk.channel], walk.dtype, 6)
    return walk


def _read_grid(walk: GridPass, tile: Tile) -> tuple[Tensor, Tensor]:
    zero_point = tile.read(walk.zero_point).round()
    return tile.read(walk.scale), _clamp(zero_point, walk.grid, out=zero_point)


def _clamp(levels: Tensor, grid: Grid, out: Tensor | None = None) -> Tensor:
    return torch.clamp(levels, float(grid.quant_min), float(grid.quant_max), out=out)


def _levels(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    # Torch multiplies by the reciprocal, and dividing would round some near ties the other way.
    return (x * scale.reciprocal()).round_().add_(zero_point)


def _shifted_levels(
    x: Tensor, scale: Tensor, zero_point: Tensor, out: Tensor | None = None
) -> Tensor:
    """For a fractional zero point, and for the scale's gradient, torch adds before it rounds."""
    return torch.addcmul(zero_point, x, scale.reciprocal(), out=out).round_()


def _levels_to_values(levels: Tensor, scale: Tensor, zero_point: Tensor, grid: Grid) -> None:
    levels.sub_(zero_point).mul_(scale)
    if levels.dtype == torch.float64 and grid.axis is None:
        levels.copy_(levels.float())  # As torch's per-tensor kernel does.


def quantize(
    x: Tensor, grid: Grid, out: Quantized, enabled: Tensor | None, fractional: bool
) -> Job:
    """Where `enabled` holds 0, x passes through. A `fractional` zero point is not rounded."""
    walk = _pass_over(grid, x, *out, copies=2)
    source, values = walk.input(x), walk.output(out.values)
    mask, codes = (None if each is None else walk.output(each) for each in out[1:])
    switch = None if enabled is None else walk.channel_input(enabled)

    def kernel(tile: Tile) -> None:
        x = tile.read(source)
        if fractional:
            scale, zero_point = tile.read(walk.scale), tile.read(walk.zero_point)
            levels = _shifted_levels(x, scale, zero_point)
        else:
            scale, zero_point = _read_grid(walk, tile)
            levels = _levels(x, scale, zero_point)
        result = _clamp(levels, grid, out=tile.write(values))
        inside = None if mask is None else torch.eq(levels, result, out=tile.write(mask))
        if codes is not None:
            torch.sub(result, grid.quant_min, out=levels).nan_to_num_(grid.nan_code)
            tile.write(codes).copy_(levels)
        _levels_to_values(result, scale, zero_point, grid)
        if switch is not None:
            is_off = tile.read(switch) == 0
            result.copy_(torch.where(is_off, x, result, out=levels))
            if inside is not None:
                inside.bitwise_or_(is_off)

    return walk.job(kernel)


def decode(codes: Tensor, mask: Tensor, grid: Grid, out: Tensor) -> Job:
    """The values that `quantize` gave along with these codes and this mask."""
    walk = _pass_over(grid, out, codes, mask, copies=1)
    source, inside, values = walk.input(codes), walk.input(mask), walk.output(out)

    def kernel(tile: Tile) -> None:
        codes = tile.read(source)
        levels = tile.write(values).copy_(codes).add_(grid.quant_min)
        _levels_to_values(levels, *_read_grid(walk, tile), grid)
        levels.masked_fill_((codes == grid.nan_code) & ~tile.read(inside), torch.nan)

    return walk.job(kernel)


def _slopes(walk: GridPass, tile: Tile, x: Tensor) -> Gradients:
    """The derivatives of each result, with rounding taken as the identity."""
    scale, zero_point = _read_grid(walk, tile)
    levels = _levels(x, scale, zero_point)
    steps = _clamp(levels, walk.grid)
    inside = levels == steps
    steps.sub_(zero_point)
    error = _shifted_levels(x, scale, zero_point, out=levels).sub_(zero_point).mul_(scale)
    by_scale = torch.where(inside, error.sub_(x).mul_(scale.reciprocal()), steps)
    by_x = steps.copy_(inside)
    return Gradients(by_x, by_scale, torch.sub(by_x, 1, out=levels).mul_(scale))


def gradients(grad: Tensor, x: Tensor, grid: Grid, factor: float, out: Gradients) -> Job:
    walk = _pass_over(grid, x, grad, out.x, copies=4)
    source, incoming, outgoing = walk.input(x), walk.input(grad), walk.output(out.x)

    def add(step: Tile, scale_sum: Tensor, zero_point_sum: Tensor) -> None:
        grad, slopes = step.read(incoming), _slopes(walk, step, step.read(source))
        torch.mul(grad, slopes.x, out=step.write(outgoing))
        scale_sum.add_(slopes.scale.mul_(grad).sum(walk.other_dims, keepdim=True))
        zero_point_sum.add_(slopes.zero_point.mul_(grad).sum(walk.other_dims, keepdim=True))

    return walk.summing_job(out, factor, add)


def tangent(changes: Gradients, x: Tensor, grid: Grid, out: Tensor) -> Job:
    """The transpose of `gradients`: how the result moves with the input and the grid."""
    walk = _pass_over(grid, x, changes.x, out, copies=4)
    source, moved, result = walk.input(x), walk.input(changes.x), walk.output(out)
    scale, zero_point = walk.channel_input(changes.scale), walk.channel_input(changes.zero_point)

    def kernel(tile: Tile) -> None:
        slopes = _slopes(walk, tile, tile.read(source))
        total = torch.mul(tile.read(moved), slopes.x, out=tile.write(result))
        total.add_(slopes.scale.mul_(tile.read(scale)))
        total.add_(slopes.zero_point.mul_(tile.read(zero_point)))

    return walk.job(kernel)


def apply_mask(grad: Tensor, mask: Tensor, out: Tensor) -> Job:
    walk = Pass("portable", None, mask, grad, out)
    source, inside = walk.input(grad, grad.dtype), walk.input(mask)
    result = walk.output(out, out.dtype)

    def kernel(tile: Tile) -> None:
        tile.write(result).copy_(tile.read(inside)).mul_(tile.read(source))

    return walk.job(kernel)
