"""The cases of `doctor --full`, on a real Apple GPU."""

import pytest

from tests.support import simulated_mps
from torch_tiled.cli import cases, trials

pytestmark = [pytest.mark.slow, pytest.mark.skipif(simulated_mps.is_loaded(), reason="needs a Mac")]


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("trial", trials.TRIALS, ids=lambda trial: trial.name)
def test_case(mps, trial, backend):
    found = cases.attempt(trial, mps, backend)
    if found.status == "skipped":
        pytest.skip(found.reason)
    assert found.status == "passed", found.reason
