from unittest.mock import Mock

import pytest
import torch

import torch_tiled
from tests.support import opinfo, simulated_mps
from tests.support.tiling import expect_tiling, patched, tiny, unpatched


def stable_topk(x, k, dim=-1, largest=True):
    return [each.narrow(dim, 0, k) for each in x.sort(stable=True, dim=dim, descending=largest)]


def assert_same(found, expected):
    for mine, reference in zip(found, expected, strict=True):
        torch.testing.assert_close(mine.cpu(), reference, rtol=0, atol=0, equal_nan=True)


def test_an_oversize_tensor_needs_the_override(mps):
    x = torch.randn(9, 40).to(mps)
    with simulated_mps.tiny(50), unpatched("topk"), pytest.raises(simulated_mps.Violation):
        x.topk(3)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("dim", "k"), [(0, 3), (1, 1), (1, 7), (2, 5), (-1, 20)])
def test_any_dimension(dim, k, largest, device):
    x = torch.randn(3, 7, 70)
    with patched(device), tiny(device, 50), expect_tiling("topk"):
        assert_same(x.to(device).topk(k, dim, largest), x.topk(k, dim, largest))


@pytest.mark.parametrize("limit", [16, 50, 170])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.uint8])
@pytest.mark.parametrize("largest", [True, False])
def test_ties_go_to_the_lower_index_whatever_the_tiles(largest, dtype, limit, mps):
    x = torch.randint(4, (3, 90)).to(dtype)
    if dtype.is_floating_point:
        x[1, ::9], x[2, 5], x[2, 70] = torch.nan, torch.inf, -torch.inf
    with tiny(mps, limit), expect_tiling("topk"):
        assert_same(x.to(mps).topk(6, largest=largest), stable_topk(x, 6, largest=largest))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [1, 5])
def test_a_gpu_narrows_long_rows_to_their_best_runs(k, largest, dtype, gpu, monkeypatch):
    x = torch.stack([torch.randint(most, (20_011,)) for most in (1, 200, 5000, 9, 9, 9)]).to(dtype)
    x[2, -1], x[2, -2] = 9000, -1  # Past the last whole run.
    if dtype.is_floating_point:
        x[3, ::7], x[4], x[5, 900] = torch.nan, torch.nan, torch.nan
        x[4, 5000:5003] = torch.inf
    name, on_gpu = "maximum" if largest else "fmin", x.to(gpu)
    monkeypatch.setattr(torch, name, halving := Mock(wraps=getattr(torch, name)))
    with patched(gpu), tiny(gpu, 50_000), expect_tiling("topk"):
        assert_same(on_gpu.topk(k, largest=largest), stable_topk(x, k, largest=largest))
    assert halving.called


def test_views_and_out(mps):
    x = torch.randn(30, 40)
    on_device = x.to(mps)
    outs = torch.empty(0, device=mps), torch.empty(0, dtype=torch.int64, device=mps)
    with tiny(mps, 50), expect_tiling("topk"):
        assert_same(on_device[2:4, 5:9].topk(2), x[2:4, 5:9].topk(2))
        assert_same(on_device[3, 4].topk(1), x[3, 4].topk(1))
        assert_same(on_device.topk(0), x.topk(0))
        torch.topk(on_device.T, 4, out=outs)
    assert_same(outs, x.T.topk(4))


def test_cdist_then_topk_with_gradients(mps):
    host = [torch.randn(count, 4, requires_grad=True) for count in (30, 70)]
    moved = [each.detach().to(mps).requires_grad_() for each in host]
    with tiny(mps, 400), expect_tiling("cdist", "topk", "cdist_backward"):
        values, indices = torch.cdist(*moved).topk(3, largest=False)
        values.sum().backward()
    expected = torch.cdist(*(each.double() for each in host)).topk(3, largest=False)
    expected.values.sum().backward()
    assert torch.equal(indices.cpu(), expected.indices)
    for found, reference in zip(moved, host, strict=True):
        torch.testing.assert_close(found.grad.cpu(), reference.grad)


def test_under_vmap(mps):
    x = torch.randn(4, 90)
    with tiny(mps, 50), expect_tiling("topk"):
        assert_same(torch.func.vmap(lambda row: row.topk(2))(x.to(mps)), x.topk(2))


@pytest.mark.parametrize("x", [torch.randn(40, 3000), torch.zeros(2, 60_000)])
def test_a_sort_over_the_budget_is_tiled_within_it(x, mps):
    on_device = x.to(mps)
    budget = torch_tiled.config(memory_budget=200_000)
    with budget, expect_tiling("topk"), simulated_mps.watch() as seen:
        values, indices = on_device.topk(5)
    assert seen.peak_bytes <= 200_000 + values.nbytes + indices.nbytes
    assert_same((values, indices), stable_topk(x, 5))


def test_safe_calls_and_whole_sorts_are_left_to_torch(mps):
    x, before = torch.randn(3000).to(mps), dict(torch_tiled.stats())
    x.topk(5)
    with torch_tiled.config(memory_budget=10_000):
        x.topk(3000)
    assert dict(torch_tiled.stats()) == before


@pytest.mark.parametrize(
    ("error", "text", "call"),
    [
        (RuntimeError, "k out of range", lambda x: x.topk(41)),
        (RuntimeError, "k out of range", lambda x: x.topk(-1)),
        (IndexError, "Dimension out of range", lambda x: x.topk(1, 2)),
        (
            RuntimeError,
            "does not support torch.bool",
            lambda x: x.cpu().bool().to(x.device).topk(1),
        ),
        (RuntimeError, "dtype", lambda x: torch.topk(x, 1, out=(x.new_empty(0), x.new_empty(0)))),
    ],
)
def test_bad_input(error, text, call, mps):
    x = torch.randn(9, 40).to(mps)
    with tiny(mps, 50), pytest.raises(error, match=text):
        call(x)


def test_torchs_own_samples(mps):
    with expect_tiling("topk"):
        for sample in opinfo.samples("topk"):
            moved = sample.to(mps)
            with tiny(mps, 40):
                found = torch.topk(*moved.args, **moved.kwargs)
            assert_same(found, torch.topk(*sample.args, **sample.kwargs))
