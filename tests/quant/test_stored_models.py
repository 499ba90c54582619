"""What release 0.1.0 saved still opens. The files stand for users' own: never make them again."""

from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.processes import run_python
from torch_tiled import quant

STORED = Path(__file__).parent / "stored"


def two_layers():
    return nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 5))


def nf4():
    model = quant.linears_to_nf4(two_layers(), block_size=32, skip="2")
    return quant.linears_to_nf4(model, double_quant=True)


BUILDERS = {
    "nf4": nf4,
    "qat": lambda: quant.prepare_qat(two_layers(), skip="2"),
    "observer": lambda: nn.Sequential(nn.ReLU(), quant.HistogramObserver(method="minmax")),
}


def check(kind, model):
    stored = torch.load(STORED / f"{kind}_state_0.1.0.pt", weights_only=True)
    found = (
        torch.cat(model[1].calculate_qparams()) if kind == "observer" else model(stored["input"])
    )
    torch.testing.assert_close(found, stored["output"])
    assert list(model.state_dict()) == list(stored["state"])


def from_state(kind):
    model = BUILDERS[kind]()
    model.load_state_dict(torch.load(STORED / f"{kind}_state_0.1.0.pt", weights_only=True)["state"])
    return model


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_state_dict(kind):
    check(kind, from_state(kind))


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_whole_model(kind):
    model = torch.load(STORED / f"{kind}_model_0.1.0.pt", weights_only=False)
    check(kind, model)
    model.load_state_dict(from_state(kind).state_dict())
    quant.calibrate(model, [torch.randn(3, 32)])


@pytest.mark.parametrize("kind", ["nf4", "observer"])
def test_our_classes_keep_the_names_that_an_allowlist_goes_by(kind):
    allowed = [nn.Sequential, nn.ReLU, quant.NF4Linear, quant.HistogramObserver]
    with torch.serialization.safe_globals(allowed):
        check(kind, torch.load(STORED / f"{kind}_model_0.1.0.pt", weights_only=True))


def test_everything_works_without_torch_ao():
    run_python("""
        import sys, torch
        sys.modules.update({name: None for name in sys.modules if name.startswith("torch.ao")})
        vars(torch).pop("ao", None)
        sys.modules["torch.ao"] = None

        from torch_tiled.quant import *
        from tests.quant.test_stored_models import BUILDERS, check, from_state

        for kind in BUILDERS:
            check(kind, from_state(kind))
        x = torch.randn(4, 3, 8)
        model = torch.nn.Sequential(torch.nn.Conv1d(3, 2, 3), torch.nn.Linear(6, 2))
        exact = model(x)
        calibrate(prepare_qat(model), [x])
        with packed_activations():
            model(x).sum().backward()
        assert all(each.grad is not None for each in model.parameters())
        assert torch.equal(convert(model)(x), model(x))
        assert 0 < (model(x) - exact).abs().max() < 0.05
        assert not hasattr(HistogramObserver, "with_args")
    """)
