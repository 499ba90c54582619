"""A faulty route ends in a right answer and one warning, and verdicts are remembered."""

import json
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

import torch_tiled
from torch_tiled import _C
from torch_tiled.backends.gpu import self_check, verdicts
from torch_tiled.backends.gpu.route import RouteWarning
from torch_tiled.backends.mps.products import multiply
from torch_tiled.common import isolation
from torch_tiled.tiling.devices import facts_for

MPS = torch.device("mps", 0)
FAULTY_CHILD = """
import os, time
from tests.support import simulated_mps
simulated_mps.load()
from tests.support import native_routes
from torch_tiled import _C

with native_routes.stand_ins():
    real = _C.mps.multiply
    _C.mps.multiply = lambda left, right, result, *rest: {fault}
    {program}
"""


@pytest.fixture
def child(unchecked_mac, monkeypatch):
    """Takes the place of the child process, and passes."""
    run = Mock(return_value=isolation.Outcome(self_check.PASSED))
    monkeypatch.setattr(isolation, "run", run)
    return run


def two_products():
    """Checks their results. Returns the route that they took, and the warnings."""
    a = torch.randint(-2, 3, (2, 37, 5)).float()
    with torch_tiled.config(max_elements=600), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.equal(torch.bmm(a.to("mps"), a.to("mps").mT).cpu(), a @ a.mT)
    assert all(each.category is RouteWarning for each in caught)
    return torch_tiled.stats()["bmm"].route, [str(each.message) for each in caught]


def is_trusted_in_a_new_process():
    verdicts._known.clear()
    return verdicts.is_trusted(multiply, MPS)


def plant_in_child(monkeypatch, fault):
    program = FAULTY_CHILD.format(fault=fault, program=verdicts._CHILD_PROGRAM)
    monkeypatch.setattr(verdicts, "_CHILD_PROGRAM", program)


def test_a_sound_route_passes_in_a_child(unchecked_mac, monkeypatch):
    plant_in_child(monkeypatch, "real(left, right, result, *rest)")
    monkeypatch.setenv("TORCH_TILED_MEMORY_BUDGET", "1")  # Which the child must not see.
    assert two_products() == ("objective-c++", [])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("real(left, right + 4, result, *rest)", "where the CPU has"),
        ("os.abort()", "died (Abort"),
        ("time.sleep(600)", "hung for 6 s"),
    ],
    ids=["wrong", "aborting", "hanging"],
)
def test_a_planted_route(unchecked_mac, monkeypatch, fault, reason):
    plant_in_child(monkeypatch, fault)
    if "hung" in reason:
        monkeypatch.setattr(verdicts, "_PATIENCE_SECONDS", 6)
    monkeypatch.setattr(_C.mps, "multiply", Mock(side_effect=AssertionError("it was used")))
    route, (warning,) = two_products()
    assert route == "portable" and reason in warning and "torch_tiled doctor" in warning


def test_a_child_that_ends_early_has_not_passed(child):
    child.return_value = isolation.Outcome("")
    route, (warning,) = two_products()
    assert route == "portable" and "ended early" in warning


def test_a_gpu_without_room_for_the_child_is_tried_again_in_the_next_process(
    child, monkeypatch, capsys
):
    monkeypatch.setattr(self_check, "check", Mock(side_effect=torch.OutOfMemoryError))
    monkeypatch.setattr(torch.backends.cuda, "matmul", Mock())
    self_check.main("products", "mps")
    child.return_value = isolation.Outcome(capsys.readouterr().out)
    route, (warning,) = two_products()
    assert route == "portable" and "no room on the GPU" in warning
    child.return_value = isolation.Outcome(self_check.PASSED)
    assert is_trusted_in_a_new_process()


def test_an_error_of_a_command_buffer(child, monkeypatch):
    monkeypatch.setattr(_C.mps, "multiply", Mock(side_effect=RuntimeError("GPU Timeout Error")))
    route, (warning,) = two_products()
    assert route == "portable" and "GPU Timeout Error" in warning


def test_objective_cxx_that_failed_to_build_is_reported(child, monkeypatch):
    monkeypatch.setattr(_C.mps, "objcxx", "failed")
    route, (warning,) = two_products()
    assert route == "portable" and "failed to build" in warning and not child.called


def test_macos_14_takes_the_portable_route_in_silence(child, monkeypatch):
    monkeypatch.setattr(_C.mps, "can_multiply", lambda: False)
    assert two_products() == ("portable", []) and not child.called
    assert verdicts.examine(multiply, MPS) == verdicts.Verdict("unavailable", "it needs macOS 15")


def test_a_frozen_app_is_not_started_again(child, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert two_products() == ("portable", []) and not child.called


def test_plans_and_the_portable_backend_start_no_child(child):
    a = torch.empty(32, 20064, 128, device="meta")
    assert torch_tiled.explain("bmm", a, a.mT).route == "objective-c++"
    with torch_tiled.config(backend="portable"):
        assert two_products() == ("portable", [])
    assert not child.called


def test_threads_and_later_processes_share_one_check(child):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(verdicts.is_trusted, [multiply] * 8, [MPS] * 8))
    assert is_trusted_in_a_new_process() and child.call_count == 1


@pytest.mark.parametrize("is_inconclusive", [False, True])
def test_a_failure_is_remembered_unless_it_is_inconclusive(child, is_inconclusive):
    child.return_value = isolation.Outcome(failure="died", is_inconclusive=is_inconclusive)
    for _ in range(2):
        with pytest.warns(RouteWarning):
            assert not is_trusted_in_a_new_process()
    assert child.call_count == 1 + is_inconclusive
    child.return_value = isolation.Outcome(self_check.PASSED)
    assert verdicts.examine(multiply, MPS).status == "passed" and is_trusted_in_a_new_process()


@pytest.mark.parametrize("change", ["package", "torch", "macos", "gpu", "language"])
def test_a_verdict_holds_for_one_set_of_versions(child, monkeypatch, change):
    assert is_trusted_in_a_new_process()
    facts = facts_for(torch.device("mps"))
    target, name, value = {
        "package": (verdicts, "VERSION", "99"),
        "torch": (torch, "__version__", "99"),
        "macos": (verdicts, "facts_for", lambda _: replace(facts, macos=(99,))),
        "gpu": (verdicts, "facts_for", lambda _: replace(facts, name="Apple M99")),
        "language": (os, "environ", {**os.environ, "PYTORCH_MPS_METAL_VERSION": "3.1"}),
    }[change]
    monkeypatch.setattr(target, name, value)
    assert is_trusted_in_a_new_process() and child.call_count == 2


@pytest.mark.parametrize(
    "contents", [b"", b"\xff\x00", b'{"status": "pas', b"[1]", b'{"status": 1, "reason": 2}']
)
def test_a_corrupt_cache_is_replaced(child, tmp_path, contents):
    assert is_trusted_in_a_new_process()
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(contents)
    assert is_trusted_in_a_new_process() and child.call_count == 2
    assert json.loads(file.read_text())["status"] == "passed"


def test_an_unwritable_cache_is_harmless(child, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert two_products() == ("objective-c++", [])
