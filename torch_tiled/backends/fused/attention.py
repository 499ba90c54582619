"""Attention on torch's fused kernels, in tiles of batch, heads and queries.

Only the CPU's kernel returns the log-sum-exp and has a backward that tiles can call.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiled.backends.dtypes import HALF_TYPES, accumulation_dtype, has_fast_gemm
from torch_tiled.backends.fused import conditions
from torch_tiled.backends.gpu.kernels import is_aligned
from torch_tiled.backends.shared import attention as shared
from torch_tiled.backends.shared.attention import Attention, AttentionNest, GradientSums, MaskBias
from torch_tiled.tiling import UNLIMITED, Axis, Input, Job, Output, Tile, fits, layout, limits_for
from torch_tiled.tiling.devices import is_capturing
from torch_tiled.tiling.nest import Axes, Nest
from torch_tiled.tiling.planner import usual_scratch

# A larger log-sum-exp, as of a row masked by -1e9, is too coarse to recover the weights from.
LARGEST_PRECISE_PEAK = 2**10
_FEWEST_QUERIES, _EFFICIENT_QUERIES = 32, 1024
_CPU_BLOCK = 256, 512  # The scores that each thread of torch's kernel holds.
_VECTOR_BYTES = 16
_MASK_BYTES = 8  # For each element, as CUDA converts a mask and then pads it.
_SWAMPING_BIAS = 2**30  # Beside more, which float16 cannot hold, a score is lost to rounding.
_LONGEST_GPU_HEAD = 2**40  # Multiply-adds, of which a causal kernel skips half.

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _Tiles(AttentionNest):
    """A call's tiles as the kernels want them: (batch, heads, rows, width), with all the keys."""

    def __init__(self, call: Attention, dtype: torch.dtype, width: int) -> None:
        super().__init__(call, "fused", dtype)
        self.width, self.on_cpu = width, call.device.type == "cpu"
        for axis in self.outer:
            axis.most = 1
        self.keys.least = UNLIMITED
        self.queries.least, self.queries.efficient = _FEWEST_QUERIES, _EFFICIENT_QUERIES
        self.query = self.input(call.query, self.of_queries)
        self.key = self.input(call.key, self.of_keys)
        self.value = self.input(call.value, self.of_keys)
        self.shifts_mask = call.has_additive_mask and not self.on_cpu and dtype != torch.float16
        self._mask = None if call.mask is None else self._mask_bias(call.mask)

    def input(self, tensor: Tensor, axes: Axes) -> Input:
        operand = self.read(tensor, axes=axes, contiguous=tensor.stride(-1) != 1)
        if tensor.shape[-1] != self.width or not _merges_group(tensor) or _is_misaligned(tensor):
            self.allocates_padded(operand)
        return operand

    def results(self) -> list[Output]:
        call, axes = self.call, self.of_queries
        out = self.fill(call.out, axes=axes)
        return [out, *(self.fill(each, each.dtype, axes) for each in (call.peaks, call.totals))]

    def allocates_padded(self, like: Input, copies: int = 1) -> None:
        self.temporary([*filter(None, like.axes), self.width], copies=copies)

    def _mask_bias(self, mask: Tensor) -> MaskBias:
        is_wide = self.dtype in HALF_TYPES and mask.dtype == torch.float32
        bias = MaskBias(self, mask, mask.dtype if is_wide else self.dtype)
        bias.input.contiguous = mask.stride(-1) != 1 or not _merges_group(mask)
        # A tile of the mask may be shifted, and on CUDA also aligned and then padded.
        if copies := self.shifts_mask + 2 * (self.device.type == "cuda"):
            self.temporary(bias.input.tile_shape, copies=copies)
        if bias.room and self.queries in bias.input.cuts:
            # A tile of the mask is then converted once for all the heads that share it.
            broadcast = [axis for axis in self.matrices if axis not in bias.input.cuts]
            self.axes = [axis for axis in self.of_scores if axis not in broadcast] + broadcast
        return bias

    def query_key_value(self, tile: Tile) -> list[Tensor]:
        return [self.padded(tile, each) for each in (self.query, self.key, self.value)]

    def padded(self, tile: Tile, operand: Input) -> Tensor:
        values = heads(tile.read(operand))
        missing = self.width - values.shape[-1]
        return F.pad(values, (0, missing)) if missing else values

    def mask(self, tile: Tile) -> Tensor | None:
        return None if self._mask is None else heads(self._mask.read(tile))

    def key_ranges(self, tile: Tile) -> Iterator[tuple[slice, bool]]:
        """The keys that the tile's queries see, and whether causality applies within each range."""
        queries = tile.span(self.queries)
        if not self.call.is_causal:
            yield slice(0, None), False
            return
        if queries.start > 0:
            yield slice(0, queries.start), False
        if queries.start < self.keys.extent:
            yield queries, True

    def job_of(self, kernel: Callable[[Tile], None], products: int, **details: Any) -> Job:
        """A score takes part in so many matrix `products`."""
        itemsize = accumulation_dtype(self.dtype).itemsize
        threads = torch.get_num_threads() if self.on_cpu else 1
        rows, columns = map(min, _CPU_BLOCK, (self.queries.extent, self.keys.extent))
        fixed = threads * rows * (3 * columns + self.width) * itemsize if self.on_cpu else 0
        # However few its queries, a tile holds copies of all the keys of a head for each thread.
        for_keys = 8 * self.keys.extent * self.width * itemsize * threads
        usual = usual_scratch(self.device)
        # For a few queries, backward mostly copies the keys' gradients, which should stay cached.
        is_copying = products > 2 and self.queries.extent <= _FEWEST_QUERIES
        details["preferred_scratch_bytes"] = max(for_keys, usual // 4 if is_copying else usual)
        cost = products * self.width
        return self.job(kernel, native=False, cost=cost, fixed_scratch_bytes=fixed, **details)


def _merges_group(tensor: Tensor) -> bool:
    return layout.can_merge(tensor, tensor.dim() - 4)


def heads(tensor: Tensor) -> Tensor:
    """The 4-D form of a tensor whose outer dimensions have length 1."""
    return tensor[(0,) * (tensor.dim() - 5)].flatten(1, 2)


def _store(target: Tensor, result: Tensor) -> None:
    target.copy_(_shaped_like(target, result))


def _shaped_like(model: Tensor, result: Tensor) -> Tensor:
    """Undoes `heads` and the padding."""
    return result[..., : model.shape[-1]].view(*model.shape[:-2], -1, model.shape[-1])


def _tiles(call: Attention, dtype: torch.dtype) -> _Tiles | None:
    width = conditions.padded_width(call, dtype)
    # No kernel broadcasts a mask along the keys without copying it.
    if width is None or (call.mask is not None and call.mask.shape[-1] != call.key.shape[-2]):
        return None
    if call.mask is not None and call.mask.shape[-4:-2] not in ((1, 1), call.out.shape[-4:-2]):
        return None
    return _Tiles(call, dtype, width)


def attend(call: Attention) -> Job | None:
    dtype = call.query.dtype
    if dtype in HALF_TYPES and call.device.type == "cpu":
        dtype = dtype if has_fast_gemm(call.device, dtype) else torch.float32
    elif call.has_additive_mask and call.mask is not None:
        dtype = torch.promote_types(dtype, call.mask.dtype)
    if (tiles := _tiles(call, dtype)) is None:
        return None
    return _attend_on_cpu(tiles) if tiles.on_cpu else _attend_on_gpu(tiles)


def _attend_on_cpu(tiles: _Tiles) -> Job:
    call, (out, peaks, totals) = tiles.call, tiles.results()
    wide = accumulation_dtype(tiles.dtype)
    tiles.temporary(tiles.per_query(tiles.width), wide, 4 if call.is_causal else 1)
    tiles.temporary(tiles.per_query(1), wide, 4)
    if tiles.dtype != wide:
        tiles.allocates_padded(tiles.key, 2)  # It may repack keys and values.

    def kernel(tile: Tile) -> None:
        query, key, value = tiles.query_key_value(tile)
        options = {"attn_mask": tiles.mask(tile), "scale": call.scale}
        (result, log_total), *others = [
            _flash(query, key[:, :, seen], value[:, :, seen], 0.0, is_causal, **options)
            for seen, is_causal in tiles.key_ranges(tile)
        ]
        for other, other_log_total in others:
            share = (other_log_total - log_total).sigmoid_().unsqueeze(-1)
            result = result.to(wide).mul_(1 - share).addcmul_(other, share)
            log_total = torch.logaddexp(log_total, other_log_total)
        _store(tile.write(out), result)
        _store(tile.write(peaks), log_total.unsqueeze(-1))
        tile.write(totals).fill_(1)

    return tiles.job_of(kernel, products=2)


def _attend_on_gpu(tiles: _Tiles) -> Job:
    """Leaves `peaks` and `totals` at zero: backward must work them out."""
    call, (out, *unknown) = tiles.call, tiles.results()
    tiles.allocates_padded(tiles.query, 1 + tiles.shifts_mask)
    if call.device.type == "mps":
        # A few queries, as in a last tile, may get a kernel that builds scores.
        few = min(conditions.MOST_DECODED_QUERIES, tiles.queries.extent)
        tiles.temporary([*tiles.matrices, few, tiles.keys], torch.float32, 3)

    def kernel(tile: Tile) -> None:
        query, key, value = tiles.query_key_value(tile)
        mask, is_causal, rows = tiles.mask(tile), call.is_causal, tile.span(tiles.queries)
        if is_causal and rows.start > 0:  # The kernels count queries from 0.
            key, value = key[:, :, : rows.stop], value[:, :, : rows.stop]
            mask = shared.causal_bias(tile.temporary(triangle), rows.start, 0)[:, : rows.stop]
            is_causal = False
        if tiles.shifts_mask and mask is not None:  # A swamped row would overflow, and be zeros.
            peaks = _peaks_beyond(_SWAMPING_BIAS, mask)
            query, mask = query * (peaks == 0), mask - peaks
        result = _stock((query, key, value, mask), 0.0, is_causal, call.scale)
        _store(tile.write(out), result)
        for operand in unknown:
            tile.write(operand).zero_()

    if call.is_causal:
        tiles.queries.least = UNLIMITED  # Whole heads need no mask.
        job = tiles.job_of(kernel, products=2)
        if tiles.queries.extent * tiles.keys.extent * job.cost <= _LONGEST_GPU_HEAD and fits(job):
            return job
        tiles.queries.least = _FEWEST_QUERIES
        triangle = tiles.temporary([tiles.queries, tiles.keys])
    return tiles.job_of(kernel, products=2)


def _peaks_beyond(bound: int, mask: Tensor) -> Tensor:
    """Each row's largest bias, if that is finite and of a greater magnitude, and otherwise 0."""
    peaks = mask.amax(-1, keepdim=True).nan_to_num(0, 0, 0)
    return peaks * (peaks.abs() > bound)


def _is_misaligned(x: Tensor | None) -> bool:
    """CUDA's kernels read vectors unchecked, and a misaligned read is fatal. Torch itself pads
    rows that do not hold whole vectors."""
    if x is None or not x.is_cuda or type(x) not in (Tensor, torch.nn.Parameter):
        return False  # A subclass may have no address.
    is_padded = x.shape[-1] * x.itemsize % _VECTOR_BYTES != 0
    return x.data_ptr() % _VECTOR_BYTES != 0 or not (is_padded or is_aligned(x))


def _stock(tensors: Any, dropout_p: float, is_causal: bool, scale: float | None) -> Tensor:
    fresh = partial(torch.clone, memory_format=torch.contiguous_format)
    query, key, value, mask = (fresh(x) if _is_misaligned(x) else x for x in tensors)
    if mask is not None and mask.dtype == torch.bool:
        # For cuDNN torch would take a finite number, and a wholly masked row would not be zeros.
        mask = query.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
    is_grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=is_grouped
    )


def differentiate(call: Attention) -> Job | None:
    grads = call.grads
    assert grads is not None
    # With padding, the portable loop is the faster one.
    if grads.mask is not None or call.key.shape[-1] != call.value.shape[-1]:
        return None
    # In a half type, torch's kernel would round its sums after each block.
    if (tiles := _tiles(call, accumulation_dtype(call.query.dtype))) is None:
        return None
    sums = GradientSums(tiles, ["key", "value", "query"], tiles.of_scores[:-1])
    if sums.rounds_partial_sums:
        return None
    grad, out = (tiles.input(tensor, tiles.of_queries) for tensor in (grads.out, call.out))
    peaks, totals = (tiles.read(x, x.dtype, tiles.of_queries) for x in (call.peaks, call.totals))
    tiles.allocates_padded(tiles.query, 2)
    tiles.allocates_padded(tiles.key, 2)
    tiles.temporary(tiles.per_query(1), copies=2)

    def add_parts(
        gradients: dict[str, Tensor], step: Tile, seen: slice, is_causal: bool, unset: set[str]
    ) -> None:
        query, key, value = tiles.query_key_value(step)
        log_total = heads(step.read(totals).log().add_(step.read(peaks))).squeeze(-1)
        saved = query, key[:, :, seen], value[:, :, seen], tiles.padded(step, out), log_total
        options = {"attn_mask": tiles.mask(step), "scale": call.scale}
        parts = _flash_backward(tiles.padded(step, grad), *saved, 0.0, is_causal, **options)
        inputs = {"query": tiles.query, "key": tiles.key, "value": tiles.value}
        for (name, operand), part in zip(inputs.items(), parts, strict=True):
            if name in gradients:
                total = gradients[name] if name == "query" else gradients[name][..., seen, :]
                part = _shaped_like(step.read(operand), part).sum_to_size(total.shape)
                (total.copy_ if name in unset else total.add_)(part)
        unset.clear()

    def kernel(tile: Tile) -> None:
        # Without causality the first step reaches every key, and so no sum need start at zero.
        held = sums.start(tile, zeroes=call.is_causal)
        unset = set() if call.is_causal else set(held)
        for step in tile.steps():
            gradients = sums.at(step, held)
            for seen, is_causal in tiles.key_ranges(step):
                add_parts(gradients, step, seen, is_causal, unset)

    return tiles.job_of(kernel, products=4, reduced=sums.reduced)


def hand_over(given: Any, dropout_p: float, is_causal: bool, scale: float | None) -> Job | None:
    """One tile that is the whole call, for `stream`, so that torch's kernel keeps its autograd.

    It suits CUDA, whose kernels have dropout and a backward, and no limit on size.
    """
    query, key, value, mask = given
    device, limits = query.device, limits_for(query.device)
    is_broadcast = not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]
    is_unfit = query.dim() > 5 or is_broadcast or any(map(_is_misaligned, given))
    # Its kernels make NaN of a scale <= 0, and misread a mask of one column or of a wider dtype.
    if is_unfit or limits.restricts_tensors or (scale is not None and scale <= 0):
        return None
    if mask is not None:
        is_plain = mask.dtype in (torch.bool, key.dtype) and mask.shape[-1] == key.shape[-2]
        if not is_plain or mask.requires_grad or _MASK_BYTES * mask.numel() > limits.budget:
            return None
    tensors = heads(query), heads(key), heads(value), None if mask is None else heads(mask)
    is_grouped = query.shape[-3] > 1
    if not conditions.stock_fuses(*tensors, dropout_p, is_causal, enable_gqa=is_grouped):
        return None
    has_biases = type(mask) is Tensor and mask.is_cuda and mask.is_floating_point()
    if has_biases and (is_capturing(device) or _peaks_beyond(LARGEST_PRECISE_PEAK, mask).any()):
        return None
    nest = Nest(device, [Axis("calls", 1)], "fused")
    return nest.job(lambda _: _stock(tensors, dropout_p, is_causal, scale), native=False)
