"""The negative log-likelihood, which picks one element for each sample."""

from typing import Any

import torch
from torch import Tensor

from torch_tiled.deferring.graph.node import constant
from torch_tiled.deferring.tensor import is_large, node_of, result
from torch_tiled.tiling import layout
from torch_tiled.tiling.call import Call

_NONE, _MEAN = 0, 1  # Torch's codes for `reduction`.


def _labels(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """For each sample: its class as `gather` takes it, its weight, and whether it counts."""
    x, target = call["self"], call["target"]
    if target.shape != x.shape[:1] + x.shape[2:] or target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(
            f"{call.label}: {target.dtype} targets of shape {[*target.shape]} do not fit "
            f"scores of shape {[*x.shape]}."
        )
    if call["weight"] is not None and call["weight"].shape != x.shape[1:2]:
        raise RuntimeError(f"{call.label}: the weight must have one entry for each class.")
    is_kept = target.long() != call["ignore_index"]
    labels = target.long() * is_kept
    for end in map(int, labels.aminmax()):
        if not 0 <= end < x.shape[1]:
            raise IndexError(f"Target {end} is out of bounds.")
    weights = is_kept.to(x.dtype) if call["weight"] is None else call["weight"][labels] * is_kept
    return labels.unsqueeze(1), weights, is_kept


def nll(call: Call) -> Any:
    if call["self"].dim() < 2:
        return NotImplemented
    x, (labels, weights, is_kept), picked = call["self"], _labels(call), None
    if is_large(x) and not is_large(labels):  # A loss is a sum, so it may round in its own way.
        picked = node_of(x).elements([row.to(x.device) for row in layout.coordinates(labels, 1)])
    picked = x.gather(1, labels) if picked is None else picked.view(labels.shape)
    losses = (-picked.squeeze(1) * weights).where(is_kept, 0)
    if call["reduction"] == _NONE:
        return losses, x.new_zeros(())
    wide = torch.promote_types(x.dtype, torch.float32)
    total, weight = losses.sum(dtype=wide), weights.sum(dtype=wide)
    return (total / weight if call["reduction"] == _MEAN else total).to(x.dtype), weight.to(x.dtype)


def nll_gradient(call: Call) -> Any:
    if call["self"].dim() < 2:
        return NotImplemented
    x, grad, (labels, weights, is_kept) = call["self"], call["grad_output"], _labels(call)
    grad = grad / call["total_weight"] if call["reduction"] == _MEAN else grad
    values = (-grad * weights).where(is_kept, 0)
    return result(constant(x.shape, 0, x.dtype, x.device)).scatter(1, labels, values.unsqueeze(1))
