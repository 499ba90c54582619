import json
import sys
from dataclasses import replace

import pytest
import torch

import torch_tiled
from tests.support import simulated_mps
from tests.support.processes import run_python
from tests.support.tiling import playing
from torch_tiled.backends.gpu import route, verdicts
from torch_tiled.backends.gpu.launching import RouteError
from torch_tiled.cli import cases, probes, trials
from torch_tiled.cli.probes import PROBES
from torch_tiled.cli.trials import SMALL_TRIAL, TRIALS
from torch_tiled.common import native
from torch_tiled.overrides import guards
from torch_tiled.overrides.gate import build
from torch_tiled.overrides.python_check import PythonKernels
from torch_tiled.table import Platform

CPU = torch.device("cpu")


@pytest.fixture
def without_children(monkeypatch, mps):
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(verdicts, "_ask_child", lambda route, device: verdicts._PASSED)
    monkeypatch.setattr(cases, "attempt", cases.measure)
    monkeypatch.setattr(probes, "PROBES", [])
    yield
    torch_tiled.patch()


def shrunk(trial):
    def shrink(length):
        return length if length <= 16 else 17 + length % 7 if length % 64 else 64

    shapes = [tuple(map(shrink, shape)) for shape in trial.shapes]
    return replace(trial, shapes=shapes, result_columns=shrink(trial.result_columns))


def test_a_healthy_machine():
    done = run_python("from torch_tiled.cli import main; exit(main(['doctor', '--json']))")
    report = json.loads(done.stdout)
    assert report["versions"]["torch"] == torch.__version__
    assert report["cpu"]["simd_level"] == native.simd_level()
    assert 0 < report["limits"]["memory_budget_bytes"] < report["device"]["capacity_bytes"]
    statuses = {each["name"]: each["status"] for each in report["routes"]}
    assert statuses.pop("portable") == statuses.pop("cpu") == "passed"
    assert list(statuses) == [f"mps {name}" for name in route.all_routes()]
    assert sys.platform == "darwin" or set(statuses.values()) == {"unavailable"}
    assert report["failures"] == 0 and "cases" not in report


def test_a_new_route_is_listed_and_its_failure_sets_the_exit_code(
    command, without_children, monkeypatch
):
    def obstacle(device):
        raise RouteError("planted fault")

    assert command("doctor").code == 0
    monkeypatch.setattr(route, "_declared", route.all_routes())
    route.native_route("newcomer", reference=None, cases=list, obstacle=obstacle)(None)
    code, out, _ = command("doctor")
    words = " ".join(out.split())
    assert code == 1 and "mps newcomer failed planted fault" in words and "1 failed" in words
    assert "max_elements 2,147,483,647" in words and "patched yes" in words


def test_full_times_and_checks_every_case(command, without_children, monkeypatch):
    monkeypatch.setattr(trials, "TRIALS", [shrunk(trial) for trial in TRIALS])
    code, out, _ = command("doctor --full --json")
    listed = json.loads(out)["cases"]
    assert [(case["name"], case["backend"]) for case in listed] == [
        (trial.name, backend) for trial in TRIALS for backend in trial.backends
    ]
    assert [case for case in listed if case["status"] != "passed" or not case["seconds"]] == []
    assert {case["route"] for case in listed if case["backend"] == "portable"} == {"portable"}
    assert code == 0


@pytest.mark.parametrize("fault", [1.0, float("nan")])
@pytest.mark.parametrize(("culprit", "code"), [("ours", 1), ("stock", 0)])
def test_a_wrong_last_row_fails_a_case(
    command, without_children, monkeypatch, fault, culprit, code
):
    def wrong(x1, x2):
        result = torch_tiled.cdist(x1, x2)
        result[-1, -1] += fault if x1.is_mps else 0
        return result

    planted = replace(SMALL_TRIAL, stock_survives=True, **{culprit: wrong})
    monkeypatch.setattr(trials, "TRIALS", [planted])
    finished = command("doctor --full")
    assert finished.code == code and "small failed" in " ".join(finished.out.split())


@pytest.mark.parametrize("trial", [t for t in TRIALS if t.is_patched], ids=lambda t: t.name)
def test_the_cases_in_plain_torch_are_deferred(trial, mps, without_children):
    torch_tiled.unpatch()  # As in the child.
    shapes = [(min(batch, 2), rows // 100, 8) for batch, rows, _ in trial.shapes]
    with torch_tiled.config(defer_above="100 KiB"):
        found = cases.measure(replace(trial, shapes=shapes), mps, "auto")
    assert found.status == "passed" and "deferred" in found.route, found
    assert "materialized" not in found.route


def test_a_case_that_does_not_fit_is_skipped():
    huge = replace(SMALL_TRIAL, shapes=[(1, 2**24, 1)] * 2, result_columns=2**24)
    assert cases.attempt(huge, CPU, "auto") == cases.Measurement(
        "skipped", "its tensors need 1.0 PiB"
    )


def test_a_case_that_aborts_is_a_result(monkeypatch):
    monkeypatch.setattr(cases, "_CHILD_PROGRAM", "import os; os.abort()")
    found = cases.attempt(SMALL_TRIAL, CPU, "auto")
    assert found.status == "failed" and "died (Abort" in found.reason


def test_no_two_chunks_of_an_input_are_alike(monkeypatch):
    monkeypatch.setattr(cases, "_CHUNK", 100)
    values = cases.random_tensor((3, 10, 10), torch.float32, CPU)
    assert len(values[:, 0, 0].unique()) == 3 and values.isfinite().all()


def test_the_check_in_use_and_a_fresh_try_at_the_native_one(command, without_children, monkeypatch):
    def patch_section():
        return json.loads(command("doctor --json").out)["patch"]

    def refuse(*, retry):
        raise build.Unavailable(f"planted, with {retry=}")

    assert patch_section() == {"check": "native", "why": guards.kernels()[1]}
    monkeypatch.setattr(guards, "kernels", lambda: (PythonKernels(), "it once failed"))
    assert patch_section()["fresh_build"].startswith("passed")
    monkeypatch.setattr(build, "checked_library", refuse)
    fresh_build = "none, as planted, with retry=True"
    assert patch_section() == {
        "check": "python",
        "why": "it once failed",
        "fresh_build": fresh_build,
    }


def test_the_faults_avoided_are_those_of_the_platform(command, without_children, monkeypatch):
    def faults_on(*platform):
        monkeypatch.setattr("torch_tiled.cli.doctor.platform_of", lambda _: Platform(*platform))
        return set(json.loads(command("doctor --json").out)["limits"]["faults_avoided"])

    old, new = faults_on((2, 10), "mps", (15, 0), 7), faults_on((2, 14), "mps", (26, 4), 9)
    assert {"long convolution", "long inner dimension", "half-precision decoding"} <= old - new
    assert "cast to the host" in new - old and "5-D padding" in old & new


def cases_of(command, monkeypatch, chosen):
    monkeypatch.setattr(trials, "TRIALS", [])
    monkeypatch.setattr(probes, "PROBES", chosen)
    code, out, _ = command("doctor --full --json")
    listed = json.loads(out)["cases"]
    return code, *([each for each in listed if each["backend"] == b] for b in ("patch", "torch"))


@pytest.mark.filterwarnings("ignore:Using padding=")
def test_the_patch_cures_each_small_fault(command, without_children, monkeypatch):
    small = [probe for probe in PROBES if not probe.large_tensors]
    code, patched, stock = cases_of(command, monkeypatch, small)
    assert [case for case in patched if case["status"] != "passed"] == [] and code == 0
    for probe, ours, torchs in zip(small, patched, stock, strict=True):
        assert torchs["route"] in (None, "torch")
        assert torchs["fault_expected"] or torchs["status"] == "passed", probe.name
        assert (ours["route"] != "torch") == bool(ours["fault_expected"] or probe.max_elements)
        assert ours["tiles"] > 1 or not probe.max_elements, probe.name


@pytest.mark.parametrize("probe", [each for each in PROBES if each.faults], ids=lambda p: p.name)
def test_each_probe_meets_its_fault(probe, mps, without_children):
    """On the simulated device, at a 4096th of the size if it is large."""
    version = ".".join(map(str, probe.faults[0].since)) or "2.10"
    limit = 2**19 - 1 if probe.large_tensors else None
    with simulated_mps.playing(version, (15, 0)), simulated_mps.limits(max_elements=limit):
        simulated_mps.forget_violations()
        assert cases.measure(narrowed(probe), mps, "torch").status == "failed"
        assert simulated_mps.violations()


def narrowed(probe):
    (rows, columns, *_), *others = probe.shapes if probe.large_tensors else [(0, 0)]
    return replace(probe, shapes=[(rows, columns // 4096), *others]) if rows else probe


def test_the_large_probes_at_a_small_size(command, without_children, monkeypatch):
    large = [narrowed(probe) for probe in PROBES if probe.large_tensors]
    with playing("2.13"), simulated_mps.tiny(2**19 - 1):  # That version has all four faults.
        code, patched, stock = cases_of(command, monkeypatch, large)
    assert [case for case in patched if case["status"] != "passed"] == []
    assert code == 0 and len(patched) == len(stock) == 4
    for ours, torchs in zip(patched, stock, strict=True):
        assert ours["status"] == "passed" and bool(ours["tiles"]) == ours["fault_expected"]
        assert (torchs["status"] == "failed") == torchs["fault_expected"]


def test_a_wrong_last_row_fails_a_probe(command, without_children, monkeypatch):
    def wrong(*inputs):
        losses = probes.CROSS_ENTROPY.call(*inputs)
        losses[-1] *= 0.9 if losses.is_mps else 1
        return losses

    planted = replace(narrowed(probes.CROSS_ENTROPY), call=wrong)
    code, (patched,), _ = cases_of(command, monkeypatch, [planted])
    assert (code, patched["status"]) == (1, "failed")
    words = " ".join(command("doctor --full").out.split())
    assert "failed torch;" in words and "a fault is expected" in words and "1 failed" in words


def test_a_probe_runs_in_a_child():
    (probe,) = (each for each in PROBES if each.name == "histc with many bins")
    assert cases.attempt(probe, CPU, "torch").status == "passed"


@pytest.mark.slow
def test_the_cross_entropy_of_a_language_model_at_real_size(mps):
    """Over 2**31 logits, at the default settings. It takes 9 GB."""
    found = cases.measure(probes.CROSS_ENTROPY, mps, "patch")
    assert found.status == "passed" and found.tiles > 1, found
    assert {"log_softmax", "nll_loss"} <= torch_tiled.stats().keys()
    assert not any(each.calls_on_host for each in torch_tiled.stats().values())
