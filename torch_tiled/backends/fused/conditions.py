"""Which attention calls torch's fused kernels take, on each device and version.

The CPU and CUDA can be asked. MPS cannot, so its rules here follow Attention.mm, checked against
the kernels in the macOS wheels of 2.10 to 2.16.
"""

import os
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from torch_tiled import internals
from torch_tiled.backends.dtypes import HALF_TYPES
from torch_tiled.backends.shared.attention import Attention
from torch_tiled.common import tape
from torch_tiled.table import Platform, faults
from torch_tiled.tiling import device_of

MOST_DECODED_QUERIES = 8  # On MPS, longer calls go to the flash kernel.
_FEWEST_CPU_KEYS = 16  # With less than a vector of them, the CPU's kernel turns NaN into 0.
_MOST_CPU_PADDING = 1.5  # Beyond this, the portable loop is faster.
_CUDA_ALIGNMENT = 8


@tape.step  # From 2.16 `sdpa_kernel` changes its answer.
def _mps_widths(queries: int, keys: int, dtype: torch.dtype, is_masked: bool) -> tuple[int, ...]:
    """The head widths at which MPS has a sound fused kernel for such a call."""
    version, switches = internals.TORCH_VERSION, torch.backends.cuda
    is_new = version >= (2, 16)  # It also has kernels that pad, but their widths are unknown.
    if is_new and not (switches.flash_sdp_enabled() and switches.mem_efficient_sdp_enabled()):
        return ()
    if dtype != torch.float32 and dtype not in HALF_TYPES:
        return ()
    if queries > MOST_DECODED_QUERIES:
        if version < (2, 13) or os.environ.get("PYTORCH_MPS_DISABLE_PREFILL_ATTENTION", "0") != "0":
            return ()
        return (32, 64, 72, 80, 96, 128, 256, *((160, 192) if is_new else ()))
    if queries > keys or (dtype in HALF_TYPES and faults.HALF_DECODING.affects(Platform(version))):
        return ()
    if version < (2, 13):
        return () if is_masked else (64, 96, 128)
    return (64, 96, 128, 256, *((32, 512) if is_new else ()))


@tape.step  # `sdpa_kernel` changes its answer.
def stock_fuses(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    **options: Any,
) -> bool:
    """Whether `F.scaled_dot_product_attention` would run this call without building its scores."""
    device = device_of(query)
    tensors = [query, key, value] if mask is None else [query, key, value, mask]
    if device.type == "cuda" and not torch.cuda.is_available():  # `explain`, for another machine.
        return query.dtype != torch.float64
    if device.type != "mps":
        if query.is_meta:
            query, key, value = (_with_one_row(each, device) for each in tensors[:3])
            mask = None if mask is None else _with_one_row(mask, device)
        choice = internals.attention_kernel_for(
            query, key, value, mask, dropout_p, is_causal, **options
        )
        return choice != SDPBackend.MATH.value
    if dropout_p or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
        return False  # From 2.16 a forward with gradients is fused, but its backward is not.
    if key.shape != value.shape or not 3 <= query.dim() == key.dim():
        return False
    if query.shape[:-3] != key.shape[:-3] or query.shape[-3] % key.shape[-3]:
        return False
    if query.dim() > 4 and (mask is not None or not all(t.is_contiguous() for t in tensors)):
        return False  # It views them as 4-D.
    if mask is not None and (mask.dtype not in (torch.bool, query.dtype) or is_causal):
        return False
    if mask is not None and (mask.shape[-1] != key.shape[-2] or mask.stride(-1) != 1):
        return False  # It would expand the mask to the size of the scores, and copy that.
    is_masked = mask is not None or is_causal
    return key.shape[-1] in _mps_widths(query.shape[-2], key.shape[-2], query.dtype, is_masked)


def _with_one_row(tensor: Tensor, device: torch.device) -> Tensor:
    """For `explain`: a tensor on the device that torch would choose the same kernel for."""
    strides = [0] * (tensor.dim() - 1) + [min(tensor.stride(-1), 2)]
    twin = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    return twin.requires_grad_(tensor.requires_grad)


def padded_width(call: Attention, dtype: torch.dtype) -> int | None:
    """The head width at which a fused kernel takes the call's tiles in `dtype`, if any does."""
    queries, keys = call.out.shape[-2], call.key.shape[-2]
    widths = call.key.shape[-1], call.value.shape[-1]
    if call.dropout_p or 0 in (call.out.numel(), keys, *widths):
        return None
    if call.scale <= 0 or (call.is_causal and call.mask is not None):
        return None  # The kernels scale their -inf along with the scores.
    width = max(widths)
    if call.device.type == "mps":
        known = _mps_widths(queries, keys, dtype, call.mask is not None or call.is_causal)
        return min((each for each in known if each >= width), default=None)
    if call.device.type == "cuda":
        width = -(-width // _CUDA_ALIGNMENT) * _CUDA_ALIGNMENT
        return width if _cuda_fuses(call, width, dtype) else None
    is_worth_it = 2 * width <= _MOST_CPU_PADDING * sum(widths) and keys >= _FEWEST_CPU_KEYS
    return width if call.device.type == "cpu" and is_worth_it else None


def _cuda_fuses(call: Attention, width: int, dtype: torch.dtype) -> bool:
    if not torch.cuda.is_available():  # `explain`, for another machine.
        return dtype != torch.float64
    # With a mask, since causal tiles need one too, and the kernels that take one take the most.
    head = torch.empty(1, 1, _CUDA_ALIGNMENT, width, dtype=dtype, device=call.device)
    mask = head.new_empty(1, 1, _CUDA_ALIGNMENT, _CUDA_ALIGNMENT)
    try:
        return stock_fuses(head, head, head, mask, 0.0, False)
    except RuntimeError:  # `sdpa_kernel` allows none that takes it.
        return False
