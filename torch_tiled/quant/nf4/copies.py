"""New NF4Tensors from old ones. For a dtype that NF4 does not stand for, the result is dense."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.nf4_layout import DTYPES
from torch_tiled.ops import nf4 as ops
from torch_tiled.quant.nf4.sharding import Shard
from torch_tiled.quant.nf4.tensor import NF4Tensor, handles, no_values, packed_of, standalone

aten = torch.ops.aten

handles(aten.dequantize.self)(NF4Tensor.dequantize)


@handles(aten._to_copy.default, aten.clone.default)
def _to_copy(weight: NF4Tensor, *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    if dtype not in (None, *DTYPES):
        return NotImplemented
    if weight.is_meta and device is not None and torch.device(device).type != "meta":
        raise no_values("to")
    non_blocking = options.get("non_blocking", False)

    # Not `to` or `clone`: on MPS only this is safe at any size.
    def copy(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device=device).copy_(tensor, non_blocking)

    packed = standalone(weight).map(copy)
    weight._contents.was_read = True
    return NF4Tensor(packed, weight.shape, dtype or weight.dtype, False, weight._shard)


@handles(aten.empty_like.default, aten.zeros_like.default)
def _zeros_like(like: NF4Tensor, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    dtype, device = dtype or like.dtype, device or like.device
    if dtype not in DTYPES:
        return torch.zeros(like.shape, dtype=dtype, device=device)
    packed = ops.zeros(like.numel(), like.block_size, like.group_scales is not None, device)
    return NF4Tensor(packed, like.shape, dtype, False, like._shard)


@handles(aten.new_empty.default, aten.new_zeros.default)
def _new_zeros(
    like: NF4Tensor, shape: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    """FSDP makes room for a shard with this. What could not be a shard is dense."""
    count, dtype, device = math.prod(shape), dtype or like.dtype, device or like.device
    is_rows = len(shape) == like.dim() and tuple(shape[1:]) == like.shape[1:]
    ends_inside_block = count < like.numel() and count % like.block_size != 0
    if dtype not in DTYPES or not is_rows or ends_inside_block:
        return torch.zeros(shape, dtype=dtype, device=device)
    # The gather joins shards end to end, so only those of whole groups can keep 8-bit scales.
    is_nested = like.group_scales is not None and count % packed_of(like).group_elements == 0
    packed = ops.zeros(count, like.block_size, is_nested, device)
    shard = like._shard or Shard(tuple(like.shape), like.double_quant)
    return NF4Tensor(packed, shape, dtype, False, shard)


@handles(aten._pin_memory.default)
def _pin_memory(weight: NF4Tensor, device: Any = None) -> NF4Tensor:
    packed = standalone(weight).map(Tensor.pin_memory)
    return NF4Tensor(packed, weight.shape, weight.dtype, False, weight._shard)


@handles(aten.is_pinned.default)
def _is_pinned(weight: NF4Tensor, device: Any = None) -> bool:
    return weight.codes.is_pinned()
