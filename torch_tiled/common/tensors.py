"""Finds or replaces the tensors among a call's arguments or results, in any tuples and lists."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return builder_of(value)([map_tensors(function, each) for each in value])
    return function(value) if isinstance(value, Tensor) else value


def builder_of(like: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
    """The function that makes a list, a tuple or a named tuple of this kind from its items."""
    return getattr(like, "_make", type(like))
