import os
import sys

import pytest

from torch_tiled.common.isolation import Outcome, run


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("print(6 * 7)", Outcome("42\n")),
        ("raise SystemExit('two\\nlines')", Outcome(failure="failed: two lines")),
        ("import time; time.sleep(600)", Outcome(failure="hung for 2 s")),
    ],
)
def test_outcomes(program, expected):
    assert run(program, seconds=2, environment=os.environ) == expected


@pytest.mark.parametrize(("name", "is_inconclusive"), [("SIGABRT", False), ("SIGKILL", True)])
def test_only_a_programs_own_signals_are_held_against_it(name, is_inconclusive):
    outcome = run(
        f"import signal; signal.raise_signal(signal.{name})", seconds=60, environment=os.environ
    )
    assert outcome.failure.startswith("died") and outcome.is_inconclusive == is_inconclusive


def test_a_missing_interpreter(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    outcome = run("", seconds=60, environment=os.environ)
    assert outcome.failure.startswith("could not start") and outcome.is_inconclusive
