"""Results for the replacements that have no public op behind them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from torch_tiled.ops import destination
from torch_tiled.tiling import allocate


def laid_out_as(op: str, model: Tensor, device: torch.device) -> Tensor:
    """An uninitialized result with the shape, strides and dtype of a dense meta tensor."""
    return allocate(op, model.shape, model.dtype, device).as_strided(model.shape, model.stride())


def in_format_of(op: str, tensor: Tensor, shape: Sequence[int], *others: Tensor) -> Tensor:
    """An uninitialized result that has its channels last if `tensor` or one of `others` has."""
    forms = {suggest_memory_format(each) for each in (tensor, *others)} - {torch.contiguous_format}
    form = forms.pop() if forms else torch.contiguous_format
    model = torch.empty(shape, dtype=tensor.dtype, device="meta", memory_format=form)
    return laid_out_as(op, model, tensor.device)


def out_or_new(
    op: str, out: Tensor | None, shape: Sequence[int], dtype: torch.dtype, inputs: Sequence[Tensor]
) -> Tensor:
    """`out`, checked and resized, or else an uninitialized result."""
    if out is None:
        return allocate(op, shape, dtype, inputs[0].device)
    destination.prepare(op, out, shape, dtype, inputs)
    destination.check_memory(op, out, inputs)
    return out
