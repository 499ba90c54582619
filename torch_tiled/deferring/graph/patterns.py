"""Recognizes graphs that a tuned kernel can compute, however the program spells them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.shared.distances import AUTOMATIC, NO_PRODUCTS
from torch_tiled.deferring.graph import views
from torch_tiled.deferring.graph.node import Leaf, Node
from torch_tiled.deferring.graph.pairs import Distances, Product
from torch_tiled.deferring.graph.pointwise import SHORT_ROW, Pointwise, applied, opened
from torch_tiled.deferring.graph.slices import Softmax
from torch_tiled.tiling import layout

_LATTICE = 256  # A point whose coordinates are all multiples of its inverse lies on a lattice.
_COARSEST_SCORE = 2**-3  # The rounding that adding a row's largest bias may cause.


def are_finite(*tensors: Tensor) -> bool:
    return all(end.isfinite() for each in tensors for end in layout.unexpanded(each).aminmax())


def base_of_square(node: Node) -> Node | None:
    """The operand, if the node is its square."""
    name, given = opened(node)
    if name == "mul" and all(isinstance(each, Node) for each in given.values()):
        return given["self"] if len({*map(views.identity_of, given.values())}) == 1 else None
    return given["self"] if name == "pow" and given["exponent"] == 2 else None


def distances(node: Node, name: str, order: float | None, dim: int) -> Node | None:
    """A reduction of broadcast differences, without `dim`. Only a norm has an `order`."""
    op, given = opened(node)
    if order in (1, 2, math.inf):
        return _of_differences(node, order, dim)
    if op == "abs" and name in ("sum", "amax"):
        return _of_differences(given["self"], 1 if name == "sum" else math.inf, dim)
    base = base_of_square(node) if name == "sum" else None
    found = base and _of_differences(base, 2, dim, is_squared=True)
    return found and applied("pow.Tensor_Scalar", found, exponent=2)


def _of_differences(node: Node, p: float, dim: int, *, is_squared: bool = False) -> Node | None:
    name, given = opened(node)
    values = [views.values_of(each) for each in given.values() if isinstance(each, Node)]
    sides = [each for each in values if each is not None and each.shape == node.shape]
    if name != "sub" or given.get("alpha", 1) != 1 or len(sides) != 2:
        return None
    if {each.dtype for each in sides} not in ({torch.float32}, {torch.float64}):
        return None
    shape, dims = [*node.shape[:dim], *node.shape[dim + 1 :]], node.shape[dim]
    sides = [layout.unexpanded(each.movedim(dim, -1)) for each in sides]
    sides.sort(key=lambda each: each.shape[:-1], reverse=True)
    # The dimensions of the batch, where both sets vary, then those of the first and the second.
    kinds = [(a == n, b == n) for n, a, b in zip(shape, *(x.shape for x in sides), strict=False)]
    groups = [[d for d, kind in enumerate(kinds) if kind == k] for k in [(1, 1), (1, 0), (0, 1)]]
    order = [each for group in groups for each in group]
    if len(order) < len(shape) or not all(groups[1:]) or not are_finite(*sides):
        return None
    # Torch's squared distances on a lattice are exact, and the square of a root is not.
    if is_squared and any(((x * _LATTICE).frac().eq(0).all(-1) & x.any(-1)).any() for x in sides):
        return None
    batch = [shape[each] for each in groups[0]]
    points = [each.permute(*order, -1).expand(*[-1] * len(order), dims) for each in sides]
    left, right = (Leaf(each.reshape(*batch, -1, dims)) for each in points)
    found = Distances(left, right, batch, p, NO_PRODUCTS if dims <= SHORT_ROW else AUTOMATIC)
    return views.permuted(views.reshaped(found, [shape[d] for d in order]), layout.inverse(order))


class Attention(NamedTuple):
    query: Tensor
    key: Tensor
    bias: Tensor | None
    scale: float


def attention(weights: Node) -> Attention | None:
    """What the weights are the softmax of. Its tensors share one shape of their batch."""
    dtypes: set[torch.dtype] = set()  # Those that the scores and the weights pass through.
    node = _beneath_reshapes(weights, dtypes)
    if not isinstance(node, Softmax):
        return None
    node, scale, bias = _beneath_reshapes(node.operands[0], dtypes), 1.0, None
    while isinstance(node, Pointwise) and node.name in ("add", "mul", "div"):
        given: Any = opened(node)[1]
        other = given["other"]
        values = views.values_of(other) if isinstance(other, Node) else None
        if node.name == "add" and values is not None and given.get("alpha", 1) == 1:
            is_alike = (values.shape, values.dtype) == (node.shape, node.dtype)
            if bias is not None or scale != 1 or not is_alike:
                return None
            bias = values
        elif node.name != "add" and type(other) in (int, float) and "rounding_mode" not in given:
            scale *= other if node.name == "mul" else 1 / (other or math.nan)
        else:
            return None
        node = _beneath_reshapes(given["self"], dtypes)
    if not isinstance(node, Product) or node.left.values is None or node.right.values is None:
        return None
    sides = node.left.values, node.right.values
    is_narrowed = any(each.itemsize <= node.dtype.itemsize for each in dtypes - {node.dtype})
    if is_narrowed or not node.dtype.is_floating_point or not 0 < scale < math.inf:
        return None
    # A row that is masked throughout loses its scores to rounding, or is NaN. `attention` differs.
    peak = 0 if bias is None else layout.unexpanded(bias).amax(-1).abs().max()
    if not (peak <= _COARSEST_SCORE / torch.finfo(node.dtype).eps and are_finite(*sides)):
        return None
    batch = (weights if bias is None else bias).shape[:-2]
    query, key = (x.expand(*node.shape[:-2], -1, -1).reshape(*batch, -1, node.inner) for x in sides)
    return Attention(query, key, bias, scale)


def _beneath_reshapes(node: Node, dtypes: set[torch.dtype]) -> Node:
    """Skips views that only regroup the batch, and casts, whose dtypes it adds to `dtypes`."""
    while node.operands and (source := node.operands[0]).shape[-2:] == node.shape[-2:]:
        is_cast = isinstance(node, Pointwise) and node.name == "_to_copy"
        if not (views.is_reshape(node) or (is_cast and node.rounds and source.rounds)):
            break
        dtypes.add(node.dtype)
        node = source
    return node
