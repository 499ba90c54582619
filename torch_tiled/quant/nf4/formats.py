"""The stored form of an NF4 weight, and the checks on packed data that comes from outside.

Every later release must read what `describe` writes. docs/nf4-format.md is the definition.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.nf4_layout import BLOCK_SIZES, DTYPES, Packed, lay_out

VERSION = 1

_DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
_TENSOR_FIELDS = Packed._fields[:4]
DAMAGED = "The data is truncated or inconsistent: restore it, or quantize the dense weight again."


def check_block_size(op: str, block_size: int) -> None:
    if not isinstance(block_size, int) or block_size not in BLOCK_SIZES:
        raise ValueError(
            f"{op}: block_size must be a power of two from 32 to 4096, but got {block_size!r}."
        )


def check_dtype(op: str, dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise TypeError(
            f"{op}: NF4 stands for float32, float16 or bfloat16 values, but got {dtype}. Cast a "
            "dense weight first, or dequantize() an NF4 one."
        )


def dtype_named(op: str, name: object) -> torch.dtype:
    if not isinstance(name, str) or name not in _DTYPES_BY_NAME:
        raise ValueError(f"{op}: the stored dtype {name!r} is not one that NF4 has. {DAMAGED}")
    return _DTYPES_BY_NAME[name]


def check_packed(
    op: str, packed: Packed, shape: Sequence[int], names: Sequence[str] = _TENSOR_FIELDS
) -> None:
    """Raises ValueError unless the tensors are exactly those of a weight of this shape."""
    check_block_size(op, packed.block_size)
    if not isinstance(shape, (list, tuple)) or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError(f"{op}: {shape!r} is not a shape. {DAMAGED}")
    sizes = math.prod(shape), packed.block_size, packed.is_nested
    expected = lay_out(*sizes, lambda n, dtype: torch.empty(n, dtype=dtype, device="meta"))
    for name, found, wanted in zip(names, packed, expected, strict=False):
        if _summary(found) != _summary(wanted):
            raise ValueError(
                f"{op}: a weight of shape {list(shape)} in blocks of {packed.block_size} needs "
                f"{_summary(wanted)} as {name}, but has {_summary(found)}. {DAMAGED}"
            )
        if not isinstance(found, Tensor):
            continue
        if found.device != packed.codes.device or not found.is_contiguous():
            raise ValueError(f"{op}: {name} must be contiguous, on {packed.codes.device}.")
        ends = found.aminmax() if found.is_floating_point() and _has_values(found) else ()
        if not all(map(math.isfinite, ends)):
            raise ValueError(f"{op}: there is NaN or infinity in {name}. {DAMAGED}")


def _summary(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _has_values(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.is_meta or not tensor.numel():
        return False
    # torch's legacy file format fills storages only after it has built every object.
    return not getattr(tensor.untyped_storage(), "_torch_load_uninitialized", False)


def describe(packed: Packed, shape: Sequence[int], dtype: torch.dtype) -> dict[str, Any]:
    return {
        "version": VERSION,
        "shape": list(shape),
        "dtype": str(dtype).removeprefix("torch."),
        "block_size": packed.block_size,
        **dict(zip(_TENSOR_FIELDS, packed, strict=False)),
    }


def parse(op: str, stored: Mapping[str, Any]) -> tuple[Packed, Sequence[int], torch.dtype]:
    version = stored.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{op}: {version!r} is not a version of the NF4 format. {DAMAGED}")
    if version > VERSION:
        raise ValueError(
            f"{op}: the weight has version {version} of the NF4 format, but this release reads "
            f"up to {VERSION}. Upgrade torch_tiled."
        )
    fields = (*_TENSOR_FIELDS, "block_size")
    if missing := [name for name in (*fields, "shape", "dtype") if name not in stored]:
        raise ValueError(f"{op}: the stored weight lacks {', '.join(missing)}. {DAMAGED}")
    packed = Packed(*(stored[name] for name in fields))
    check_packed(op, packed, stored["shape"])
    return packed, stored["shape"], dtype_named(op, stored["dtype"])
