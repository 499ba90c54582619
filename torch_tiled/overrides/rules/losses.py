"""Losses, which are pointwise or pick one class, and then perhaps reduce."""

from functools import partial

import torch
from torch import Tensor

from torch_tiled.backends.shared.reducers import Reducer, State
from torch_tiled.overrides.rules import indexing
from torch_tiled.overrides.rules.shared import apply, fold, wide
from torch_tiled.tiling import Tile
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.nest import Nest, loops, new, start_of

_NONE, _MEAN = 0, 1  # Torch's codes for `reduction`. The third is for a sum.


def _unreduced(call: Call, *tiles: Tensor) -> Tensor:
    changes = dict(zip(call.inputs_that_are_tensors, torch.broadcast_tensors(*tiles), strict=True))
    return call.functional(**changes, reduction=_NONE)


def pointwise(call: Call) -> Tensor:
    tensors = torch.broadcast_tensors(*call.inputs_that_are_tensors.values())
    dtype = torch.result_type(*tensors[:2])
    if call["reduction"] == _NONE:
        return apply(partial(_unreduced, call), tensors, call.new(tensors[0].shape, dtype))
    result, count = new([], tensors[0], dtype), tensors[0].numel()
    reducer = Reducer(
        lambda _, *tiles: (_unreduced(call, *tiles).sum(),),
        finish=lambda total: (total / count if call["reduction"] == _MEAN else total,),
        copies=2,
    )
    fold(reducer, tensors, range(tensors[0].dim()), [result])
    return result


def pointwise_gradient(call: Call) -> Tensor:
    tensors = [*call.inputs_that_are_tensors.values()]
    whole = torch.broadcast_tensors(*tensors)[1]

    def compute(grad: Tensor, *others: Tensor) -> Tensor:
        grad = grad / whole.numel() if call["reduction"] == _MEAN else grad
        return _unreduced(call, grad, *others)

    return apply(compute, tensors, new(whole.shape, whole))


def _with_classes(call: Call, *tensors: Tensor) -> list[Tensor]:
    """The scores as a batch, then the target and `tensors` with length 1 along the classes."""
    scores, target, weight = call["self"], call["target"], call["weight"]
    classes = scores.shape[min(scores.dim() - 1, 1)]
    if weight is not None and weight.shape != (classes,):
        raise RuntimeError(
            f"{call.label}: weight must have shape [{classes}], but has {list(weight.shape)}."
        )
    if scores.dim() == 1:
        return [scores[None], *(each.view(1, 1) for each in (target, *tensors))]
    if target.shape != (len(scores), *scores.shape[2:]) or target.is_floating_point():
        raise RuntimeError(
            f"{call.label}: scores of shape {list(scores.shape)} need a target of integers with "
            f"one class for each sample, but got {target.dtype} of shape {list(target.shape)}."
        )
    return [scores, *(each.unsqueeze(1) if each.dim() else each for each in (target, *tensors))]


def _weights(call: Call, target: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The target with class 0 wherever it is ignored, and the weights, which are 0 there."""
    is_counted = target != call["ignore_index"]
    classes, weights = target * is_counted, is_counted.to(dtype)
    return classes, weights if call["weight"] is None else weights * call["weight"][classes]


def nll(call: Call) -> tuple[Tensor, Tensor]:
    is_reduced = call["reduction"] != _NONE or call["self"].dim() == 1
    result = new([] if is_reduced else call["target"].shape, call["self"])
    total_weight = new([], call["self"]).zero_()
    scores, target, losses = _with_classes(call, result)
    indexing.check_range(call, target.long() if target.itemsize < 4 else target, scores, 1)
    nest = Nest(call.device, axes := loops(target.shape))
    source, dtype = nest.read(target, torch.int64), wide(scores)
    outputs = [nest.write(each) for each in (losses, total_weight)[: 1 + is_reduced]]
    nest.allocates(source, 8)

    def of_tile(tile: Tile) -> State:
        classes, weights = _weights(call, tile.read(source), dtype)
        picked = scores[indexing.coordinates(tile, axes, classes, 1)].to(dtype)
        is_ignored = tile.read(source) == call["ignore_index"]
        return (picked * -weights).masked_fill_(is_ignored, 0), weights

    def kernel(tile: Tile) -> None:
        if not is_reduced:
            tile.write(outputs[0]).copy_(of_tile(tile)[0])
            return
        sums = [[each.sum() for each in of_tile(step)] for step in tile.steps()]
        loss, weight = (sum(each[1:], each[0]) for each in zip(*sums, strict=True))
        tile.write(outputs[0]).copy_(loss / weight if call["reduction"] == _MEAN else loss)
        tile.write(outputs[1]).copy_(weight)

    nest.run(kernel, walked=axes if is_reduced else (), passes=20)
    return result, total_weight


def nll_gradient(call: Call) -> Tensor:
    result = new(call["self"].shape, call["self"])
    scores, target, grad = _with_classes(call, call["grad_output"])
    dtype, divisor = wide(scores), None
    if call["reduction"] == _MEAN:  # Summed again, since float16 cannot hold over 65504.
        divisor = new([], scores, dtype)
        weigh = lambda _, target: (_weights(call, target, dtype)[1].sum(),)  # noqa: E731
        fold(Reducer(weigh, dtype=torch.int64, copies=3), [target], range(target.dim()), [divisor])
    nest = Nest(call.device, axes := loops(scores.shape))
    targets, grads = nest.read(target, torch.int64), nest.read(grad, dtype)
    output = nest.write(result.view(scores.shape))
    nest.allocates(targets, 8)

    def kernel(tile: Tile) -> None:
        out, target = tile.write(output).zero_(), tile.read(targets)
        classes, weights = _weights(call, target, dtype)
        values = -tile.read(grads) * (weights if divisor is None else weights / divisor)
        local = classes - start_of(tile, axes[1])
        is_elsewhere = (local < 0) | (local >= out.shape[1]) | (target == call["ignore_index"])
        values = values.masked_fill(is_elsewhere, 0).to(out.dtype)
        out.scatter_(1, local.masked_fill_(is_elsewhere, 0), values)

    if result.numel():
        nest.run(kernel)
    return result
