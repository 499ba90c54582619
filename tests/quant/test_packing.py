import contextlib
import gc

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_tiled
from tests.support.fake_quant import same_bits
from tests.support.memory import peak_cpu_bytes
from tests.support.tiling import expect_tiling, tiny
from torch_tiled.quant import fake_quantize, packed_activations

# How a grid is given, and whether something else keeps the quantizer's input.
FORMS = {
    "learnt": {"learns": True},
    "fixed, input kept": {"before": torch.relu},
    "fixed": {},
    "fixed, per channel": {"axis": 1},
    "fixed, two levels": {"levels": (0, 1)},
    "fixed, 12 bits": {"levels": (0, 4095)},
}


def gradients(
    context, device, dtype, learns=False, before=torch.neg, axis=None, levels=(-128, 127)
):
    torch.manual_seed(0)
    x = torch.randn(3, 4, 10)
    x[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    leaves = [each.to(device, dtype).requires_grad_() for each in (x, torch.randn(5, 10))]
    channels = 1 if axis is None else 4
    scale = (torch.rand(channels) / 100 + 0.01).to(device).requires_grad_(learns)
    with context():
        y = fake_quantize(before(leaves[0]), scale, 1, *levels, axis=axis)
        out = F.linear(y, fake_quantize(leaves[1], 0.02, 0, -128, 127))
    grad = torch.randn(out.shape).to(device, dtype)
    return torch.autograd.grad(out, [*leaves, scale] if learns else leaves, grad)


def assert_unchanged(device, dtype, form):
    plain, packed = (
        gradients(context, device, dtype, **FORMS[form])
        for context in (contextlib.nullcontext, packed_activations)
    )
    assert plain[1].isnan().any() and not plain[1].isnan().all()
    for a, b in zip(plain, packed, strict=True):
        assert same_bits(a.cpu().nan_to_num(7), b.cpu().nan_to_num(7))


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_gradients_keep_their_bits(form, dtype, backend, device):
    with torch_tiled.config(backend=backend):
        assert_unchanged(device, dtype, form)


@pytest.mark.parametrize("form", ["fixed", "fixed, per channel"])
def test_codes_at_each_simd_level(form, simd_level):
    assert_unchanged("cpu", torch.float16, form)


@pytest.mark.parametrize("form", FORMS)
def test_gradients_keep_their_bits_on_gpu_kernels(form, native_gpu):
    assert_unchanged(native_gpu, torch.float32, form)


@pytest.mark.parametrize("learns", [False, True])
def test_unpacking_is_tiled(learns, device):
    x, weight = (torch.randn(9, 20).to(device).requires_grad_() for _ in range(2))
    with tiny(device, 50), expect_tiling("packed_activations"):
        with packed_activations():
            y = fake_quantize(x, torch.tensor(0.1, requires_grad=learns), 0, -128, 127)
            product = y * weight
        product.backward(torch.ones(9, 20).to(device))
    assert torch.equal(weight.grad.cpu(), y.cpu())


@pytest.mark.parametrize(
    "learns, activation, plain_bytes, packed_bytes",
    [(True, torch.neg, 8, 4), (False, torch.relu, 9, 4), (False, torch.neg, 5, 2)],
)
def test_bytes_kept_for_each_value(learns, activation, plain_bytes, packed_bytes):
    start, weight = torch.randn(2000, 8), torch.eye(8, requires_grad=True)
    scale = torch.tensor(0.1, requires_grad=learns)

    def peak(context, depth):
        with peak_cpu_bytes() as counted, context():
            x = start
            for _ in range(depth):
                x = F.linear(fake_quantize(activation(x), scale, 0, -128, 127), weight)
        return counted.bytes

    for context, kept in (
        (contextlib.nullcontext, plain_bytes),
        (packed_activations, packed_bytes),
    ):
        each = (peak(context, 8) - peak(context, 4)) / 4 / start.numel()
        assert each == pytest.approx(kept, abs=0.01)


def test_a_dropped_graph_is_freed_without_the_garbage_collector():
    x, weight = torch.randn(2000, 8), torch.eye(8, requires_grad=True)

    def peak(passes):
        with peak_cpu_bytes() as counted, packed_activations():
            for _ in range(passes):
                F.linear(fake_quantize(F.linear(x, weight).relu(), 0.1, 0, 0, 255), weight).exp()
        return counted.bytes

    gc.disable()
    try:
        assert peak(20) == peak(1)
    finally:
        gc.enable()


def test_a_result_changed_in_place_is_kept_as_it_is():
    x, weight = torch.randn(2, 9, requires_grad=True), torch.ones(2, 9, requires_grad=True)
    with packed_activations():
        y = fake_quantize(x, 0.1, 0, -128, 127).add_(1)
        (y * weight).sum().backward()
    assert torch.equal(weight.grad, y)


def test_a_fixed_grid_may_move_before_backward():
    scale, weight = torch.tensor([0.1]), torch.ones(9, requires_grad=True)
    with packed_activations():
        y = fake_quantize(torch.randn(9), scale, 0, -128, 127)
        loss = (y * weight).sum()
    scale.fill_(5)
    loss.backward()
    assert torch.equal(weight.grad, y)


def test_changing_a_saved_tensor_is_still_an_error():
    x = torch.randn(9, requires_grad=True) + 1
    with packed_activations():
        loss = fake_quantize(x, torch.tensor(0.1, requires_grad=True), 0, 0, 255).square().sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_second_derivatives_and_checkpoints(checkpointed):
    x, scale = torch.randn(30, requires_grad=True), torch.tensor(0.1, requires_grad=True)

    def loss(x):
        return (fake_quantize(x, scale, 0, -8, 7) * fake_quantize(-x, 0.2, 0, -8, 7)).sum()

    def second(context):
        with context():
            total = checkpoint(loss, x, use_reentrant=False) if checkpointed else loss(x)
        (first,) = torch.autograd.grad(total, x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, scale])

    assert all(map(same_bits, second(contextlib.nullcontext), second(packed_activations)))
