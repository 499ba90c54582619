"""Softmax, its gradient, and attention."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared import reducers
from torch_tiled.deferring.graph.node import cell_volume
from torch_tiled.deferring.graph.slices import Rowwise, Softmax
from torch_tiled.deferring.rules import slices
from torch_tiled.deferring.rules.reductions import fold
from torch_tiled.deferring.rules.trials import trial
from torch_tiled.deferring.tensor import node_of, result
from torch_tiled.ops import checks
from torch_tiled.tiling.call import Call

_LEAST_WHOLE_ROWS = 64
_CELLS_OF_WHOLE_ROWS = 2


def _has_short_rows(x: Tensor, dim: int) -> bool:
    """Then torch's own kernel takes whole rows, and no pass is spent on their statistics."""
    most = _CELLS_OF_WHOLE_ROWS * cell_volume(x.dtype, x.device)
    return dim == x.dim() - 1 and x.stride(dim) == 1 and x.shape[dim] * _LEAST_WHOLE_ROWS <= most


def normalize(call: Call) -> Any:
    x = call["self"]
    (like,) = trial(call, **{"half_to_float": False} if "half_to_float" in call.arguments else {})
    dim, is_log = checks.dimension(call.label, call["dim"], x), "log" in call.name
    dtype = torch.float32 if call.get("half_to_float") else like.dtype
    # The log of a softmax is mostly picked from, which statistics allow without a pass.
    if _has_short_rows(x, dim) and not is_log:
        if call.name == "_safe_softmax":
            return slices.by_slices(call, [dim], [(x.shape, dtype)], rounds=False)
        into = partial(torch.ops.aten._softmax.out, dim=dim, half_to_float=False)
        return result(Softmax(into, node_of(x.to(dtype))))
    wide = accumulation_dtype(dtype)
    x = x.to(like.dtype)
    peaks, totals = fold(reducers.normalizer([dim]), node_of(x), [dim], [wide, wide])
    if call.name == "_safe_softmax":
        totals = totals.clamp_min(1)  # Only a row that is wholly masked has less.
    found = (x - peaks) - totals.log() if is_log else (x - peaks).exp() / totals
    return found.to(dtype).contiguous()


def gradient(call: Call) -> Any:
    grad, y, dim, dtype = call.inputs
    dim, wide = checks.dimension(call.label, dim, y), accumulation_dtype(y.dtype)
    if "log" not in call.name and _has_short_rows(y, dim):

        def into(grad: Tensor, y: Tensor, out: Tensor) -> Tensor:
            return torch.ops.aten._softmax_backward_data.out(grad, y, dim, y.dtype, grad_input=out)

        return result(Rowwise(into, node_of(grad), node_of(y))).to(dtype)
    if "log" in call.name:
        found = grad - y.to(wide).exp() * grad.sum(dim, True).to(wide)
    else:
        grad = grad.to(wide)
        found = y * (grad - (grad * y).sum(dim, True))
    return found.to(dtype).contiguous()


def attention(call: Call) -> Callable[[], Tensor] | None:
    """As torch writes it without a fused kernel, which could not take a deferred operand."""
    query, key, value, mask, *others = call.inputs
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return None  # Torch's own check refuses it.
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros((), dtype=query.dtype, device=query.device).masked_fill(~mask, -math.inf)
    options = {name: call[name] for name in ("scale", "enable_gqa")}
    math_form = torch.ops.aten._scaled_dot_product_attention_math
    return lambda: math_form(query, key, value, mask, *others[:2], **options)[0]
