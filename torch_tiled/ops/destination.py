"""Checks an `out=` tensor before anything is written to it."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.ops import checks
from torch_tiled.tiling import aliasing, layout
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
    aliasing.refuse_overlaps(op, out, arguments)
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
