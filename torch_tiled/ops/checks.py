"""Argument checks that several ops share. All of them can be traced by torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import FLOAT_TYPES


def dense_tensors(op: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {name} must be a Tensor, but got {type(tensor).__name__}.")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise NotImplementedError(
                f"{op}: {name} must be a dense tensor, but is sparse or nested. Convert it, or "
                "use torch's own op."
            )


def same_device(op: str, **tensors: Tensor) -> None:
    devices = [tensor.device for tensor in tensors.values()]
    if devices[1:] != devices[:-1]:
        found = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
        raise RuntimeError(
            f"{op}: expected all tensors to be on the same device, but {found}. "
            "Move them with .to(device)."
        )


def same_dtype(op: str, **tensors: Tensor) -> None:
    dtypes = [tensor.dtype for tensor in tensors.values()]
    if dtypes[1:] != dtypes[:-1]:
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise RuntimeError(
            f"{op}: expected all tensors to have the same dtype, but {found}. "
            "Cast them with .to(dtype)."
        )


def float_dtypes(op: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOAT_TYPES:
            raise RuntimeError(
                f"{op}: only supports floating-point dtypes of 16 to 64 bits, but {name} is "
                f"{tensor.dtype}. Cast it with .float()."
            )


def point_sets(op: str, **tensors: Tensor) -> None:
    """Two batches of matrices with a point in each row."""
    dense_tensors(op, **tensors)
    least_ndim(op, 2, **tensors)
    first, second = (tensor.shape for tensor in tensors.values())
    if first[-1] != second[-1]:
        raise RuntimeError(
            f"{op}: {' and '.join(tensors)} must have the same number of columns, but their shapes "
            f"are {list(first)} and {list(second)}. Put one point in each row."
        )
    broadcast(op, first[:-2], second[:-2])
    float_dtypes(op, **tensors)


def real_number(op: str, name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.item()
    if isinstance(value, (Tensor, complex)) or not hasattr(value, "real"):
        raise TypeError(f"{op}: {name} must be a real number, but got {type(value).__name__}.")
    return float(value)


def ndim(op: str, expected: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() != expected:
            raise RuntimeError(
                f"{op}: {name} must be a {expected}-D tensor, but has shape {list(tensor.shape)}."
            )


def least_ndim(op: str, least: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() < least:
            raise RuntimeError(
                f"{op}: {name} must be at least {least}-D, but has shape {list(tensor.shape)}."
            )


def dimension(op: str, dim: int, tensor: Tensor) -> int:
    """`dim` as a non-negative number. A scalar counts as one dimension, as in torch."""
    count = max(tensor.dim(), 1)
    if not -count <= dim < count:
        raise IndexError(
            f"{op}: Dimension out of range (expected to be in range of [{-count}, {count - 1}], "
            f"but got {dim})."
        )
    return dim % count


def reduced_dimensions(op: str, dims: Sequence[int] | None, tensor: Tensor) -> list[int]:
    """`dims` as non-negative numbers. None, or no dims, means all of them, as in torch."""
    found = [dimension(op, dim, tensor) for dim in dims or range(tensor.dim())]
    if len(set(found)) < len(found):
        raise RuntimeError(f"{op}: a dim appears multiple times in the list of dims {dims}.")
    return found


def broadcast(op: str, first: Sequence[int], second: Sequence[int]) -> list[int]:
    """The shape to which two batch shapes broadcast."""
    count = max(len(first), len(second))
    padded = [[1] * (count - len(shape)) + list(shape) for shape in (first, second)]
    if any(m != n and m != 1 and n != 1 for m, n in zip(*padded, strict=True)):
        raise RuntimeError(
            f"{op}: batch shapes {list(first)} and {list(second)} do not broadcast. Each pair of "
            "sizes must be equal, or one of them 1."
        )
    return [n if m == 1 else m for m, n in zip(*padded, strict=True)]


def expands_to(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(m != n and m != 1 for m, n in pairs):
        raise RuntimeError(
            f"{op}: {name} has shape {list(tensor.shape)}, which does not broadcast to "
            f"{list(shape)}."
        )
