"""Scaled dot-product attention with torch's signature, in memory that is linear in the length."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.dtypes import FLOAT_TYPES
from torch_tiled.backends.fused import attention as fused
from torch_tiled.backends.routes import TunedRoutes
from torch_tiled.ops import checks
from torch_tiled.ops.attention_primitives import attend_in_tiles
from torch_tiled.ops.repeats import replayed
from torch_tiled.ops.sums import autocast
from torch_tiled.tiling import stream

_OP = "attention"
_HAND_OVER = TunedRoutes(cuda=fused.hand_over)  # Its fused kernels do all that a call can ask.


@replayed
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` at any length.

    The scores are never built whole, forward or backward. A wholly masked row gives zeros.
    """
    if is_causal and attn_mask is not None:
        raise RuntimeError(
            f"{_OP}: Explicit attn_mask should not be set when is_causal=True. Put the causal "
            "pattern into the mask."
        )
    return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *given: Any) -> Tensor:
    """As `attention`, but a causal call may have a mask too, as in some of torch's kernels."""
    dropout_p, is_causal, scale, enable_gqa = given
    masks = {} if mask is None else {"attn_mask": mask}
    checks.dense_tensors(_OP, query=query, key=key, value=value, **masks)
    checks.same_device(_OP, query=query, key=key, value=value, **masks)
    query, key, value = autocast(query), autocast(key), autocast(value)
    mask = None if mask is None else autocast(mask)
    _check_tensors(query, key, value, mask)
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(
            f"{_OP}: dropout probability has to be between 0 and 1, but got {dropout_p}."
        )
    group = 1
    if enable_gqa:
        key, value, group = _share_heads(query, key, value)
    shared = checks.broadcast(_OP, key.shape[:-2], value.shape[:-2])
    batch = checks.broadcast(_OP, query.shape[:-2], [*shared[:-1], 1] if group > 1 else shared)
    if mask is not None:
        checks.expands_to(_OP, "attn_mask", mask, [*batch, query.shape[-2], key.shape[-2]])

    ndim = max(len(batch) + 2, 4)
    mask = None if mask is None else _grouped(mask, ndim, group)
    tensors = _grouped(query, ndim, group), _grouped(key, ndim, 1), _grouped(value, ndim, 1), mask
    options = float(dropout_p), is_causal, None if scale is None else float(scale)
    is_eager = not torch.compiler.is_compiling() and not internals.is_in_transform()
    if is_eager and (job := _HAND_OVER.tuned(query.device, tensors, *options)):
        (result,) = stream(_OP, job)
    else:
        seeds = None
        if dropout_p:
            seeds = torch.randint(2**31 - 1, (*batch, 1, 1), dtype=torch.int32, device=query.device)
            seeds = _grouped(seeds, ndim, group)
        result = attend_in_tiles(_OP, *tensors, seeds, *options)[0]
    return result.view(*batch, query.shape[-2], value.shape[-1])


def _grouped(tensor: Tensor, ndim: int, group: int) -> Tensor:
    """A view with `ndim` dimensions, and then its heads split into (heads, group)."""
    *batch, heads, rows, columns = [*[1] * (ndim - tensor.dim()), *tensor.shape]
    group = 1 if heads == 1 else group
    return tensor.view(*batch, heads // group, group, rows, columns)


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    checks.same_dtype(_OP, query=query, key=key, value=value)
    checks.least_ndim(_OP, 2, query=query, key=key, value=value)
    if query.dtype not in FLOAT_TYPES:
        raise NotImplementedError(
            f"{_OP}: not implemented for {query.dtype}. Cast to a floating-point type."
        )
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError(
            f"{_OP}: query, key and value must be (..., L, E), (..., S, E) and (..., S, Ev), but "
            f"are {list(query.shape)}, {list(key.shape)} and {list(value.shape)}."
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(
            f"{_OP}: Expected attn_mask dtype to be bool or float or to match query dtype "
            f"{query.dtype}, but got {mask.dtype}. Cast it with .to(dtype)."
        )


def _share_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, int]:
    """Keys and values with one number of heads, and how many query heads share each."""
    counts = [each.shape[checks.dimension(_OP, -3, each)] for each in (query, key, value)]
    heads, key_heads, value_heads = counts
    if any(count != heads and (count == 0 or heads % count) for count in counts):
        raise RuntimeError(
            f"{_OP}: Number of heads in key and value must divide the number of heads in query, "
            f"but query, key and value have {heads}, {key_heads} and {value_heads}."
        )
    if heads == 0:
        return key[..., :0, :, :], value[..., :0, :, :], 1
    if key_heads == value_heads:
        return key, value, heads // key_heads
    shared = math.lcm(key_heads, value_heads)
    key = key.repeat_interleave(shared // key_heads, -3)
    return key, value.repeat_interleave(shared // value_heads, -3), heads // shared
