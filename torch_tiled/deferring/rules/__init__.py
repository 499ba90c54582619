"""What each torch function makes of a recipe: another one, or a plain tensor.

Few functions have a rule by name. The others are tried on tiny tensors, and the patch's table says
whether the aten ops that they come down to are pointwise or a reduction.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from torch_tiled.deferring.recipe import Recipe, is_plain
from torch_tiled.deferring.rules import indexing, losses, pointwise, products, reductions, trials
from torch_tiled.deferring.rules.calls import RULES, SOURCES, Call, Written

__all__ = ["SOURCES", "Call", "Written", "apply", "indexing", "losses", "products"]


def apply(call: Call, budget: int | None) -> Any:
    """NotImplemented if the call needs the whole result."""
    arguments = call.arguments()
    if call.kwargs.get("out") is not None:
        return NotImplemented
    if not all(is_plain(each) for each in arguments if isinstance(each, Tensor)):
        return NotImplemented
    kwargs = {name: value for name, value in call.kwargs.items() if name != "out"}
    call = replace(call, kwargs=kwargs, budget=budget)
    if call.func in RULES:
        return RULES[call.func](call)
    is_flat = len(call.operands()) == sum(isinstance(x, (Tensor, Recipe)) for x in arguments)
    trial = trials.of_known_ops(call, reductions.is_known) if is_flat else None
    if trial is None:
        return NotImplemented
    if all(trials.is_pointwise(op.func) for op in trial.ops):
        return pointwise.apply(call, trial)
    return reductions.apply(call, trial)
