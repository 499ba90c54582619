import pytest
import torch
from torch.nn.functional import linear

import torch_tiled
from tests.support import simulated_mps
from tests.support.gpu import ROUTE
from tests.support.memory import peak_cpu_bytes
from tests.support.nf4 import assert_near
from tests.support.tiling import expect_tiling, tiny
from torch_tiled.backends.shared.nf4_layout import DTYPES
from torch_tiled.quant import NF4Linear, nf4_linear, to_nf4


def exact(x, weight, bias=None):
    x, bias = (None if each is None else each.detach().cpu().double() for each in (x, bias))
    return linear(x, weight.cpu().dequantize(torch.float32).double(), bias)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("double_quant", [False, True])
def test_the_fused_kernel(dtype, double_quant, simd_level):
    shapes = [
        (1, 67, 416, 32),
        (2, 1, 64, 64),
        (7, 130, 192, 64),
        (1, 9, 512, 256),
        (4, 5, 128, 32),
    ]
    for rows, features, inner, block_size in shapes:
        dense = torch.randn(features + 3, inner).to(dtype)
        weight = to_nf4(dense, block_size=block_size, double_quant=double_quant)[3:]
        x, bias = torch.randn(inner, rows).to(dtype).T, torch.randn(features).to(dtype)
        assert_near(linear(x, weight, bias), exact(x, weight, bias))
        assert torch_tiled.stats()["nf4_linear"].route == "cpu, fused"


@pytest.mark.parametrize("double_quant", [False, True])
def test_many_float32_rows_in_both_directions(double_quant, simd_level):
    for rows, features, inner in [(49, 67, 416), (55, 1, 33), (60, 130, 129), (97, 64, 64)]:
        whole = to_nf4(torch.randn(features + 32, inner), block_size=32, double_quant=double_quant)
        weight, bias = whole[32:], torch.randn(features, 2)[:, 1]
        x, grad = torch.randn(inner, rows).T.requires_grad_(), torch.randn(rows, features)
        result = linear(x, weight, bias)
        assert_near(result.detach(), exact(x, weight, bias))
        assert_near(torch.autograd.grad(result, x, grad)[0], grad.double() @ weight.double())
        assert torch_tiled.stats()["nf4_linear_backward"].route == "cpu"


@pytest.mark.parametrize("batch", [(), (2, 3), (2, *[1] * 6), (2, *[1] * 7)])
def test_a_small_call_takes_any_number_of_dimensions(batch):
    weight, x = to_nf4(torch.randn(5, 64)), torch.randn(*batch, 64)
    assert_near(nf4_linear(x, weight), exact(x, weight))


@pytest.mark.counts_work
def test_a_repeated_call_skips_the_planner_unless_it_is_watched_or_limited(monkeypatch):
    layer, x = NF4Linear(64, 300).requires_grad_(False), torch.randn(1, 2, 64)
    with torch.profiler.profile() as profile:
        expected = layer(x)
    assert "torch_tiled::nf4_linear" in [event.name for event in profile.events()]
    with tiny("cpu", 1000), expect_tiling("nf4_linear"):
        assert torch.equal(layer(x), expected)
    for _ in range(3):
        layer(x)
    calls = torch_tiled.stats()["nf4_linear"].calls
    monkeypatch.delattr("torch_tiled.backends.routes.run")
    assert torch.equal(layer(x), expected)
    assert torch_tiled.stats()["nf4_linear"].calls == calls + 1


def check_forward_and_backward(device, dtype, rows, inner, max_inner=None):
    weight = to_nf4(torch.randn(150, inner).to(dtype), block_size=32, double_quant=True)
    x, bias, grad = (
        torch.randn(shape).to(dtype) for shape in ([*rows, inner], [150], [*rows, 150])
    )
    expected = exact(x, weight, bias), grad.double() @ weight.dequantize(torch.float32).double()
    weight, x, bias, grad = (each.to(device) for each in (weight, x, bias, grad))
    with tiny(device, 4000, max_inner), expect_tiling("nf4_linear", "nf4_linear_backward"):
        result = nf4_linear(x.requires_grad_(), weight, bias.requires_grad_())
        grad_x, grad_bias = torch.autograd.grad(result, (x, bias), grad)
    assert_near(result.detach(), expected[0])
    assert_near(grad_x, expected[1])
    assert_near(grad_bias, grad.cpu().double().reshape(-1, 150).sum(0))


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "inner", "max_inner"), [((), 96, None), ((5, 14), 77, None), ((70,), 96, 40)]
)
def test_tiled_forward_and_backward(device, backend, dtype, rows, inner, max_inner):
    with torch_tiled.config(backend=backend):
        check_forward_and_backward(device, dtype, rows, inner, max_inner)


@pytest.mark.parametrize(("rows", "route"), [(6, f"{ROUTE}, fused"), (20, ROUTE)])
def test_tiled_forward_and_backward_on_gpu_kernels(native_gpu, rows, route):
    check_forward_and_backward(native_gpu, torch.float32, (rows,), 72)
    assert torch_tiled.stats()["nf4_linear"].route == route


@pytest.mark.parametrize(
    "x",
    [torch.ones(4, 5, 64).cumsum(0).transpose(0, 1), torch.ones(64).expand(2, 30, 64)],
    ids=["transposed", "expanded"],
)
def test_strided_input(x, device):
    weight, bias = to_nf4(torch.randn(9, 64)), torch.randn(1)
    found = linear(x.to(device), weight.to(device), bias.to(device))
    assert_near(found, exact(x, weight, bias))


@pytest.mark.parametrize(("rows", "features", "inner"), [(0, 3, 64), (2, 0, 64), (2, 3, 0)])
def test_empty(rows, features, inner):
    x, bias = torch.ones(rows, inner, requires_grad=True), torch.randn(features)
    found = linear(x, to_nf4(torch.ones(features, inner)), bias)
    assert torch.equal(found, bias.expand(rows, features))
    found.sum().backward()
    assert torch.equal(x.grad, torch.zeros(rows, inner))


@pytest.mark.parametrize("rows", [1, 60])
def test_the_dense_weight_is_never_held_or_saved(rows):
    layer, x = NF4Linear(1024, 2048), torch.randn(rows, 1024, requires_grad=True)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with peak_cpu_bytes() as peak, hooks:
        layer(x).sum().backward()
    assert peak.bytes < layer.weight.numel() * 4 / 2
    assert sum(tensor.nbytes for tensor in saved) == layer.weight.packed_bytes
    assert layer.weight.grad is None


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_forward_and_backward_keep_to_the_budget(backend):
    layer = NF4Linear(1024, 1024, bias=False, dtype=torch.bfloat16, double_quant=True)
    x, grad = torch.randn(2, 64, 1024).bfloat16()
    with torch_tiled.config(memory_budget=2**18, backend=backend), peak_cpu_bytes() as peak:
        layer(x.requires_grad_()).backward(grad)
    assert peak.bytes <= 2**18 + 2 * x.nbytes


@pytest.mark.parametrize("rows", [1, 60])
def test_reads_no_device_value_on_the_host(mps, rows):
    layer = NF4Linear(128, 96, device=mps, double_quant=True)
    x = torch.randn(rows, 128).to(mps).requires_grad_()
    with simulated_mps.watch() as seen:
        layer(x).sum().backward()
    assert "addmm" in seen.ops
    assert seen.host_reads == 0


def test_transforms_and_second_derivatives():
    weight, x, biases = to_nf4(torch.randn(5, 64)), torch.randn(3, 64), torch.randn(3, 5)
    dense = weight.dequantize()
    for transform in (
        lambda f: torch.func.vmap(f)(x, biases),
        lambda f: torch.func.vmap(f, (1, None))(x.T, biases[0]),
        lambda f: torch.func.vmap(f, (None, 0))(x, biases),
        lambda f: torch.func.jvp(f, (x, biases[0]), (x.flip(0), biases[1])),
        lambda f: torch.func.hessian(lambda x: f(x, None).square().sum())(x[0]),
    ):
        found = transform(lambda x, bias: linear(x, weight, bias))
        expected = transform(lambda x, bias: linear(x, dense, bias))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_autocast_and_inference_mode(device):
    layer, x = NF4Linear(64, 8).to(device), torch.randn(3, 64).to(device)
    with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
        found = layer(x)
    assert found.dtype == torch.bfloat16
    assert_near(found, exact(x.bfloat16(), layer.weight, layer.bias.bfloat16()))


def test_compiles_whole_with_backward():
    layer = NF4Linear(64, 8, double_quant=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (3, 60):
        x = torch.randn(rows, 64, requires_grad=True)
        found, expected = (
            (y := f(x), *torch.autograd.grad(y.square().sum(), (x, layer.bias)))
            for f in (compiled, layer)
        )
        torch.testing.assert_close(found, expected)


def test_backward_refuses_a_weight_that_changed():
    layer = NF4Linear(64, 8)
    result = layer(torch.randn(64, requires_grad=True))
    layer.weight.copy_(torch.ones(8, 64))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("x", "bias", "message"),
    [
        (torch.ones(2, 63), None, "cannot be multiplied"),
        (torch.ones(()), None, "cannot be multiplied"),
        (torch.ones(64), torch.ones(7), "bias has shape"),
        (torch.ones(64).half(), None, "same dtype"),
        (torch.ones(64), torch.ones(8).double(), "same dtype"),
        (torch.ones(64, device="meta"), None, "same device"),
    ],
)
def test_bad_arguments(x, bias, message):
    with pytest.raises(RuntimeError, match=f"nf4_linear: .*{message}"):
        linear(x, to_nf4(torch.ones(8, 64)), bias)
