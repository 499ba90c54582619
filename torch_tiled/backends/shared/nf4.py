"""The jobs of NF4, which every backend shares. Backends differ in what they do to one tile."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype, factor_dtype, has_fast_gemm
from torch_tiled.backends.shared.nf4_layout import GROUP_SIZE, Packed, divide_up
from torch_tiled.backends.shared.products import declare_packing
from torch_tiled.tiling import (
    UNLIMITED,
    Axis,
    Job,
    Nest,
    Packing,
    Tile,
    axes_of,
    device_of,
    fits,
    limits_for,
)

EXPONENTS = 256  # Of float32.

# Elements of the weight that are dense at once: enough for the GEMM's speed, and no more.
_CPU_PANEL, _MPS_PANEL, _CUDA_PANEL, _SMALL_PANEL = 2**22, 2**24, 2**27, 2**18
_LEAST_PANELS = 4
_CACHED_WEIGHT = 2**20  # On the CPU, the steps for panels of a smaller one cost more than it does.
_EFFICIENT_SIDE = 256


class Product(NamedTuple):
    """out = x @ weight.T + bias, or x @ weight if `is_reversed`."""

    x: Tensor  # (*rows, depth), with at least one dimension of rows.
    weight: Packed
    bias: Tensor | None
    out: Tensor
    is_reversed: bool


class PackedInput:
    """The operands of a packed weight, with `each` elements for each point of `axis`."""

    def __init__(self, nest: Nest, packed: Packed, axis: Axis, each: int) -> None:
        self._packed, self._axis, self._each = packed, axis, each
        entries = (2, packed.block_size, packed.group_elements)
        self._operands = [
            nest.read(tensor, axes=[axis], packing=Packing(each, per, packed.first))
            for tensor, per in zip(packed[:3], entries, strict=True)
            if tensor is not None
        ]
        if packed.offset is not None:
            self._operands.append(nest.read(packed.offset, axes=[None]))

    def read(self, tile: Tile) -> Packed:
        codes, scales, *nested = map(tile.read, self._operands)
        group_scales, offset = nested or (None, None)
        first = self._packed.first + tile.start(self._axis) * self._each
        return Packed(codes, scales, group_scales, offset, self._packed.block_size, first)


class Codec:
    """The jobs of one backend. A subclass has its kernels, which take flat contiguous tiles."""

    sum_scales_tile: Callable[[Tensor, int, Tensor], None]  # values, block size, sums
    encode_tile: Callable[[Tensor, int, Tensor, Tensor], None]  # values, block size, codes, scales
    encode_scales: Callable[[Tensor, Tensor, Tensor, Tensor], None]  # scales, offset, results
    decode_tile: Callable[[Packed, Tensor], None]
    # Takes rows of the weight, their length, the first column to decode, and the matrix to fill.
    decode_panel: Callable[[Packed, int, int, Tensor], None] | None = None
    to_host: Callable[[Tensor], Tensor] = staticmethod(Tensor.cpu)
    float_copies = 0  # How many float32 copies of a tile the kernels may allocate.
    cost = 100  # Of one element.

    def __init__(self, route: str) -> None:
        self.route = route

    def declare_scratch(self, nest: Nest, axis: Axis, each: int, block_size: int) -> None:
        if self.float_copies:
            # A tile that starts or ends inside a block is widened to whole ones.
            width = each + (2 * block_size if each % block_size else 0)
            nest.temporary([axis, width], torch.float32, self.float_copies)

    def sum_scales(self, values: Tensor, dtype: torch.dtype, block_size: int, sums: Tensor) -> Job:
        """Adds the significand of each block's scale to the host's `sums`, at its exponent.

        Integers make the total the same for any tiling, on any device and over any number of ranks.
        """
        axis = Axis("blocks", divide_up(values.numel(), block_size))
        nest = Nest(device_of(values), [axis], self.route)
        source = nest.read(values, dtype, packing=Packing(block_size))
        self.declare_scratch(nest, axis, block_size, block_size)

        def kernel(tile: Tile) -> None:
            # `sums` changes once, at the end, so that the job can be run again after a fault.
            found = torch.zeros_like(sums, device=nest.device if nest.is_native else "cpu")
            for step in tile.steps():
                self.sum_scales_tile(step.read(source), block_size, found)
            sums.add_(self.to_host(found).to(sums.device))

        nest.details.update(cost=self.cost * block_size, fixed_scratch_bytes=2 * sums.nbytes)
        return nest.job(kernel, reduced=[axis], preparatory=True)

    def encode(self, values: Tensor, dtype: torch.dtype, packed: Packed) -> Job:
        """Quantizes flat `values`, cast to `dtype`, around the offset that `packed` has already."""
        block_size, count = packed.block_size, values.numel()
        each = packed.group_elements if packed.is_nested else block_size
        axis = Axis("groups" if packed.is_nested else "blocks", divide_up(count, each))
        nest = Nest(device_of(packed.codes), [axis], self.route)
        source = nest.read(values, dtype, packing=Packing(each))
        codes = nest.fill(packed.codes, packing=Packing(each, 2))
        scales = nest.fill(packed.scales, packing=Packing(each, block_size))
        self.declare_scratch(nest, axis, min(each, packed.scales.numel() * block_size), block_size)
        if packed.group_scales is not None and packed.offset is not None:
            offset = nest.read(packed.offset, axes=[None])
            group_scales = nest.fill(packed.group_scales)
            exact_scales = nest.temporary([axis, GROUP_SIZE], torch.float32)

        def kernel(tile: Tile) -> None:
            stored = tile.write(scales)
            if not packed.is_nested:
                self.encode_tile(tile.read(source), block_size, tile.write(codes), stored)
                return
            exact = tile.temporary(exact_scales).view(-1)[: len(stored)]
            self.encode_tile(tile.read(source), block_size, tile.write(codes), exact)
            self.encode_scales(exact, tile.read(offset), stored, tile.write(group_scales))

        return nest.job(kernel, cost=self.cost * each)

    def decode(self, packed: Packed, out: Tensor) -> Job:
        """Fills the flat `out`."""
        each = packed.block_size
        axis = Axis("blocks", divide_up(out.numel(), each))
        nest = Nest(device_of(packed.codes), [axis], self.route)
        weight = PackedInput(nest, packed, axis, each)
        result = nest.fill(out, packing=Packing(each))
        self.declare_scratch(nest, axis, each + packed.first % each, each)

        def kernel(tile: Tile) -> None:
            self.decode_tile(weight.read(tile), tile.write(result))

        return nest.job(kernel, cost=self.cost * each)

    def multiply(self, product: Product) -> Job:
        """Dequantizes a panel of the weight at a time, for the device's own GEMM."""
        dtype, device = product.x.dtype, device_of(product.x)
        wide = accumulation_dtype(dtype)
        # A half-precision GEMM sums in float32 itself, but rounds each partial result it returns.
        job = self._multiply_in(dtype if has_fast_gemm(device, dtype) else wide, product, True)
        return job if fits(job) else self._multiply_in(factor_dtype(device, dtype), product, False)

    def _multiply_in(self, dtype: torch.dtype, product: Product, is_one_sum: bool) -> Job:
        device, is_reversed = device_of(product.x), product.is_reversed
        rows = axes_of("rows", product.x.shape[:-1])
        rows[-1].efficient = _EFFICIENT_SIDE
        columns = Axis("columns", product.out.shape[-1], efficient=_EFFICIENT_SIDE, granule=64)
        depth = Axis("inner", product.x.shape[-1], efficient=_EFFICIENT_SIDE, granule=64)
        depth.least = UNLIMITED if is_one_sum else 1
        features, inputs = (depth, columns) if is_reversed else (columns, depth)
        count = product.x.shape[:-1].numel()
        longest = limits_for(device).longest_inner(count, depth.extent, columns.extent, dtype)
        nest = Nest(device, [columns, *rows, depth], self.route)
        nest.bound("an inner dimension", [depth], longest)

        x = nest.read(product.x, dtype, [*rows, depth], contiguous=len(rows) > 1)
        weight = PackedInput(nest, product.weight, features, inputs.extent)
        total_dtype = dtype if is_one_sum else accumulation_dtype(dtype)
        out = nest.fill(product.out, total_dtype, [*rows, columns], contiguous=True)
        bias = None if product.bias is None else nest.read(product.bias, total_dtype, [columns])

        most = _panel_elements(device, features.extent * inputs.extent)
        if self.decode_panel is None:
            panel = nest.temporary([features, inputs.extent], dtype)
            nest.bound("a panel's height", [features], divide_up(most, inputs.extent))
        else:
            panel = nest.temporary([features, inputs], dtype)
            nest.bound("a dense panel", [features, inputs], most)
        self.declare_scratch(nest, features, inputs.extent, product.weight.block_size)
        if self.decode_panel is None and (is_reversed or not is_one_sum):
            nest.temporary([features, inputs], dtype)  # A GEMM may pack a slice.
        declare_packing(nest, [depth], dtype)
        if total_dtype != dtype:
            nest.temporary([*rows, columns], total_dtype)

        def dense(step: Tile) -> Tensor:
            values = step.temporary(panel)
            if self.decode_panel is None:
                self.decode_tile(weight.read(step), values.view(-1))
                values = values[:, step.span(inputs)]
            else:
                self.decode_panel(weight.read(step), inputs.extent, step.start(inputs), values)
            return values if is_reversed else values.T

        def kernel(tile: Tile) -> None:
            total = tile.write(out).flatten(0, -2)
            added = None if bias is None else tile.read(bias)
            for step in tile.steps():
                _add_product(added, step.read(x).flatten(0, -2), dense(step), total)
                added = total

        return nest.job(kernel, reduced=[depth], native=False)  # The product is torch's.


def _panel_elements(device: torch.device, count: int) -> int:
    if device.type == "cpu" and count <= _CACHED_WEIGHT:
        return count
    if device.type == "cuda":  # Python's share of one panel takes as long as decoding this many.
        return _CUDA_PANEL
    most = _CPU_PANEL if device.type == "cpu" else _MPS_PANEL
    return max(min(count // _LEAST_PANELS, most), _SMALL_PANEL)


def _add_product(added: Tensor | None, left: Tensor, right: Tensor, out: Tensor) -> None:
    if left.is_cpu and left.dtype != out.dtype:  # The spot check runs CUDA's job on the CPU.
        left, right = left.to(out.dtype), right.to(out.dtype)
    if left.dtype != out.dtype:
        partial = torch.mm(left, right, out_dtype=out.dtype)
        out.copy_(partial if added is None else partial.add_(added))
    elif added is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(added, left, right, out=out)


def fused_job(route: str, product: Product, multiply: Callable[..., None], **details: Any) -> Job:
    """A product of a few rows, for a kernel `multiply(weight, x, bias, out)` on packed codes."""
    count, inner = product.x.shape
    rows, columns = Axis("rows", count), Axis("columns", product.out.shape[1], granule=16)
    nest = Nest(device_of(product.x), [columns, rows], f"{route}, fused")
    x = nest.read(product.x, axes=[rows, None])
    weight = PackedInput(nest, product.weight, columns, inner)
    out = nest.fill(product.out, axes=[rows, columns])
    bias = None if product.bias is None else nest.read(product.bias, axes=[columns])

    def kernel(tile: Tile) -> None:
        multiply(weight.read(tile), *tile.tensors(x, bias, out))

    return nest.job(kernel, **details)
