"""Kernels and routing that only a macOS build of torch has."""

import torch

aten = torch.ops.aten


def linear_backward(input, grad_output, weight, output_mask):
    matrix = weight.reshape(-1, weight.shape[-1]) if weight.dim() == 1 else weight
    rows = input.shape[:-1].numel()
    grads = grad_output.reshape(rows, matrix.shape[0])
    grad_input = grad_weight = grad_bias = None
    if output_mask[0]:
        grad_input = (grads @ matrix).reshape(input.shape)
    if output_mask[1] or output_mask[2]:
        grad_weight = (grads.T @ input.reshape(rows, input.shape[-1])).reshape(weight.shape)
    if output_mask[2]:
        grad_bias = grads.sum(0)
    return grad_input, grad_weight, grad_bias


def has_fused_attention(query, key, value, attn_mask, is_causal):
    """Whether Attention.mm picks a Metal kernel, and not the graph that builds the scores."""
    has_flash = torch.__version__ >= "2.13"
    (queries, width), keys = query.shape[-2:], key.shape[-2]
    if query.dim() < 3 or width != value.shape[-1]:
        return False
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, query.dtype):
        return False
    if queries > 8:
        return has_flash and width in (32, 64, 72, 80, 96, 128, 256)
    masks = (attn_mask is not None) + is_causal
    is_known = width in (64, 96, 128) or (has_flash and width == 256)
    return is_known and queries <= keys and masks <= has_flash


def attention_kernel(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    inputs = query, key, value, _additive(attn_mask, query.dtype), dropout_p, is_causal
    if not has_fused_attention(query, key, value, attn_mask, is_causal):
        return aten._scaled_dot_product_attention_math(*inputs, **options)
    result = aten.scaled_dot_product_attention(*inputs, **options).contiguous()
    return result, result


def route_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """The choice that attention.cpp makes under USE_MPS."""
    inputs = (query, key, value)
    if len({tensor.dtype for tensor in inputs}) > 1 or min(t.dim() for t in inputs) < 2:
        # Malformed: let torch's checks word the error.
        return aten.scaled_dot_product_attention(*(t.to("meta") for t in inputs))
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    kernel = aten._scaled_dot_product_attention_math_for_mps
    is_unknown = any(name not in str(kernel.default._schema) for name in options)  # Older torch.
    if needs_grad or dropout_p > 0 or is_unknown:
        kernel = aten._scaled_dot_product_attention_math
    return kernel(*inputs, _additive(attn_mask, query.dtype), dropout_p, is_causal, **options)[0]


def native_dropout(input, p, train):
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    keep = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p)
    return input * keep * (0.0 if p == 1 else 1 / (1 - p)), keep


def _additive(mask, dtype):
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)


# Run on host aliases in place of a CPU kernel, so they reach neither mm nor bmm on the device.
HOST_KERNELS = {
    "linear_backward": linear_backward,
    "_scaled_dot_product_attention_math_for_mps": attention_kernel,
}
