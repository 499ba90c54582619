"""The views of an NF4Tensor that are NF4Tensors too: its values in order, from a block's start."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_tiled import internals
from torch_tiled.backends.shared.nf4_layout import Packed
from torch_tiled.quant.nf4.sharding import Shard
from torch_tiled.quant.nf4.tensor import NF4Tensor, handles, packed_of

aten = torch.ops.aten


def _view_of(
    base: NF4Tensor, packed: Packed, shape: Sequence[int], shares_scales: bool, shard: Shard | None
) -> NF4Tensor:
    with torch.inference_mode(base.is_inference()):  # A view is of the same kind as its base.
        view = NF4Tensor(packed, shape, base.dtype, base._shares_scales or shares_scales, shard)
    view._contents, view._start = base._contents, base._start
    # The wrappers' own storages hold nothing, but tracers read aliasing from them.
    internals.share_storage(view, base)
    return view


@handles(aten.view.default, aten._unsafe_view.default)
def _view(base: NF4Tensor, shape: Sequence[int]) -> NF4Tensor:
    shape = torch.empty(base.shape, device="meta").view(shape).shape
    return _view_of(base, packed_of(base), shape, False, base._shard)


@handles(aten.detach.default, aten.alias.default)
def _alias(base: NF4Tensor) -> NF4Tensor:
    return _view_of(base, packed_of(base), base.shape, False, base._shard)


@handles(aten.as_strided.default)
def _as_strided(base: NF4Tensor, shape: Any, strides: Any, offset: int | None = None) -> Any:
    is_in_order = torch.empty_strided(shape, strides, device="meta").is_contiguous()
    if offset or not is_in_order or math.prod(shape) != base.numel():
        return NotImplemented
    return _view(base, shape)


@handles(aten.slice.Tensor)
def _slice(
    base: NF4Tensor, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> Any:
    rows = range(base.shape[dim])[start:stop:step]
    if len(rows) == base.shape[dim]:
        return _alias(base)
    if dim % base.dim() or step != 1:
        return NotImplemented
    row, packed = math.prod(base.shape[1:]), packed_of(base)
    first, count = rows.start * row if rows else 0, len(rows) * row
    if first % base.block_size:
        return NotImplemented
    window, shape = packed.window(first, count), [len(rows), *base.shape[1:]]
    if base._shard and first == 0 and len(rows) in (0, base._shard.whole_shape[0] % len(base)):
        return _view_of(base, window, shape, False, base._shard)  # The rest is FSDP's padding.
    ends_inside_block = count % base.block_size != 0 and rows.stop < len(base)
    view = _view_of(base, window, shape, packed.is_nested or ends_inside_block, None)
    view._start += first
    return view


@handles(aten.split.Tensor)
def _split(base: NF4Tensor, length: int, dim: int = 0) -> Any:
    starts = range(0, max(base.shape[dim], 1), max(length, 1))
    parts = [_slice(base, dim, start, start + length) for start in starts]
    return NotImplemented if any(part is NotImplemented for part in parts) else parts
