"""The Metal distance kernels through the public op, against CPU float64."""

import math

import pytest
import torch
from torch.testing import assert_close

import torch_tiled
from tests.support import simulated_mps
from tests.support.metal import KernelFault
from tests.support.tiling import expect_tiling, tiny
from torch_tiled.backends.gpu import metal

NORMS = [0, 0.5, 1, 2, 3.5, math.inf]


def exact(x1, x2, p):
    return torch.cdist(x1.double(), x2.double(), p, "donot_use_mm_for_euclid_dist")


def in_metal(device, x1, x2, p):
    result = torch_tiled.cdist(x1.to(device), x2.to(device), p)
    assert torch_tiled.stats()["cdist"].route == "metal"
    return result.cpu()


def with_gradients(cdist, x1, x2, p, grad):
    points = [each.detach().requires_grad_() for each in (x1, x2)]
    result = cdist(*points, p)
    grads = torch.autograd.grad(result, points, grad.to(result.device, result.dtype))
    return [each.cpu() for each in (result, *grads)]


@pytest.mark.parametrize("p", NORMS)
def test_tiled_and_broadcast_with_gradients(native_mps, p):
    x1, x2 = torch.randn(2, 1, 18, 70).mT, torch.randn(3, 21, 36)[..., ::2]
    x2[0, 0] = x1[1, 0, -1]
    grad = torch.randn(2, 3, 70, 21)
    on_device = x1.to(native_mps), x2.to(native_mps)
    ops = ["cdist", "cdist_backward"] if p else ["cdist"]
    with tiny(native_mps, 1300), expect_tiling(*ops):
        found = with_gradients(torch_tiled.cdist, *on_device, p, grad)
    assert {torch_tiled.stats()[op].route for op in ops} == {"metal"}
    with torch_tiled.config(backend="portable"):
        portable = with_gradients(torch_tiled.cdist, *on_device, p, grad)
    for expected in (portable, with_gradients(exact, x1, x2, p, grad)):
        assert_close(found[0], expected[0].float(), rtol=1e-5, atol=0)
        for ours, theirs in zip(found[1:], expected[1:], strict=True):
            assert_close(ours, theirs.float(), rtol=1e-5, atol=1e-5 * theirs.abs().max().item())
    assert torch.equal(found[0], in_metal(native_mps, x1, x2, p))  # Untiled, and the same bits.


@pytest.mark.parametrize("p", [0.5, 1, 2, 3.5, math.inf])
@pytest.mark.parametrize(
    ("scale", "offset", "dims"), [(1, 1e5, 3), (1e-30, 0, 5), (1e30, 0, 5), (1, 100, 4099)]
)
def test_accuracy_for_offset_tiny_huge_and_long_rows(native_mps, p, scale, offset, dims):
    x = torch.randn(9, dims) * scale + offset
    assert_close(in_metal(native_mps, x, x, p).double(), exact(x, x, p), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_summed_in_float32_and_rounded_once(native_mps, dtype):
    x1, x2 = torch.zeros(8, 600, dtype=dtype), torch.ones(2100, 600, dtype=dtype)
    assert in_metal(native_mps, x1, x2[:8], 1).eq(600).all()
    on_device = x1[:, :1].to(native_mps), x2[:, :1].to(native_mps)
    _, gradient, _ = with_gradients(torch_tiled.cdist, *on_device, 2, torch.ones(8, 2100))
    assert torch.equal(gradient, torch.full((8, 1), -2100.0).to(dtype))


@pytest.mark.parametrize("p", NORMS)
def test_nan_and_infinity_stay_in_their_pairs(native_mps, p):
    x1, x2 = torch.randn(2, 9, 20)
    x1[1, 3], x1[2, 17], x2[4, 17] = math.nan, math.inf, math.inf
    with torch_tiled.config(backend="portable"):
        expected = torch_tiled.cdist(x1, x2, p)
    assert expected[0, :4].isfinite().all() and expected[1].isnan().all()
    assert_close(in_metal(native_mps, x1, x2, p), expected, equal_nan=True)


def test_strides_and_offsets_past_2_to_the_32(native_mps, far_views):
    x = torch.randn(2, 9, 3).half()
    far = far_views(torch.zeros(9, 9).half())
    out = far.as_strided((2, 9, 9), (far.storage_offset(), 9, 1), 0)
    torch_tiled.cdist(x.to(native_mps), x.to(native_mps), 1, out=out)
    assert torch_tiled.stats()["cdist"].route == "metal"
    assert torch.equal(torch.stack([out[0].cpu(), far.cpu()]), exact(x, x, 1).half())


def test_there_is_no_temporary(native_mps):
    x1, x2 = (torch.randn(70, 33, device=native_mps, requires_grad=True) for _ in range(2))
    grad = torch.ones(70, 70, device=native_mps)
    with simulated_mps.watch() as seen:
        torch.autograd.grad(torch_tiled.cdist(x1, x2, 3), (x1, x2), grad)
    assert seen.peak_bytes == grad.nbytes + x1.nbytes + x2.nbytes


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("point < count && dim < dims", "dim < dims", "heap-buffer-overflow"),
        ("kChunk * kPitch];", "kChunk * kTile];", "buffer-overflow"),
    ],
)
def test_a_fault_planted_in_the_kernel_is_found(native_mps, monkeypatch, right, wrong, message):
    if not simulated_mps.is_loaded():
        pytest.skip("needs the sanitizers")
    real = metal.source
    monkeypatch.setattr(metal, "source", lambda *a, **k: real(*a, **k).replace(right, wrong))
    with pytest.raises(KernelFault, match=message):
        in_metal(native_mps, torch.ones(9, 17), torch.ones(9, 17), 1)
