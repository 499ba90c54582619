"""Finds the function that a name stands for."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torch_tiled
from torch_tiled import table

Function = Callable[..., Any]

_NAMESPACES = functional, torch.fft, torch, torch.linalg, torch.special, torch.ops.aten


def known_ops() -> dict[str, Function]:
    """The public functions that have a plan, by name."""
    modules = (torch_tiled, torch_tiled.quant)
    exports = {name: getattr(module, name) for module in modules for name in module.__all__}
    return {name: value for name, value in exports.items() if _is_op(value)}


def _is_op(value: Any) -> bool:
    """A function of the op layers whose first argument is a tensor."""
    layers = ("torch_tiled.ops.", "torch_tiled.quant.")
    if not inspect.isfunction(value) or not value.__module__.startswith(layers):
        return False
    parameters = list(inspect.signature(value).parameters.values())
    return bool(parameters) and parameters[0].annotation is Tensor


def our_op(op: str | Function) -> Function | None:
    """The op of ours that `op` is, or names, or is torch's form of."""
    home = getattr(op, "__module__", None) or "torch"  # The methods of Tensor have none.
    if home.partition(".")[0] not in ("torch", "torch_tiled"):
        return None  # A user's function may be called `attention` too.
    name = op if isinstance(op, str) else getattr(op, "__name__", "")
    return known_ops().get({"scaled_dot_product_attention": "attention"}.get(name, name))


def torchs_op(name: str) -> Function:
    """The function of torch for a patched op, an aten op, or one of `torch.nn.functional`."""
    if name == "convolution":
        return _convolution
    rows = [(op, row) for row in table.ROWS for op in row.ops.split()]
    patched = [table.base_name(op) for op, row in rows if name in table.names_of(op, row)]
    if patched or hasattr(functional, name) or hasattr(torch.ops.aten, name):
        for spelling, namespace in itertools.product([name, *patched], _NAMESPACES):
            if callable(found := getattr(namespace, spelling, None)):
                return found
    import difflib

    similar = difflib.get_close_matches(name, [*known_ops(), *table.all_names()], n=5)
    hint = f" Or did you mean {', '.join(similar)}?" if similar else ""
    raise ValueError(
        f"explain: {name!r} is not a tiled op; use one of {', '.join(known_ops())}, or the name of "
        f"one of torch's ops.{hint}"
    )


def _convolution(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """As `torch.convolution` with all nine arguments, and with fewer as `conv2d` and its kin."""
    is_complete = len(args) + len(kwargs) == 7
    name = "convolution" if is_complete else f"conv{min(max(weight.dim() - 2, 1), 3)}d"
    return getattr(torch, name)(input, weight, *args, **kwargs)
