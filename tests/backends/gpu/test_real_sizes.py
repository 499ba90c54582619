"""Our kernels and deferral past 2**32 elements, on a real GPU with room for that."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_tiled
from tests.support import simulated_mps
from tests.support.gpu import ROUTE
from tests.support.neighbours import assert_nearest
from torch_tiled import quant
from torch_tiled.common.peak_memory import peak_memory
from torch_tiled.tiling import devices

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::torch_tiled.backends.gpu.route.RouteWarning"),
]

GIB = 2**30
SIDE = 66_000  # Its square is over 2**32.
TELLING_ROWS = [0, 2**31 // SIDE, 2**32 // SIDE, SIDE - 1]


@pytest.fixture
def roomy(gpu, request):
    if simulated_mps.is_loaded() or devices.facts_for(gpu).capacity < 64 * GIB:
        pytest.skip("needs a real GPU with 64 GiB")
    yield request.getfixturevalue("native_gpu")
    devices.release_cache(gpu)


def assert_native(*ops):
    assert all(torch_tiled.stats()[op].route.startswith(ROUTE) for op in ops), torch_tiled.stats()


def exact_distances(x1, x2, p=2):
    return torch.cdist(x1.cpu().double(), x2.cpu().double(), p, "donot_use_mm_for_euclid_dist")


@pytest.mark.parametrize(("p", "dims"), [(1, 8), (2, 3), (2, 64)])
def test_distances_and_their_gradient(roomy, p, dims):
    x1, x2 = torch.randn(2, SIDE, dims, device=roomy)
    distances = torch_tiled.cdist(x1.requires_grad_(), x2, p)
    (gradient,) = torch.autograd.grad(distances, x1, distances.detach())
    assert_native("cdist", "cdist_backward")
    rows = x1[TELLING_ROWS].detach().cpu().double().requires_grad_()
    expected = exact_distances(rows, x2, p)
    assert_close(distances[TELLING_ROWS].cpu().double(), expected, rtol=1e-5, atol=0)
    (wanted,) = torch.autograd.grad(expected, rows, expected.detach())
    slack = 1e-5 * wanted.abs().max().item()
    assert_close(gradient[TELLING_ROWS].cpu().double(), wanted, rtol=0, atol=slack)


@pytest.mark.parametrize(("dims", "k"), [(3, 16), (100, 3), (100, 1000)])
def test_neighbours(roomy, dims, k):
    queries, points = (torch.randn(count, dims, device=roomy) for count in (100_000, 200_000))
    found = torch_tiled.knn(queries, points, k)
    assert_native("knn")
    assert_nearest([each[::2000].cpu() for each in found], queries[::2000].cpu(), points.cpu())


def test_counts_and_ranks(roomy):
    x = torch.zeros(2**32 + 2**20, dtype=torch.float16, device=roomy)
    x[-(2**10) :] = 1
    counts = torch_tiled.histc(x, 2, 0, 1, dtype=torch.int64)
    assert counts.tolist() == [len(x) - 2**10, 2**10]
    assert torch_tiled.quantile(x, [0.5, 1 - 2**-21, 1 - 2**-23]).tolist() == [0, 0, 1]
    assert_native("histc", "quantile")


def test_fake_quantization(roomy):
    x = torch.randn(SIDE, SIDE, dtype=torch.bfloat16, device=roomy, requires_grad=True)
    values = quant.fake_quantize(x, 0.25, 0, -8, 7)
    (gradient,) = torch.autograd.grad(values, x, values.detach())
    assert_native("fake_quantize")
    rows = x[TELLING_ROWS].detach().cpu().requires_grad_()
    expected = torch.fake_quantize_per_tensor_affine(rows, 0.25, 0, -8, 7)
    assert torch.equal(values[TELLING_ROWS].cpu(), expected)
    assert torch.equal(gradient[TELLING_ROWS].cpu(), *torch.autograd.grad(expected, rows, expected))


def test_nf4(roomy):
    weight = torch.randn(SIDE, 2**16, dtype=torch.bfloat16, device=roomy)
    expected = quant.to_nf4(weight[-3:].cpu()).dequantize()
    packed, x = quant.to_nf4(weight), torch.randn_like(weight[:20])
    assert torch.equal(packed.dequantize()[-3:].cpu(), expected)
    for rows in (x[:1], x):
        products = quant.nf4_linear(rows, packed)[:, -3:].cpu().double()
        assert_close(products, rows.cpu().double() @ expected.double().T, rtol=2**-7, atol=1)
    assert_native("to_nf4", "dequantize", "nf4_linear")


def test_a_search_whose_distances_would_take_750_gib(roomy):
    queries, points = (torch.randn(count, 100, device=roomy) for count in (200_000, 1_000_000))
    with torch_tiled.deferred(), peak_memory(roomy.type) as peak:
        distances = torch.cdist(queries, points)
        found = distances.topk(3, largest=False)
    assert isinstance(distances, torch_tiled.Deferred) and peak.bytes < 16 * GIB
    assert_nearest([each[::20_000].cpu() for each in found], queries[::20_000].cpu(), points.cpu())


def test_a_loss_whose_logits_would_take_149_gib(roomy):
    a, b = F.normalize(torch.randn(2, 200_000, 64, device=roomy), dim=-1)
    with torch_tiled.deferred(), peak_memory(roomy.type) as peak:
        logits = a.requires_grad_() @ b.T * 10
        losses = F.cross_entropy(logits, torch.arange(len(a), device=roomy), reduction="none")
        (gradient,) = torch.autograd.grad(losses.sum(), a)
    assert isinstance(logits, torch_tiled.Deferred) and peak.bytes < 16 * GIB
    picked = torch.arange(0, len(a), 9_999)
    rows = a.detach().cpu()[picked].double().requires_grad_()
    expected = F.cross_entropy(rows @ b.cpu().double().T * 10, picked, reduction="none")
    assert_close(losses.cpu()[picked], expected.float())
    assert_close(gradient.cpu()[picked], torch.autograd.grad(expected.sum(), rows)[0].float())
