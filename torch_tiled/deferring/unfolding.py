"""Runs the body of a function that torch writes with other ops, so that each can meet its rule."""

from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from torch_tiled import internals, table
from torch_tiled.deferring.rules import Call
from torch_tiled.internals import OpOverload

# They only lead to a product, and their bodies are hidden from a function mode.
_SOURCE_NAMES = "inner linalg_matmul multi_head_attention_forward tensordot"
LEADING_TO_PRODUCTS = {
    name + overload for name in _SOURCE_NAMES.split() for overload in ("", ".default")
}

outermost: ContextVar[str] = ContextVar("outermost", default="")  # The one that the user called.

_COMPOSITE = "CompositeImplicitAutograd"


def unfold(call: Call) -> Any:
    """NotImplemented if it has no such body."""
    token = outermost.set(outermost.get() or call.name)
    try:
        if body := internals.python_body_of(call.func):
            return body(*call.args, **call.kwargs)
        if internals.is_transforming() or not _may_be_composite(call):
            return NotImplemented
        parts = _Parts()
        with internals.without_function_modes(), internals.below_views(), parts:
            if isinstance(call.func, OpOverload):
                return internals.run_kernel(call.func, _COMPOSITE, *call.args, **call.kwargs)
            return call.run()
    finally:
        outermost.reset(token)


def _may_be_composite(call: Call) -> bool:
    """An op that writes, or that acts on autograd, needs the very tensor that it was given."""
    if call.name.endswith("_") or call.name == "retain_grad" or call.kwargs.get("out") is not None:
        return False
    if call.name in _guarded_whole():  # Its body would run behind the patch.
        return False
    if not isinstance(call.func, OpOverload):
        return call.func.__name__ in _composite_names()
    # Autocast would cast its arguments, and then stay out of its body.
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps"))
    is_cast = any(internals.has_kernel(call.func, f"Autocast{each.upper()}") for each in kinds)
    return internals.has_kernel(call.func, _COMPOSITE) and not is_cast


@cache
def _composite_names() -> set[str]:
    return {each.partition(".")[0] for each in internals.overloads_with_kernel(_COMPOSITE)}


@cache
def _guarded_whole() -> set[str]:
    return {op.partition(".")[0] for row in table.ROWS if row.is_composite for op in row.dotted_ops}


class _Parts(internals.DispatchWatcher):
    """Makes each call of a C++ body again from Python, where rules and autograd see it."""

    def __init__(self) -> None:
        super().__init__()
        self._as_at_the_call = internals.dispatch_state()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The first makes torch forget this call, or a subclass would later go back to its keys.
        with internals.as_above_the_mode(), self._as_at_the_call():
            return func(*args, **(kwargs or {}))
