"""Rehearses an op up to the point where its main job would run, and returns the plan."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tiled.tiling import Plan, inside_op, layout
from torch_tiled.tiling.context import flagged
from torch_tiled.tiling.devices import default_device
from torch_tiled.tiling.executor import Rehearsed


def explain(
    op: str | Callable[..., Any],
    *args: Any,
    device: str | torch.device | None = None,
    **kwargs: Any,
) -> Plan:
    """The plan that `op(*args, **kwargs)` would follow. Nothing is computed or allocated.

    Args:
        op: One of this package's ops, torch's op of that name, or the name.
        device: The device to plan for, which this machine need not have. By default it is the
            tensors' own; meta tensors stand for the GPU if there is one, or else the CPU.
    """
    function = _find(op)
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if device is not None or any(tensor.is_meta for tensor in tensors):
        args = tuple(map(_on_meta, args))
        kwargs = {name: _on_meta(value) for name, value in kwargs.items()}
    try:
        with flagged("rehearsal_device", torch.device(device or _home_of(tensors))), inside_op():
            function(*args, **kwargs)
    except Rehearsed as rehearsed:
        return rehearsed.plan
    raise ValueError(f"explain: {function.__name__} has no tiles to plan for these arguments.")


def known_ops() -> dict[str, Callable[..., Any]]:
    """The public functions that `explain` takes, by name."""
    import torch_tiled

    modules = (torch_tiled, torch_tiled.quant)
    exports = {name: getattr(module, name) for module in modules for name in module.__all__}
    return {name: value for name, value in exports.items() if _is_op(value)}


def _find(op: str | Callable[..., Any]) -> Callable[..., Any]:
    name = op if isinstance(op, str) else getattr(op, "__name__", repr(op))
    name = {"scaled_dot_product_attention": "attention"}.get(name, name)
    known = known_ops()
    if name not in known:
        raise ValueError(f"explain: {name!r} is not a tiled op; use one of {', '.join(known)}.")
    return known[name]


def _is_op(value: Any) -> bool:
    """A function of the op layers whose first argument is a tensor."""
    layers = ("torch_tiled.ops.", "torch_tiled.quant.")
    if not inspect.isfunction(value) or not value.__module__.startswith(layers):
        return False
    parameters = list(inspect.signature(value).parameters.values())
    return bool(parameters) and parameters[0].annotation is Tensor


def _home_of(tensors: list[Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors if not tensor.is_meta), default_device())


def _on_meta(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.is_meta:
        return value
    if hasattr(value, "__tensor_flatten__"):  # A subclass that wraps others has no storage.
        return value.to("meta")
    return layout.on_meta(value)
