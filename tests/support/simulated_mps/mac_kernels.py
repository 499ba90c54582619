"""Kernels that only a macOS build of torch has. They run on the host aliases of their operands."""

import contextlib
import math

import torch

from .errors import MissingKernel
from .versions import torch_from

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


def native_dropout(input, p, train):
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    generator = None if input.is_mps else torch.ops.simulated_mps.host_generator()
    keep = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return input * keep * (0.0 if p == 1 else 1 / (1 - p)), keep


def max_pool2d_backward(grad_output, input, kernel, stride=(), padding=0, dilation=1, ceil=False):
    window = kernel, stride, padding, dilation, ceil
    indices = aten.max_pool2d_with_indices(input, *window)[1]
    return aten.max_pool2d_with_indices_backward(grad_output, input, *window, indices)


def to_sparse(*arguments, **options):
    raise MissingKernel("The simulated MPS device has no sparse tensors.")


# ---- Attention


def has_fused_attention(query, key, value, attn_mask, is_causal):
    """Whether Attention.mm picks a Metal kernel, and not the graph that builds the scores."""
    has_flash = torch_from(13)
    (queries, width), keys = query.shape[-2:], key.shape[-2]
    if query.dim() < 3 or width != value.shape[-1]:
        return False
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, query.dtype):
        return False
    if queries > 8:
        is_new = torch_from(16) and width in (160, 192)
        return is_new or (has_flash and width in (32, 64, 72, 80, 96, 128, 256))
    masks = (attn_mask is not None) + is_causal
    is_known = width in (64, 96, 128) or (has_flash and width == 256)
    is_known |= torch_from(16) and width in (32, 512)
    return is_known and queries <= keys and masks <= has_flash


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    inputs = query, key, value, additive_mask(attn_mask, query.dtype), dropout_p, is_causal
    if not has_fused_attention(query, key, value, attn_mask, is_causal):
        return aten._scaled_dot_product_attention_math(*inputs, **options)
    if (mask := inputs[3]) is not None:
        # CUDA's kernels work in base 2, where the lowest biases overflow. Metal's may do the same.
        mask = mask.masked_fill((mask.float() * math.log2(math.e)).isneginf(), -torch.inf)
    inputs = query, key, value, mask, dropout_p, is_causal
    result = aten.scaled_dot_product_attention(*inputs, **options).contiguous()
    return result, result


def additive_mask(mask, dtype):
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=dtype, device=mask.device))


# ---- Convolution


def convolution(input, weight, bias, padding, stride, dilation, groups):
    return aten.convolution(input, weight, bias, stride, padding, dilation, False, [0], groups)


def convolution_transpose(input, weight, padding, extra, stride, dilation, groups):
    return aten.convolution(input, weight, None, stride, padding, dilation, True, extra, groups)


def convolution_backward(input, grad, weight, padding, stride, dilation, groups, wanted):
    """Torch sums the gradient of the bias itself."""
    geometry = stride, padding, dilation, False, [0], groups
    return aten.convolution_backward(grad, input, weight, None, *geometry, [*wanted[:2], False])


def convolution_transpose_backward(
    input, grad, weight, padding, extra, stride, dilation, groups, wanted
):
    geometry = stride, padding, dilation, True, extra, groups
    return aten.convolution_backward(grad, input, weight, None, *geometry, [*wanted, False])[:2]


# ---- LSTM


def lstm(input, hx, params, has_biases, layers, dropout, train, bidirectional, batch_first):
    """The last three results are for the backward kernel. Here the first two only take up room,
    as a Mac's gates and cells do, and the third holds the dropout masks."""
    width = hx[0].shape[-1] * (1 + bidirectional)
    masks = input.new_ones(layers - 1, *input.shape[:2], width)
    if train and dropout > 0:
        masks = native_dropout(masks, dropout, True)[0]
    results = _lstm_layers(input, hx, params, masks, has_biases, bidirectional, batch_first)
    gates, cells = (input.new_empty(layers, *input.shape[:2], n * width) for n in (4, 1))
    return *results, gates, cells, masks


def lstm_backward(grad_y, grad_hy, grad_cy, gates, cells, input, masks, hx, params, *options):
    has_biases, *_, bidirectional, batch_first = options
    with _autograd():
        leaves = [tensor.detach().requires_grad_() for tensor in (input, *hx, *params)]
        results = _lstm_layers(
            leaves[0], leaves[1:3], leaves[3:], masks, has_biases, bidirectional, batch_first
        )
        given = zip(results, (grad_y, grad_hy, grad_cy), strict=True)
        cotangents = [torch.zeros_like(result) if grad is None else grad for result, grad in given]
        grads = torch.autograd.grad(results, leaves, cotangents)
    return grads[0], grads[1:3], grads[3:]


def _lstm_layers(input, hx, params, masks, has_biases, bidirectional, batch_first):
    layers, states = len(masks) + 1, []
    count = len(params) // layers
    for layer in range(layers):
        first = [state.chunk(layers)[layer] for state in hx]
        weights = params[layer * count : (layer + 1) * count]
        input = input * masks[layer - 1] if layer else input
        options = has_biases, 1, 0.0, True, bidirectional, batch_first
        input, *last = torch.lstm(input, first, weights, *options)
        states.append(last)
    return input, *map(torch.cat, zip(*states, strict=True))


@contextlib.contextmanager
def _autograd():
    """A kernel runs with autograd's keys switched off."""
    keys = torch.DispatchKey.AutogradFunctionality, torch.DispatchKey.ADInplaceOrView
    with contextlib.ExitStack() as restore:
        for key in keys:
            restore.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        restore.enter_context(torch.enable_grad())
        yield


# ---- 4-bit weights. The order of the packed codes is private to these two kernels.


def pack_int4(pairs, inner_tiles):
    rows, columns = pairs.shape[0], 2 * pairs.shape[1]
    shape = rows // 8, columns // (16 * inner_tiles), 32, inner_tiles // 2
    return pairs.contiguous().view(torch.int32).view(shape)


def multiply_int4(input, packed, group_size, scales_and_zeros):
    pairs = packed.flatten().view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], -1).view(8 * len(packed), -1, group_size)
    scales, zeros = scales_and_zeros.transpose(0, 1).float().split(1, -1)
    weight = ((codes.float() - 8) * scales + zeros).flatten(1)
    return (input.float() @ weight.T).to(input.dtype)


# ---- Kernels whose result is contiguous on a Mac, where on the CPU it follows the input

_CONTIGUOUS = """
    _fft_c2c _fft_c2r _fft_r2c constant_pad_nd flip huber_loss nonzero pixel_shuffle pixel_unshuffle
    reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d
"""
_SHARED_FROM = {"flip": 15, "huber_loss": 16}  # Then they run the code that the CPU does.


def _with_contiguous_result(name):
    def kernel(*arguments):
        result = getattr(aten, name).default(*arguments)
        is_shared = name in _SHARED_FROM and torch_from(_SHARED_FROM[name])
        return result if is_shared else result.contiguous()

    return kernel


HOST_KERNELS = {
    **{name: _with_contiguous_result(name) for name in _CONTIGUOUS.split()},
    "_convert_weight_to_int4pack": pack_int4,
    "_lstm_mps": lstm,
    "_mps_convolution": convolution,
    "_mps_convolution_transpose": convolution_transpose,
    "_scaled_dot_product_attention_math_for_mps": attention,
    "_to_sparse": to_sparse,
    "_to_sparse.sparse_dim": to_sparse,
    "_weight_int4pack_mm": multiply_int4,
    "linear_backward": linear_backward,
    "lstm_mps_backward": lstm_backward,
    "max_pool2d_backward": max_pool2d_backward,
    "mps_convolution_backward": convolution_backward,
    "mps_convolution_transpose_backward": convolution_transpose_backward,
    "native_dropout": native_dropout,
    "record_stream": lambda tensor, stream: None,
}
