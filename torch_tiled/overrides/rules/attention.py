"""scaled_dot_product_attention. It is replaced whole, so that autograd keeps no scores."""

import math
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.fused.conditions import stock_fuses
from torch_tiled.common.tensors import tensors_in
from torch_tiled.ops import attention
from torch_tiled.overrides.transforms import vmap_levels
from torch_tiled.table.faults import LAYERS_IN_BUDGET
from torch_tiled.tiling import Limits
from torch_tiled.tiling.call import Call

# Unfused, stock holds the scores in at least float32: themselves, their softmax and its gradient.
_COPIES_OF_SCORES = 3
_COPIES_OF_INPUTS = 2  # Stock scales the queries and the keys, each into a new tensor.
_NAMES = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


def attend(call: Call) -> Tensor:
    return attention.attend(*call.inputs)


def builds_too_many_scores(arguments: Mapping[str, Any], limits: Limits) -> bool:
    query, key, value, mask, *_ = inputs = [arguments[name] for name in _NAMES]
    shapes = [reversed(each.shape[:-2]) for each in inputs[:4] if each is not None]
    count = math.prod(map(max, zip_longest(*shapes, fillvalue=1)))  # Heads may be grouped.
    (queries, width), (keys, value_width) = query.shape[-2:], value.shape[-2:]
    scores, itemsize = count * queries * keys, max(query.itemsize, 4)
    # Keys and values are widened, and repeated for the heads that share them.
    copies = count * max(queries, keys) * max(width, value_width)
    is_saved = torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(inputs))
    if (
        limits.holds(max(scores, copies), itemsize)
        and not (is_saved and LAYERS_IN_BUDGET * scores * itemsize > limits.budget)
        and (_COPIES_OF_SCORES * scores + _COPIES_OF_INPUTS * copies) * itemsize <= limits.budget
        and width <= limits.longest_inner(queries, width, keys, key.dtype)
        and keys <= limits.longest_inner(queries, keys, value_width, key.dtype)
    ):
        return False
    # Even for a fused kernel, a boolean mask is first turned into numbers.
    converted = mask.numel() if mask is not None and mask.dtype == torch.bool else 0
    return not (
        limits.holds(converted, query.itemsize)
        and converted * query.itemsize <= limits.budget
        and not vmap_levels()  # Torch would choose its kernel by the shape of one sample.
        and stock_fuses(*inputs, scale=arguments["scale"], enable_gqa=arguments["enable_gqa"])
    )
