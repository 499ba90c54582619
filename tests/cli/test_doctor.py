import json
import sys
from dataclasses import replace

import pytest
import torch

import torch_tiled
from tests.support.processes import run_python
from torch_tiled import native
from torch_tiled.backends.gpu import route, verdicts
from torch_tiled.backends.gpu.launching import RouteError
from torch_tiled.cli import trials
from torch_tiled.cli.trials import SMALL_TRIAL, TRIALS

CPU = torch.device("cpu")


@pytest.fixture
def without_children(monkeypatch, mps):
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(verdicts, "_ask_child", lambda route, device: verdicts._PASSED)
    monkeypatch.setattr(trials, "attempt", trials.measure)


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
    cases = json.loads(out)["cases"]
    assert [(case["name"], case["backend"]) for case in cases] == [
        (trial.name, backend) for trial in TRIALS for backend in trial.backends
    ]
    assert [case for case in cases if case["status"] != "passed" or not case["seconds"]] == []
    assert {case["route"] for case in cases if case["backend"] == "portable"} == {"portable"}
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


def test_a_case_that_does_not_fit_is_skipped():
    huge = replace(SMALL_TRIAL, shapes=[(1, 2**24, 1)] * 2, result_columns=2**24)
    assert trials.attempt(huge, CPU, "auto") == trials.Measurement(
        "skipped", "its tensors need 1.0 PiB"
    )


def test_a_case_that_aborts_is_a_result(monkeypatch):
    monkeypatch.setattr(trials, "_CHILD_PROGRAM", "import os; os.abort()")
    found = trials.attempt(SMALL_TRIAL, CPU, "auto")
    assert found.status == "failed" and "died (Abort" in found.reason


def test_no_two_chunks_of_an_input_are_alike(monkeypatch):
    monkeypatch.setattr(trials, "_CHUNK", 100)
    values = trials._random((3, 10, 10), torch.float32, CPU)
    assert len(values[:, 0, 0].unique()) == 3 and values.isfinite().all()
