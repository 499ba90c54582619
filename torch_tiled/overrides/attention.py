"""scaled_dot_product_attention. It is replaced whole, so that autograd keeps no scores."""

import math
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.fused.conditions import stock_fuses
from torch_tiled.ops.attention import attend
from torch_tiled.overrides.registry import override
from torch_tiled.overrides.transforms import vmap_levels
from torch_tiled.tiling import Limits, limits_for

# Unfused, stock holds the scores in at least float32: themselves, their softmax and its gradient.
_COPIES_OF_SCORES = 3
_COPIES_OF_INPUTS = 2  # It scales the queries and the keys, each into a new tensor.


def _is_safe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> bool:
    if query.is_nested or key.is_nested or value.is_nested:
        return True
    limits, itemsize = limits_for(query.device), max(query.itemsize, 4)
    shapes = query.shape, key.shape, value.shape
    batch = shapes[0][:-2]
    count = math.prod(batch) if batch == shapes[1][:-2] == shapes[2][:-2] else _count(shapes)
    if mask is not None and mask.dim() > len(shapes[0]):  # As under a vmap over masks alone.
        count = _count((*shapes, mask.shape))
    queries, keys, width, value_width = shapes[0][-2], shapes[1][-2], shapes[0][-1], shapes[2][-1]
    if limits.restricts_tensors and not (
        limits.admits(query)
        and limits.admits(key)
        and limits.admits(value)
        and (mask is None or limits.admits(mask))
        and limits.holds(count * queries * value_width, query.itemsize)
    ):
        return False
    scores = count * queries * keys
    # Keys and values are widened, and repeated for the heads that share them.
    copies = count * max(queries, keys) * max(width, value_width)
    if (
        limits.holds(max(scores, copies), itemsize)
        and (_COPIES_OF_SCORES * scores + _COPIES_OF_INPUTS * copies) * itemsize <= limits.budget
        and _products_are_safe(limits, queries, keys, width, value_width, query.dtype)
    ):
        return True
    # Even for a fused kernel, a boolean mask is first turned into numbers.
    converted = mask.numel() if mask is not None and mask.dtype == torch.bool else 0
    return (
        limits.holds(converted, query.itemsize)
        and converted * query.itemsize <= limits.budget
        and not vmap_levels()  # Torch would choose its kernel by the shape of one sample.
        and stock_fuses(query, key, value, mask, dropout_p, is_causal, **options)
    )


def _count(shapes: tuple[torch.Size, ...]) -> int:
    """How many matrices of scores there are, with broadcast or grouped heads."""
    sizes = zip_longest(*(reversed(shape[:-2]) for shape in shapes), fillvalue=1)
    return math.prod([max(each) for each in sizes])


def _products_are_safe(
    limits: Limits, queries: int, keys: int, width: int, value_width: int, dtype: torch.dtype
) -> bool:
    return max(keys, width) <= limits.safe_inner or (
        width <= limits.longest_inner(queries, width, keys, dtype)
        and keys <= limits.longest_inner(queries, keys, value_width, dtype)
    )


override("attention", "scaled_dot_product_attention", is_safe=_is_safe, differentiable=True)(attend)
