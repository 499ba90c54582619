"""Copies of an NF4Tensor and into one. For a dtype that NF4 does not stand for, they are dense."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.nf4_layout import DTYPES, Packed
from torch_tiled.ops import checks
from torch_tiled.ops import nf4 as ops
from torch_tiled.quant.nf4 import sharding
from torch_tiled.quant.nf4.sharding import Shard
from torch_tiled.quant.nf4.stand_in import ValuesView, run_as_update
from torch_tiled.quant.nf4.tensor import NF4Tensor, handles, no_values, packed_of, standalone
from torch_tiled.tiling import inside_op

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


def _check_copy(target: NF4Tensor, source: Tensor) -> None:
    checks.dense_tensors("copy_", source=source)
    if source.shape != target.shape:
        raise RuntimeError(
            f"copy_: the NF4 weight has shape {list(target.shape)}, but the source has "
            f"{list(source.shape)}. Nothing was written. NF4 does not broadcast: use expand()."
        )
    if source.is_complex():
        raise TypeError(f"copy_: NF4 holds real values, but the source is {source.dtype}.")
    if target._shares_scales:
        raise RuntimeError(
            "copy_: this slice of an NF4 weight shares scales with the rest, which a write would "
            "change. Copy into the whole weight."
        )
    if source.is_meta and not target.is_meta:
        raise no_values("copy_")


def _holds_exactly(target: Packed, source: Packed) -> bool:
    is_alike = source.is_nested and source.first == 0
    return target.block_size == source.block_size and (is_alike or not target.is_nested)


def _copy_packed(target: Packed, source: Packed) -> None:
    if target.is_nested == source.is_nested:
        for mine, theirs in zip(target.tensors(), source.tensors(), strict=True):
            mine.copy_(theirs)
    else:
        target.codes.copy_(source.codes)
        ops.decode_scales_into("copy_", source, target.scales)


def _has_values(packed: Packed) -> bool:
    return type(packed.codes) is Tensor and not packed.codes.is_meta


def _copy_to_dense(target: Tensor, source: NF4Tensor, non_blocking: bool) -> Tensor:
    is_plain = type(target) in (Tensor, torch.nn.Parameter) and target.layout == torch.strided
    is_flat = is_plain and target.is_contiguous() and not (target.is_meta or target.is_neg())
    is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
    if not (is_flat and is_alike and _has_values(packed_of(source))):
        return target.copy_(source.dequantize(), non_blocking)
    with inside_op():
        ops.decode_into("copy_", packed_of(source), target.detach().view(-1))
    return target


@handles(aten.copy_.default)
def _copy_(target: Tensor, source: Any, non_blocking: bool = False) -> Any:
    if isinstance(target, ValuesView):
        return NotImplemented
    if not isinstance(target, NF4Tensor):
        return _copy_to_dense(target, source, non_blocking)
    if isinstance(source, ValuesView):
        source = source._dense()
    if hasattr(source, "quantized_scalers"):
        source = NF4Tensor.from_torchao(source)
    packed, shard = packed_of(target), target._shard
    theirs = packed_of(source) if isinstance(source, NF4Tensor) else None
    # Reading a weight and writing its `data` back is how peft merges most adapters.
    if theirs is None and target._data_of is not None and target._contents.was_read:
        return run_as_update([target], aten.copy_.default, (target, source), {})
    values = source if theirs is None else ops.Quantized(theirs, source.numel(), source.dtype)
    if theirs is not None and _holds_exactly(packed, theirs):
        _check_copy(target, source)
        may_overflow = torch.finfo(source.dtype).max > torch.finfo(target.dtype).max
        if may_overflow and _has_values(theirs):
            with inside_op(), sharding.agreeing(shard):
                ops.sum_scales("copy_", values, target.dtype, packed.block_size)
        ops.uninterrupted(_copy_packed, packed, theirs)
    elif not _has_values(packed):
        _check_copy(target, source)
        if not target.is_meta:  # Traced, so the values can only be seen by an op.
            dense = source if theirs is None else source.dequantize()
            layout = packed.block_size, packed.is_nested, target.device
            _copy_packed(packed, ops.quantize("copy_", dense, target.dtype, *layout))
    else:
        with inside_op():
            with sharding.agreeing(shard):
                _check_copy(target, source)
                found = ops.sum_scales("copy_", values, target.dtype, packed.block_size)
                own = ops.Quantized(packed, target.numel(), target.dtype)
                # Its own values, as DistributedDataParallel sends back, would move rounded scales.
                is_exact = target.dtype == torch.float32 and not packed.is_nested
                is_new = theirs is not None or is_exact or not ops.are_equal("copy_", own, source)
            if not is_new and not (shard and shard.is_spread):
                return target
            sharding.encode_into(values, target.dtype, packed, found, shard)
    target._contents.was_read = False
    torch.autograd.graph.increment_version(packed.tensors())
    return target


@handles(aten.copy.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return torch.empty_like(target).copy_(source)
