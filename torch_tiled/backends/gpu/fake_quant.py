"""Fake quantization in one pass each way (csrc/gpu/fake_quant.metal)."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.gpu.kernels import FLOAT_DTYPES, Family, is_aligned, route_for
from torch_tiled.backends.gpu.launching import SIMD_WIDTH, Argument, groups_for, groups_for_simd
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import fake_quant as portable
from torch_tiled.backends.shared.fake_quant import Gradients, Grid, GridPass, Pass, Quantized
from torch_tiled.tiling import Input, Job, Tile

_KERNELS = Family("fake_quant", SCALAR=FLOAT_DTYPES)
_EACH = 8  # Values of one thread, as in the kernels.
_MOST_ELEMENTS = 2**31 - 1  # The kernels divide indices, which is slow in 64 bits.
_LEAST_SUMMED, _MOST_SUMMING_THREADS, _MOST_SHARES = 32, 2**18, 2**13


def _samples() -> Iterator[tuple[Tensor, Grid]]:
    """Near ties and clamped values: per tensor, and per channel in both orders of threads."""
    for dtype in FLOAT_DTYPES:
        x = ((torch.arange(-41, 200) + 0.5) * 0.3).to(dtype)[1:].view(2, 3, 40)
        yield x, Grid(torch.tensor([0.3]), torch.tensor([-3.2]), -50, 77, None)
    for axis, channels in ((1, 3), (2, 43)):
        scale, zero_point = torch.rand(channels) / 9 + 0.05, torch.arange(channels) % 5
        yield torch.rand(5, 3, 43) * 3, Grid(scale, zero_point, 0, 15, axis)


def _zeros(x: Tensor, *dtypes: torch.dtype) -> list[Tensor]:
    return [torch.zeros(x.shape, dtype=dtype) for dtype in dtypes]


def _quantize_cases() -> Iterator[Arguments]:
    for x, grid in _samples():
        x[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
        yield x, grid, Quantized(*_zeros(x, x.dtype, torch.bool, torch.uint8)), None, False
    for enabled in torch.tensor([[0], [1]]):
        yield x, grid, Quantized(*_zeros(x, x.dtype, torch.bool)), enabled, False
    yield x, grid, Quantized(*_zeros(x, x.dtype)), None, False


def _decode_cases() -> Iterator[Arguments]:
    for x, grid in _samples():
        codes = torch.randint(16, x.shape, dtype=torch.uint8)
        yield codes, torch.rand(x.shape) < 0.5, grid, *_zeros(x, x.dtype)


def _apply_mask_cases() -> Iterator[Arguments]:
    for x, _ in _samples():
        yield x, torch.rand(x.shape) < 0.5, *_zeros(x, x.dtype)


def _gradients_cases() -> Iterator[Arguments]:
    for x, grid in _samples():
        # Away from the ties, where the portable route need not fuse as the kernel does.
        x.add_(0.1)
        sums = _zeros(grid.scale, torch.float32, torch.float32)
        yield torch.rand_like(x), x, grid, 0.5, Gradients(*_zeros(x, x.dtype), *sums)


def _job(walk: Pass, kernel: Callable[[Tile], None], **details: Any) -> Job:
    # A channel may have a SIMD group, and Metal numbers threads in 32 bits.
    walk.bound("a launch", walk.axes, _MOST_ELEMENTS)
    walk.bound("a grid", [walk.channel], 2**26)
    return walk.job(kernel, **details)


def _grid_arguments(walk: GridPass, tile: Tile, *tensors: Tensor | None) -> list[Argument]:
    """GRID_PARAMETERS of the kernels, for the pass over these tiles."""

    def vector_and_number(operand: Input) -> tuple[Tensor | None, float]:
        """One number on the host is an argument, since to upload it would wait for the GPU."""
        given = operand.tensor
        if given.is_cpu and (given.numel() == 1 or given.view(-1).stride(0) == 0):
            return None, float(given.view(-1)[0])
        return tile.read(operand).view(-1), 0.0

    scales, scale = vector_and_number(walk.scale)
    zero_points, zero_point = vector_and_number(walk.zero_point)
    present, grid = [each for each in tensors if each is not None], walk.grid
    flags = _are_aligned(*present), scales is not None, zero_points is not None
    sizes = *walk.fold(present[0]).shape, *flags, grid.nan_code
    numbers = float(grid.quant_min), float(grid.quant_max), scale, zero_point
    return [scales, zero_points, sizes, numbers]


def _are_aligned(*tiles: Tensor) -> bool:
    return is_aligned(*(tile.view(-1) for tile in tiles))


def _launch_pass(name: str, values: Tensor, *arguments: Argument) -> None:
    groups = groups_for(groups_for(values.numel(), _EACH))
    _KERNELS.launch(name, (values.dtype,), *arguments, groups=groups)


@native_route("fake_quant", portable.quantize, _quantize_cases, float64=False)
def quantize(
    x: Tensor, grid: Grid, out: Quantized, enabled: Tensor | None, fractional: bool
) -> Job | None:
    if x.dtype not in FLOAT_DTYPES or fractional:
        return None
    walk = GridPass(route_for(x), grid, x, *out)
    source, switch = walk.input(x), None if enabled is None else walk.channel_input(enabled)
    outputs = [None if each is None else walk.output(each) for each in out]
    options = tuple(int(each is not None) for each in (out.mask, out.codes, enabled))

    def kernel(tile: Tile) -> None:
        *tensors, is_on = tile.tensors(source, *outputs, switch)
        arguments = *tensors, is_on, options, *_grid_arguments(walk, tile, *tensors)
        _launch_pass("quantize", tensors[0], *arguments)

    return _job(walk, kernel)


@native_route("fake_quant_decode", portable.decode, _decode_cases, float64=False)
def decode(codes: Tensor, mask: Tensor, grid: Grid, out: Tensor) -> Job | None:
    if out.dtype not in FLOAT_DTYPES:
        return None
    walk = GridPass(route_for(out), grid, out, codes, mask)
    operands = walk.input(codes), walk.input(mask), walk.output(out)

    def kernel(tile: Tile) -> None:
        tensors = tile.tensors(*operands)
        _launch_pass("decode", tensors[-1], *tensors, *_grid_arguments(walk, tile, *tensors))

    return _job(walk, kernel)


@native_route("fake_quant_mask", portable.apply_mask, _apply_mask_cases)
def apply_mask(grad: Tensor, mask: Tensor, out: Tensor) -> Job | None:
    if grad.dtype not in FLOAT_DTYPES:
        return None
    walk = Pass(route_for(mask), None, mask, grad, out)
    operands = walk.input(grad), walk.input(mask), walk.output(out)

    def kernel(tile: Tile) -> None:
        tensors = tile.tensors(*operands)
        _launch_pass("apply_mask", tensors[0], *tensors, tensors[0].numel(), _are_aligned(*tensors))

    return _job(walk, kernel)


@native_route("fake_quant_backward", portable.gradients, _gradients_cases, float64=False)
def gradients(grad: Tensor, x: Tensor, grid: Grid, factor: float, out: Gradients) -> Job | None:
    if x.dtype not in FLOAT_DTYPES or x.numel() == 0:
        return None
    walk = GridPass(route_for(x), grid, x, grad, out.x)
    operands = walk.input(x), walk.input(grad, x.dtype), walk.output(out.x)
    totals = walk.channel_output(out.scale), walk.channel_output(out.zero_point)

    def add(step: Tile, sums: list[Tensor]) -> None:
        tensors = step.tensors(*operands)
        outer, channels, inner = walk.fold(tensors[0]).shape
        team = SIMD_WIDTH if inner >= SIMD_WIDTH else 1
        useful = min(outer * inner // _LEAST_SUMMED, _MOST_SUMMING_THREADS // channels)
        teams = max(min(useful // team, _MOST_SHARES), 1)
        shares = tensors[0].new_empty(channels, teams, dtype=torch.int64)  # Two floats each.
        arguments = *tensors, shares, (teams * team, team), *_grid_arguments(walk, step, *tensors)
        variant = (x.dtype,)
        _KERNELS.launch("gradients", variant, *arguments, groups=groups_for(shares.numel() * team))
        sizes, groups = (channels, teams, step.is_first), groups_for_simd(channels)
        _KERNELS.launch("add_shares", variant, shares, *sums, sizes, float(factor), groups=groups)

    def kernel(tile: Tile) -> None:
        sums = tile.tensors(*totals)
        for step in tile.steps():
            add(step, sums)

    # The shares take under a byte an element, unless each channel has just one.
    walk.temporary(walk.axes, torch.uint8)
    walk.temporary([walk.channel], torch.int64)
    return _job(walk, kernel, reduced=walk.other_axes)
