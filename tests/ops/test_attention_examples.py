import runpy

import pytest

import torch_tiled
from tests.support import simulated_mps
from tests.support.processes import ROOT
from tests.support.tiling import expect_tiling

pytestmark = pytest.mark.slow


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


@pytest.mark.parametrize(("attention", "op"), [("sdpa", "attention"), ("eager", "softmax")])
def test_a_language_model_trains_where_stock_fails_in_attention(attention, op, mps):
    pytest.importorskip("transformers")
    failure, errors = example("language_model")(["--attention", attention])
    if simulated_mps.is_loaded():
        assert f"in bmm, the result has {4 * 12 * 920 * 920} elements" in failure
    # In each of six layers. Forward needs no cut where the flash kernel takes it.
    assert torch_tiled.stats()[op].calls == torch_tiled.stats()[f"{op}_backward"].calls_tiled == 6
    assert errors["logits"] < 1e-5 and errors["worst gradient"] < 1e-3


@pytest.mark.parametrize("shape", ["32x20064x128", "12x29640x64"])
def test_real_sizes_match_float64(shape, device):
    with expect_tiling("attention"):
        assert example("long_attention")(["--shape", shape, "--device", device.type]) < 1e-5


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_a_real_size_with_causality(backend, device):
    arguments = ["--shape", "12x29640x64", "--causal", "--backend", backend]
    with expect_tiling("attention"):
        assert example("long_attention")([*arguments, "--device", device.type]) < 1e-5
