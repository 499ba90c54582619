import pytest
import torch
from torch.autograd import forward_ad

import torch_tiled
from tests.support import simulated_mps
from tests.support.fake_quant import (
    LEVELS,
    assert_as_torch,
    grid_for,
    learnable,
    same_bits,
    with_gradients,
)
from tests.support.gpu import ROUTE
from tests.support.memory import peak_cpu_bytes
from tests.support.threads import threads
from tests.support.tiling import expect_tiling
from torch_tiled.quant import fake_quantize

HALF_AND_FLOAT = [torch.float32, torch.float16, torch.bfloat16]
BOTH_WAYS = "fake_quantize", "fake_quantize_backward"
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3),
    "with gaps": lambda x: x[1:, :, ::2],
    "expanded": lambda x: x[:, :1].expand_as(x),
}


@pytest.fixture(params=["auto", "portable"])
def backend(request):
    with torch_tiled.config(backend=request.param):
        yield request.param


def routes():
    return [torch_tiled.stats()[op].route for op in BOTH_WAYS]


@pytest.mark.parametrize("dtype", HALF_AND_FLOAT)
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_kernels_match_torch(axis, dtype, simd_level):
    assert_as_torch(fake_quantize, torch.randn(3, 70, 37).to(dtype), axis)
    assert routes() == ["cpu", "cpu"]


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiles_match_torch(layout, axis, device, backend):
    with expect_tiling(*BOTH_WAYS):
        x = LAYOUTS[layout](torch.randn(4, 5, 6, 3))
        assert_as_torch(fake_quantize, x, axis, device, max_elements=50)


@pytest.mark.parametrize("dtype", HALF_AND_FLOAT)
@pytest.mark.parametrize("axis", [None, 0, 1, 2])
def test_the_gpu_route_matches_torch(axis, dtype, native_gpu):
    x = torch.randn(3, 5, 41).to(dtype)
    assert_as_torch(fake_quantize, x, axis, native_gpu)
    with expect_tiling(*BOTH_WAYS):
        assert_as_torch(fake_quantize, x.transpose(0, 1), axis, native_gpu, max_elements=250)
    assert routes() == [ROUTE, ROUTE]


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_threads_change_no_bit(axis):
    x, grad = torch.randn(2, 3000, 100)
    assert_as_torch(fake_quantize, x, axis)
    tensors, results = [x, *grid_for(x, axis)], []
    for count in (1, 3):
        with threads(count):
            results.append(with_gradients(fake_quantize, tensors, grad, axis=axis))
    assert all(map(same_bits, *results))


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.counts_work
def test_a_repeated_call_skips_the_planner_and_gives_the_same_bits(axis, monkeypatch):
    x, grad = torch.randn(2, 3, 5, 70)
    tensors = [x, *grid_for(x, axis)]
    planned = with_gradients(fake_quantize, tensors, grad, max_elements=10**6, axis=axis)
    for _ in range(3):
        with_gradients(fake_quantize, tensors, grad, axis=axis)
    monkeypatch.delattr("torch_tiled.backends.routes.run")
    assert all(map(same_bits, with_gradients(fake_quantize, tensors, grad, axis=axis), planned))


@pytest.mark.parametrize("axis", [None, 1])
def test_float64(axis):
    x = torch.randn(9, 50, dtype=torch.float64)
    grid = grid_for(x, axis)
    expected = learnable(x, *grid, *LEVELS, axis=axis)
    assert same_bits(fake_quantize(x, *grid, *LEVELS, axis=axis), expected)


def test_near_ties_round_as_in_torch(device, backend, simd_level):
    x = (torch.arange(-100, 100) + 0.5) * 0.3
    expected = torch.fake_quantize_per_tensor_affine(x, 0.3, 0, -128, 127)
    assert not torch.equal((x / 0.3).round() * 0.3, expected)
    assert same_bits(fake_quantize(x.to(device), 0.3, 0, -128, 127), expected)


def test_the_scale_gradient_breaks_ties_as_in_torch(backend, simd_level):
    x = (torch.arange(-9, 9)[:, None] + 0.5) / 4
    tensors = x, torch.full((18,), 0.25), torch.full((18,), 7.0)
    found, expected = (
        with_gradients(each, tensors, torch.ones(18, 1), axis=0)
        for each in (fake_quantize, learnable)
    )
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("dtype", HALF_AND_FLOAT)
@pytest.mark.parametrize("learns", [False, True])
def test_nan_passes_and_infinities_are_clamped(learns, dtype, device, backend):
    values = [torch.nan, torch.inf, -torch.inf, 6e4, 1.1]
    x = torch.tensor(values, dtype=dtype, device=device, requires_grad=True)
    y = fake_quantize(x, torch.tensor(0.5, requires_grad=learns), 2, 0, 10)
    expected = torch.tensor([torch.nan, 4, -1, 4, 1], dtype=dtype)
    torch.testing.assert_close(y.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    y.backward(torch.ones_like(y))
    assert x.grad.tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("dtype", HALF_AND_FLOAT)
def test_a_fixed_grid_saves_one_byte_an_element(dtype, device, backend, simd_level):
    x, grad = torch.randn(2, 7, 30).to(dtype)
    saved = []

    def ours(x, *levels):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            return fake_quantize(x, 0.1, 7, *levels)

    def stock(x, *levels):
        return torch.fake_quantize_per_tensor_affine(x, 0.1, 7, *levels)

    with expect_tiling(*BOTH_WAYS):
        found = with_gradients(ours, [x], grad, device, max_elements=50)
    assert all(map(same_bits, found, with_gradients(stock, [x], grad)))
    assert sum(tensor.nbytes for tensor in saved) == x.numel()


@pytest.mark.parametrize("shape, axis", [((), None), ((0,), None), ((0, 3), 1), ((0, 3), 0)])
def test_scalars_and_empty_tensors(shape, axis, device, backend):
    x = torch.full(shape, 0.33)
    scale, zero_point = grid_for(x, axis)
    y, by_x, by_scale, by_zero_point = with_gradients(
        fake_quantize, [x, scale, zero_point], torch.ones(shape), device, axis=axis
    )
    assert y.shape == by_x.shape == shape
    assert torch.equal(by_zero_point, torch.zeros_like(scale))
    if x.numel():
        assert y == (x / scale).round() * scale
    else:
        assert torch.equal(by_scale, torch.zeros_like(scale))


def test_the_result_keeps_channels_last_and_may_be_changed_in_place():
    x = LAYOUTS["channels last"](torch.randn(2, 3, 4, 5)).requires_grad_()
    y = fake_quantize(x, 0.1, 0, -128, 127)
    assert y.stride() == x.stride()
    y.relu_().sum().backward()
    assert torch.equal(x.grad, (y > 0).float())


def test_a_grid_on_the_host_gets_its_gradient_there(mps):
    x = torch.randn(4, 9)
    grid = [each.double().requires_grad_() for each in grid_for(x, 0)]
    on_device = fake_quantize(x.to(mps), *grid, *LEVELS, axis=0)
    found = torch.autograd.grad(on_device.sum(), grid)
    expected = torch.autograd.grad(fake_quantize(x, *grid, *LEVELS, axis=0).sum(), grid)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scratch_stays_within_the_budget(dtype, backend):
    x = torch.randn(8, 50, 400).to(dtype).requires_grad_()
    grid = [each.requires_grad_() for each in grid_for(x, 1)]
    grad, budget = torch.ones((), dtype=dtype).expand_as(x), 64_000
    with torch_tiled.config(memory_budget=budget), peak_cpu_bytes() as peak:
        y = fake_quantize(x, *grid, *LEVELS, axis=1)
        torch.autograd.grad(y, [x, *grid], grad)
    assert peak.bytes <= 2 * (x.nbytes + grid[0].nbytes) + budget


def test_running_out_of_memory_is_survived(mps):
    x, grad = torch.randn(2, 6, 50)
    tensors = [x, *grid_for(x, 0)]
    leaves = [each.to(mps).requires_grad_() for each in tensors]
    y, incoming = fake_quantize(*leaves, *LEVELS, axis=0), grad.to(mps)
    simulated_mps.fail_allocation(9)
    with expect_tiling("fake_quantize_backward"):
        found = [each.cpu() for each in torch.autograd.grad(y, leaves, incoming)]
    torch.testing.assert_close(found, with_gradients(learnable, tensors, grad, axis=0)[1:])


def test_explain():
    x = torch.empty(2**16, 2**16, device="meta")
    plan = torch_tiled.explain(fake_quantize, x, 0.1, 0, 0, 255, device="mps")
    assert plan.op == "fake_quantize" and plan.tile_count > 2
    assert torch_tiled.explain(fake_quantize, torch.ones(3), 0.1, 0, 0, 255).route == "cpu"


def straight_through(x, scale, zero_point, low, high, axis):
    """The same function from ordinary ops, which torch differentiates in every way."""
    scale, zero_point = scale[:, None], zero_point[:, None]
    place = x / scale
    level = place + (place.round() - place).detach() + zero_point
    inside = (level.round() >= low) & (level.round() <= high)
    return (torch.where(inside, level, level.detach().clamp(low, high)) - zero_point) * scale


def test_transforms():
    x = torch.randn(3, 40)
    inputs = x, *grid_for(x, 0)
    changes = tuple(map(torch.randn_like, inputs))

    def results(function):
        def call(*tensors):
            return function(*tensors, *LEVELS, axis=0)

        def loss(*tensors):
            return call(*tensors).square().sum()

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(call(*map(forward_ad.make_dual, inputs, changes)))[1]
        return [
            tangent,
            torch.func.jvp(call, inputs, changes),
            torch.func.vmap(call, (2, None, None))(torch.stack([x, -x], 2), *inputs[1:]),
            torch.func.vmap(call)(*(torch.stack([each, each + 1]) for each in inputs)),
            torch.func.vmap(torch.func.grad(loss, (0, 1)), (0, None, None))(
                torch.stack([x, -x]), *inputs[1:]
            ),
        ]

    torch.testing.assert_close(
        results(fake_quantize), results(straight_through), rtol=1e-4, atol=1e-4
    )


def test_second_derivatives():
    x = torch.randn(3, 40)
    inputs = x, *grid_for(x, 0)
    changes = tuple(map(torch.randn_like, inputs))

    def loss(*tensors, function=fake_quantize):
        return function(*tensors, *LEVELS, axis=0).square().sum()

    by_reverse = torch.autograd.functional.vhp(loss, inputs, changes)[1]
    by_forward = torch.func.jvp(torch.func.grad(loss, (0, 1, 2)), inputs, changes)[1]
    torch.testing.assert_close(by_reverse, by_forward, rtol=1e-4, atol=1e-3)

    def plain(*tensors):
        return loss(*tensors, function=straight_through)

    expected = torch.autograd.functional.vhp(plain, inputs, changes)[1]
    torch.testing.assert_close(by_reverse, expected, rtol=1e-4, atol=1e-2)


def test_compile():
    x, grad = torch.randn(2, 4, 9)
    tensors = [x, *grid_for(x, 1)]
    compiled = torch.compile(fake_quantize, fullgraph=True, backend="aot_eager")
    found, expected = (with_gradients(f, tensors, grad, axis=1) for f in (compiled, fake_quantize))
    assert all(map(same_bits, found, expected))
    assert same_bits(compiled(x, 0.1, 3, *LEVELS), fake_quantize(x, 0.1, 3, *LEVELS))


def test_opcheck():
    x = LAYOUTS["channels last"](torch.randn(2, 3, 4, 5)).requires_grad_()
    scale, zero_point = grid_for(x, 1)
    ops, grid = torch.ops.torch_tiled, (zero_point, *LEVELS, 1)
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(
        ops.fake_quantize_with_mask, ("op", x, scale, *grid, True), test_utils=checks
    )
    arguments = "op", x, scale.requires_grad_(), *grid, 1.0
    torch.library.opcheck(ops.fake_quantize, arguments, test_utils=checks)
    torch.library.opcheck(ops.fake_quantize_gradients, (*arguments, x + 1), test_utils=checks)


def test_autocast_and_inference_mode():
    x = torch.randn(50)
    expected = torch.fake_quantize_per_tensor_affine(x, 0.1, 3, *LEVELS)
    for context in (torch.autocast("cpu"), torch.inference_mode()):
        with context:
            assert same_bits(fake_quantize(x.clone(), 0.1, 3, *LEVELS), expected)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        *[
            ({"scale": scale}, RuntimeError, "positive and finite")
            for scale in (0.0, -1, torch.inf, torch.nan, 1e-60, torch.tensor([-0.1]))
        ],
        ({"scale": torch.tensor([1, torch.nan]), "axis": 0}, RuntimeError, "positive and finite"),
        ({"scale": torch.ones(2), "axis": 1}, RuntimeError, "has 3 channels along axis 1"),
        ({"scale": torch.ones(2)}, RuntimeError, "pass axis="),
        ({"scale": "1"}, TypeError, "scale must be"),
        ({"zero_point": 300}, RuntimeError, "must be between"),
        ({"zero_point": torch.nan}, RuntimeError, "must be between"),
        ({"quant_min": 256}, RuntimeError, "less than or equal"),
        ({"quant_max": 255.0}, TypeError, "must be ints"),
        ({"axis": 2}, IndexError, "out of range"),
        ({"x": torch.ones(2, dtype=torch.int32)}, NotImplementedError, "floating point"),
        ({"x": [1.0]}, TypeError, "must be a Tensor"),
    ],
)
def test_bad_input(changes, error, message):
    good = {"x": torch.ones(2, 3), "scale": 0.1, "zero_point": 0, "quant_min": 0, "quant_max": 255}
    with pytest.raises(error, match=f"fake_quantize: .*{message}"):
        fake_quantize(**good | changes)


def test_numpy_scalars_count_as_numbers():
    numpy = pytest.importorskip("numpy")
    x, grid = torch.randn(20), (numpy.float32(0.1), *numpy.array([1, -8, 7]))
    assert same_bits(fake_quantize(x, *grid), torch.fake_quantize_per_tensor_affine(x, *grid))
