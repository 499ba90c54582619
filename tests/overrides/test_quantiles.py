import pytest
import torch
from torch.testing import assert_close

import torch_tiled
from tests.support import simulated_mps
from tests.support.tiling import expect_tiling, patched, tiny, unpatched


@pytest.mark.parametrize("name", ["quantile", "nanquantile"])
@pytest.mark.parametrize("q", [0.3, torch.tensor([0.25, 1.0])])
def test_each_stock_overload_needs_its_override(name, q, mps):
    x, function = torch.randn(30, 9, requires_grad=True), getattr(torch, name)
    expected = function(x, q, 0, True, interpolation="midpoint")
    grad = torch.randn_like(expected)
    ours, out = x.detach().to(mps).requires_grad_(), torch.empty(0).to(mps)
    arguments = ours, q.to(mps) if isinstance(q, torch.Tensor) else q, 0, True
    with tiny(mps, 200):
        if simulated_mps.is_loaded():
            with unpatched(), pytest.raises(simulated_mps.Violation):
                function(*arguments)
        with expect_tiling(name, f"{name}_backward"):
            result = function(*arguments, interpolation="midpoint")
            result.backward(grad.to(mps))
        with torch.inference_mode(), expect_tiling(name):
            assert function(*arguments, interpolation="midpoint", out=out) is out
    assert_close((result.cpu(), out.cpu()), (expected, expected))
    assert_close(ours.grad.cpu(), torch.autograd.grad(expected, x, grad)[0])


def test_what_stock_refuses():
    with patched("cpu", "quantile"):
        assert torch.arange(2**24 + 1.0).quantile(0.5).item() == 8_388_608
        assert torch.arange(5.0).half().quantile(0.5).item() == 2


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("max_elements", [60, 10_000])
@pytest.mark.parametrize(
    "transform",
    [
        torch.func.grad,
        lambda f: torch.vmap(torch.func.grad(f)),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x,))[1],
    ],
)
def test_under_torch_func(transform, max_elements, device):
    x, function = torch.randn(2, 70), transform(lambda x: x[..., 1:].quantile(0.3))
    expected, on_device = function(x), x.to(device)
    torch_tiled.stats(reset=True)
    with patched(device.type, "quantile"), torch_tiled.config(max_elements=max_elements):
        assert_close(function(on_device).cpu(), expected)
    assert ("quantile" in torch_tiled.stats()) == (max_elements == 60)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("dim", [0, 1, -2])
def test_under_vmap_dim_is_that_of_a_sample(dim):
    x, q = torch.randn(3, 20, 4), torch.linspace(0, 1, 4)
    function = torch.vmap(lambda sample: sample.quantile(q, dim))
    expected = function(x)
    torch_tiled.stats(reset=True)
    # Short rows give more results, whose temporaries pass the budget.
    with patched("cpu", "quantile"), torch_tiled.config(memory_budget=12_000):
        assert_close(function(x), expected)
    assert ("quantile" in torch_tiled.stats()) == (dim == 1)


def test_half_types_on_the_device(mps):
    x = torch.arange(10.0).view(2, 5).half().to(mps)
    assert x.nanquantile(0.5, 1).tolist() == [2, 7]
    assert torch.vmap(torch.quantile, (0, None))(x, 0.5).tolist() == [2, 7]
    compiled = torch.compile(lambda x: x.quantile(0.5, 1), fullgraph=True, backend="aot_eager")
    assert compiled(x).tolist() == [2, 7]


def test_a_sort_over_the_budget_is_replaced(mps):
    x = torch.randn(20_000)
    on_device = x.to(mps)
    with torch_tiled.config(memory_budget=200_000), simulated_mps.watch() as seen:
        result = on_device.quantile(0.5)
    assert "sort" not in seen.ops and seen.peak_bytes <= 200_000
    assert_close(result.cpu(), x.quantile(0.5))


def test_safe_and_malformed_calls_reach_torch(mps):
    x = torch.randn(9, 9)
    torch_tiled.stats(reset=True)
    assert torch.equal(x.to(mps).quantile(0.3, 1).cpu(), x.quantile(0.3, 1))
    with pytest.raises(RuntimeError, match=r"quantile\(\) input tensor must be non-empty"):
        x[:0].to(mps).quantile(0.5)
    with pytest.raises(IndexError, match=r"^Dimension out of range"):
        x.to(mps).quantile(0.5, 2)
    assert "quantile" not in torch_tiled.stats()
