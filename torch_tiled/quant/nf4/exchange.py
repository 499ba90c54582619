"""Packed weights to and from other libraries, with every code unchanged."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.nf4_layout import GROUP_SIZE, LEVELS, Packed, scale_levels
from torch_tiled.quant.nf4 import formats

Parts = tuple[Packed, Sequence[int], torch.dtype]

# bitsandbytes' names for the tensors of `Packed`, and for the JSON that holds all but tensors.
_TENSOR_NAMES = ("the packed data", "absmax", "nested_absmax", "nested_offset")
HEADER = "quant_state.bitsandbytes__"
# bitsandbytes computes its table of scales, and the last bit depends on the machine.
_TABLE_TOLERANCE = 1e-6


def not_nf4(op: str, kind: str) -> ValueError:
    return ValueError(
        f"{op}: the weights must be 'nf4', but are in bitsandbytes' {kind} format. Quantize the "
        "original dense weights instead."
    )


def _in_stored_order(data: Tensor, state: Any) -> tuple[Tensor, Any]:
    """On some CPUs, inference reorders a layer's codes and rounds its scales to bfloat16."""
    from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse

    # That function changes the state, and would quantize the scales again or leave them transposed.
    state = copy.copy(state)
    state.absmax, state.original_nested = state.absmax.T.flatten().float(), False
    return _convert_weight_packed_for_cpu_inverse(data.detach().as_subclass(Tensor), state)


def _fields_of(op: str, state: Any) -> dict[str, Any]:
    """What `QuantState.as_dict()` gives, from that object or its dictionary."""
    if state is not None and hasattr(state, "as_dict"):
        state = state.as_dict()
    if not isinstance(state, Mapping):
        raise TypeError(
            f"{op}: quant_state must be a QuantState or its dictionary, but got "
            f"{type(state).__name__}. Only a quantized Params4bit can go without."
        )
    fields: dict[str, Any] = {}
    for key, value in state.items():
        if HEADER in key:
            try:
                fields |= json.loads(bytes(value.tolist()))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{op}: {key} is damaged: {error}") from error
        else:
            fields[key.rpartition(".")[2]] = value
    return fields


def _check_table(op: str, name: str, table: Tensor, levels: Sequence[float]) -> None:
    found = table.flatten().tolist()
    pairs = zip(found, levels, strict=False)
    if len(found) != len(levels) or not all(
        math.isclose(*pair, rel_tol=_TABLE_TOLERANCE) for pair in pairs
    ):
        raise ValueError(
            f"{op}: {name} is not the standard table. Dequantize the weight with bitsandbytes, "
            "and pass it to to_nf4."
        )


def from_bitsandbytes(op: str, data: Tensor, quant_state: Any) -> Parts:
    state = getattr(data, "quant_state", None) if quant_state is None else quant_state
    if getattr(state, "packing_format_for_cpu", False):
        data, state = _in_stored_order(data, state)
    fields = _fields_of(op, state)
    names = ["absmax", "blocksize", "quant_map", "dtype", "shape"]
    nested_names = ["nested_absmax", "nested_blocksize", "nested_quant_map", "nested_offset"]
    is_nested = any(name in fields for name in nested_names)
    missing = [name for name in names + nested_names * is_nested if name not in fields]
    if missing or "quant_type" not in fields:
        lacking = ", ".join(missing) if "quant_type" in fields else f"{HEADER}nf4"
        raise ValueError(f"{op}: the quantization state lacks {lacking}. {formats.DAMAGED}")
    if fields["quant_type"] != "nf4":
        raise not_nf4(op, str(fields["quant_type"]).upper())
    if fields.get("nested_blocksize", GROUP_SIZE) != GROUP_SIZE:
        raise ValueError(
            f"{op}: nested_blocksize must be {GROUP_SIZE}, but is {fields['nested_blocksize']}. "
            "Dequantize the weight with bitsandbytes, and pass it to to_nf4."
        )
    _check_table(op, "quant_map", fields["quant_map"], LEVELS)
    codes = data.detach().as_subclass(Tensor).reshape(-1).view(torch.uint8)
    packed = Packed(codes, fields["absmax"].to(codes.device), None, None, fields["blocksize"])
    if is_nested:
        _check_table(op, "nested_quant_map", fields["nested_quant_map"], scale_levels())
        offset = torch.tensor([fields["nested_offset"]], dtype=torch.float32, device=codes.device)
        group_scales = fields["nested_absmax"].to(codes.device)
        packed = packed._replace(group_scales=group_scales, offset=offset)
    formats.check_packed(op, packed, fields["shape"], _TENSOR_NAMES)
    return packed, fields["shape"], formats.dtype_named(op, fields["dtype"])


def _table(levels: Sequence[float], packed: Packed) -> Tensor:
    return torch.tensor(levels, dtype=torch.float32, device=packed.codes.device)


def checkpoint_entries(
    key: str, packed: Packed, shape: Sequence[int], dtype: torch.dtype
) -> dict[str, Tensor]:
    """What the state dict of bitsandbytes' `Linear4bit` holds for its weight."""
    tensors = {"absmax": packed.scales, "quant_map": _table(LEVELS, packed)}
    header: dict[str, Any] = {"quant_type": "nf4", "blocksize": packed.block_size}
    header |= {"dtype": str(dtype).removeprefix("torch."), "shape": list(shape)}
    if packed.group_scales is not None and packed.offset is not None:
        tensors["nested_absmax"] = packed.group_scales
        tensors["nested_quant_map"] = _table(scale_levels(), packed)
        header |= {"nested_blocksize": GROUP_SIZE, "nested_dtype": "float32"}
        header["nested_offset"] = packed.offset.item()
    text = json.dumps(header).encode()
    tensors[f"{HEADER}nf4"] = torch.tensor(list(text), dtype=torch.uint8, device="cpu")
    return {key: packed.codes.view(-1, 1)} | {f"{key}.{n}": each for n, each in tensors.items()}


def to_bitsandbytes(packed: Packed, shape: torch.Size, dtype: torch.dtype) -> tuple[Tensor, Any]:
    from bitsandbytes.functional import QuantState

    nested: dict[str, Any] = {}
    if packed.offset is not None:
        nested["offset"] = packed.offset.view(())
        nested["state2"] = QuantState(
            packed.group_scales,
            code=_table(scale_levels(), packed),
            blocksize=GROUP_SIZE,
            dtype=torch.float32,
        )
    state = QuantState(
        packed.scales, shape, _table(LEVELS, packed), packed.block_size, "nf4", dtype, **nested
    )
    return packed.codes.view(-1, 1), state


def from_torchao(tensor: Any) -> Parts:
    """torchao quantizes its scales another way, so they are decoded, as torchao would."""
    if not hasattr(tensor, "quantized_scalers"):
        raise TypeError(
            f"from_torchao: expected torchao's NF4Tensor, but got {type(tensor).__name__}. For a "
            "dense weight, use to_nf4."
        )
    formats.check_dtype("from_torchao", tensor.dtype)
    scales = tensor.dequantize_scalers(
        tensor.quantized_scalers, tensor.quantization_factor, tensor.scaler_block_size
    )
    packed = Packed(tensor.quantized_data, scales.float(), None, None, tensor.block_size)
    formats.check_packed("from_torchao", packed, tensor.shape)
    return packed, tensor.shape, tensor.dtype
