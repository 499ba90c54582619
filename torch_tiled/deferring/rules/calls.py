"""A call as rules see it, with a `Recipe` for each `Deferred`, and the register of rules."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_tiled.deferring.recipe import Recipe
from torch_tiled.internals import pytree

_NAMESPACES = (torch, Tensor, torch.nn.functional)

Rule = TypeVar("Rule", bound=Callable[..., Any])


@dataclass(frozen=True)
class Call:
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    budget: int | None = None  # Set if it may defer a product of its own.

    @cached_property
    def name(self) -> str:
        name = getattr(self.func, "__name__", "").partition(".")[0]
        if name in ("__get__", "__set__"):
            owner = self.func.__self__
            name = getattr(owner, "fget", owner).__name__
        return name.strip("_") if name.endswith("__") else name

    def arguments(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))

    def operands(self) -> dict[int | str, Any]:
        """The tensors and recipes that are arguments themselves, by their position or name."""
        given: list[tuple[int | str, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        return {key: value for key, value in given if isinstance(value, (Tensor, Recipe))}

    def replacing(self, kinds: Any, change: Callable[[Any], Any]) -> "Call":
        args, kwargs = pytree.tree_map_only(kinds, change, (self.args, self.kwargs))
        return Call(self.func, args, kwargs, self.budget)

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)


class Written(NamedTuple):
    """What an in-place op makes of its target."""

    target: Recipe
    recipe: Recipe


RULES: dict[Any, Callable[[Call], Any]] = {}
SOURCES: set[Any] = set()


def rule(names: str, is_source: bool = False) -> Callable[[Rule], Rule]:
    """For torch's functions and methods of these names. A rule takes the call and its arguments.

    It returns NotImplemented to decline, as it does for arguments that its signature lacks.
    """

    def register(function: Rule) -> Rule:
        signature = inspect.signature(function)

        def apply(call: Call) -> Any:
            try:
                signature.bind(call, *call.args, **call.kwargs)
            except TypeError:
                return NotImplemented
            return function(call, *call.args, **call.kwargs)

        found = [getattr(s, n) for s in _NAMESPACES for n in names.split() if hasattr(s, n)]
        # The aten ops of a method take the same arguments. Those of other functions may not.
        methods = [n for n in names.split() if hasattr(Tensor, n) and not n.startswith("_")]
        for packet in (getattr(torch.ops.aten, name) for name in methods):
            found += [getattr(packet, overload) for overload in packet.overloads()]
        RULES.update(dict.fromkeys(found, apply))
        SOURCES.update(found if is_source else ())
        return function

    return register
