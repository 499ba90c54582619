"""Matrix products. A large one is a node, and a small one is summed over its large operand."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.dtypes import accumulation_dtype, factor_dtype
from torch_tiled.deferring.graph import (
    boxes,
    folds,
    foresight,
    fusion,
    pairs,
    passes,
    patterns,
    views,
)
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.node import Need, Node, constant
from torch_tiled.deferring.graph.pointwise import applied, opened
from torch_tiled.deferring.graph.schedule import Schedule
from torch_tiled.deferring.rules.trials import trial
from torch_tiled.deferring.tensor import is_large, node_of, read, result
from torch_tiled.deferring.thresholds import thread
from torch_tiled.ops import checks
from torch_tiled.ops.attention import attention
from torch_tiled.tiling import allocate, inside_op
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.context import flagged

ROWS, COLUMNS = -2, -1


class _Contraction(NamedTuple):
    """The sum along one dimension of a large matrix, with a (*batch, that length, width) factor."""

    dim: int
    factor: Node


def multiply(call: Call) -> Any:
    *added, a, b = call.inputs_that_are_tensors.values()
    if call.get("out_dtype") or not a.shape[-1]:
        return NotImplemented
    trial(call)
    checks.same_device(call.label, first=a, second=b)
    if a.shape[-1] != b.shape[max(b.dim() - 2, 0)] or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(
            f"{call.label}: shapes {[*a.shape]} and {[*b.shape]} cannot be multiplied."
        )
    a = a.conj_physical() if call.name == "vdot" else a
    found = matmul(a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None])
    found = found if b.dim() > 1 else found.squeeze(-1)
    found = found if a.dim() > 1 else found.squeeze(0)
    found = found.sum(0) if call.name == "addbmm" else found
    alpha, beta = call.get("alpha", 1), call.get("beta", 0)
    if added:
        checks.expands_to(call.label, "the added tensor", added[0], found.shape)
    if alpha != 1:
        found = found * alpha if alpha else torch.zeros_like(found)
    return (found + (added[0] if beta == 1 else added[0] * beta)).contiguous() if beta else found


def linear(call: Call) -> Any:
    """Only MPS has kernels for it and its gradient."""
    x, weight = call.inputs[0], call["weight"]
    if weight.dim() != 2:
        return NotImplemented
    if call.name == "linear":
        checks.same_dtype(call.label, input=x, weight=weight)
        if x.shape[-1] != weight.shape[1] or x.dim() < 2:
            return NotImplemented
        found = matmul(x, weight.T)
        return found if call["bias"] is None else found + call["bias"]
    grad, wanted = call["grad_output"], call["output_mask"]
    rows = grad.reshape(-1, len(weight))
    return (
        matmul(rows, weight).reshape(x.shape) if wanted[0] else None,
        matmul(rows.T, x.reshape(-1, x.shape[-1])) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
    )


def matmul(a: Tensor, b: Tensor) -> Tensor:
    batch = checks.broadcast("matmul", a.shape[:-2], b.shape[:-2])
    shape = [*batch, a.shape[-2], b.shape[-1]]
    if math.prod(shape) * a.itemsize > thread.terms.threshold or thread.start_above is not None:
        if a.shape[-1] == 1 and not (a.requires_grad and b.requires_grad):
            return result(applied("mul.Tensor", node_of(a), other=node_of(b)))  # It can be fused.
        node = pairs.Product(node_of(a), node_of(b.mT), batch)
        node.has_gradients = a.requires_grad and b.requires_grad
        node.keep_what_it_would_redo()
        return result(node)
    if not (is_large(a) or is_large(b)):
        return read(a) @ read(b)
    if not is_large(b) and (found := _attend(node_of(a), read(b))) is not None:
        return found.reshape(shape).contiguous()
    if is_large(a) and (not is_large(b) or a.numel() >= b.numel()):
        return _contract(node_of(a), _Contraction(COLUMNS, node_of(b)), batch).to(a.dtype)
    found = _contract(node_of(b), _Contraction(ROWS, node_of(a.mT)), batch)
    is_copied = not found.mT.is_contiguous()
    return found.mT.to(a.dtype, memory_format=torch.contiguous_format, copy=is_copied)


def _attend(weights: Node, value: Tensor) -> Tensor | None:
    found = patterns.attention(weights) if value.shape[:-2] == weights.shape[:-2] else None
    if found is None or not patterns.are_finite(value):
        return None
    query, key, bias, scale = found
    if {query.dtype, (query if bias is None else bias).dtype} != {value.dtype}:
        return None
    with inside_op(), flagged("taken_over", None):  # So that it counts as attention.
        return attention(query, key, value.reshape(*key.shape[:-1], -1), bias, scale=scale)


def _contract(matrix: Node, wanted: _Contraction, batch: Sequence[int]) -> Tensor:
    matrix, is_transposed = views.untransposed(views.expanded(matrix, [*batch, *matrix.shape[-2:]]))
    wanted = wanted._replace(dim=ROWS + COLUMNS - wanted.dim) if is_transposed else wanted
    factor, step = wanted.factor.values, internals.running_autograd_node()
    held = None if factor is None else foresight.take(matrix, ("mm", wanted.dim), [factor])
    if held is not None:
        return held
    others = _other_gradient(matrix, wanted) if step else []
    rows, columns = matrix.shape[-2:]
    has_bias = [columns] in internals.gradient_shapes(step, "Addmm", "Linear")
    ones = [_Contraction(ROWS, constant([rows, 1], 1, matrix.dtype, matrix.device))] * has_bias
    total, *totals = _sum_blocks(matrix, [wanted, *others, *ones])
    if others and (other := others[0].factor.values) is not None:
        foresight.put(matrix, ("mm", others[0].dim), [other], totals[0])
    if has_bias:
        foresight.put(matrix, ("sum", len(batch)), [], totals[-1].mT)
    return total


def _other_gradient(matrix: Node, wanted: _Contraction) -> list[_Contraction]:
    """The contraction with the other factor of a product that the matrix is computed from."""
    for node in Schedule([(matrix, ((0, 1),) * len(matrix.shape))]).volumes():
        if isinstance(node, pairs.Product) and node.has_gradients:
            for left, right in (node.left, node.right), (node.right, node.left):
                same, other = (right, left) if wanted.dim == COLUMNS else (left, right)
                is_alike = (left.shape[-2], right.shape[-2]) == matrix.shape[-2:]
                size = math.prod(matrix.shape[:-2]) * same.nbytes // math.prod(same.shape[:-2])
                is_alike &= other.shape[:-2] == same.shape[:-2] and other.values is not None
                is_fit = is_alike and size <= thread.terms.threshold
                if is_fit and foresight.are_equal(same.values, wanted.factor.values):
                    return [_Contraction(ROWS + COLUMNS - wanted.dim, other)]
    return []


def _sum_blocks(matrix: Node, contractions: Sequence[_Contraction]) -> list[Tensor]:
    dtype, totals = accumulation_dtype(matrix.dtype), []
    widths = [each.factor.shape[-1] for each in contractions]
    if widths == [1] and dtype == matrix.dtype and opened(matrix)[0] and fusion.may_compile(matrix):
        ((dim, factor),) = contractions  # A kernel can sum it without ever writing a block.
        factor = views.transposed(factor) if dim == COLUMNS else factor
        (total,) = folds.sums(
            [(applied("mul.Tensor", matrix, other=factor), [len(matrix.shape) + dim])]
        )
        return [total.view(*matrix.shape[:-2], -1, 1)]
    for (dim, _), width in zip(contractions, widths, strict=True):
        shape = [*matrix.shape[:-2], matrix.shape[ROWS + COLUMNS - dim], width]
        totals.append(allocate(passes.label(), shape, dtype, matrix.device).zero_())

    def needs(box: Box) -> list[Need]:
        parts = [(*box[:-2], box[dim], (0, factor.shape[-1])) for dim, factor in contractions]
        both = zip(contractions, parts, strict=True)
        return [(matrix, box), *((f, boxes.broadcast_from(part, f.shape)) for (_, f), part in both)]

    def effort(box: Box) -> float:
        *batch, rows, columns = boxes.lengths(box)
        each = [passes.product_cost(n) * rows * columns + 2 * n * (rows + columns) for n in widths]
        return math.prod(batch) * sum(each)

    dtype = factor_dtype(matrix.device, matrix.dtype)
    copies = int(dtype != matrix.dtype)
    for box, blocks in passes.Pass(matrix.everything, needs, True, (), copies, effort):
        block = blocks[0].to(dtype)
        for (dim, _), rows, total in zip(contractions, blocks[1:], totals, strict=True):
            part = total[boxes.slices((*box[:-2], box[ROWS + COLUMNS - dim]))]
            upright = block if dim == COLUMNS else block.mT
            pairs.multiply(upright, rows.to(dtype), part, accumulates=True)
        del block, upright
    return totals
