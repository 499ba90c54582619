"""Checks an `out=` tensor before anything is written to it."""

import ctypes
import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.ops import checks
from torch_tiled.tiling import layout
from torch_tiled.tiling.context import state
from torch_tiled.tiling.results import require_room


def prepare(
    op: str, out: Tensor, shape: Sequence[int], dtype: torch.dtype, arguments: Sequence[Any]
) -> None:
    """Checks what a tracer can see, and resizes `out` as torch would."""
    checks.dense_tensors(op, out=out)
    if out.dtype != dtype:
        raise RuntimeError(f"{op}: out must have the result's dtype {dtype}, but has {out.dtype}.")
    tensors = [each for each in (out, *arguments) if isinstance(each, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise RuntimeError(
            f"{op}: out= does not support automatic differentiation, but an argument requires "
            "grad. Drop out=, or call it under torch.no_grad()."
        )
    if tuple(out.shape) == tuple(shape):
        return
    if not torch.compiler.is_compiling():
        _check_resize(op, out, shape, arguments)
    out.resize_(shape)


def _check_resize(op: str, out: Tensor, shape: Sequence[int], arguments: Sequence[Any]) -> None:
    if any(isinstance(each, Tensor) and overlap(out, each) for each in arguments):
        raise overlap_error(op)
    if math.prod(shape) > layout.storage_behind(out) and not out.is_meta:
        if not out.untyped_storage().resizable():
            raise RuntimeError(
                f"{op}: out has room for {layout.storage_behind(out):,} elements and cannot grow, "
                f"but the result has shape {list(shape)}. Map {math.prod(shape):,} elements."
            )
        require_room(op, shape, out.dtype, out.device)
    if out.numel() != 0:
        warnings.warn(
            f"{op}: An output with one or more elements was resized, from {list(out.shape)} to "
            f"{list(shape)}. Pass out= in the result's shape, or empty.",
            stacklevel=6,
        )


def check_memory(op: str, out: Tensor, arguments: Sequence[Any]) -> None:
    """Checks what only real tensors show."""
    if out.numel() == 0 or state.rehearsal_device is not None:
        return
    if overlaps_itself(out):
        raise RuntimeError(
            f"{op}: more than one element of out refers to a single memory location (its strides "
            f"are {out.stride()}). Pass a tensor that is not expanded or unfolded."
        )
    if any(isinstance(each, Tensor) and overlap(out, each) for each in arguments):
        raise overlap_error(op)
    if out.is_cpu and not out.untyped_storage().resizable() and not _is_writable(out):
        raise RuntimeError(
            f"{op}: out is mapped read-only, or its file is shorter than the mapping. Map it with "
            "torch.from_file(path, shared=True, size=...)."
        )


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether one dimension's steps fall within what the shorter steps cover."""
    covered = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += (length - 1) * stride
    return False


def overlap_error(op: str) -> RuntimeError:
    return RuntimeError(
        f"{op}: out overlaps an input in memory, so tiles would read what others wrote. "
        "Pass a separate tensor."
    )


def overlap(first: Tensor, second: Tensor) -> bool:
    if first.device != second.device or first.is_meta or 0 in (first.numel(), second.numel()):
        return False
    if layout.are_in_other_buffers(first, second):
        return False
    if first.data_ptr() > second.data_ptr():
        first, second = second, first
    gap = second.data_ptr() - first.data_ptr()
    if gap >= layout.span(first) * first.itemsize:
        return False
    # Interleaved views, such as two groups of columns, keep to their own parts of some period.
    for period in (step * first.itemsize for step in first.stride() if step):
        widths = _width_in(first, period), _width_in(second, period)
        if widths[0] <= gap % period <= period - widths[1]:
            return False
    return True


def _width_in(tensor: Tensor, period: int) -> int:
    """The bytes that the tensor spans once addresses are taken modulo `period`."""
    steps = [step * tensor.itemsize % period for step in tensor.stride()]
    return tensor.itemsize + sum((n - 1) * s for n, s in zip(tensor.shape, steps, strict=True))


def _is_writable(tensor: Tensor) -> bool:
    """Sends the first and last byte through a pipe and back.

    A system call reports a bad page as an error, where a plain write would kill the process.
    """
    reader, writer = os.pipe()
    try:
        for offset in (0, layout.span(tensor) * tensor.itemsize - 1):
            byte = (ctypes.c_char * 1).from_address(tensor.data_ptr() + offset)
            os.write(writer, byte)
            os.readv(reader, [byte])
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
    return True
