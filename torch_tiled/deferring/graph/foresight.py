"""Backward asks for the gradients of an op's operands in turn. One pass can give them all.

So the first request also computes those that will follow, and they wait here for their own.
"""

import weakref
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from torch_tiled.deferring.graph import views
from torch_tiled.deferring.graph.node import Node

_waiting = weakref.WeakKeyDictionary[Node, dict[Hashable, tuple[Sequence[Tensor], Tensor]]]()


def _identity(node: Node) -> tuple[Node, Hashable]:
    """Each op makes its own nodes of a view, so this gives what lies under all of those."""
    maps: list[Hashable] = []
    while isinstance(node, views.Strided | views.Merged):
        maps.append(node.affine if isinstance(node, views.Strided) else node.dim)
        node = node.source
    return node, tuple(maps)


def put(gradient: Node, request: Hashable, operands: Sequence[Tensor], result: Tensor) -> None:
    """`request` names the sum, by the op that will ask for it and by its dimensions.

    `operands` are the small tensors that the result also depends on. They must not change.
    """
    source, view = _identity(gradient)
    _waiting.setdefault(source, {})[view, request] = operands, result


def take(gradient: Node, request: Hashable, operands: Sequence[Tensor] = ()) -> Tensor | None:
    source, view = _identity(gradient)
    held, result = _waiting.get(source, {}).pop((view, request), (operands, None))
    return result if all(map(are_equal, held, operands)) else None


def are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.dtype != second.dtype:
        return False
    return torch.equal(first, second)
