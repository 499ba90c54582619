"""Packed weights to and from other libraries, with every code unchanged."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.nf4_layout import GROUP_SIZE, LEVELS, Packed, scale_levels
from torch_tiled.quant import nf4_format

Parts = tuple[Packed, Sequence[int], torch.dtype]

_FROM_BITSANDBYTES = "from_bitsandbytes"
# bitsandbytes computes its table of scales, and the last bit depends on the machine.
_TABLE_TOLERANCE = 1e-6


def _fields_of(data: Tensor, quant_state: Any) -> dict[str, Any]:
    """What `QuantState.as_dict()` gives, from that object, its dictionary, or a parameter."""
    state = getattr(data, "quant_state", None) if quant_state is None else quant_state
    if getattr(state, "packing_format_for_cpu", False):
        raise ValueError(
            f"{_FROM_BITSANDBYTES}: bitsandbytes has repacked this weight for its CPU kernel. "
            "Load its layer's state_dict() into an NF4Linear instead."
        )
    if state is not None and hasattr(state, "as_dict"):
        state = state.as_dict()
    if not isinstance(state, Mapping):
        raise TypeError(
            f"{_FROM_BITSANDBYTES}: quant_state must be a QuantState or its dictionary, but got "
            f"{type(state).__name__}. Only a quantized Params4bit can go without."
        )
    fields: dict[str, Any] = {}
    for key, value in state.items():
        if "quant_state.bitsandbytes__" in key:
            try:
                fields |= json.loads(bytes(value.tolist()))
            except ValueError as error:
                raise ValueError(f"{_FROM_BITSANDBYTES}: {key} is damaged: {error}") from error
        else:
            fields[key.rpartition(".")[2]] = value
    return fields


def _check_table(name: str, table: Tensor, levels: Sequence[float]) -> None:
    found = table.tolist()
    pairs = zip(found, levels, strict=False)
    if len(found) != len(levels) or not all(
        math.isclose(*pair, rel_tol=_TABLE_TOLERANCE) for pair in pairs
    ):
        raise ValueError(
            f"{_FROM_BITSANDBYTES}: {name} is not the standard table. Dequantize the weight with "
            "bitsandbytes, and pass it to to_nf4."
        )


def from_bitsandbytes(data: Tensor, quant_state: Any) -> Parts:
    op, fields = _FROM_BITSANDBYTES, _fields_of(data, quant_state)
    names = ["quant_type", "absmax", "blocksize", "quant_map", "dtype", "shape"]
    nested_names = ["nested_absmax", "nested_blocksize", "nested_quant_map", "nested_offset"]
    is_nested = any(name in fields for name in nested_names)
    if missing := [name for name in names + nested_names * is_nested if name not in fields]:
        raise ValueError(f"{op}: quant_state lacks {', '.join(missing)}. Pass all of its entries.")
    if fields["quant_type"] != "nf4" or fields.get("nested_blocksize", GROUP_SIZE) != GROUP_SIZE:
        raise ValueError(
            f"{op}: the weight must be 'nf4', with any nested blocks of {GROUP_SIZE}, but is "
            f"{fields['quant_type']!r} with {fields.get('nested_blocksize')}. Dequantize it with "
            "bitsandbytes, and pass it to to_nf4."
        )
    _check_table("quant_map", fields["quant_map"], LEVELS)
    codes = data.detach().as_subclass(Tensor).reshape(-1).view(torch.uint8)
    packed = Packed(codes, fields["absmax"].to(codes.device), None, None, fields["blocksize"])
    if is_nested:
        _check_table("nested_quant_map", fields["nested_quant_map"], scale_levels())
        offset = torch.tensor([fields["nested_offset"]], dtype=torch.float32, device=codes.device)
        group_scales = fields["nested_absmax"].to(codes.device)
        packed = packed._replace(group_scales=group_scales, offset=offset)
    nf4_format.check_packed(op, packed, fields["shape"])
    return packed, fields["shape"], nf4_format.dtype_named(op, fields["dtype"])


def to_bitsandbytes(packed: Packed, shape: torch.Size, dtype: torch.dtype) -> tuple[Tensor, Any]:
    from bitsandbytes.functional import QuantState

    def table(levels: Sequence[float]) -> Tensor:
        return torch.tensor(levels, dtype=torch.float32, device=packed.codes.device)

    nested: dict[str, Any] = {}
    if packed.offset is not None:
        nested["offset"] = packed.offset.view(())
        nested["state2"] = QuantState(
            packed.group_scales,
            code=table(scale_levels()),
            blocksize=GROUP_SIZE,
            dtype=torch.float32,
        )
    state = QuantState(
        packed.scales, shape, table(LEVELS), packed.block_size, "nf4", dtype, **nested
    )
    return packed.codes.view(-1, 1), state


def from_torchao(tensor: Any) -> Parts:
    """torchao quantizes its scales another way, so they are decoded, as torchao would."""
    if not hasattr(tensor, "quantized_scalers"):
        raise TypeError(
            f"from_torchao: expected torchao's NF4Tensor, but got {type(tensor).__name__}. For a "
            "dense weight, use to_nf4."
        )
    nf4_format.check_dtype("from_torchao", tensor.dtype)
    scales = tensor.dequantize_scalers(
        tensor.quantized_scalers, tensor.quantization_factor, tensor.scaler_block_size
    )
    packed = Packed(tensor.quantized_data, scales.float(), None, None, tensor.block_size)
    nf4_format.check_packed("from_torchao", packed, tensor.shape)
    return packed, tensor.shape, tensor.dtype
