"""What the Objective-C++ reads from the GPU reaches the limits and the errors."""

import platform
from types import SimpleNamespace

import pytest
import torch

import torch_tiled
from tests.support import simulated_mps
from torch_tiled import _C
from torch_tiled.table.faults import EXPANDED_FACTOR
from torch_tiled.tiling import devices, limits_for
from torch_tiled.tiling.limits import platform_of

GIB = 2**30


@pytest.fixture
def pretend(unchecked_mac, monkeypatch):
    def forget():
        devices.facts_for.cache_clear()
        torch_tiled.config()  # Any change of settings drops the limits.

    def install(**changes):
        facts = {"name": "Apple M2", "macos": "15.3.1", "apple_family": 8}
        facts |= {"max_buffer_bytes": 3 * GIB, "working_set_bytes": 16 * GIB}
        monkeypatch.setattr(_C.mps, "device_facts", lambda: SimpleNamespace(**facts | changes))
        forget()
        return limits_for(unchecked_mac)

    yield install
    forget()


def test_sizes(pretend):
    limits = pretend()
    assert (limits.max_bytes, limits.budget) == (3 * GIB, 2 * GIB)
    assert pretend(max_buffer_bytes=36 * GIB).max_bytes == 2**32 - 1


@pytest.mark.parametrize(("family", "is_split"), [(0, True), (7, True), (8, True), (9, False)])
def test_only_a_gpu_newer_than_m2_takes_a_long_inner_dimension(pretend, family, is_split):
    pretend(apple_family=family)
    a = torch.empty(2, 16, 32767, device="meta")
    assert (torch_tiled.explain("bmm", a, a.mT).tile_shape[-1] <= 16384) == is_split


@pytest.mark.parametrize(("macos", "has_fault"), [("", True), ("26.3", True), ("26.4", False)])
def test_the_macos_version_selects_faults(pretend, macos, has_fault):
    pretend(macos=macos)
    assert EXPANDED_FACTOR.affects(platform_of(torch.device("mps"))) == has_fault


def test_a_result_over_one_buffer_is_refused_with_the_facts(pretend):
    pretend()
    a = torch.ones(2**15, 1, device="mps")
    message = r"needs 4\.0 GiB, but mps \(Apple M2\) has .* of 16\.0 GiB, .* under 3\.0 GiB"
    with (
        simulated_mps.watch() as seen,
        pytest.raises(torch_tiled.ResultTooLargeError, match=message),
    ):
        torch_tiled.mm(a, a.mT)
    assert seen.allocations == 0


def test_a_real_gpu_agrees_with_torch_and_the_system(mps):
    if simulated_mps.is_loaded():
        pytest.skip("needs a Mac")
    assert _C.mps.objcxx == "built"
    facts = devices.facts_for(mps)
    assert facts.capacity == torch.mps.recommended_max_memory()
    assert facts.name and facts.max_buffer_bytes >= 2**28
    assert _C.mps.can_multiply() == (facts.macos >= (15,))
    # A Python built against an old SDK is told 10.16 or 16.
    assert int(platform.mac_ver()[0].split(".")[0]) in (facts.macos[0], 10, 16)
