import pytest
import torch

import torch_tiled
from tests.support import simulated_mps
from tests.support.memory import peak_cpu_bytes
from tests.support.simulated_mps.state import state as device_state
from torch_tiled import map_chunks
from torch_tiled.batching import chunks, sizing


def at_most(most, function, dim=0, lengths=None):
    def limited(*tensors):
        if lengths is not None:
            lengths.append(tensors[0].shape[dim])
        if tensors[0].shape[dim] > most:
            raise MemoryError
        return function(*tensors)

    return limited


@pytest.fixture(autouse=True)
def _no_remembered_sizes(monkeypatch):
    """Every `at_most` has the same code, and so would share them."""
    monkeypatch.setattr(chunks, "_sizer", sizing.Sizer())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * y,
        lambda x, y: (x.sum(1), y.long()),
        lambda x, y: {"product": x * y, "more": [x > 0, None]},
        lambda x, y: (x + y).max(1),
    ],
)
def test_gathers_tensors_tuples_and_dicts(function, device):
    x, y = torch.randn(23, 4).to(device), torch.randn(23, 1).to(device)
    result, expected = map_chunks(at_most(5, function), x, y), function(x, y)
    assert type(result) is type(expected)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dim", [1, -1])
def test_along_another_dimension(dim):
    x = torch.randn(3, 11)
    assert torch.equal(map_chunks(at_most(2, lambda x: x.cumsum(0), dim), x, dim=dim), x.cumsum(0))


def test_only_a_failed_slice_is_repeated_and_the_size_is_remembered():
    x, lengths = torch.arange(20), []
    function = at_most(10, torch.neg, lengths=lengths)
    assert torch.equal(map_chunks(function, x), -x)
    assert torch.equal(map_chunks(function, x), -x)
    assert lengths == [20, 10, 10, 10, 10]


@pytest.mark.parametrize("length", [0, 6])
def test_what_fits_is_one_call_and_no_copy(length):
    results = []
    result = map_chunks(lambda x: results.append(x + 1) or results[-1], torch.zeros(length, 2))
    assert len(results) == 1 and result is results[0]


def test_a_model_is_a_function():
    class Model(torch.nn.Linear):
        dtype = torch.float32  # As in transformers.

    model, x = Model(3, 2), torch.randn(5, 3)
    assert torch.equal(map_chunks(model, x), model(x))


def test_the_budget_holds_beside_a_larger_result():
    x, weight, budget = torch.randn(4000, 8), torch.randn(8, 400), 2**19
    with torch_tiled.config(memory_budget=budget), peak_cpu_bytes() as peak:
        result = map_chunks(lambda x: (x @ weight).relu()[:, :50], x)
    assert budget < result.nbytes < peak.bytes <= result.nbytes + budget
    torch.testing.assert_close(result, (x @ weight).relu()[:, :50])


@pytest.mark.parametrize("dim", [0, 1])
def test_an_unpatched_op_on_an_oversize_tensor(dim, mps):
    x = torch.randn(40, 30)
    on_device = x.to(mps)
    with simulated_mps.tiny(100), simulated_mps.watch() as seen:
        result = map_chunks(lambda part: part.cumsum(1 - dim), on_device, dim=dim)
    assert seen.ops.count("cumsum") == (14, 15)[dim]
    assert torch.equal(result.cpu(), x.cumsum(1 - dim))


def test_gradients_reach_inputs_and_captured_tensors():
    def mapped(x, weight):
        return map_chunks(at_most(2, lambda part: (part @ weight).sin()), x)

    inputs = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (5, 2)]
    assert torch.autograd.gradcheck(mapped, inputs)


def test_a_result_that_cannot_fit_is_refused_after_one_slice():
    x, lengths = torch.zeros(1).expand(2**20), []
    wide = at_most(1, lambda part: part[:, None].expand(-1, 2**20), lengths=lengths)
    with pytest.raises(torch_tiled.ResultTooLargeError, match=r"map_chunks.*4\.0 TiB"):
        map_chunks(wide, x)
    assert lengths.count(1) == 1


@pytest.mark.parametrize(
    ("error", "text", "call"),
    [
        (TypeError, "at least one tensor", lambda x: map_chunks(torch.neg)),
        (TypeError, "pass a function", lambda x: map_chunks(x, x)),
        (TypeError, "tensor 1 must be a Tensor", lambda x: map_chunks(torch.add, x, 1)),
        (RuntimeError, "at least 1-D", lambda x: map_chunks(torch.neg, x[0])),
        (IndexError, "Dimension out of range", lambda x: map_chunks(torch.neg, x, dim=1)),
        (RuntimeError, r"lengths \[6, 5\]", lambda x: map_chunks(torch.add, x, x[1:])),
        (RuntimeError, r"returned shape \[\]", lambda x: map_chunks(torch.sum, x)),
        (TypeError, "returned a int", lambda x: map_chunks(len, x)),
        (MemoryError, "^$", lambda x: map_chunks(at_most(0, torch.neg), x)),
        (
            RuntimeError,
            "same kind of result",
            lambda x: map_chunks(at_most(3, lambda part: part.float() if part[0] else part), x),
        ),
    ],
)
def test_bad_input(error, text, call):
    with pytest.raises(error, match=text):
        call(torch.arange(6))


def test_the_first_slice_gives_way_to_the_result(mps):
    x = torch.arange(1024.0).to(mps)
    widened = at_most(512, lambda part: part[:, None].expand(-1, 256).contiguous())
    with simulated_mps.limits(max_total_bytes=2**40):  # Restored on exit.
        device_state().max_total_bytes = device_state().live_bytes + 2**20 * 5 // 4
        result = map_chunks(widened, x)
    assert torch.equal(result.cpu(), x.cpu()[:, None].expand(-1, 256))
