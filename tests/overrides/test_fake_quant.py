import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization

import torch_tiled
from tests.support import simulated_mps
from tests.support.fake_quant import LEVELS, assert_as_torch, grid_for, learnable, with_gradients
from tests.support.memory import peak_cpu_bytes
from tests.support.tiling import expect_tiling, patched, tiny, unpatched

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(torch.ao|reduce_range)")


def per_tensor(x, scale, zero_point):
    return torch.fake_quantize_per_tensor_affine(x, 0.1, 7, *LEVELS)


def per_tensor_from_tensors(x, scale, zero_point):
    return torch.fake_quantize_per_tensor_affine(x, scale[0], zero_point[0].int(), *LEVELS)


def per_channel(x, scale, zero_point):
    return torch.fake_quantize_per_channel_affine(x, scale, zero_point.int(), 1, *LEVELS)


def fractional_zero_point(x, scale, zero_point):
    return torch.fake_quantize_per_channel_affine(x, scale, zero_point + 0.3, 1, *LEVELS)


def learnable_per_tensor(x, scale, zero_point):
    grid = scale[:1], zero_point[:1] + 0.3
    return torch._fake_quantize_learnable_per_tensor_affine(x, *grid, *LEVELS, 0.25)


def learnable_per_channel(x, scale, zero_point):
    grid = scale, zero_point + 0.3
    return torch._fake_quantize_learnable_per_channel_affine(x, *grid, 1, *LEVELS, 0.25)


FIXED = [per_tensor, per_tensor_from_tensors, per_channel, fractional_zero_point]
CALLS = [*FIXED, learnable_per_tensor, learnable_per_channel]


def run(call, device):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 4, 5, 6)
    tensors = [each.to(device) for each in (x, *grid_for(x, 1))]
    leaves = [each.requires_grad_() for each in tensors[: 1 if call in FIXED else 3]]
    y = call(*tensors)
    return [each.cpu() for each in (y, *torch.autograd.grad(y, leaves, grad.to(device)))]


def assert_matches_the_cpu(call, device):
    expected = run(call, "cpu")
    with patched(device), tiny(device, 50), expect_tiling("fake_quantize"):
        found = run(call, device)
    # With a fractional zero point the CPU works in float64, which MPS lacks.
    rounding = 2**-22 if call is fractional_zero_point else 0
    torch.testing.assert_close(found[:2], expected[:2], rtol=rounding, atol=0)
    torch.testing.assert_close(found[2:], expected[2:])


@pytest.mark.parametrize("call", CALLS)
def test_stock_call_matches_the_cpu(call, device):
    assert_matches_the_cpu(call, device)


@pytest.mark.parametrize("call", CALLS)
def test_stock_call_on_metal(call, native_mps):
    assert_matches_the_cpu(call, native_mps)
    route = torch_tiled.stats()["fake_quantize"].route
    assert route == ("portable" if call is fractional_zero_point else "metal")


@pytest.mark.parametrize("call", CALLS)
def test_stock_call_needs_the_patch(call, mps):
    with simulated_mps.limits(), unpatched("fake_quantize"), pytest.raises(NotImplementedError):
        run(call, mps)


@pytest.mark.parametrize("call", CALLS)
def test_safe_calls_reach_the_original(call):
    before = torch_tiled.stats()
    with patched("cpu"):
        run(call, "cpu")
    assert torch_tiled.stats() == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("axis", [None, 0])
def test_learnable_ops_take_half_types(axis, dtype, mps):
    assert_as_torch(learnable, torch.randn(5, 60).to(dtype), axis, mps)


def test_the_learnable_backward_keeps_the_budget():
    x, grad = torch.randn(2, 300, 300)
    tensors = [x, *grid_for(x, None)]
    with patched("cpu"), torch_tiled.config(memory_budget=10_000), peak_cpu_bytes() as peak:
        with_gradients(learnable, tensors, grad)
    assert peak.bytes < 2 * x.nbytes + 10_000


def test_malformed_calls_raise(mps):
    x, ones = torch.ones(2, 3).to(mps), torch.ones(2).to(mps)
    with pytest.raises(RuntimeError, match="has 3 channels"):
        torch.fake_quantize_per_channel_affine(x, ones, ones.int(), 1, 0, 255)
    with pytest.raises(RuntimeError, match="must be between"):
        torch.fake_quantize_per_tensor_affine(x, 0.1, 300, 0, 255)


FUSED = {
    "affine": quantization.default_fused_act_fake_quant,
    "symmetric": quantization.default_fused_wt_fake_quant,
    "per channel": quantization.default_fused_per_channel_wt_fake_quant,
}
RANGES = {
    "both signs": lambda x: x,
    "positive": torch.relu,
    "negative": lambda x: -1 - x.abs(),
    "tiny": lambda x: x * 1e-5,
    "zero": torch.zeros_like,
}


@pytest.mark.parametrize("values", RANGES)
@pytest.mark.parametrize("kind", FUSED)
def test_fused_observer_follows_the_cpu(kind, values, mps):
    stock, ours = FUSED[kind](), FUSED[kind]().to(mps)
    for step, (observes, quantizes) in enumerate([(1, 1), (1, 1), (0, 1), (1, 0), (1, 1)]):
        x = RANGES[values](torch.randn(4, 5, 6) * (1 + step))
        for module in (stock, ours):
            module.enable_observer(observes)
            module.enable_fake_quant(quantizes)
        on_device = x.to(mps)
        with tiny(mps, 50), expect_tiling("fake_quantize"):
            found = ours(on_device)
        expected = stock(x)
        state = {name: each.cpu() for name, each in ours.state_dict().items()}
        torch.testing.assert_close(state, dict(stock.state_dict()), rtol=1e-6, atol=0)
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("version", [0, 1], ids=["separate observers", "fused observers"])
def test_a_stock_qat_model_trains(version, mps):
    stock = nn.Sequential(
        quantization.QuantStub(),
        nn.Conv2d(2, 4, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(36, 3),
        quantization.DeQuantStub(),
    )
    stock.qconfig = quantization.get_default_qat_qconfig("x86", version)
    quantization.prepare_qat(stock, inplace=True)
    ours = copy.deepcopy(stock).to(mps)
    images, labels = torch.randn(12, 2, 5, 5), torch.arange(12) % 3

    def losses(model, device):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        for _ in range(8):
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    found = list(losses(ours, mps))
    assert found[-1] < 0.7 * found[0]
    assert found == pytest.approx(list(losses(stock, "cpu")), rel=0.01)


def test_the_fused_observer_reads_nothing_on_the_host(mps):
    module, x = FUSED["per channel"]().to(mps), torch.randn(3, 8).to(mps)
    with simulated_mps.watch() as seen:
        module(x)
    assert seen.host_reads == seen.synchronizations == 0
