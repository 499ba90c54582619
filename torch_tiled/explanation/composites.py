"""Which ops a device computes whole and which it makes of others, where meta tensors differ."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals, table
from torch_tiled.internals import OpOverload
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.context import flagged

aten = torch.ops.aten
IMPLICIT, EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
_COMPOSITE_KEYS = IMPLICIT, EXPLICIT, f"{EXPLICIT}NonFunctional"
_ATTENTION, _LINEAR = aten.scaled_dot_product_attention.default, aten.linear.default


def _composite_key(op: OpOverload) -> str | None:
    """An op that the CPU has no kernel of its own for is taken to have none on a GPU either."""
    if internals.has_kernel(op, "CPU"):
        return None
    return next((key for key in _COMPOSITE_KEYS if internals.has_kernel(op, key)), None)


@cache
def is_guarded(op: OpOverload, device: torch.device) -> bool:
    if op.namespace != "aten":
        return False
    overload = internals.name_of(op)
    row = table.row_of(overload)
    if row is table.UNKNOWN or device.type not in row.devices:
        return False
    return overload in table.NAMED_OVERLOADS or _composite_key(op) is None


@cache
def key_of_parts(op: OpOverload, device: torch.device) -> str | None:
    """The dispatch key of the kernel that makes the op of other ops, if `device` uses one."""
    if op.namespace != "aten":
        return None
    key = _composite_key(op)
    if key == IMPLICIT:
        return None if op in (_ATTENTION, _LINEAR) and is_guarded(op, device) else key
    return None if is_guarded(op, device) or internals.is_view(internals.name_of(op)) else key


def as_on(device: torch.device, call: Call) -> Any:
    """Runs a composite op that is not taken over, so that autograd records as on `device`."""
    if call.op is _LINEAR and is_guarded(_LINEAR, device):
        return _Linear.apply(*call.inputs)
    if call.op is _ATTENTION:
        return _FusedAttention.apply(call, *call.inputs[:4])
    return call.by_kernel(IMPLICIT)


class _Linear(torch.autograd.Function):
    """MPS has one kernel for linear, and one for its gradients."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        with internals.below_autograd():
            return _LINEAR(input, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, weight = ctx.saved_tensors
        grads = aten.linear_backward(input, grad, weight, wanted := ctx.needs_input_grad)
        return tuple(each if used else None for each, used in zip(grads, wanted, strict=True))


class _FusedAttention(torch.autograd.Function):
    """Lists no parts: a safe call has small scores, or a kernel that never builds them."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor | None) -> Tensor:
        ctx.save_for_backward(*tensors)
        with flagged("inside_op"):
            return call.by_kernel(IMPLICIT).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        return None, *(torch.empty_like(each) if wanted else None for each, wanted in pairs)
