"""Every operator that torch has samples for, past the limit, against the CPU."""

import random
import warnings

import pytest

from tests.support import sweep
from tests.support.tiling import playing

VERSIONS = pytest.mark.parametrize(
    "version", [None, "2.10", "2.16"], ids=["installed", "2.10", "2.16"]
)


def outcomes_of(operators, version, pick=list):
    with playing(version), warnings.catch_warnings():
        found = {name: sweep.sweep(info, pick=pick) for name, info in operators}
    assert {name: each.failures[0] for name, each in found.items() if each.failures} == {}
    return found


@VERSIONS
def test_a_seeded_part(version, mps):
    chance = random.Random(version or "")
    operators = chance.sample(sorted(sweep.operators().items()), 150)
    found = outcomes_of(operators, version, lambda all: chance.sample(all, min(len(all), 2)))
    assert sum(bool(each.taken_over) for each in found.values()) > 60


@pytest.mark.slow
@VERSIONS
def test_all(version, mps):
    found = outcomes_of(sweep.operators().items(), version)
    ran = [name for name, each in found.items() if each.runs and not sweep.needs_whole_slices(name)]
    on_host = [name for name in ran if found[name].on_host]
    assert len(ran) > 500 and len(on_host) <= len(ran) / 10, on_host
