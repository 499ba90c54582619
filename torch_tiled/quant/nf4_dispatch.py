"""What each aten op that an NF4Tensor supports does to the packed tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.nf4_layout import Packed
from torch_tiled.ops import checks
from torch_tiled.ops import nf4 as ops
from torch_tiled.quant import nf4, nf4_format, nf4_sharding
from torch_tiled.quant.nf4 import NF4Tensor, packed_of, standalone, unsupported, wrap
from torch_tiled.quant.nf4_sharding import Shard
from torch_tiled.tiling import inside_op

aten = torch.ops.aten
Handler = Callable[..., Any]

HANDLERS: dict[str, Handler] = {}


def _handles(*overloads: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(map(str, overloads), handler))
        return handler

    return register


# ---- Views


def _view_of(
    base: NF4Tensor, packed: Packed, shape: Sequence[int], shares_scales: bool, shard: Shard | None
) -> NF4Tensor:
    with torch.inference_mode(base.is_inference()):  # A view is of the same kind as its base.
        view = wrap(packed, shape, base.dtype, base._shares_scales or shares_scales, shard)
    # The wrappers' own storages hold nothing, but tracers read aliasing from them.
    torch._functionalize_unsafe_set(view, base)
    return view


@_handles(aten.view.default, aten._unsafe_view.default)
def _view(base: NF4Tensor, shape: Sequence[int]) -> NF4Tensor:
    shape = torch.empty(base.shape, device="meta").view(shape).shape
    return _view_of(base, packed_of(base), shape, False, base._shard)


@_handles(aten.detach.default, aten.alias.default)
def _alias(base: NF4Tensor) -> NF4Tensor:
    return _view_of(base, packed_of(base), base.shape, False, base._shard)


@_handles(aten.as_strided.default)
def _as_strided(base: NF4Tensor, shape: Any, strides: Any, offset: int | None = None) -> NF4Tensor:
    is_in_order = torch.empty_strided(shape, strides, device="meta").is_contiguous()
    if offset or not is_in_order or math.prod(shape) != base.numel():
        raise unsupported("a strided view")
    return _view(base, shape)


@_handles(aten.slice.Tensor)
def _slice(
    base: NF4Tensor, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> NF4Tensor:
    rows = range(base.shape[dim])[start:stop:step]
    if len(rows) == base.shape[dim]:
        return _alias(base)
    if dim % base.dim() or step != 1:
        raise unsupported("slicing, other than of consecutive rows")
    row, packed = math.prod(base.shape[1:]), packed_of(base)
    first, count = rows.start * row if rows else 0, len(rows) * row
    if first % base.block_size:
        raise nf4_sharding.misaligned(first, base.shape, base.block_size)
    window, shape = packed.window(first, count), [len(rows), *base.shape[1:]]
    if base._shard and first == 0 and len(rows) in (0, base._shard.whole_shape[0] % len(base)):
        return _view_of(base, window, shape, False, base._shard)  # The rest is FSDP's padding.
    ends_inside_block = count % base.block_size != 0 and rows.stop < len(base)
    return _view_of(base, window, shape, packed.is_nested or ends_inside_block, None)


@_handles(aten.split.Tensor)
def _split(base: NF4Tensor, length: int, dim: int = 0) -> list[NF4Tensor]:
    starts = range(0, max(base.shape[dim], 1), max(length, 1))
    return [_slice(base, dim, start, start + length) for start in starts]


# ---- New tensors


def _dtype_for(op: str, like: NF4Tensor, dtype: torch.dtype | None) -> torch.dtype:
    nf4_format.check_dtype(op, dtype or like.dtype)
    return dtype or like.dtype


@_handles(aten._to_copy.default, aten.clone.default)
def _to_copy(
    weight: NF4Tensor,
    *,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    **_: Any,
) -> NF4Tensor:
    dtype = _dtype_for("to", weight, dtype)
    if weight.is_meta and device is not None and torch.device(device).type != "meta":
        raise nf4.no_values("to")

    def copy(
        tensor: Tensor,
    ) -> Tensor:  # Not `to` or `clone`: on MPS only this is safe at any size.
        return torch.empty_like(tensor, device=device).copy_(tensor, non_blocking)

    return wrap(standalone(weight).map(copy), weight.shape, dtype, False, weight._shard)


@_handles(aten.empty_like.default, aten.zeros_like.default)
def _zeros_like(like: NF4Tensor, *, dtype: Any = None, device: Any = None, **_: Any) -> NF4Tensor:
    is_nested = like.group_scales is not None
    packed = ops.zeros(like.numel(), like.block_size, is_nested, device or like.device)
    return wrap(packed, like.shape, _dtype_for("empty_like", like, dtype), False, like._shard)


@_handles(aten.new_empty.default, aten.new_zeros.default)
def _new_zeros(
    like: NF4Tensor, shape: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any
) -> NF4Tensor:
    """FSDP makes room for a shard with this."""
    count = math.prod(shape)
    # The gather joins shards end to end, so only those of whole groups can keep 8-bit scales.
    is_nested = like.group_scales is not None and count % packed_of(like).group_elements == 0
    packed = ops.zeros(count, like.block_size, is_nested, device or like.device)
    shard = like._shard or Shard(tuple(like.shape), like.double_quant)
    return wrap(packed, shape, _dtype_for("new_zeros", like, dtype), False, shard)


@_handles(aten._pin_memory.default)
def _pin_memory(weight: NF4Tensor, device: Any = None) -> NF4Tensor:
    packed = standalone(weight).map(Tensor.pin_memory)
    return wrap(packed, weight.shape, weight.dtype, False, weight._shard)


@_handles(aten.is_pinned.default)
def _is_pinned(weight: NF4Tensor, device: Any = None) -> bool:
    return weight.codes.is_pinned()


_handles(aten.dequantize.self)(nf4.dequantize)


# ---- copy_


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
        raise nf4.no_values("copy_")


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


@_handles(aten.copy_.default)
def _copy_(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, NF4Tensor):
        return _copy_to_dense(target, source, non_blocking)
    if hasattr(source, "quantized_scalers"):
        source = NF4Tensor.from_torchao(source)
    packed, shard = packed_of(target), target._shard
    theirs = packed_of(source) if isinstance(source, NF4Tensor) else None
    if theirs is not None and _holds_exactly(packed, theirs):
        _check_copy(target, source)
        may_overflow = torch.finfo(source.dtype).max > torch.finfo(target.dtype).max
        if may_overflow and _has_values(theirs):
            stored = ops.Quantized(theirs, source.numel(), source.dtype)
            with inside_op(), nf4_sharding.agreeing(shard):
                ops.sum_of_scales("copy_", stored, target.dtype, packed.block_size)
        _copy_packed(packed, theirs)
    elif target.is_meta:
        _check_copy(target, source)
    elif type(packed.codes) is not Tensor:  # Traced, so the values can only be seen by an op.
        _check_copy(target, source)
        dense = source if theirs is None else source.dequantize()
        layout = packed.block_size, packed.is_nested, target.device
        _copy_packed(packed, ops.quantize("copy_", dense, target.dtype, *layout))
    else:
        values = source if theirs is None else ops.Quantized(theirs, source.numel(), source.dtype)
        with inside_op():
            with nf4_sharding.agreeing(shard):
                _check_copy(target, source)
                total = ops.sum_of_scales("copy_", values, target.dtype, packed.block_size)
            nf4_sharding.encode_into(values, target.dtype, packed, total, shard)
    torch.autograd.graph.increment_version(packed.tensors())
    return target


@_handles(aten.copy.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return _copy_(torch.empty_like(target), source)


# ---- DTensor.full_tensor


@_handles(aten.constant_pad_nd.default)
def _pad_rows(weight: NF4Tensor, padding: Sequence[int], value: float = 0) -> NF4Tensor:
    if weight._shard is None or len(padding) != 2 * weight.dim() or any(padding[:-1]) or value:
        raise unsupported("padding")
    shape = [len(weight) + padding[-1], *weight.shape[1:]]
    packed = nf4_sharding.extended(packed_of(weight), math.prod(shape))
    return wrap(packed, shape, weight.dtype, False, weight._shard)


# By name, since these ops exist only once torch.distributed has loaded them.
@_handles("_c10d_functional.all_gather_into_tensor.default")
def _all_gather(shard: NF4Tensor, ranks: int, group: Any) -> NF4Tensor:
    def gather(tensor: Tensor) -> Tensor:
        collectives = torch.ops._c10d_functional
        return collectives.wait_tensor(collectives.all_gather_into_tensor(tensor, ranks, group))

    shape = (len(shard) * ranks, *shard.shape[1:])
    if ranks > 1 and shard.numel() % shard.block_size:
        raise nf4_sharding.misaligned(shard.numel(), shape, shard.block_size)
    whole = standalone(shard).map(gather)
    if whole.offset is None:
        return wrap(whole, shape, shard.dtype)
    if shard.numel() % whole.group_elements == 0 and len(set(whole.offset.tolist())) == 1:
        return wrap(whole._replace(offset=whole.offset[:1]), shape, shard.dtype)
    scales = nf4_sharding.joined_scales(whole.tensors(), ranks)
    return wrap(Packed(whole.codes, scales, None, None, whole.block_size), shape, shard.dtype)


@_handles("_c10d_functional.wait_tensor.default", "_c10d_functional._wrap_tensor_autograd.default")
def _wait(gathered: NF4Tensor) -> NF4Tensor:
    return gathered
