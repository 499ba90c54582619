"""What the tests of attention compare with."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def reference(*args, **kwargs):
    """Torch's plain formula."""
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def with_gradients(function, tensors, device="cpu", dtype=None, limits=None):
    """The result of `function`, and a gradient for each floating-point tensor, in CPU float64.

    `limits` is a context around the work alone, for tensors that could not be moved under it.
    """
    leaves = [
        tensor.detach().to(device, dtype, copy=True).requires_grad_()
        if tensor.is_floating_point()
        else tensor.to(device)
        for tensor in tensors
    ]
    with limits or nullcontext():
        result = function(*leaves)
        # Exact in every dtype.
        grad = torch.randint(-4, 5, result.shape, generator=torch.Generator().manual_seed(1)) / 4
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        grads = torch.autograd.grad(result, wanted, grad.to(result.dtype).to(device))
    return [each.detach().cpu().double() for each in (result, *grads)]


def assert_matches(ours, theirs, tensors, device, limits=None):
    """`ours` on `device` agrees with `theirs` in float64, forward and backward."""
    expected = with_gradients(theirs, tensors, dtype=torch.float64)
    tolerance = TOLERANCES[tensors[0].dtype]
    found = with_gradients(ours, tensors, device, limits=limits)
    assert_close(found, expected, atol=tolerance, rtol=tolerance)
