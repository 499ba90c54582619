"""Quantizing, dequantizing and copy_."""

import pytest
import torch

import torch_tiled
from tests.support import simulated_mps
from tests.support.gpu import ROUTE
from tests.support.memory import peak_cpu_bytes
from tests.support.nf4 import assert_same_bits
from tests.support.tiling import expect_tiling, tiny
from torch_tiled import quant
from torch_tiled.backends.shared.nf4_layout import BLOCK_SIZES, DTYPES, LEVELS
from torch_tiled.quant import to_nf4

both_layouts = pytest.mark.parametrize("double_quant", [False, True])
MIB = 2**20


@pytest.fixture(params=["auto", "portable"])
def backend(request):
    with torch_tiled.config(backend=request.param):
        yield


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (7, 9), (320, 320), (4, 64, 64)])
def test_every_value_becomes_the_nearest_level_of_its_block(shape, backend):
    weight = torch.randn(shape)
    found = to_nf4(weight).dequantize()
    assert found.shape == weight.shape
    blocks = torch.nn.functional.pad(weight.flatten(), (0, -weight.numel() % 64)).view(-1, 64, 1)
    choices = blocks.abs().amax(1, keepdim=True) * torch.tensor(LEVELS)
    least_error = (choices - blocks).abs().amin(2).flatten()[: weight.numel()]
    torch.testing.assert_close((found - weight).abs().flatten(), least_error, rtol=0, atol=1e-6)


@both_layouts
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cpu_kernels_give_the_portable_bits(dtype, double_quant, simd_level):
    for block_size, count in zip(
        BLOCK_SIZES, [70_001, 17_000, 1, 255, 513, 1024, 99, 9000], strict=True
    ):
        weight = (torch.randn(count) * torch.logspace(-7, 3, count)).to(dtype)
        ours = to_nf4(weight, block_size=block_size, double_quant=double_quant)
        values = ours.dequantize()
        assert torch_tiled.stats()["to_nf4"].route == "cpu"
        with torch_tiled.config(backend="portable"):
            assert_same_bits(ours, to_nf4(weight, block_size=block_size, double_quant=double_quant))
            assert torch.equal(values, ours.dequantize())


def check_tiling_changes_nothing(device, dtype, double_quant):
    weight, layout = (
        torch.randn(301, 67).to(dtype),
        {"block_size": 32, "double_quant": double_quant},
    )
    expected = to_nf4(weight, **layout)
    values, on_device = expected.dequantize(), weight.to(device)
    with tiny(device, 9000), expect_tiling("to_nf4", "dequantize"):
        found = to_nf4(on_device, **layout)
        found_values = found.dequantize()
    assert_same_bits(found, expected)
    assert torch.equal(found_values.cpu(), values)


@both_layouts
def test_tiling_changes_nothing(device, double_quant, backend):
    check_tiling_changes_nothing(device, torch.bfloat16, double_quant)


@both_layouts
def test_tiling_changes_nothing_on_gpu_kernels(native_gpu, double_quant):
    check_tiling_changes_nothing(native_gpu, torch.float32, double_quant)
    assert {torch_tiled.stats()[op].route for op in ("to_nf4", "dequantize")} == {ROUTE}


@both_layouts
def test_a_block_of_zeros_stays_zero(double_quant, device, backend):
    weight = torch.full((16384,), 0.02)
    weight[64:128], weight[500] = 0, 0.5
    with torch.no_grad():
        values = to_nf4(weight, double_quant=double_quant, device=device).dequantize().cpu()
    assert not values[64:128].any()
    assert values[500].item() == pytest.approx(0.5)


def largest_weights(dtype):
    weight = torch.zeros(3, 64, dtype=dtype)
    weight[0, 0] = weight[2, 5] = torch.finfo(dtype).min
    return weight


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_largest_weights_stay_finite(dtype, device, backend):
    """The nearest level for an 8-bit scale may lie past the largest value of the dtype."""
    spread = (1 - torch.rand(600, 32) ** 4 * torch.rand(600, 1)) * torch.finfo(dtype).max
    spread[::7] /= 3
    for dense in (largest_weights(dtype), spread.to(dtype)):
        made = to_nf4(dense, block_size=32, double_quant=True, device=device)
        with tiny(device, 9000):
            assert_same_bits(torch.empty_like(made).copy_(dense), made)
        values = made.dequantize().cpu().double()
        assert values.isfinite().all()
        torch.testing.assert_close(
            values.abs().amax(1), dense.double().abs().amax(1), rtol=0.03, atol=0
        )
    assert to_nf4(largest_weights(dtype), double_quant=True).dequantize().isfinite().all()


def test_double_quantization_is_smaller_and_nearly_as_close():
    weight = torch.randn(256, 256)
    plain, nested = to_nf4(weight), to_nf4(weight, double_quant=True)
    assert (plain.packed_bytes, nested.packed_bytes) == (32768 + 4096, 32768 + 1024 + 16 + 4)
    assert nested.offset.item() == plain.scales.double().mean().float().item()
    assert (nested.dequantize() - weight).norm() < 1.01 * (plain.dequantize() - weight).norm()


SOURCES = {
    "transposed": lambda: torch.randn(67, 3, 101).permute(2, 1, 0),
    "sliced": lambda: torch.randn(101, 4, 140)[:, 1:, ::2][..., :67],
    "expanded": lambda: torch.randn(67).expand(101, 3, 67),
    "float64": lambda: torch.randn(101, 3, 67, dtype=torch.float64),
    "integers": lambda: torch.randint(-9, 9, (101, 3, 67)),
    "with grad": lambda: torch.randn(101, 3, 67, requires_grad=True),
    "nf4": lambda: to_nf4(torch.randn(101, 3, 67), block_size=128, double_quant=True),
}


@both_layouts
@pytest.mark.parametrize("kind", SOURCES)
def test_copy_takes_any_source(kind, double_quant, device):
    source, layout = SOURCES[kind](), {"block_size": 32, "double_quant": double_quant}
    dense = source.dequantize() if kind == "nf4" else source.detach()
    target = to_nf4(torch.zeros(source.shape, dtype=torch.float16), **layout, device=device)
    with tiny(device, 9000), expect_tiling("copy_"), torch.no_grad():
        assert target.copy_(source) is target
    assert_same_bits(target, to_nf4(dense.half().contiguous(), **layout))


@both_layouts
def test_copy_of_the_same_layout_keeps_every_bit(double_quant, device):
    source = to_nf4(torch.randn(300, 70), double_quant=True)
    target = to_nf4(torch.zeros(300, 70), double_quant=double_quant, device=device).copy_(source)
    assert torch.equal(target.dequantize().cpu(), source.dequantize())


@both_layouts
def test_every_alias_sees_a_copy(double_quant):
    weight = torch.nn.Parameter(to_nf4(torch.zeros(300, 64), double_quant=double_quant), False)
    aliases, tail = [weight.data, weight.detach(), weight.view(-1)], weight[270:]
    address, source = weight.codes.data_ptr(), torch.randn(300, 64)
    weight.copy_(source)
    expected = to_nf4(source, double_quant=double_quant).dequantize()
    assert weight.codes.data_ptr() == address
    assert all(torch.equal(each.dequantize().view(300, 64), expected) for each in aliases)
    assert torch.equal(tail.dequantize(), expected[270:])
    assert torch.equal(tail.clone().dequantize(), expected[270:])


def test_a_slice_can_be_written_unless_it_shares_scales():
    source, plain = torch.randn(4, 96), to_nf4(torch.zeros(4, 96))
    plain[2:].copy_(source[2:])
    assert torch.equal(plain.dequantize()[2:], to_nf4(source).dequantize()[2:])
    assert not plain.dequantize()[:2].any()
    for part in (plain[:1], to_nf4(source, double_quant=True)[2:]):
        with pytest.raises(RuntimeError, match="shares scales"):
            part.copy_(torch.ones(part.shape))
    with pytest.raises(NotImplementedError, match="writing through a strided view"):
        plain[1:].copy_(source[1:])  # It starts inside a block.


def test_copy_quantizes_on_the_destination_a_tile_at_a_time(mps):
    source = torch.randn(512, 512)
    target = to_nf4(torch.zeros(512, 512), device=mps)
    budget = source.nbytes // 4
    with torch_tiled.config(memory_budget=budget), simulated_mps.watch() as seen:
        target.copy_(source)
    assert seen.ops.count("bucketize") > 4
    assert seen.host_reads == 0
    assert 0 < seen.peak_bytes <= budget
    assert_same_bits(target, to_nf4(source))


def test_copy_goes_on_after_running_out_of_memory(mps):
    source = torch.randn(256, 256)
    target = to_nf4(torch.zeros(256, 256), double_quant=True, device=mps)
    simulated_mps.fail_allocation(4)
    with expect_tiling("copy_"):
        target.copy_(source)
    assert_same_bits(target, to_nf4(source, double_quant=True))


@pytest.mark.parametrize("kind", ["plain", "transposed", "cast", "nf4"])
def test_copy_keeps_to_the_budget(kind, backend):
    weight = torch.randn(1024, 1024)
    target = to_nf4(weight, double_quant=True)
    source = {
        "plain": weight,
        "transposed": weight.T,
        "cast": weight.double(),
        "nf4": to_nf4(weight, block_size=32),
    }[kind]
    with torch_tiled.config(memory_budget=MIB), peak_cpu_bytes() as peak:
        target.copy_(source)
    assert peak.bytes <= MIB


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), 1e6])
@pytest.mark.parametrize("position", [0, 12_345, -1])
def test_a_refused_copy_leaves_the_weight_whole(bad, position, device, backend):
    target = to_nf4(torch.randn(20_001).half(), double_quant=True, device=device)
    before, source = target.clone(), torch.randn(20_001)
    source[position] = bad
    source = source.to(device)
    with tiny(device, 17_000), pytest.raises(ValueError, match=r"copy_: .*NaN or infinity"):
        target.copy_(source)
    assert_same_bits(target, before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: to_nf4(w, block_size=48), ValueError, "power of two from 32 to 4096.*48"),
        (lambda w: to_nf4(w, block_size=8192), ValueError, "block_size"),
        (lambda w: to_nf4(w, block_size=64.0), ValueError, "block_size"),
        (lambda w: to_nf4(w / 0), ValueError, "to_nf4: .*NaN or infinity"),
        (lambda w: to_nf4(w.double()), TypeError, "float64"),
        (lambda w: to_nf4(w.tolist()), TypeError, "must be a Tensor"),
        (lambda w: to_nf4(w.to_sparse()), NotImplementedError, "dense"),
        (lambda w: to_nf4(w.to("meta"), device="cpu"), NotImplementedError, "meta"),
        (lambda w: to_nf4(w).copy_(w.T), RuntimeError, r"\[4, 8\], but the source has \[8, 4\]"),
        (lambda w: to_nf4(w).copy_(to_nf4(w.T)), RuntimeError, "shape"),
        (lambda w: to_nf4(w).copy_(w.to("meta")), NotImplementedError, "meta"),
        (lambda w: to_nf4(w).copy_(w * 1j), TypeError, "real"),
        (lambda w: to_nf4(w).dequantize(torch.int8), TypeError, "int8"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.randn(4, 8))


def test_explain_plans_a_weight_of_more_than_2_to_the_31_elements():
    weight = torch.empty(2**16, 2**16, dtype=torch.bfloat16, device="meta")
    packed = to_nf4(weight)
    plans = [
        torch_tiled.explain(to_nf4, weight, device="mps"),
        torch_tiled.explain(quant.dequantize, packed, device="mps"),
        torch_tiled.explain(quant.nf4_linear, weight[:64], packed, device="mps"),
    ]
    assert all(plan.device == "mps" and plan.tile_count > 1 for plan in plans)


@pytest.mark.slow
@both_layouts
def test_a_copy_of_one_gibibyte_takes_under_64_mebibytes(double_quant):
    source = torch.randn(2**10, 2**14).bfloat16().repeat(32, 1)
    target = torch.empty_like(to_nf4(source.to("meta"), double_quant=double_quant), device="cpu")
    with peak_cpu_bytes() as peak:
        target.copy_(source)
    print(f"scratch: {peak.bytes:,} bytes")
    assert source.nbytes == 2**30
    assert peak.bytes <= 64 * MIB
    assert torch.equal(target[-4:].codes, to_nf4(source[-4:]).codes)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    weight = torch.zeros(2**17 + 1, 2**14, dtype=torch.bfloat16)
    weight[-2:] = last = torch.randn(2, 2**14)
    packed, expected = to_nf4(weight), to_nf4(last.bfloat16())
    del weight
    x = torch.randn(2**14).bfloat16()
    assert torch.equal(quant.nf4_linear(x, packed)[-2:], quant.nf4_linear(x, expected))
    assert torch.equal(packed.dequantize()[-2:], expected.dequantize())


def test_the_spot_check_of_an_oversize_result_passes_on_gpu_kernels(native_gpu):
    """It reruns windows of the portable job, which start inside bytes, blocks and groups."""
    source = torch.randn(777, 40)
    expected, x = to_nf4(source, block_size=32, double_quant=True), torch.randn(2, 40)
    with tiny(native_gpu, 8192):
        weight = to_nf4(source, block_size=32, double_quant=True, device=native_gpu)
        found = quant.nf4_linear(x.to(native_gpu), weight[204:])
    assert torch_tiled.stats()["nf4_linear"].route == f"{ROUTE}, fused"
    torch.testing.assert_close(found.cpu(), x @ expected.dequantize()[204:].T)
