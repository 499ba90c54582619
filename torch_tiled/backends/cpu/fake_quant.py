"""Fake quantization in one SIMD pass each way (csrc/cpu/fake_quant.cpp)."""

import math

import torch
from torch import Tensor

from torch_tiled import native
from torch_tiled.backends.shared.fake_quant import (
    NATIVE_COST,
    Gradients,
    Grid,
    GridPass,
    Pass,
    Quantized,
)
from torch_tiled.tiling import Job, Tile, needs_no_plan, statistics


def quantize(
    x: Tensor, grid: Grid, out: Quantized, enabled: Tensor | None, fractional: bool
) -> Job | None:
    if x.dtype == torch.float64 or enabled is not None or fractional:
        return None
    walk = GridPass(grid, x, *out, native=True)
    source = walk.input(x)
    outputs = [None if each is None else walk.output(each) for each in out]

    def kernel(tile: Tile) -> None:
        results = [None if each is None else walk.fold(tile.write(each)) for each in outputs]
        x = walk.fold(tile.read(source))
        native.run("fake_quantize", x, *walk.grid_arguments(tile), grid.nan_code, *results)

    return walk.job("cpu", kernel)


def decode(codes: Tensor, mask: Tensor, grid: Grid, out: Tensor) -> Job | None:
    if out.dtype == torch.float64:
        return None
    walk = GridPass(grid, out, codes, mask, native=True)
    source, inside, values = walk.input(codes), walk.input(mask), walk.output(out)

    def kernel(tile: Tile) -> None:
        codes, *others = map(walk.fold, (tile.read(source), tile.read(inside), tile.write(values)))
        native.run(
            "fake_quantize_decode", codes, *walk.grid_arguments(tile), grid.nan_code, *others
        )

    return walk.job("cpu", kernel)


def apply_mask(grad: Tensor, mask: Tensor, out: Tensor) -> Job | None:
    if grad.dtype == torch.float64:
        return None
    walk = Pass(None, mask, grad, out, native=True)
    source, inside, result = walk.input(grad), walk.input(mask), walk.output(out)

    def kernel(tile: Tile) -> None:
        tensors = tile.read(source), tile.read(inside), tile.write(result)
        native.run("fake_quantize_apply_mask", *map(walk.fold, tensors))

    return walk.job("cpu", kernel)


def gradients(grad: Tensor, x: Tensor, grid: Grid, factor: float, out: Gradients) -> Job | None:
    if x.dtype == torch.float64:
        return None
    walk = GridPass(grid, x, grad, out.x, native=True)
    source, incoming, outgoing = walk.input(x), walk.input(grad, x.dtype), walk.output(out.x)

    def add(step: Tile, scale_sum: Tensor, zero_point_sum: Tensor) -> None:
        x, grad, grad_x = map(
            walk.fold, (step.read(source), step.read(incoming), step.write(outgoing))
        )
        sums = scale_sum.view(-1), zero_point_sum.view(-1)
        native.run("fake_quantize_backward", x, *walk.grid_arguments(step), grad, grad_x, *sums)

    return walk.summing_job("cpu", out, factor, add)


def quantize_at_once(op: str, x: Tensor, grid: Grid, out: Quantized) -> bool:
    """Does a plain call without a job, and says if it did. Most of a model's calls are so small
    that planning would take longer than the kernel."""
    if not _is_plain(grid, x, out.values):
        return False
    source, *results = _folded(grid, x, *out)
    native.run("fake_quantize", source, *_grid_arguments(grid), grid.nan_code, *results)
    statistics.record(op, "cpu", tiles=1, was_cut=False)
    return True


def gradients_at_once(
    op: str, grad: Tensor, x: Tensor, grid: Grid, factor: float, out: Gradients
) -> bool:
    """Like `quantize_at_once`."""
    if not _is_plain(grid, x, grad, out.x):
        return False
    source, *others = _folded(grid, x, grad, out.x)
    sums = out.scale.zero_(), out.zero_point.zero_()
    native.run("fake_quantize_backward", source, *_grid_arguments(grid), *others, *sums)
    for total in sums:
        total.mul_(factor)
    statistics.record(op, "cpu", tiles=1, was_cut=False)
    return True


def _is_plain(grid: Grid, x: Tensor, *others: Tensor) -> bool:
    return (
        all(
            each.is_cpu and each.dtype == x.dtype and each.is_contiguous() and not each.is_neg()
            for each in (x, *others)
        )
        and x.dtype != torch.float64
        and needs_no_plan(x.numel() * NATIVE_COST, scratch_bytes=8 * grid.scale.numel())
    )


def _folded(grid: Grid, x: Tensor, *others: Tensor | None) -> list[Tensor | None]:
    shape, axis = [1, 1, x.numel()], grid.axis
    if axis is not None:
        shape = [math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])]
    return [None if each is None else each.view(shape) for each in (x, *others)]


def _grid_arguments(grid: Grid) -> list[Tensor | float]:
    vectors = (each.float().contiguous().resolve_neg() for each in grid[:2])
    return [*vectors, float(grid.quant_min), float(grid.quant_max)]
