"""Fake quantization in one SIMD pass each way (csrc/cpu/fake_quant.cpp)."""

import torch
from torch import Tensor

from torch_tiled.backends.shared.fake_quant import Gradients, Grid, GridPass, Pass, Quantized
from torch_tiled.common import native
from torch_tiled.tiling import Input, Job, Output, Tile


def _folded(walk: Pass, tile: Tile, *operands: Input | Output | None) -> list[Tensor | None]:
    return [None if each is None else walk.fold(each) for each in tile.tensors(*operands)]


def _grid_arguments(walk: GridPass, tile: Tile) -> tuple[Tensor, Tensor, float, float]:
    scale, zero_point = tile.read(walk.scale).view(-1), tile.read(walk.zero_point).view(-1)
    return scale, zero_point, float(walk.grid.quant_min), float(walk.grid.quant_max)


def _coding_job(name: str, walk: GridPass, *operands: Input | Output | None) -> Job:
    def kernel(tile: Tile) -> None:
        source, *others = _folded(walk, tile, *operands)
        native.run(name, source, *_grid_arguments(walk, tile), walk.grid.nan_code, *others)

    return walk.job(kernel)


def quantize(
    x: Tensor, grid: Grid, out: Quantized, enabled: Tensor | None, fractional: bool
) -> Job | None:
    if x.dtype == torch.float64 or enabled is not None or fractional:
        return None
    walk = GridPass("cpu", grid, x, *out)
    outputs = [None if each is None else walk.output(each) for each in out]
    return _coding_job("fake_quantize", walk, walk.input(x), *outputs)


def decode(codes: Tensor, mask: Tensor, grid: Grid, out: Tensor) -> Job | None:
    if out.dtype == torch.float64:
        return None
    walk = GridPass("cpu", grid, out, codes, mask)
    operands = walk.input(codes), walk.input(mask), walk.output(out)
    return _coding_job("fake_quantize_decode", walk, *operands)


def apply_mask(grad: Tensor, mask: Tensor, out: Tensor) -> Job | None:
    if grad.dtype == torch.float64:
        return None
    walk = Pass("cpu", None, mask, grad, out)
    operands = walk.input(grad), walk.input(mask), walk.output(out)

    def kernel(tile: Tile) -> None:
        native.run("fake_quantize_apply_mask", *_folded(walk, tile, *operands))

    return walk.job(kernel)


def gradients(grad: Tensor, x: Tensor, grid: Grid, factor: float, out: Gradients) -> Job | None:
    if x.dtype == torch.float64:
        return None
    walk = GridPass("cpu", grid, x, grad, out.x)
    operands = walk.input(x), walk.input(grad, x.dtype), walk.output(out.x)

    def add(step: Tile, scale_sum: Tensor, zero_point_sum: Tensor) -> None:
        x, grad, grad_x = _folded(walk, step, *operands)
        sums = scale_sum.view(-1), zero_point_sum.view(-1)
        native.run("fake_quantize_backward", x, *_grid_arguments(walk, step), grad, grad_x, *sums)

    return walk.summing_job(out, factor, add)
