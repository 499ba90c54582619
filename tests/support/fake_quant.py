"""Inputs for fake quantization, and torch's answers on the CPU."""

import contextlib

import torch

from tests.support.tiling import tiny

LEVELS = -8, 23


def grid_for(x, axis):
    """A scale and a zero point that clamp about a tenth of standard normal values."""
    channels = 1 if axis is None else x.shape[axis]
    return torch.rand(channels) / 20 + 0.1, torch.randint(4, 12, (channels,)).float()


def learnable(x, scale, zero_point, *levels, axis=None):
    if axis is None:
        return torch._fake_quantize_learnable_per_tensor_affine(x, scale, zero_point, *levels)
    axis %= x.dim()
    return torch._fake_quantize_learnable_per_channel_affine(x, scale, zero_point, axis, *levels)


def with_gradients(function, tensors, grad, device="cpu", max_elements=None, **options):
    """The result, then the gradient of each tensor, all on the CPU."""
    leaves, grad = (
        [_same_view_on(device, each).requires_grad_() for each in tensors],
        grad.to(device),
    )
    with tiny(device, max_elements) if max_elements else contextlib.nullcontext():
        result = function(*leaves, *LEVELS, **options)
        grads = torch.autograd.grad(result, leaves, grad)
    return [each.detach().cpu() for each in (result, *grads)]


def _same_view_on(device, tensor):
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    storage = tensor.detach().as_strided([count], [1], 0).to(device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def same_bits(a, b):
    as_integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return a.dtype == b.dtype and torch.equal(a.cpu().view(as_integers), b.cpu().view(as_integers))


def assert_as_torch(function, x, axis, device="cpu", max_elements=None):
    """Values and the input's gradient have torch's bits, and the grid's gradients are close."""
    grid, grad = grid_for(x, axis), torch.randn(x.shape).to(x.dtype)
    found = with_gradients(function, [x, *grid], grad, device, max_elements, axis=axis)
    # Torch's backward takes float32 only.
    expected = with_gradients(learnable, [x.float(), *grid], grad.float(), axis=axis)
    assert same_bits(found[0], learnable(x, *grid, *LEVELS, axis=axis))
    assert same_bits(found[1], expected[1].to(x.dtype))
    # The terms reach 20 and have either sign, so rounding grows with the root of their count.
    tolerance = 1e-5 * (x.numel() / len(grid[0])) ** 0.5
    torch.testing.assert_close(found[2:], expected[2:], rtol=1e-5, atol=tolerance)
