"""Faults that only a large call shows are caught by recomputing a few rows on the CPU."""

import math
import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import torch_tiled
from torch_tiled import _C
from torch_tiled.backends.gpu import metal, spot_check, verdicts
from torch_tiled.backends.gpu.route import RouteWarning
from torch_tiled.tiling import Axis, Input, Job, Output, sampling


@pytest.fixture
def plant(unchecked_mac, monkeypatch):
    """Passes each multiplication through a function, in a route whose self-check has passed."""
    verdicts._known["mps", "products"] = verdicts._PASSED
    real = _C.mps.multiply

    def install(change):
        def multiply(*arguments):
            real(*arguments[:-1], list(filter(None, map(change, arguments[-1]))))

        monkeypatch.setattr(_C.mps, "multiply", multiply)

    return install


def expect_right_with_one_warning(q, k, out):
    expected = q.cpu().float() @ k.cpu().float().mT
    with torch_tiled.config(max_elements=600), pytest.warns(RouteWarning) as caught:
        for _ in range(2):
            assert torch.equal(torch_tiled.bmm(q, k.mT, out=out).cpu().float(), expected)
    assert len(caught) == 1 and "a large bmm did not match the CPU" in str(caught[0].message)


@pytest.mark.parametrize("operand", ["left", "right", "result"])
def test_an_offset_that_wraps_at_32_bits(plant, far_views, operand):
    def wrap(step):
        arrays = {name: getattr(step, name) for name in ("left", "right", "result")}
        array = arrays[operand]
        arrays[operand] = SimpleNamespace(
            byte_offset=array.byte_offset % 2**32, shape=array.shape, transposed=array.transposed
        )
        return SimpleNamespace(**arrays)

    plant(wrap)
    q, k = torch.randint(-2, 3, (2, 3, 37, 5)).half()
    expect_right_with_one_warning(*map(far_views, (q, k, torch.zeros(3, 37, 37).half())))


def test_a_short_last_tile_that_is_never_written(plant):
    plant(lambda step: step if step.result.shape[-2] == 16 else None)
    q, k = torch.randint(-2, 3, (2, 3, 37, 5)).float().to("mps")
    expect_right_with_one_warning(q, k, torch.zeros(3, 37, 37, device="mps"))


def test_nan_and_infinity_in_the_data_are_no_fault(plant):
    plant(lambda step: step)
    a = torch.randn(2, 37, 5)
    a[-1, -1, 0], a[0, 0, 0] = math.nan, math.inf
    with torch_tiled.config(max_elements=600), warnings.catch_warnings():
        warnings.simplefilter("error")
        result = torch_tiled.bmm(a.to("mps"), a.to("mps").mT)
    assert torch_tiled.stats()["bmm"].route == "objective-c++"
    torch.testing.assert_close(result.cpu(), a @ a.mT, equal_nan=True)


def test_a_mismatch_that_the_portable_route_shares_is_not_held_against_the_route(
    plant, monkeypatch
):
    plant(lambda step: step)
    monkeypatch.setattr(spot_check, "agrees", Mock(return_value=False))
    a = torch.ones(2, 37, 5, device="mps")
    with torch_tiled.config(max_elements=600):
        assert torch_tiled.bmm(a, a.mT).cpu().eq(5).all()
    assert torch_tiled.stats()["bmm"].route == "portable"
    assert verdicts._known["mps", "products"].status == "passed"


@pytest.mark.parametrize(("count", "is_sampled"), [(2**20, True), (64, False)])
def test_costly_rows_are_sampled_unless_they_are_much_of_the_job(count, is_sampled):
    rows = Axis("rows", count)
    source, result = Input(torch.arange(count), [rows]), Output(torch.arange(count), [rows])
    job = Job(
        route="portable",
        device=torch.device("cpu"),
        axes=[rows],
        operands=[source, result],
        kernel=lambda tile: tile.write(result).copy_(tile.read(source)),
        cost=2**30,
    )
    samples = list(sampling.sample_results("copy", job))
    assert bool(samples) == is_sampled
    assert all(map(spot_check.agrees, samples))
    assert not samples or samples[0].expected[-1] == count - 1


@pytest.mark.parametrize("wraps", [False, True])
def test_a_histogram_is_checked_by_reading_the_end_of_its_input(
    native_mps, far_views, monkeypatch, wraps
):
    launch = metal.Kernel.__call__

    def wrapping(kernel, arguments, groups):
        values, *others = arguments
        offset = values.storage_offset() % (2**32 if wraps else 2**63)
        launch(kernel, [values.as_strided(values.shape, values.stride(), offset), *others], groups)

    monkeypatch.setattr(metal.Kernel, "__call__", wrapping)
    monkeypatch.setattr(sampling, "_QUICK_WINDOW_WORK", 0)
    values = torch.randint(1, 9, (5000,))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = torch_tiled.histc(far_views(values.half()), 9, 0, 9, dtype=torch.int64)
    assert torch.equal(counts.cpu(), values.bincount())
    assert torch_tiled.stats()["histc"].route == ("portable" if wraps else "metal")
    assert ["misread the end" in str(each.message) for each in caught] == [True] * wraps
