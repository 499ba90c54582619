import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_tiled
from tests.ops.test_products import views
from tests.support import opinfo, simulated_mps
from tests.support.gpu import ROUTE
from tests.support.memory import peak_cpu_bytes
from tests.support.processes import run_python
from tests.support.threads import threads
from tests.support.tiling import expect_tiling, tiny
from torch_tiled import histc

BACKENDS = ["auto", "portable"]
HALF_TYPES = [torch.float16, torch.bfloat16]
INTEGER_TYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def around_the_edges(bins, low, high, dtype=torch.float32):
    edges = torch.linspace(low, high, bins + 1, dtype=dtype)
    odd = torch.tensor([0.0, -0.0, math.nan, math.inf, -math.inf], dtype=dtype)
    return torch.cat([edges, edges.nextafter(edges + math.inf), edges.nextafter(edges - 1e9), odd])


def test_opinfo_samples(device):
    pairs = zip(opinfo.samples("histc"), opinfo.samples("histc", device), strict=True)
    with expect_tiling("histc"):
        for theirs, ours in pairs:
            with tiny(device, max(ours.args[0].numel() // 3, 4)):
                result = histc(*ours.args, **ours.kwargs)
            assert torch.equal(result.cpu(), torch.histc(*theirs.args, **theirs.kwargs))


RANGES = [(1, 0, 1), (7, -1.3, 2.9), (2048, -5.1, 4.7), (5000, 1e-3, 1e3), (100, 1e6, 1e6 + 9)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_on_and_beside_edges_get_torchs_bin(dtype, simd_level):
    for case in RANGES:
        x = around_the_edges(*case, dtype)
        assert torch.equal(histc(x, *case), torch.histc(x, *case))
        assert torch_tiled.stats()["histc"].route == "cpu"


def test_the_portable_route_gives_torchs_bin(device):
    for case in RANGES:
        x = around_the_edges(*case)
        with torch_tiled.config(backend="portable"):
            assert torch.equal(histc(x.to(device), *case).cpu(), torch.histc(x, *case))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
def test_the_gpu_route(dtype, native_gpu):
    x = torch.cat([around_the_edges(300, -50, 70)[:-3], torch.randn(3000).relu() * 30]).to(dtype)
    on_device = x.to(native_gpu)
    for bins, part in [(300, lambda t: t[1::2]), (4200, lambda t: t[:3000].view(50, 60)[:, 3:])]:
        expected = histc(part(x), bins, -50, 70, dtype=torch.int64)
        with tiny(native_gpu, 1500), expect_tiling("histc"):
            result = histc(part(on_device), bins, -50, 70, dtype=torch.int64)
        assert torch.equal(result.cpu(), expected)
        assert torch_tiled.stats()["histc"].route == ROUTE


@settings(max_examples=60)
@given(
    st.data(),
    st.sampled_from([torch.float32, *HALF_TYPES, torch.int8, torch.int64]),
    st.integers(4, 40),
    st.sampled_from(BACKENDS),
    st.sampled_from([(0, 0), (-1, 1), (-2.5, 0.75)]),
    st.sampled_from([1, 3, 8, 50]),
)
def test_any_shapes_strides_and_dtypes(device, data, dtype, max_elements, backend, span, bins):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 7, 0]), max_size=3))
    x = data.draw(views(shape, dtype))
    exact = x("cpu").float() if dtype.is_floating_point else x("cpu").double()
    on_device = x(device)
    tiled = ["histc"] * (bins > max_elements)
    with tiny(device, max_elements), torch_tiled.config(backend=backend), expect_tiling(*tiled):
        result = histc(on_device, bins, *span, dtype=torch.int32)
    assert torch.equal(result.cpu(), torch.histc(exact, bins, *span).int())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALF_TYPES])
def test_long_strided_inputs_on_several_threads(dtype, simd_level):
    x = torch.randn(9, 31, 1100).relu().to(dtype)
    with threads(3):
        for part in (x, x[1:, :, 3:], x[..., :70], x[..., ::3], x.permute(2, 0, 1)):
            wide = part if dtype == torch.float64 else part.float()
            assert torch.equal(histc(part, 99, dtype=wide.dtype), torch.histc(wide, 99))


def test_counts_do_not_stick():
    zeros = torch.zeros(40_000_000, dtype=torch.bfloat16)
    assert histc(zeros, 3, dtype=torch.float32).tolist() == [0, 40_000_000, 0]


def test_a_count_above_32_bits(device):
    x = torch.tensor([0.0, 1.0, 1.0]).to(device).expand(2**32 + 1, 3)
    assert histc(x, 2, dtype=torch.int64).tolist() == [2**32 + 1, 2**33 + 2]


@pytest.mark.parametrize(
    ("dtype", "count", "rounded"),
    [
        (torch.float16, 5000, 5000),
        (torch.bfloat16, 5000, 4992),
        (torch.bfloat16, 2**25 + 2**17 + 1, 2**25 + 2**18),  # By way of float32 it would be 2**25.
        (torch.float16, 70_000, math.inf),
    ],
)
def test_counts_are_rounded_once(dtype, count, rounded, device):
    result = histc(torch.zeros(1, dtype=dtype).to(device).expand(count), 1)
    assert result.dtype == dtype and result.item() == rounded


@pytest.mark.parametrize("dtype", [*INTEGER_TYPES, torch.uint16])
def test_integers(dtype, device):
    result = histc(torch.tensor([0, 2, 2, 3]).to(dtype).to(device), 4)
    assert result.dtype == dtype and result.tolist() == [1, 0, 2, 1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("low", "high"), [(2**60, 2**60 + 100), (-(2**63), 2**63 - 1)])
def test_integers_beyond_float64_are_exact(low, high, backend, device):
    edges = [low + (high - low) * step // 7 for step in range(1, 7)]
    values = [low, high, *(edge + nudge for edge in edges for nudge in (-1, 0, 1))]
    bins = [min(int(Fraction(value - low, high - low) * 7), 6) for value in values]
    with torch_tiled.config(backend=backend):
        result = histc(torch.tensor(values).to(device), 7)
    assert result.tolist() == [bins.count(bin) for bin in range(7)]


def test_a_count_that_its_integer_dtype_cannot_hold():
    pixels = torch.arange(300).to(torch.uint8)
    assert histc(pixels, 2).tolist() == [172, 128]
    with pytest.raises(RuntimeError, match=r"count of 300 does not fit torch\.uint8.*int64"):
        histc(pixels, 1)


def test_many_bins(device):
    x = torch.tensor([0.0, 0.5, 1.0])
    assert torch.equal(histc(x.to(device), 8192).cpu(), torch.histc(x, 8192))


@pytest.mark.parametrize("values", [[], [3.0] * 4, [0.0], [1e6] * 2, 2.5])
@pytest.mark.parametrize("span", [(0, 0), (2, 2), (0, 4)])
def test_empty_and_constant_inputs(values, span, device):
    x = torch.tensor(values)
    assert torch.equal(histc(x.to(device), 5, *span).cpu(), torch.histc(x, 5, *span))


def test_a_range_as_wide_as_float32(device):
    x = torch.tensor([-3e38, -1e38, 1e38, 3e38, 3e38])
    assert histc(x.to(device), 4).tolist() == [1, 1, 1, 2]
    assert histc(x.to(device), 2, -(2**127), 2**127).tolist() == [1, 1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("bins", [64, 20_000])
def test_scratch_stays_in_the_budget(bins, dtype, backend):
    x, budget = (torch.randn(60_000) * 999).to(dtype)[::2], 100_000
    with torch_tiled.config(memory_budget=budget, backend=backend), peak_cpu_bytes() as peak:
        result = histc(x, bins)
    assert peak.bytes <= budget + result.nbytes
    assert result.double().sum() == pytest.approx(len(x), rel=0.01 * (dtype == torch.bfloat16))


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_the_plan_for_a_large_activation(device):
    activation = torch.empty(256, 64, 112, 112, device="meta")
    plan = torch_tiled.explain(torch.histc, activation, 2048, device=device)
    assert plan.shape == (activation.numel(), 2048) and plan.scratch_bytes <= 16 * 2**20


@pytest.mark.slow
def test_a_large_activation_in_little_scratch(device):
    activation = torch.randn(256, 64, 112, 112).relu_().to(device)
    with peak_cpu_bytes() if device.type == "cpu" else simulated_mps.watch() as seen:
        counts = histc(activation, 2048, dtype=torch.int64)
    assert counts.sum().item() == activation.numel()
    assert (seen.bytes if device.type == "cpu" else seen.peak_bytes) <= 16 * 2**20


def test_running_out_of_memory_counts_nothing_twice(mps):
    x = torch.randn(200)
    on_device = x.to(mps)
    for allocation in range(2, 60, 5):
        with tiny(mps, 64), expect_tiling("histc"):
            simulated_mps.fail_allocation(allocation)
            result = histc(on_device, 5, -1, 1)
            simulated_mps.fail_allocation(0)
        assert torch.equal(result.cpu(), torch.histc(x, 5, -1, 1))


def test_out_may_be_strided_or_on_the_host(device):
    x = torch.randn(50)
    for out in (torch.zeros(12).to(device)[::2], torch.empty(0)):
        assert histc(x.to(device), 6, out=out) is out
        assert torch.equal(out.cpu(), torch.histc(x, 6))


def test_torchs_modes_and_transforms():
    x = torch.randn(3, 40, requires_grad=True)
    expected = torch.histc(x.detach(), 6)
    assert not histc(x, 6).requires_grad
    for mode in (torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert torch.equal(histc(x, 6), expected)
    rows = torch.vmap(lambda row: histc(row, 6))(x)
    assert torch.equal(rows, torch.stack([torch.histc(row, 6) for row in x.detach()]))
    compiled = torch.compile(histc, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, 6), expected)
    assert torch.equal(compiled(x, 7, -0.5, 1.5), torch.histc(x.detach(), 7, -0.5, 1.5))
    torch.library.opcheck(torch.ops.torch_tiled.histc, ("histc", x.detach(), 6, 0, 1.5, x.dtype))


ones = torch.ones(4)
BAD_CALLS = [
    ((ones, 0), RuntimeError, "bins must be > 0, but got 0"),
    ((ones, 2.0), TypeError, "bins must be an int"),
    ((ones, 7, 2, 1), RuntimeError, "max must be larger than min, but got min=2 and max=1"),
    ((ones, 7, 0, math.inf), RuntimeError, r"range of \[0, inf\] is not finite"),
    ((ones, 7, math.nan, 1), RuntimeError, "not finite"),
    ((ones, 7, 0, 1e39), RuntimeError, "not finite in torch.float32"),
    ((ones, 7, "0", 1), TypeError, "min must be a real number"),
    ((torch.tensor([1, math.nan]), 7), RuntimeError, r"range of \[nan, nan\] is not finite"),
    ((torch.tensor([1, math.inf]), 7), RuntimeError, r"range of \[1.0, inf\] is not finite"),
    ((ones.bool(), 7), NotImplementedError, "real numbers"),
    ((ones.double(), 7), RuntimeError, "out must have"),
    (([1.0], 7), TypeError, "must be a Tensor"),
]


@pytest.mark.parametrize(("arguments", "kind", "message"), BAD_CALLS)
def test_bad_arguments_leave_out_alone(arguments, kind, message):
    out = torch.full((7,), 7.0)
    with pytest.raises(kind, match=f"^histc: .*{message}"):
        histc(*arguments, out=out)
    assert out.tolist() == [7] * 7


def test_ranks_get_the_histogram_of_all_their_values(tmp_path):
    run_python(f"""
        import os, pytest, torch, torch.distributed as dist, torch_tiled

        def check(rank):
            store = dist.FileStore({str(tmp_path / "store")!r}, 3)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
            torch.manual_seed(0)
            parts = [torch.randn(50), torch.randn(9, 9) + 4, torch.empty(0)]
            own, whole = parts[rank], torch.cat([part.flatten() for part in parts])
            histc = lambda *args, **kw: torch_tiled.histc(*args, **kw, group=dist.group.WORLD)
            with pytest.raises(RuntimeError, match="same bins"):
                histc(own, 5 + rank)
            with pytest.raises(RuntimeError, match="bins must be > 0"):
                histc(own, rank)
            with pytest.raises(RuntimeError, match="not finite"):
                histc(own / rank)
            assert torch.equal(histc(own, 16), torch.histc(whole, 16))
            exact = histc(own, 4, -1, 5, dtype=torch.int64)
            assert torch.equal(exact, torch.histc(whole, 4, -1, 5).long())
            dist.barrier()
            dist.destroy_process_group()

        torch.multiprocessing.start_processes(check, nprocs=3, start_method="fork")
    """)
