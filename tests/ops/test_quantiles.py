import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_tiled
from tests.ops.test_products import views
from tests.support import opinfo, simulated_mps
from tests.support.gpu import ROUTE
from tests.support.memory import peak_cpu_bytes
from tests.support.threads import threads
from tests.support.tiling import expect_tiling, tiny
from torch_tiled import nanquantile, quantile
from torch_tiled.tiling import sampling
from torch_tiled.tiling.progress import Progress

NAMES = ["quantile", "nanquantile"]
INTERPOLATIONS = ["linear", "lower", "higher", "midpoint", "nearest"]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
BACKENDS = ["auto", "portable"]


def assert_same(found, expected):
    assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def in_float64(name, x, q, *args, **kwargs):
    q = torch.as_tensor(q, dtype=torch.float64)
    return getattr(torch, name)(x.double(), q, *args, **kwargs).to(x.dtype)


def stable_gradient(name, x, grad, *args, **kwargs):
    """Torch's sort may reorder ties, so its gradient is taken at each value's stable rank."""
    ranks = x.flatten().argsort(stable=True).argsort().view(x.shape).double().requires_grad_()
    result = in_float64(name, ranks.masked_fill(x.isnan(), math.nan), *args, **kwargs)
    return torch.autograd.grad(result, ranks, grad.double())[0].to(x.dtype)


def awkward(*shape, dtype=torch.float32):
    """Ties, both zeros, subnormals, infinities and NaN of either sign, among ordinary values."""
    tiniest = torch.finfo(dtype).tiny / 4
    odd = torch.tensor([0, -0.0, 1, tiniest, -tiniest, math.inf, -math.inf, math.nan], dtype=dtype)
    odd = torch.cat([odd, -odd[-1:]])[torch.randint(9, shape)]
    return torch.where(torch.rand(shape) < 0.3, odd, torch.randn(shape, dtype=dtype))


@pytest.mark.parametrize("name", NAMES)
def test_opinfo_samples_and_their_gradients(name, device):
    pairs = zip(
        *(opinfo.samples(name, d, requires_grad=True) for d in ("cpu", device)), strict=True
    )
    with expect_tiling(name, f"{name}_backward"):
        for theirs, ours in pairs:
            expected = getattr(torch, name)(*theirs.args, **theirs.kwargs)
            grad = torch.randn(expected.shape)
            with tiny(device, max(ours.args[0].numel() // 2, 10)):
                result = getattr(torch_tiled, name)(*ours.args, **ours.kwargs)
                (found,) = torch.autograd.grad(result, ours.args[0], grad.to(device))
            assert_close(result.cpu(), expected)
            assert_close(found.cpu(), torch.autograd.grad(expected, theirs.args[0], grad)[0])


@settings(max_examples=25)
@given(
    st.data(),
    st.sampled_from(NAMES),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.sampled_from(INTERPOLATIONS),
    st.sampled_from(BACKENDS),
    st.sampled_from([0.5, [0.75, 0.0, 1.0, 0.75], []]),
)
def test_any_view_with_ties(device, data, name, dtype, interpolation, backend, q):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 7]), max_size=3))
    dim = data.draw(st.sampled_from([None, 0, -1]))
    arguments, options = (q, dim, data.draw(st.booleans())), {"interpolation": interpolation}
    x = data.draw(views(shape, dtype))
    theirs, ours = x("cpu"), x(device).requires_grad_()
    expected = in_float64(name, theirs, *arguments, **options)
    grad = torch.randint(-3, 4, expected.shape).to(dtype)
    tiled = [name] * (ours.numel() > 20 and q != [])
    with tiny(device, 20), torch_tiled.config(backend=backend), expect_tiling(*tiled):
        result = getattr(torch_tiled, name)(ours, *arguments, **options)
        (found,) = torch.autograd.grad(result, ours, grad.to(device))
    assert_same(result, expected)
    assert_same(found, stable_gradient(name, theirs, grad, *arguments, **options))


def check_against_torch(x, q, dim, device="cpu", interpolation="lower"):
    for name in NAMES:
        ours = x.to(device, copy=True).requires_grad_()
        expected = in_float64(name, x, q, dim, interpolation=interpolation)
        result = getattr(torch_tiled, name)(ours, q, dim, interpolation=interpolation)
        assert_same(result, expected)
        grad = torch.randint(1, 4, expected.shape).to(x.dtype)
        found = torch.autograd.grad(result, ours, grad.to(device))[0].cpu()
        stable = stable_gradient(name, x, grad, q, dim, interpolation=interpolation)
        assert_same(found.masked_fill(x.isnan(), 0), stable)
        assert found.double().sum() == grad.double().sum()


FEW, MANY = [0.9, 0.5, 0.0], torch.linspace(0, 1, 41).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cpu_kernels(dtype, simd_level):
    for length in (1, 5, 33, 3001):
        x = awkward(3, length, dtype=dtype)
        x[0] = torch.randn(length)
        for q in (FEW, FEW[:1], MANY):
            check_against_torch(x, q, 1)
    with torch_tiled.config(max_elements=3000), expect_tiling("quantile", "nanquantile_backward"):
        check_against_torch(x, FEW, None)
        check_against_torch(x.T, MANY, 0)
    assert torch_tiled.stats()["quantile"].route == "cpu"


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("max_elements", [4, 1000])
def test_nan_as_in_torch(interpolation, max_elements, device):
    x = torch.tensor([[1, 8, 2, -8, 0], [math.nan] * 5, [3, math.nan, 1, 2, 2]])
    with tiny(device, max(max_elements, 40 * (device.type == "mps"))):
        check_against_torch(x, [0.0, 0.625, 1.0], 1, device, interpolation)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("interpolation", ["linear", "midpoint"])
def test_an_infinite_end_gives_infinity(interpolation, backend, device):
    inf = math.inf
    x = torch.tensor([[1, 2, inf], [-inf, -inf, 3], [-inf, inf, inf]]).to(device)
    with torch_tiled.config(backend=backend):
        found = quantile(x, [0.0, 0.25, 0.5, 0.6, 0.9, 1.0], 1, interpolation=interpolation)
    expected = [[1, 1.5, 2, inf, inf, inf], [*[-inf] * 5, 3], [-inf, math.nan, *[inf] * 4]]
    assert_same(found, torch.tensor(expected).T)


def test_ends_whose_gap_overflows():
    x = torch.tensor([-1.5e308, 1.5e308], dtype=torch.float64)
    assert quantile(x, [0.5, 0.75]).tolist() == pytest.approx([0, 0.75e308])


INTEGERS = ["uint8", "int8", "int16", "uint16", "int32", "uint32", "int64"]


def integers(name, *shape):
    """Over the whole range, with its ends and with the bits that are NaN's key among floats."""
    info = np.iinfo(name)
    values = np.random.default_rng(0).integers(info.min, info.max, shape, name)
    values[..., :4] = info.min, info.max, info.max, info.max >> 16 << 16
    return values


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", INTEGERS)
def test_integers_as_in_numpy(name, backend, device):
    values, q = integers(name, 3, 301), [0.0, 0.02, 0.5, 0.993, 1.0]
    x = torch.from_numpy(values).to(device)
    with torch_tiled.config(backend=backend), tiny(device, 600), expect_tiling("quantile"):
        for dim, method in ((None, "higher"), (1, "nearest")):
            found = quantile(x, q, dim, interpolation=method)
            assert_same(found, torch.from_numpy(np.quantile(values, q, dim, method=method)))
        expected = torch.from_numpy(np.quantile(values.astype("float64"), [0.301, 1.0], 1))
        found = nanquantile(x, [0.301, 1.0], 1).cpu()
    assert_close(found, expected.float() if device.type == "mps" else expected)


def test_the_gradient_of_q_for_integers():
    q = torch.tensor(0.25, requires_grad=True)
    quantile(torch.tensor([9, 2, 4], dtype=torch.int16), q).backward()
    assert q.grad == 4


def test_the_portable_route_counts_long_rows(device):
    with torch_tiled.config(backend="portable", max_elements=9000), expect_tiling("quantile"):
        check_against_torch(awkward(2, 17_000), FEW, 1, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_gpu_route(dtype, native_gpu):
    x = awkward(17_000, 2, dtype=dtype)
    for dim, q in ((None, FEW), (0, MANY)):
        result = nanquantile(x.to(native_gpu)[1:], q, dim, interpolation="midpoint")
        # Torch's own midpoint of two infinities is NaN.
        ends = [
            in_float64("nanquantile", x[1:], q, dim, interpolation=e) for e in ("lower", "higher")
        ]
        assert_same(result, torch.stack(ends).double().mean(0).to(dtype))
        assert torch_tiled.stats()["nanquantile"].route == ROUTE


def test_the_gpu_route_passes_the_check_of_its_reading(native_gpu, monkeypatch):
    monkeypatch.setattr(sampling, "_QUICK_WINDOW_WORK", 0)
    x = torch.randn(2, 17_000)
    on_device = x.to(native_gpu)
    with tiny(native_gpu, 20_000), expect_tiling("quantile"):
        assert_same(quantile(on_device, FEW, 1), in_float64("quantile", x, FEW, 1))
    assert torch_tiled.stats()["quantile"].route == ROUTE


@pytest.mark.parametrize("dtype", DTYPES)
def test_long_rows_on_several_threads(dtype):
    x = (torch.randn(2, 600_001) + 0.5).relu().to(dtype)
    with threads(3):
        for rows, dim, q in (
            (x, None, np.array([0.7])),
            (x, 1, FEW),
            (x[0, :99_000].view(-1, 99), 1, FEW),
        ):
            expected = np.quantile(rows.double().numpy(), q, dim, method="higher")
            found = quantile(rows, q, dim, interpolation="higher")
            assert_same(found.double(), torch.from_numpy(expected))


def test_more_quantiles_than_a_tile_takes():
    with expect_tiling("quantile", "quantile_backward"):
        check_against_torch(torch.randn(700), torch.rand(2500).tolist(), None)


def test_there_is_no_size_cap_and_ranks_are_exact():
    x = torch.arange(2**24 + 1, dtype=torch.float32)
    with peak_cpu_bytes() as peak:
        assert quantile(x, 0.5).item() == 8_388_608
    assert peak.bytes < x.nbytes / 8
    assert quantile(x, 1 - 1.5 / 2**24, interpolation="higher").item() == 2**24 - 1


@pytest.mark.slow
def test_ranks_above_32_bits():
    x = torch.tensor([[3.0], [1.0], [2.0]], dtype=torch.bfloat16).expand(3, 2**31)
    edge = 2**32 / (x.numel() - 1)
    assert quantile(x, [edge - 1e-10, edge + 1e-10], interpolation="lower").tolist() == [2, 3]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types(dtype, device):
    x = torch.arange(5.0).to(device, dtype)
    for q in (0.5, torch.tensor(0.5).to(device), torch.tensor(0.5).to(device, dtype)):
        assert_same(quantile(x, q), torch.tensor(2, dtype=dtype))


@pytest.mark.parametrize(
    ("function", "dim", "interpolation"),
    [(quantile, None, "linear"), (nanquantile, 0, "linear"), (quantile, 1, "nearest")],
)
def test_derivatives_by_the_input_and_by_q(function, dim, interpolation):
    x = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    q = torch.tensor([0.31, 0.9], dtype=torch.float64, requires_grad=True)
    holes = torch.eye(5, 4).bool() & (function is nanquantile)

    def call(x, q):
        return function(x.masked_fill(holes, math.nan), q, dim, interpolation=interpolation)

    modes = {"fast_mode": True, "check_batched_grad": False}
    assert torch.autograd.gradcheck(call, (x, q), check_forward_ad=True, **modes)
    assert torch.autograd.gradgradcheck(call, (x, q), check_fwd_over_rev=True, **modes)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_transforms():
    x, q = torch.randn(3, 4, 6), torch.rand(3, 2)
    transforms = [
        lambda f: torch.vmap(lambda row: f(row, q[0]), 1)(x),
        lambda f: torch.vmap(lambda row: f(row, 0.25, 0, True))(x),
        lambda f: torch.vmap(torch.func.grad(lambda row: f(row, 0.25, 1).square().sum()))(x),
        lambda f: torch.func.jacrev(f, (0, 1))(x, q[0]),
        lambda f: torch.func.jacfwd(f, (0, 1))(x, q[0]),
    ]
    for transform in transforms:
        assert_close(transform(quantile), transform(torch.quantile))
    each_its_own = torch.stack([torch.quantile(*pair, 1) for pair in zip(x, q, strict=True)])
    assert_close(torch.vmap(lambda row, q: quantile(row, q, 1))(x, q), each_its_own)


def test_torchs_modes_and_compiler():
    x = torch.randn(4, 9, requires_grad=True)
    expected = torch.quantile(x, 0.25, 1)
    with torch.inference_mode():
        assert_close(quantile(x, 0.25, 1), expected)
    with torch.autocast("cpu"):
        assert_close(quantile(x.bfloat16(), 0.25, 1), torch.quantile(x.bfloat16(), 0.25, 1))
    compiled = torch.compile(quantile, fullgraph=True, backend="aot_eager")
    result = compiled(x, 0.25, 1)
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (result, expected)))
    for q in (0.6, torch.tensor([0.1, 0.2])):
        assert_close(compiled(x.detach()[1:], q, 1), torch.quantile(x[1:], q, 1))
    out = torch.zeros(4)
    compiled(x.detach(), 0.25, 1, out=out)
    assert_close(out, expected)
    arguments = "quantile", x, torch.rand(2), None, [1], "linear", False, False, x.dtype
    torch.library.opcheck(torch.ops.torch_tiled.pick_quantiles, arguments)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("shape", "dim"), [((40_000,), None), ((900, 40), 0), ((3000, 3), 1)])
def test_scratch_stays_in_the_budget_with_backward(shape, dim, dtype, backend):
    x, budget = awkward(*shape, dtype=dtype).requires_grad_(), 300_000
    with torch_tiled.config(memory_budget=budget, backend=backend):
        with peak_cpu_bytes() as peak:
            result = nanquantile(x, FEW, dim)
        assert peak.bytes <= budget + result.nbytes
        grad = torch.ones_like(result)
        with peak_cpu_bytes() as peak:
            result.backward(grad)
        assert peak.bytes <= budget + x.nbytes


def test_running_out_of_memory_changes_nothing(mps):
    x = torch.randn(300, requires_grad=True)
    expected = torch.autograd.grad(x.quantile(0.25), x)[0]
    on_device, one = x.detach().to(mps).requires_grad_(), torch.ones(()).to(mps)
    for allocation in (3, 40, 150, 220):
        with tiny(mps, 200), expect_tiling("quantile_backward"):
            result = quantile(on_device, 0.25)
            simulated_mps.fail_allocation(allocation)
            (found,) = torch.autograd.grad(result, on_device, one)
            simulated_mps.fail_allocation(0)
        assert_same(found, expected)


def test_out_may_be_strided_or_on_the_host(device):
    x = torch.randn(5, 9)
    for out in (torch.zeros(9, 1, 3).to(device).permute(2, 1, 0), torch.empty(0)):
        assert quantile(x.to(device), FEW, 0, True, out=out) is out
        assert_same(out, in_float64("quantile", x, FEW, 0, True))


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_the_plan_for_a_huge_input(device):
    x = torch.empty(2**33, device="meta")
    plan = torch_tiled.explain(torch.quantile, x, torch.tensor([0.1, 0.9]), device=device)
    assert plan.shape == (2**33, 2) and plan.tile_count > 1 and plan.scratch_bytes <= 2**28 + 64


def test_progress_counts_every_pass(monkeypatch):
    shares = []
    monkeypatch.setattr(Progress, "step", lambda self, amount: shares.append(amount / self._total))
    with torch_tiled.config(max_elements=600):
        quantile(torch.randn(1000), 0.5)
    assert len(shares) == 8 and sum(shares) == 1


ones = torch.ones(2, 7)
BAD_CALLS = [
    ((ones, 50, 0), RuntimeError, r"q must be in the range \[0, 1\], but got 50"),
    ((ones, math.nan, 0), RuntimeError, "q must be in the range"),
    ((ones, torch.tensor(-0.5), 0), RuntimeError, "q must be in the range"),
    ((ones, torch.ones(1, 1), 0), RuntimeError, "scalar or 1-D"),
    ((ones, torch.tensor(0.5).double(), 0), RuntimeError, "same dtype"),
    ((ones, torch.tensor(0.5, device="meta"), 0), RuntimeError, "same device"),
    ((ones, "0.5", 0), TypeError, "q must be a number"),
    ((ones, 0.5, 2), IndexError, "Dimension out of range"),
    ((ones, 0.5, (0, 1)), TypeError, "dim must be an int"),
    ((ones, 0.5, 0, "lower"), TypeError, "interpolation= by name"),
    ((ones.bool(), 0.5, 0), RuntimeError, "floating point or integer"),
    ((ones[:0], 0.5, 0), RuntimeError, "non-empty"),
    ((ones.double(), 0.5, 0), RuntimeError, "out must have"),
    ((ones.clone().requires_grad_(), 0.5, 0), RuntimeError, "differentiation"),
]


@pytest.mark.parametrize(("arguments", "kind", "message"), BAD_CALLS)
def test_bad_arguments_leave_out_alone(arguments, kind, message):
    out = torch.full((7,), 7.0)
    with pytest.raises(kind, match=f"^quantile: .*{message}"):
        quantile(*arguments, out=out)
    assert out.tolist() == [7] * 7


def test_an_unknown_interpolation():
    with pytest.raises(RuntimeError, match=r"^nanquantile: .*one of linear.*'cubic'"):
        nanquantile(ones, 0.5, interpolation="cubic")
