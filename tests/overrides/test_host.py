"""A call that no rule can cut runs on the host, and says so."""

import inspect
import warnings

import pytest
import torch
from torch.testing import assert_close

import torch_tiled
from tests.support import simulated_mps
from tests.support.tiling import tiny
from torch_tiled import table
from torch_tiled.overrides import host, switches


@pytest.fixture(autouse=True)
def _nothing_has_fallen_back(monkeypatch):
    monkeypatch.setattr(host, "_warned", set())
    torch_tiled.stats(reset=True)


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("sort", lambda x: x.sort().values),  # Its one slice is too large.
        ("unique", lambda x: x.unique()),  # It has no rule.
        ("fft", lambda x: torch.fft.rfft(x)),
    ],
)
def test_one_warning_names_the_op_and_the_line(op, call, mps):
    x = torch.randn(300)
    with tiny(mps, 100), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [call(x.to(mps)) for _ in range(2)]
    (warning,) = caught
    line = inspect.getsourcelines(call)[1]
    assert op in str(warning.message) and f"test_host.py:{line}" in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, line)
    assert torch_tiled.stats()[op].calls_on_host == 2
    assert results[1].is_mps
    assert_close(results[1].cpu(), call(x))


@pytest.mark.filterwarnings("ignore:.*(runs on the CPU|uint8 condition)")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.where(x.byte(), x, 7),
        lambda x: x.index_add(0, x.argsort(stable=True), x, alpha=2.5),
    ],
)
def test_a_call_that_only_the_meta_kernel_refuses(call, mps):
    x = torch.arange(300) % 5
    with tiny(mps, 100):
        assert_close(call(x.to(mps)).cpu(), call(x))


def test_a_malformed_call_gets_torchs_error_and_no_warning(mps):
    x = torch.ones(300, device=mps)
    with tiny(mps, 100), warnings.catch_warnings(), pytest.raises(RuntimeError, match="must match"):
        warnings.simplefilter("error")
        torch.where(x > 0, x, x[1:])


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_results_reach_out_and_gradients_come_back(mps):
    x = torch.randn(300, requires_grad=True)
    moved = x.detach().to(mps).requires_grad_()
    out = torch.empty(0, device=mps), torch.empty(600, device=mps, dtype=torch.int64)[::2]
    with tiny(mps, 100):
        torch.sort(moved.detach(), out=out)
        moved.sort().values[:5].sum().backward()
    x.sort().values[:5].sum().backward()
    assert_close((*out, moved.grad), (*x.sort(), x.grad), check_device=False)
    assert torch_tiled.stats()["sort"].calls_on_host == 2


def test_a_small_view_of_a_large_tensor_stays_on_the_device(mps):
    x = torch.randint(9, (300,))
    with tiny(mps, 100), torch_tiled.config(fallback="error"):
        assert_close(x.to(mps)[5::10].unique().cpu(), x[5::10].unique())
    assert torch_tiled.stats()["unique"].calls == 1


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_evenly_spaced_integers_are_exact(mps):
    with tiny(mps, 100):
        found = torch.linspace(0, 2**30, 301, dtype=torch.int64, device=mps)
    assert torch.equal(found.cpu(), torch.linspace(0, 2**30, 301, dtype=torch.int64))


def test_the_error_setting_refuses_instead(mps):
    x = torch.randn(300).to(mps)
    with tiny(mps, 100), torch_tiled.config(fallback="error"):
        with pytest.raises(RuntimeError, match=r"sort is unsafe on mps.*fallback="):
            x.sort()
        x.view(30, 10).sort()
    assert torch_tiled.stats()["sort"].calls_on_host == 0


def test_a_host_without_the_memory_refuses_before_it_allocates(mps, monkeypatch):
    monkeypatch.setattr(host.host, "free_bytes", lambda: 1000)
    x = torch.randn(300).to(mps)
    refusal = pytest.raises(torch_tiled.ResultTooLargeError, match=r"only 1000 B.* is free")
    with tiny(mps, 100), simulated_mps.watch() as seen, refusal:
        x.unique()
    assert not seen.ops


@pytest.mark.parametrize(
    ("op", "call", "is_on_host"), [("floor", torch.floor, False), ("tril", torch.tril, True)]
)
@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_an_op_that_the_table_does_not_know(op, call, is_on_host, mps, monkeypatch):
    for (kind, overload), guard in switches._guards.items():
        if (kind, table.base_name(overload)) == ("mps", op):
            monkeypatch.setattr(guard, "_row", table.UNKNOWN)
    x = torch.randn(20, 20)
    with tiny(mps, 100):
        assert_close(call(x.to(mps)).cpu(), call(x))
    found = torch_tiled.stats()[op]
    assert (found.calls_on_host, found.calls_tiled) == (is_on_host, not is_on_host)
