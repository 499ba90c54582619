"""The GPU's distance kernels through the public op, against CPU float64."""

import math
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

import torch_tiled
from tests.support import simulated_mps
from tests.support.gpu import ROUTE
from tests.support.metal import KernelFault, launches
from tests.support.points import HARD_POINTS, assert_accurate
from tests.support.tiling import expect_tiling, tiny
from torch_tiled.backends.gpu import differences, distances, euclidean, kernels

PRODUCTS = f"{ROUTE}, products"
NORMS = [0, 0.5, 1, 2, 3.5, math.inf]


def exact(x1, x2, p):
    return torch.cdist(x1.double(), x2.double(), p, "donot_use_mm_for_euclid_dist")


def on_gpu(device, x1, x2, p, route=ROUTE):
    result = torch_tiled.cdist(x1.to(device), x2.to(device), p)
    assert torch_tiled.stats()["cdist"].route == route
    return result.cpu()


def with_gradients(cdist, x1, x2, p, grad):
    points = [each.detach().requires_grad_() for each in (x1, x2)]
    result = cdist(*points, p)
    grads = torch.autograd.grad(result, points, grad.to(result.device, result.dtype))
    return [each.cpu() for each in (result, *grads)]


@pytest.mark.parametrize("p", NORMS)
def test_tiled_and_broadcast_with_gradients(native_gpu, p):
    x1, x2 = torch.randn(2, 1, 18, 70).mT, torch.randn(3, 21, 36)[..., ::2]
    x2[0, 0] = x1[1, 0, -1]
    grad = torch.randn(2, 3, 70, 21)
    on_device = x1.to(native_gpu), x2.to(native_gpu)
    ops = ["cdist", "cdist_backward"] if p else ["cdist"]
    with tiny(native_gpu, 1300), expect_tiling(*ops):
        found = with_gradients(torch_tiled.cdist, *on_device, p, grad)
    assert {torch_tiled.stats()[op].route for op in ops} == {ROUTE}
    with torch_tiled.config(backend="portable"):
        portable = with_gradients(torch_tiled.cdist, *on_device, p, grad)
    for expected in (portable, with_gradients(exact, x1, x2, p, grad)):
        assert_close(found[0], expected[0].float(), rtol=1e-5, atol=0)
        for ours, theirs in zip(found[1:], expected[1:], strict=True):
            assert_close(ours, theirs.float(), rtol=1e-5, atol=1e-5 * theirs.abs().max().item())
    assert torch.equal(found[0], on_gpu(native_gpu, x1, x2, p))  # Untiled, and the same bits.


@pytest.mark.parametrize("p", [0.5, 1, 2, 3.5, math.inf])
@pytest.mark.parametrize(
    ("scale", "offset", "dims"), [(1, 1e5, 3), (1e-30, 0, 5), (1e30, 0, 5), (1, 100, 4099)]
)
def test_accuracy_for_offset_tiny_huge_and_long_rows(native_gpu, p, scale, offset, dims):
    x = torch.randn(9, dims) * scale + offset
    assert_close(on_gpu(native_gpu, x, x, p).double(), exact(x, x, p), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_summed_in_float32_and_rounded_once(native_gpu, dtype):
    x1, x2 = torch.zeros(8, 600, dtype=dtype), torch.ones(2100, 600, dtype=dtype)
    assert on_gpu(native_gpu, x1, x2[:8], 1).eq(600).all()
    on_device = x1[:, :1].to(native_gpu), x2[:, :1].to(native_gpu)
    _, gradient, _ = with_gradients(torch_tiled.cdist, *on_device, 2, torch.ones(8, 2100))
    assert torch.equal(gradient, torch.full((8, 1), -2100.0).to(dtype))


@pytest.mark.parametrize("p", NORMS)
def test_nan_and_infinity_stay_in_their_pairs(native_gpu, p):
    x1, x2 = torch.randn(2, 9, 20)
    x1[1, 3], x1[2, 17], x2[4, 17] = math.nan, math.inf, math.inf
    with torch_tiled.config(backend="portable"):
        expected = torch_tiled.cdist(x1, x2, p)
    assert expected[0, :4].isfinite().all() and expected[1].isnan().all()
    assert_close(on_gpu(native_gpu, x1, x2, p), expected, equal_nan=True)


def test_strides_and_offsets_past_2_to_the_32(native_mps, far_views):
    x = torch.randn(2, 9, 3).half()
    far = far_views(torch.zeros(9, 9).half())
    out = far.as_strided((2, 9, 9), (far.storage_offset(), 9, 1), 0)
    torch_tiled.cdist(x.to(native_mps), x.to(native_mps), 1, out=out)
    assert torch_tiled.stats()["cdist"].route == "metal"
    assert torch.equal(torch.stack([out[0].cpu(), far.cpu()]), exact(x, x, 1).half())


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("batch", [1, 2])
def test_few_points_against_many_are_summed_in_parts(native_gpu, monkeypatch, p, batch):
    launch = Mock(wraps=differences._KERNELS.launch)
    monkeypatch.setattr(differences._KERNELS, "launch", launch)
    monkeypatch.setattr(distances, "_LONGEST_LOOP", 2048)  # So that a second step adds to a first.
    x1, x2, grad = torch.randn(batch, 5, 19), torch.randn(2, 2900, 19), torch.randn(2, 5, 2900)
    found = with_gradients(torch_tiled.cdist, x1.to(native_gpu), x2.to(native_gpu), p, grad)
    assert [each.args[0] for each in launch.call_args_list].count("add_parts") >= 2
    for ours, theirs in zip(found, with_gradients(exact, x1, x2, p, grad), strict=True):
        assert_close(ours, theirs.float(), rtol=1e-5, atol=1e-5 * theirs.abs().max().item())


def test_there_is_no_temporary(native_gpu):
    x1, x2 = (torch.randn(70, 33, device=native_gpu, requires_grad=True) for _ in range(2))
    grad = torch.ones(70, 70, device=native_gpu)
    with simulated_mps.watch() as seen:
        torch.autograd.grad(torch_tiled.cdist(x1, x2, 3), (x1, x2), grad)
    assert seen.peak_bytes - (grad.nbytes + x1.nbytes + x2.nbytes) <= 16  # For unused buffers.


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("dim >= dims || first >= count", "first >= count", "heap-buffer-overflow"),
        ("kChunk * kPitch];", "kChunk * kSide];", "buffer-overflow"),
    ],
)
def test_a_fault_planted_in_the_kernel_is_found(native_gpu, monkeypatch, right, wrong, message):
    if not simulated_mps.is_loaded():
        pytest.skip("needs the sanitizers")
    real = kernels.Family.source
    monkeypatch.setattr(kernels.Family, "source", lambda *a: real(*a).replace(right, wrong))
    with pytest.raises(KernelFault, match=message):
        on_gpu(native_gpu, torch.ones(9, 17), torch.ones(9, 17), 1)


def test_a_ratio_that_underflows_still_counts(native_gpu):
    x1, x2 = torch.tensor([[1e-37, 1e9]] * 8), torch.zeros(8, 2)
    on_device = x1.to(native_gpu), x2.to(native_gpu)
    for p in (0.5, 0.2, 1.1):
        found = with_gradients(torch_tiled.cdist, *on_device, p, torch.eye(8))
        assert torch_tiled.stats()["cdist_backward"].route == ROUTE
        for ours, theirs in zip(found, with_gradients(exact, x1, x2, p, torch.eye(8)), strict=True):
            assert_close(ours, theirs.float(), rtol=1e-4, atol=0)
        assert p != 0.5 or found[1][0, 0].item() == pytest.approx(1e23, rel=1e-5)
    assert_accurate(on_gpu(native_gpu, x1, x2, 0.1), x1, x2, 0.1)


@pytest.fixture
def by_products(native_gpu, monkeypatch):
    """`native_gpu`, on which small calls take the matrix product too."""
    monkeypatch.setattr(euclidean, "_LEAST_WORK", 0)
    return native_gpu


def assert_right_by_products(device, x1, x2, grad, tolerance=1e-5):
    found = with_gradients(torch_tiled.cdist, x1.to(device), x2.to(device), 2, grad)
    assert {torch_tiled.stats()[op].route for op in ("cdist", "cdist_backward")} == {PRODUCTS}
    expected = with_gradients(exact, x1.double(), x2.double(), 2, grad)
    assert_close(found[0].double(), expected[0], rtol=tolerance, atol=0)
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        assert_close(ours.double(), theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


@pytest.mark.parametrize("kind", HARD_POINTS)
def test_products_keep_the_accuracy_of_differences(by_products, kind):
    x = HARD_POINTS[kind](110, 37)
    assert_right_by_products(by_products, x[:70], x[66:], torch.randn(70, 44))


@pytest.mark.parametrize("dims", [256, 1024, 2100])
def test_products_stay_accurate_if_the_vendor_adds_term_after_term(by_products, monkeypatch, dims):
    """Equal terms all round the same way. The second halves put pairs on the edge of trust."""

    def in_sequence(a, b):
        total = torch.zeros(len(a), a.shape[1], b.shape[2])
        for left, right in zip(a.cpu().double().unbind(2), b.cpu().double().unbind(1), strict=True):
            total = (total + left[:, :, None] * right[:, None]).float()
        return total.to(a.device)

    monkeypatch.setattr(torch, "bmm", in_sequence)
    sizes = torch.randn(64, 1)
    x = sizes.repeat(1, dims)
    x[:, dims * 3 // 4 :] = 1.5 * torch.randn(64, 1)
    x = torch.cat([x, -x])[torch.randperm(128)]
    # Zeros fix the centre, and leave each block too few close pairs to be computed again whole.
    x1, x2 = torch.zeros(64, dims), torch.zeros(256, dims)
    x1[:], x2[::32] = x[:64], x[64:72]
    x2[1::32] = x[72:80]
    with launches() as seen:
        assert_accurate(on_gpu(by_products, x1, x2, 2, PRODUCTS), x1, x2, 2)
    assert not seen[-1].arguments[3].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_products_in_tiles_with_a_broadcast_batch(by_products, dtype):
    x1, x2 = torch.randn(2, 1, 40, 45).to(dtype).mT, torch.randn(2, 75, 80).to(dtype)[..., ::2]
    x2[0, 70] = x1[1, 0, 3] + 0.01
    grad, tolerance = torch.randn(2, 2, 45, 75).to(dtype), max(torch.finfo(dtype).eps, 1e-5)
    with tiny(by_products, 7300, max_inner=32), expect_tiling("cdist", "cdist_backward"):
        assert_right_by_products(by_products, x1, x2, grad, tolerance)


def test_only_crowded_blocks_are_computed_again_whole(by_products):
    x1, x2 = torch.randn(64, 40), torch.randn(256, 40)
    x1[:32], x2[64:100], x2[200] = x1[:32] + 99, x2[64:100] + 99, x1[50]
    with launches() as seen:
        assert_accurate(on_gpu(by_products, x1, x2, 2, PRODUCTS), x1, x2, 2)
    assert seen[-1].arguments[3].tolist() == [0, 1, 0, 0]


def test_products_keep_nan_and_infinity_in_their_pairs(by_products):
    x1, x2, grad = torch.randn(3, 40, 40)
    x1[1, 3], x1[2, 17], x2[4, 17], x1[7], grad[7, 9] = (
        math.nan,
        math.inf,
        math.inf,
        x2[9],
        math.inf,
    )
    with torch_tiled.config(backend="portable"):
        expected = with_gradients(torch_tiled.cdist, x1, x2, 2, grad)
    found = with_gradients(torch_tiled.cdist, x1.to(by_products), x2.to(by_products), 2, grad)
    assert found[1][7, :17].isfinite().all() and torch_tiled.stats()["cdist"].route == PRODUCTS
    assert_close(found[:2], expected[:2], equal_nan=True)


@pytest.mark.parametrize(("precision", "route"), [("ieee", "cuda, products"), ("tf32", "cuda")])
def test_tf32_leaves_the_product_unused(monkeypatch, precision, route):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=precision))
    x = torch.empty(4096, 768, device="meta")
    assert torch_tiled.explain("cdist", x, x, device="cuda").route == route
