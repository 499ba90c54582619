"""Ops that move elements, and those that torch can write with other ops."""

from typing import Any

import torch

from torch_tiled import internals
from torch_tiled.deferring.graph import views, writes
from torch_tiled.deferring.graph.node import constant
from torch_tiled.deferring.rules.pointwise import cast
from torch_tiled.deferring.rules.trials import order_of, trial
from torch_tiled.deferring.tensor import is_large, lift, node_of, result
from torch_tiled.ops import checks
from torch_tiled.tiling.call import Call, signature_of


def cat(call: Call) -> Any:
    (like,), parts = trial(call), [each for each in call["tensors"] if each.shape != (0,)]
    dim = checks.dimension(call.label, call["dim"], like)
    checks.same_device(call.label, **{f"tensor {n}": each for n, each in enumerate(parts)})
    shape, placed, large = [*parts[0].shape], [], [*filter(is_large, parts)]
    shape[dim] = 0
    for each in parts:
        if any(a != b for d, (a, b) in enumerate(zip(each.shape, shape, strict=True)) if d != dim):
            raise RuntimeError(
                f"cat: the sizes of {[*each.shape]} and {[*parts[0].shape]} must match "
                f"except in dimension {dim}."
            )
        start = [shape[dim] * (d == dim) for d in range(len(shape))]
        placed += [writes.at(start, cast(node_of(each, large), like.dtype))] if each.numel() else []
        shape[dim] += each.shape[dim]
    blank = constant(shape, 0, like.dtype, call.device)
    return result(writes.Written(blank, placed), order_of(like))


def stack(call: Call) -> Any:
    parts = [each.unsqueeze(call["dim"]) for each in call["tensors"]]
    return cat(Call(torch.ops.aten.cat.default, {"tensors": parts, "dim": call["dim"]}, call.label))


def pad(call: Call) -> Any:
    x, pads, value = call.inputs
    (like,) = trial(call, pad=[0] * len(pads))
    pairs = [*zip(pads[::2], pads[1::2], strict=True), *[(0, 0)] * (x.dim() - len(pads) // 2)][::-1]
    shape = [before + n + after for n, (before, after) in zip(x.shape, pairs, strict=True)]
    for dim, (before, after) in enumerate(pairs):
        x = x.narrow(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
    node = constant(shape, value, x.dtype, x.device)
    placed = [writes.at([max(before, 0) for before, _ in pairs], node_of(x))] if x.numel() else []
    return result(writes.Written(node, placed), order_of(like))


def flip(call: Call) -> Any:
    x, (like,) = call["self"], trial(call)
    dims = [checks.dimension(call.label, dim, x) for dim in call["dims"]]
    return result(views.Flipped(node_of(x), dims), order_of(like))


def repeat(call: Call) -> Any:
    x, repeats = call.inputs
    trial(call, repeats=[min(each, 2) for each in repeats])
    lengths = [1] * (len(repeats) - x.dim()) + [*x.shape]
    pairs = [*zip(repeats, lengths, strict=True)]
    node = views.reshaped(node_of(x), [n for length in lengths for n in (1, length)])
    node = views.expanded(node, [n for pair in pairs for n in pair])
    return result(views.reshaped(node, [count * length for count, length in pairs]))


def triangle(call: Call) -> Any:
    trial(call)
    x = call["self"]
    rows, columns = (torch.arange(n, device=x.device) for n in x.shape[-2:])
    bound = lift(rows[:, None] + call["diagonal"]).expand(x.shape[-2:])
    is_kept = bound >= columns if call.name == "tril" else bound <= columns
    return x.where(is_kept, x.new_zeros(())).contiguous()


def through_view(call: Call) -> Any:
    """The gradient of a view, and the ops that write one into a copy."""
    name, _, kind = call.name.partition("_")
    first, second, *arguments = call.inputs
    if kind == "backward":
        whole, values = result(constant(second, 0, first.dtype, first.device)), first
    else:
        whole, values = first.clone(), second
    getattr(torch.ops.aten, name)(whole, *arguments).copy_(values)
    return whole


def decomposed(call: Call) -> Any:
    decomposition = internals.decomposition_of(call.functional_form)
    if decomposition is None:
        return NotImplemented
    if not any(map(is_large, call.tensors)):  # A rule's ops on plain tensors would defer nothing.
        lifted = {name: lift(each) for name, each in call.inputs_that_are_tensors.items()}
        call = Call(call.op, call.arguments | lifted, call.label)
    found = signature_of(call.functional_form).call(decomposition, call.arguments)
    # That of `view_copy` and its kin gives a view, where the op gives a copy.
    storages = {id(getattr(each, "_storage", each)) for each in call.tensors}
    return found.clone() if id(getattr(found, "_storage", found)) in storages else found
