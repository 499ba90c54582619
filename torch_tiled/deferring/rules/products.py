"""Products and cdist: of plain tensors they start a recipe, and a product with one reduces it."""

import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import FLOAT_TYPES
from torch_tiled.backends.shared.distances import AUTOMATIC, COMPUTE_MODES
from torch_tiled.deferring import pairing, passes, reducers
from torch_tiled.deferring.recipe import Recipe, Step, broadcast_shape, leaf_of
from torch_tiled.deferring.reporting import note_deferred
from torch_tiled.deferring.rules import trials
from torch_tiled.deferring.rules.calls import Call, rule
from torch_tiled.ops.sums import autocast
from torch_tiled.tiling import layout

Labels = Sequence[Hashable]  # One for each dimension, as in einsum. Batches count from the end.
Operand = Tensor | Recipe


@rule("matmul __matmul__ mm bmm mv", is_source=True)
def matmul(call: Call, input: Operand, other: Operand) -> Any:
    ndims = len(input.shape), len(other.shape)
    rows, columns = ["i"][: ndims[0] - 1], ["j"][: ndims[1] - 1]
    first, second = [*_batch(input, 2), *rows, "k"], [*_batch(other, 2), "k", *columns]
    result = [*range(2 - max(ndims), 0), *rows, *columns]
    return _product(call, input, other, first, second, result)


@rule("addmm baddbmm", is_source=True)
def addmm(
    call: Call, input: Operand, mat1: Operand, mat2: Operand, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    if alpha == 0 or isinstance(alpha, Tensor) or isinstance(beta, Tensor):
        return NotImplemented
    product = matmul(call, mat1, mat2)
    if beta == 0:  # Even a NaN is then left out.
        return _plus(product, input, lambda x, y: x * alpha + y.nan_to_num() * 0)
    return _plus(product, input, lambda x, y: torch.add(y * beta, x, alpha=alpha))


@rule("linear", is_source=True)
def linear(call: Call, input: Operand, weight: Operand, bias: Operand | None = None) -> Any:
    batch, columns = _batch(input, 1), ["j"][: len(weight.shape) - 1]
    product = _product(call, input, weight, [*batch, "k"], [*columns, "k"], [*batch, *columns])
    return product if bias is None else _plus(product, bias, torch.add)


@rule("einsum", is_source=True)
def einsum(call: Call, equation: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or len(operands) != 2 or equation.count(",") != 1:
        return NotImplemented
    terms, arrow, result = equation.replace(" ", "").partition("->")
    first, second = map(_labels, terms.split(","), (len(each.shape) for each in operands))
    batch = sum(isinstance(label, int) for label in {*first, *second})
    if not arrow:
        letters = re.findall("[a-zA-Z]", terms)
        result = "..." + "".join(sorted(each for each in letters if letters.count(each) == 1))
    ndim = len(result.replace("...", "")) + batch
    return _product(call, operands[0], operands[1], first, second, _labels(result, ndim))


@rule("cdist", is_source=True)
def cdist(
    call: Call, x1: Operand, x2: Operand, p: float = 2.0, compute_mode: str = AUTOMATIC
) -> Any:
    if isinstance(x1, Recipe) or isinstance(x2, Recipe) or min(x1.dim(), x2.dim()) < 2:
        return NotImplemented
    x1, x2 = autocast(x1, torch.float32), autocast(x2, torch.float32)
    is_alike = (x1.dtype, x1.device, x1.shape[-1]) == (x2.dtype, x2.device, x2.shape[-1])
    if not (is_alike and x1.dtype in FLOAT_TYPES and p >= 0 and compute_mode in COMPUTE_MODES):
        return NotImplemented
    shape = (*broadcast_shape("cdist", [x1.shape[:-2], x2.shape[:-2]]), x1.shape[-2], x2.shape[-2])
    if not _is_worth_deferring(call, math.prod(shape), x1.dtype, x1, x2):
        return NotImplemented
    sides = x1.unsqueeze(-2), x2.unsqueeze(-3)
    return _start(call, pairing.Distances(p, compute_mode), sides, shape, range(len(shape)))


@rule("cosine_similarity", is_source=True)
def cosine_similarity(call: Call, x1: Operand, x2: Operand, dim: int = 1, eps: float = 1e-8) -> Any:
    """Of every pair, as in `cosine_similarity(x[:, None], y[None], dim=-1)`."""
    if isinstance(x1, Recipe) or isinstance(x2, Recipe):
        return NotImplemented
    shape = list(broadcast_shape(call.name, [x1.shape, x2.shape]))
    sides = [side[(None,) * (len(shape) - side.dim())].movedim(dim, -1) for side in (x1, x2)]
    is_worth = len(shape) > 2 and sides[0].shape[-1] == sides[1].shape[-1] == shape.pop(dim)
    is_worth = is_worth and _is_worth_deferring(call, math.prod(shape), x1.dtype, x1, x2)
    like = trials.result_of(call) if is_worth else None
    if like is None:
        return NotImplemented

    def unit(x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return x / (length + (eps - length.detach()).relu())  # Torch's floor has no gradient.

    sides = [unit(side.to(like.dtype)).to(like.dtype) for side in sides]
    return _start(call, pairing.product, sides, shape, layout.storage_order(like))


def _batch(x: Operand, others: int) -> range:
    return range(others - len(x.shape), 0)


def _labels(term: str, ndim: int) -> list[Hashable]:
    before, dots, after = term.partition("...")
    return [*before, *range(len(before + after) - ndim if dots else 0, 0), *after]


def _plus(product: Any, addend: Operand, add: Any) -> Any:
    if product is NotImplemented or (isinstance(addend, Recipe) and isinstance(product, Tensor)):
        return NotImplemented
    if broadcast_shape("add", [product.shape, addend.shape]) != tuple(product.shape):
        return NotImplemented
    addend = addend.to(product.dtype)
    return product.then(add, addend) if isinstance(product, Recipe) else add(product, addend)


def _is_worth_deferring(call: Call, count: int, dtype: torch.dtype, a: Any, b: Any) -> bool:
    is_over = call.budget is not None and count * dtype.itemsize > call.budget
    return is_over and count > a.numel() + b.numel() and min(a.numel(), b.numel()) > 0


def _product(call: Call, a: Any, b: Any, of_a: Labels, of_b: Labels, result: Labels) -> Any:
    lengths: dict[Hashable, int] = {}
    for x, labels in (a, of_a), (b, of_b):
        if len(set(labels)) != len(labels) or len(labels) != len(x.shape):
            return NotImplemented
        for label, length in zip(labels, x.shape, strict=True):
            if length != 1 and lengths.get(label, 1) not in (1, length):
                return NotImplemented
            lengths[label] = length if length != 1 else lengths.get(label, 1)
    shape = [lengths.get(label, 0) for label in result]
    if isinstance(a, Recipe) and isinstance(b, Recipe) and (of_a, a.shape) == (of_b, b.shape):
        dtype = getattr(trials.result_of(call), "dtype", a.dtype)
        a, of_b = a.to(dtype).then(torch.mul, b.to(dtype)), []
        b = torch.ones((), dtype=dtype, device=a.device)
    if isinstance(b, Recipe):
        a, b, of_a, of_b = b, a, of_b, of_a
    if isinstance(a, Recipe):
        is_narrow = 0 < math.prod(shape) < math.prod(a.shape) and isinstance(b, Tensor)
        is_wanted = is_narrow and set(of_b) <= {*of_a, *result}
        is_wanted &= a.shape == tuple(lengths[label] for label in of_a)
    else:
        is_wanted = _is_worth_deferring(
            call, math.prod(shape), autocast(a.new_empty(0)).dtype, a, b
        )
        is_wanted &= set(of_a) ^ set(of_b) <= set(result)
    like = trials.result_of(call) if is_wanted else None
    if like is None or like.dtype == torch.bool:
        return NotImplemented
    a, b = a.to(like.dtype), b.to(like.dtype)

    def arranged(x: Tensor, labels: Labels, frame: Labels, own: Labels) -> Tensor:
        """With a dimension for each label of the frame, and then one for all that are its own."""
        x = x.permute([labels.index(label) for label in (*frame, *own) if label in labels])
        x = x[tuple(slice(None) if label in labels else None for label in frame)]
        outer = x.shape[: len(frame)]
        return x.expand([*outer, *(lengths[label] for label in own)]).reshape(*outer, -1)

    if isinstance(a, Tensor):
        inner = [label for label in of_a if label not in result]
        sides = arranged(a, of_a, result, inner), arranged(b, of_b, result, inner)
        return _start(call, pairing.product, sides, shape, layout.storage_order(like))
    dims = [dim for dim, label in enumerate(of_a) if label not in result]
    own = [label for label in of_b if label not in of_a]
    if not dims:
        return NotImplemented
    operand = arranged(b, of_b, of_a, own)
    [found] = passes.reduce(call.name, a, reducers.Product(dims, operand.shape[-1]), operand)
    labels = [*(label for label in of_a if label in result), *own]
    found = found.reshape([lengths[label] for label in labels])
    found = found.permute([labels.index(label) for label in result])
    out = torch.empty_permuted(shape, layout.storage_order(like), dtype=like.dtype, device=a.device)
    return out.copy_(found)


def _start(
    call: Call, compute: Any, sides: Sequence[Tensor], shape: Sequence[int], order: Sequence[int]
) -> Recipe:
    assert call.budget is not None
    sides = [side[(None,) * (len(shape) + 1 - side.dim())] for side in sides]
    leaves = [leaf_of(side, has_vectors=True) for side in sides]
    step = Step(
        compute, leaves, any(leaf.requires_grad for leaf in leaves), sides[0].shape[-1] + 100
    )
    recipe = Recipe(step, tuple(shape), tuple(order), sides[0].dtype, sides[0].device, call.budget)
    note_deferred(call.name, recipe)
    return recipe
