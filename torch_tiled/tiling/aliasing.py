"""Whether tiles can be written to a tensor: it must be writable, and share no element."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_tiled.tiling import layout
from torch_tiled.tiling.context import state


def check_memory(op: str, out: Tensor, arguments: Sequence[Any]) -> None:
    """Checks what only real tensors show."""
    if out.numel() == 0 or state.dry_run_device is not None:
        return
    if overlaps_itself(out):
        raise RuntimeError(
            f"{op}: more than one element of out refers to a single memory location (its strides "
            f"are {out.stride()}). Pass a tensor that is not expanded or unfolded."
        )
    refuse_overlaps(op, out, arguments)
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


def refuse_overlaps(op: str, out: Tensor, arguments: Sequence[Any]) -> None:
    if any(isinstance(each, Tensor) and overlap(out, each) for each in arguments):
        raise RuntimeError(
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
