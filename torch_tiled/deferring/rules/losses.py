"""Cross-entropy, the negative log-likelihood, and losses that reduce a pointwise function."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_tiled.deferring import passes, reducers
from torch_tiled.deferring.recipe import Recipe
from torch_tiled.deferring.rules import indexing, pointwise, reductions, trials
from torch_tiled.deferring.rules.calls import Call, rule


@rule("cross_entropy nll_loss")
def classification(
    call: Call,
    input: Recipe,
    target: Tensor | Recipe,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    like = trials.result_of(call)
    if like is None or not isinstance(input, Recipe) or len(input.shape) < 2:
        return NotImplemented
    op, x, classes = call.name, input.to(like.dtype), input.shape[1]
    if isinstance(weight, Recipe) or (weight is not None and weight.shape != (classes,)):
        return NotImplemented
    weights = x.positions(1).new_ones(classes, dtype=like.dtype) if weight is None else weight
    by_class = weights.reshape(x.positions(1).shape)

    def weighted_sum(compute: Any, *others: Tensor | Recipe) -> Tensor:
        terms = reductions.log_softmax(op, x, 1).then(compute, by_class, *others)
        return -reductions.total(op, terms, [1]).squeeze(1)

    divisor: Any
    if tuple(target.shape) == x.shape:
        uniform, rest = label_smoothing / classes, 1 - label_smoothing
        losses = weighted_sum(lambda logs, w, p: logs * (w * (p * rest + uniform)), target)
        divisor = losses.numel()
    elif isinstance(target, Tensor) and target.shape == (x.shape[0], *x.shape[2:]):
        is_ignored = target.long() == ignore_index
        labels = target.long().masked_fill(is_ignored, 0)
        indexing.check_range(op, labels, classes)
        logs = _log_likelihoods(op, x, labels.unsqueeze(1)).squeeze(1)
        shares = weights[labels].to(logs.dtype).masked_fill(is_ignored, 0)
        losses = -logs * shares
        if label_smoothing:
            losses = losses * (1 - label_smoothing) + weighted_sum(torch.mul) * (
                label_smoothing / classes
            )
        losses, divisor = (
            losses.masked_fill(is_ignored, 0),
            shares.sum(dtype=torch.promote_types(logs.dtype, torch.float32)),
        )
    else:
        return NotImplemented
    reduction = _reduction(reduction, size_average, reduce)
    if reduction != "none":
        losses = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return (losses / divisor if reduction == "mean" else losses).to(like.dtype)


def _log_likelihoods(op: str, x: Recipe, labels: Tensor) -> Tensor:
    if op == "nll_loss":
        return indexing.pick(op, x, 1, labels)
    peak, terms, picked = passes.reduce(op, x, reducers.CrossEntropy([1]), labels.unsqueeze(-1))
    return ((picked - peak) - terms.log()).squeeze(-1)


def _reduction(reduction: str, size_average: bool | None, reduce: bool | None) -> str:
    """The two older arguments override the newer."""
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


@rule(
    """binary_cross_entropy binary_cross_entropy_with_logits huber_loss kl_div l1_loss mse_loss
    smooth_l1_loss soft_margin_loss"""
)
def of_each_element(call: Call, input: Any, target: Any, /, **options: Any) -> Any:
    older = [options.pop(name, None) for name in ("size_average", "reduce")]
    reduction = _reduction(options.get("reduction", "mean"), *older)
    like = trials.result_of(call)
    if like is None or "reduction" not in options:
        return NotImplemented
    if options.get("weight") is not None and not call.name.startswith("binary"):
        return NotImplemented  # These divide by the sum of the weights.
    call = replace(call, kwargs=options | {"reduction": "none"})
    trial = trials.of_known_ops(call, lambda op: False)
    losses = pointwise.apply(call, trial) if trial else NotImplemented
    if losses is NotImplemented or reduction == "none":
        return losses
    divisors = {"sum": 1, "mean": math.prod(losses.shape), "batchmean": input.shape[0]}
    total = reductions.total(call.name, losses, range(len(losses.shape)))
    return (total.reshape(()) / divisors[reduction]).to(like.dtype)
