import math

import pytest
import torch
from torch.testing import assert_close

import torch_tiled
from tests.ops.test_distances import assert_like_float64, with_gradients
from tests.support import simulated_mps
from tests.support.points import assert_accurate
from tests.support.simulated_mps import skip_if_stock_lacks_a_kernel
from tests.support.tiling import expect_tiling, patched, tiny, unpatched


def calls_taken():
    stats = torch_tiled.stats()
    return stats["cdist"].calls if "cdist" in stats else 0


@pytest.mark.parametrize(
    ("p", "rows", "columns", "dims"),
    [(2, 60, 100, 8), (2, 25, 25, 5), (1, 20, 20, 8), (math.inf, 60, 100, 2), (0.5, 3, 400, 8)],
)
def test_stock_cdist_needs_its_override(p, rows, columns, dims, mps):
    x1, x2, grad = torch.randn(rows, dims), torch.randn(columns, dims), torch.randn(rows, columns)
    arguments = x1.to(mps), x2.to(mps), p, grad.to(mps)
    with simulated_mps.tiny(2000):
        with unpatched(), pytest.raises(simulated_mps.Violation):
            with_gradients(torch.cdist, *arguments)
        with expect_tiling("cdist", "cdist_backward"):
            found = with_gradients(torch.cdist, *arguments)
    assert_like_float64(x1, x2, p, grad, found)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_is_caught_with_autograd_and_without(mode, device):
    x1, x2 = torch.randn(2, 1, 30, 8) + 100, torch.randn(3, 40, 8) + 100
    with patched(device), tiny(device, 2000), expect_tiling("cdist"), mode():
        found = torch.cdist(x1.to(device), x2.to(device))
    assert_accurate(found, x1, x2, 2)


_gradient = torch.func.grad(lambda x1, x2: torch.cdist(x1, x2).sum())
# In the mapped ones each sample is safe, and all of them together are not.
TRANSFORMED = {
    "grad": (_gradient, [(90, 4), (40, 4)]),
    "vmap": (torch.vmap(torch.cdist, (1, None)), [(30, 3, 4), (2, 20, 4)]),
    "vmap of grad": (torch.vmap(_gradient, (0, None)), [(3, 30, 4), (40, 4)]),
    "two vmaps": (
        torch.vmap(torch.vmap(torch.cdist, (None, 0)), (0, None)),
        [(3, 25, 4), (2, 25, 4)],
    ),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_it_is_caught_under_torch_func(name, device):
    function, shapes = TRANSFORMED[name]
    points = [torch.randn(shape) for shape in shapes]
    on_device = [each.to(device) for each in points]
    before = calls_taken()
    with patched(device):
        expected = function(*on_device).cpu()
        assert calls_taken() == before
        with tiny(device, 3000), expect_tiling("cdist"):
            found = function(*on_device)
    assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_a_small_call_has_a_gradient_on_every_torch(mps):
    points, grad = torch.randn(6, 5), torch.randn(6, 6)
    found = with_gradients(torch.cdist, points.to(mps), points.to(mps), 1, grad)
    expected = with_gradients(torch.cdist, points, points, 1, grad)
    assert_close([each.cpu() for each in found], list(expected))


@pytest.mark.parametrize(("p", "rows"), [(2, 26), (2, 25), (1, 26)])
def test_a_safe_call_keeps_stock_bits(p, rows, device):
    points, grad = (torch.randn(rows, 5) + 100).to(device), torch.randn(rows, rows)
    with unpatched(), skip_if_stock_lacks_a_kernel():
        expected = with_gradients(torch.cdist, points, points, p, grad)
    before = calls_taken()
    with patched(device):
        found = with_gradients(torch.cdist, points, points, p, grad)
    assert all(map(torch.equal, found, expected)) and calls_taken() == before


def test_stock_temporaries_count_against_the_budget(mps):
    points = torch.randn(100, 50).to(mps)
    with torch_tiled.config(memory_budget="1MB"), expect_tiling("cdist"):
        torch.cdist(points, points, 1)


@pytest.mark.parametrize("rows", [25, 26])
def test_half_types_on_the_cpu(rows):
    points = torch.arange(200, 200 + rows).half()[:, None]
    with patched("cpu"):
        assert torch.cdist(points, points)[0, :4].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("max_elements", [10, 10**6])
def test_malformed_calls_raise_as_in_torch(max_elements, device):
    x = torch.ones(3, 4).to(device)
    calls = [(x, x[:, :3]), (x[0], x), (x, x.long())]
    with patched(device), tiny(device, max_elements):
        for arguments in calls:
            with pytest.raises(RuntimeError):
                torch.cdist(*arguments)
        with pytest.raises(RuntimeError, match="non-negative p"):
            torch.cdist(x, x, -1)
