import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_tiled
from tests.support import simulated_mps
from tests.support.memory import peak_cpu_bytes
from tests.support.processes import run_python
from torch_tiled.quant import HistogramObserver, calibrate


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.events = []

    def start_calibration(self):
        self.events.append("start")

    def finish_calibration(self):
        self.events.append("finish")

    def forward(self, x):
        self.events.append((self.training, torch.is_grad_enabled()))
        return x


def test_it_runs_in_eval_mode_between_the_hooks_and_restores_each_mode():
    model = nn.Sequential(Recorder(), nn.BatchNorm1d(3), nn.Dropout().eval())
    assert calibrate(model, torch.randn(8, 3).split(4)) is model
    assert model[0].events == ["start", (False, False), (False, False), "finish"]
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failure_still_finishes_and_is_not_hidden(failure):
    def batches():
        yield torch.ones(2)
        raise failure("the cause")

    model = nn.Sequential(Recorder(), Recorder())
    model[0].finish_calibration = lambda: 1 / 0
    with pytest.raises(failure, match="the cause"):
        calibrate(model, batches())
    assert model[1].events[-1] == "finish" and model.training
    with pytest.raises(ZeroDivisionError):
        calibrate(model, [torch.ones(2)])


X = torch.arange(12.0).view(6, 2)


@pytest.mark.parametrize(
    ("batches", "options", "seen"),
    [
        (DataLoader(TensorDataset(X, X[:, 0]), batch_size=4), {}, 12),
        ([{"x": X}], {}, 12),
        (iter(X), {"max_batches": 2}, 4),
        ([("name", X)], {"forward": lambda model, batch: model(batch[1])}, 12),
    ],
)
def test_forms_of_batches(batches, options, seen):
    assert calibrate(HistogramObserver(), batches, **options).histogram.sum() == seen


def test_batches_move_to_the_device(mps):
    model = nn.Sequential(nn.Linear(2, 3), HistogramObserver()).to(mps)
    calibrate(model, [X, (X, "label")], device=mps)
    assert model[1].histogram.sum().item() == 36


def test_memory_is_flat_over_100_batches(device):
    def peak_over(count):
        model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), HistogramObserver()).to(device)
        growing = (torch.randn(32, 16) * 1.1**step for step in range(count))
        with peak_cpu_bytes() if device.type == "cpu" else simulated_mps.watch() as seen:
            calibrate(model, growing, device=device)
        assert model[2].histogram.sum().item() == count * 32 * 64
        return seen.bytes if device.type == "cpu" else seen.peak_bytes

    assert peak_over(100) == peak_over(3)


@pytest.mark.parametrize(("batches", "shown"), [(list(X), "%|"), (iter(X), "done in")])
def test_progress(batches, shown, capsys):
    with torch_tiled.config(progress=True):
        calibrate(HistogramObserver(), batches)
    bar = capsys.readouterr().err
    assert "calibrate" in bar and shown in bar


@pytest.mark.parametrize(
    ("model", "batches", "options", "kind", "message"),
    [
        (torch.relu, [X], {}, TypeError, "nn.Module"),
        (nn.ReLU(), X, {}, TypeError, r"Pass \[batch\]"),
        (nn.ReLU(), 3, {}, TypeError, "iterable"),
        (nn.ReLU(), [], {}, ValueError, "batches is empty"),
        (nn.ReLU(), [X], {"max_batches": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_arguments(model, batches, options, kind, message):
    with pytest.raises(kind, match=f"^calibrate: .*{message}"):
        calibrate(model, batches, **options)


def test_quant_loads_only_what_is_used():
    run_python("""
        import sys, torch_tiled

        assert not [name for name in sys.modules if name.startswith("torch_tiled.quant.")]
        assert set(torch_tiled.quant.__all__) <= set(dir(torch_tiled.quant))
        for name in torch_tiled.quant.__all__:
            assert callable(getattr(torch_tiled.quant, name))
        assert "matplotlib" not in sys.modules and not hasattr(torch_tiled.quant, "missing")
    """)
