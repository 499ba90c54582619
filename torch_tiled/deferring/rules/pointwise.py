"""Pointwise ops, casts and copies."""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.deferring.graph import passes, views
from torch_tiled.deferring.graph.node import Leaf, Node, constant
from torch_tiled.deferring.graph.pointwise import Pointwise, applied
from torch_tiled.deferring.rules.trials import order_of, trial
from torch_tiled.deferring.tensor import is_large, node_of, read, result, result_like
from torch_tiled.ops import checks
from torch_tiled.tiling import allocate, layout
from torch_tiled.tiling.call import Call

_FAMILIES = {"mul": "mul", "div": "mul", "add": "add", "sub": "add"}
_LONGEST_STREAK = 8  # Of scalings or of shifts, before they are multiplied out.


def each(call: Call) -> Any:
    op, tensors = call.functional_form, call.inputs_that_are_tensors
    if torch.Tag.nondeterministic_seeded in op.tags or (op is call.op and call.signature.written):
        return NotImplemented
    if call.name in _FAMILIES and internals.name_of(op).endswith(".Scalar"):
        op = internals.find_op(f"{call.name}.Tensor")  # Only that one can reuse a buffer.
    like, *others = trial(call)
    if others and call.name != "log_sigmoid_forward":
        return NotImplemented
    checks.same_device(call.label, **{n: t for n, t in tensors.items() if t.dim() or not t.is_cpu})
    shape = reduce(
        lambda a, b: checks.broadcast(call.label, a, b), [[*t.shape] for t in tensors.values()]
    )
    arguments = {name: call[name] for name, _ in call.signature.inputs}
    arguments |= {name: node_of(tensor) for name, tensor in tensors.items()}
    is_exact = not any(each.is_floating_point() or each.is_complex() for each in tensors.values())
    if (
        is_exact
        and like.is_floating_point()
        and isinstance(arguments.get("self"), Node)
        and "condition" not in arguments
    ):
        arguments["self"] = cast(arguments["self"], like.dtype)  # The default dtype may change.
    node: Node = _shortened(Pointwise(op, arguments, shape, like.dtype, call.device))
    # The gradient of a square holds a first power, which would cost a step in each block.
    if type(call.get("exponent")) in (int, float) and call["exponent"] == 1:
        node = cast(arguments["self"], like.dtype)
    found = result_like(node, call.tensors, order_of(like))
    return (found, found.new_empty(0)) if others else found


def _step_of(node: Node) -> tuple[str, Node, Any] | None:
    """The family, the source and the small factor or term, if the node scales or shifts."""
    if not isinstance(node, Pointwise) or node.name not in _FAMILIES or node.values is not None:
        return None
    source, other = node.arguments["self"], node.arguments["other"]
    is_plain = node.arguments.get("alpha", 1) == 1 and not node.arguments.get("rounding_mode")
    if not is_plain or not isinstance(source, Node) or node.dtype.itemsize < 4:
        return None
    if (source.shape, source.dtype) != (node.shape, node.dtype) or not node.dtype.is_floating_point:
        return None
    if isinstance(other, Node) and not (isinstance(other, Leaf) and 4 * other.nbytes < node.nbytes):
        return None
    return _FAMILIES[node.name], source, other.values if isinstance(other, Leaf) else other


def _shortened(top: Pointwise) -> Node:
    """Many scalings of rows and columns as one of each, or every sum would redo all before it."""
    node: Any = top
    family, steps = _FAMILIES.get(top.name), list[tuple[str, Any]]()
    while len(steps) < _LONGEST_STREAK and (step := _step_of(node)) and step[0] == family:
        steps.append((node.name, step[2]))
        node = step[1]
    if len(steps) < _LONGEST_STREAK:
        return top
    totals: dict[Any, Tensor] = {}
    for name, other in reversed(steps):
        other = (
            torch.as_tensor(other, dtype=torch.float64, device="cpu")
            if not isinstance(other, Tensor)
            else other.cpu().double()
        )
        totals[other.shape] = getattr(torch, name)(
            totals.get(other.shape, other.new_tensor(float(family == "mul"))), other
        )
    # Within this range no product of them overflows where the single steps would not.
    most = math.sqrt(torch.finfo(top.dtype).max) if family == "mul" else 2**8
    least = 1 / most if family == "mul" else 0
    if len(totals) > _LONGEST_STREAK // 2 or not all(
        ((least <= t.abs()) & (t.abs() <= most)).all() for t in totals.values()
    ):
        return top
    for total in totals.values():
        node = applied(f"{family}.Tensor", node, other=Leaf(total.to(top.dtype).to(top.device)))
    return node


def cast(node: Node, dtype: torch.dtype) -> Node:
    return node if dtype == node.dtype else applied("_to_copy", node, dtype=dtype)


def copy(call: Call) -> Any:
    """Also `clone`, `to`, `fill_` and `zero_`."""
    x = call["self"]
    dtype, device = call.get("dtype") or x.dtype, torch.device(call.get("device") or x.device)
    source = x if call.name in ("clone", "_to_copy") else call.get("src", call.get("value", 0))
    if call.get("layout") not in (None, torch.strided):
        return NotImplemented
    like, *_ = trial(
        call, **{name: None for name in ("device", "pin_memory") if name in call.arguments}
    )
    if not isinstance(source, Tensor):
        return result(constant(x.shape, source, dtype, x.device), order_of(like))
    checks.expands_to(call.label, "the source", source, x.shape)
    if device.type == source.device.type and device.index in (None, source.device.index):
        return result_like(
            views.expanded(cast(node_of(source), dtype), x.shape), [source], order_of(like)
        )
    if not is_large(source):
        return NotImplemented if source is x else read(source).to(device, dtype).expand(x.shape)
    order = layout.storage_order(like)  # To another device, a block at a time.
    out = allocate(call.label, [x.shape[dim] for dim in order], dtype, device)
    passes.fill([out], [views.permuted(views.expanded(node_of(source), x.shape), order)])
    return out.permute(layout.inverse(order))
