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


def attention_kernel(query, key, value, attn_mask=None, *args, **kwargs):
    mask = _additive(attn_mask, query.dtype)
    return aten._scaled_dot_product_attention_math(query, key, value, mask, *args, **kwargs)


def route_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """The choice that attention.cpp makes under USE_MPS."""
    inputs = (query, key, value)
    if len({tensor.dtype for tensor in inputs}) > 1 or min(t.dim() for t in inputs) < 2:
        # Malformed: let torch's checks word the error.
        return aten.scaled_dot_product_attention(*(t.to("meta") for t in inputs))
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    kernel = aten._scaled_dot_product_attention_math_for_mps
    if needs_grad or dropout_p > 0:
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
