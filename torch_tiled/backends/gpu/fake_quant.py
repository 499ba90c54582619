"""Fake quantization in one Metal pass each way (csrc/metal/fake_quant.metal)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_tiled.backends.gpu import metal
from torch_tiled.backends.gpu.route import Arguments, native_route
from torch_tiled.backends.portable import fake_quant as portable
from torch_tiled.backends.shared.fake_quant import Gradients, Grid, GridPass, Pass, Quantized
from torch_tiled.tiling import Bound, Job, Temporary, Tile

_GROUP_SIZE = 256
_MOST_ELEMENTS = 2**31 - 1  # The kernels divide indices, which is slow in 64 bits.
_LEAST_SUMMED, _MOST_SUMMING_THREADS = 16, 2**18


def _samples() -> Iterator[tuple[Tensor, Grid]]:
    """Near ties and clamped values: per tensor, and per channel in both orders of threads."""
    for dtype in metal.FLOAT_DTYPES:
        x = ((torch.arange(-41, 200) + 0.5) * 0.3).to(dtype)[1:].view(2, 3, 40)
        yield x, Grid(torch.tensor([0.3]), torch.tensor([-3.2]), -50, 77, None)
    for axis, channels in ((1, 3), (2, 40)):
        scale, zero_point = torch.rand(channels) / 9 + 0.05, torch.arange(channels) % 5
        yield torch.rand(5, 3, 40) * 3, Grid(scale, zero_point, 0, 15, axis)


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


def _launch(
    name: str, dtype: torch.dtype, threads: int, first: Tensor, *others: metal.Argument
) -> None:
    kernel = metal.kernel("fake_quant", name, SCALAR=dtype)
    groups = metal.groups_for(threads, _GROUP_SIZE)
    kernel(first, list(first.shape), *others, groups=groups, group_size=_GROUP_SIZE)


def _bounds(walk: Pass) -> list[Bound]:
    return [Bound("a launch", walk.axes, _MOST_ELEMENTS)]


@native_route("fake_quant", reference=portable.quantize, cases=_quantize_cases, float64=False)
def quantize(
    x: Tensor, grid: Grid, out: Quantized, enabled: Tensor | None, fractional: bool
) -> Job | None:
    if x.dtype not in metal.FLOAT_DTYPES or fractional:
        return None
    walk = GridPass(grid, x, *out, native=True)
    source, switch = walk.input(x), None if enabled is None else walk.channel_input(enabled)
    outputs = [None if each is None else walk.output(each) for each in out]
    flags = [int(each is not None) for each in (out.mask, out.codes, enabled)]

    def kernel(tile: Tile) -> None:
        x = walk.fold(tile.read(source))
        # Metal wants every buffer bound, even one that goes unused.
        spare = x.new_empty(1, dtype=torch.uint8)
        buffers = [spare if each is None else tile.write(each) for each in outputs]
        buffers.append(tile.read(switch or walk.scale))
        arguments = *walk.grid_arguments(tile), grid.nan_code
        _launch("quantize", x.dtype, x.numel(), x, *arguments, *buffers, flags)

    return walk.job("metal", kernel, bounds=_bounds(walk))


@native_route("fake_quant_decode", reference=portable.decode, cases=_decode_cases, float64=False)
def decode(codes: Tensor, mask: Tensor, grid: Grid, out: Tensor) -> Job | None:
    if out.dtype not in metal.FLOAT_DTYPES:
        return None
    walk = GridPass(grid, out, codes, mask, native=True)
    source, inside, values = walk.input(codes), walk.input(mask), walk.output(out)

    def kernel(tile: Tile) -> None:
        codes = walk.fold(tile.read(source))
        arguments = *walk.grid_arguments(tile), grid.nan_code, tile.read(inside), tile.write(values)
        _launch("decode", out.dtype, codes.numel(), codes, *arguments)

    return walk.job("metal", kernel, bounds=_bounds(walk))


@native_route("fake_quant_mask", reference=portable.apply_mask, cases=_apply_mask_cases)
def apply_mask(grad: Tensor, mask: Tensor, out: Tensor) -> Job | None:
    if grad.dtype not in metal.FLOAT_DTYPES:
        return None
    walk = Pass(None, mask, grad, out, native=True)
    source, inside, result = walk.input(grad), walk.input(mask), walk.output(out)

    def kernel(tile: Tile) -> None:
        grad = walk.fold(tile.read(source))
        _launch("apply_mask", grad.dtype, grad.numel(), grad, tile.read(inside), tile.write(result))

    return walk.job("metal", kernel, bounds=_bounds(walk))


@native_route(
    "fake_quant_backward", reference=portable.gradients, cases=_gradients_cases, float64=False
)
def gradients(grad: Tensor, x: Tensor, grid: Grid, factor: float, out: Gradients) -> Job | None:
    if x.dtype not in metal.FLOAT_DTYPES:
        return None
    walk = GridPass(grid, x, grad, out.x, native=True)
    source, incoming, outgoing = walk.input(x), walk.input(grad, x.dtype), walk.output(out.x)

    def add(step: Tile, *sums: Tensor) -> None:
        x = walk.fold(step.read(source))
        outer, channels, inner = x.shape
        shares = max(min(outer * inner // _LEAST_SUMMED, _MOST_SUMMING_THREADS // channels), 1)
        parts = [total.new_empty(channels, shares) for total in sums]
        arguments = *walk.grid_arguments(step), step.read(incoming), step.write(outgoing)
        _launch("gradients", x.dtype, channels * shares, x, *arguments, *parts, shares)
        for total, part in zip(sums, parts, strict=True):
            total.view(-1).add_(part.sum(1))

    # The parts take under a byte an element, unless each channel has just one share.
    temporaries = [Temporary(walk.axes, torch.uint8), Temporary([walk.channel], torch.float32, 3)]
    return walk.summing_job("metal", out, factor, add, temporaries, bounds=_bounds(walk))
