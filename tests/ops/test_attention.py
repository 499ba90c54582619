from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_tiled
from tests.support import opinfo, simulated_mps
from tests.support.attention import TOLERANCES, assert_matches, reference, with_gradients
from tests.support.memory import peak_cpu_bytes
from tests.support.tiling import expect_tiling, tiny
from torch_tiled import attention, config, explain, internals, stats
from torch_tiled.ops import attention as ops

BOTH = "attention", "attention_backward"
MIB = 2**20
HAS_MPS_FLASH = torch.__version__ >= "2.13"


@pytest.fixture(params=["auto", "portable"])
def backend(request):
    with config(backend=request.param):
        yield request.param


def randn(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def test_opinfo_samples_and_their_gradients(device):
    for sample in opinfo.samples("nn.functional.scaled_dot_product_attention"):
        options = sample.kwargs | {"dropout_p": 0.0}
        mask = options.pop("attn_mask", None)
        # The samples' scores reach hundreds, which float32 knows to only four decimals.
        tensors = [sample.args[0] / 16, *sample.args[1:], *([] if mask is None else [mask])]
        with tiny(device, max(sample.args[1].numel() // 3, 16)), expect_tiling(*BOTH):
            assert_matches(
                partial(attention, **options), partial(reference, **options), tensors, device
            )


@st.composite
def calls(draw):
    """Tensors and options, with every kind of broadcast."""
    dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.float16, torch.bfloat16]))
    batch = draw(st.lists(st.sampled_from([1, 2, 3]), max_size=3))
    queries, keys = (draw(st.sampled_from([1, 5, 19, 33])) for _ in range(2))
    width, value_width = draw(st.sampled_from([(4, 4), (4, 3), (3, 5), (6, 1)]))
    options = {"scale": draw(st.sampled_from([None, None, 0.7, -0.3]))}

    def some_of(shape):
        return [draw(st.sampled_from([n, n, 1])) for n in shape[draw(st.integers(0, 1)) :]]

    def tensor(*shape):
        values = torch.randn(shape).to(dtype)
        dims = draw(st.sampled_from([(0, 0), (-1, -2), (0, -2)]))
        return values.transpose(*dims).contiguous().transpose(*dims)

    shapes = [batch, batch, batch]
    if batch and draw(st.booleans()):
        options["enable_gqa"] = True
        shapes[0] = batch = [*batch[:-1], 2 * batch[-1]]
    elif draw(st.booleans()):
        shapes = [some_of(batch), batch, some_of(batch)]
        shapes[:2] = draw(st.permutations(shapes[:2]))
    tensors = [
        tensor(*shapes[0], queries, width),
        tensor(*shapes[1], keys, width),
        tensor(*shapes[2], keys, value_width),
    ]
    kind = draw(st.sampled_from(["none", "causal", "boolean", "additive"]))
    options["is_causal"] = kind == "causal"
    if kind in ("boolean", "additive"):
        mask = torch.randn(some_of([*batch, queries, keys])).to(dtype)
        hidden = mask < -0.5
        tensors.append(~hidden if kind == "boolean" else mask.masked_fill(hidden, -torch.inf))
    return tensors, options


@settings(max_examples=40, phases=[Phase.generate])
@given(calls(), st.sampled_from([150, 400, 1100, 10**6]), st.sampled_from([None, None, 5]))
def test_any_call_at_any_limits(device, call, max_elements, max_inner):
    tensors, options = call
    ours, theirs = partial(attention, **options), partial(reference, **options)
    assert_matches(ours, theirs, tensors, device, tiny(device, max_elements, max_inner))


def causal_mask(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril()


FUSED = {
    "4-D": ([(2, 2, 70, 32)] * 3, {}),
    "2-D": ([(70, 32)] * 3, {}),
    "5-D": ([(2, 2, 1, 70, 32)] * 3, {}),
    "narrow values": ([(2, 70, 32), (2, 20, 32), (2, 20, 24)], {}),
    "padded": ([(2, 70, 20), (2, 20, 20), (2, 20, 30)], {"scale": 0.2}),
    "causal": ([(1, 150, 32), (1, 40, 32), (1, 40, 32)], {"is_causal": True}),
    "grouped": ([(2, 4, 70, 32), (2, 2, 40, 32), (2, 2, 40, 32)], {"enable_gqa": True}),
    "shared keys": ([(2, 2, 70, 32), (20, 32), (20, 32)], {}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*FUSED, "masked"])
def test_fused_kernels_take_the_tiles(name, dtype, device):
    shapes, options = FUSED.get(name, FUSED["4-D"])
    tensors = randn(*shapes, dtype=dtype)
    if name == "masked":
        tensors.append(causal_mask(70, 70).roll(1, 0).logical_not())  # Row 0 sees nothing.
    limit = tensors[1].shape[-2] * 32 + 500 if name != "2-D" else 70 * 32
    with tiny(device, limit), config(memory_budget=10**7):
        assert_matches(
            partial(attention, **options), partial(reference, **options), tensors, device
        )
        plan = explain(attention, *(each.to(device) for each in tensors), **options)
    if device.type == "cpu" or HAS_MPS_FLASH:
        assert plan.route == stats()["attention"].route == "fused"
        assert plan.tile_count > 1 or name == "2-D"
    is_fused = device.type == "cpu" and shapes[1] == shapes[2]
    assert stats()["attention_backward"].route == ("fused" if is_fused else "portable")


@pytest.mark.skipif(not HAS_MPS_FLASH, reason="needs torch's flash kernel")
def test_mps_has_no_loop_of_products_where_its_flash_kernel_applies(mps):
    q, k, v = (each.to(mps) for each in randn((3, 100, 40), (3, 90, 40), (3, 90, 24)))
    with simulated_mps.watch() as seen:
        attention(q, k, v, is_causal=True)
    assert seen.ops.count("_scaled_dot_product_attention_math_for_mps") == 1
    assert "bmm" not in seen.ops
    assert seen.synchronizations == seen.host_reads == 0


@pytest.mark.parametrize(
    ("version", "queries", "width", "dtype", "route"),
    [
        ("2.10.0", 4096, 64, torch.float32, "portable"),
        ("2.12.0", 4096, 64, torch.float32, "portable"),
        ("2.13.0", 4096, 64, torch.float16, "fused"),
        ("2.14.1", 4096, 40, torch.float32, "fused"),
        ("2.14.1", 4096, 512, torch.float32, "portable"),
        ("2.15.0", 1, 512, torch.float32, "portable"),
        ("2.16.0", 1, 512, torch.float32, "fused"),
        ("2.16.0", 4096, 512, torch.float32, "portable"),
        ("2.10.0", 1, 64, torch.float32, "fused"),
        ("2.10.0", 1, 64, torch.float16, "portable"),
        ("2.11.0", 1, 64, torch.float16, "fused"),
        ("2.12.0", 1, 256, torch.float16, "portable"),
        ("2.13.0", 1, 256, torch.float16, "fused"),
    ],
)
def test_the_mps_route_follows_the_torch_version(version, queries, width, dtype, route, request):
    patcher = request.getfixturevalue("monkeypatch")
    patcher.setattr(internals, "TORCH_VERSION", tuple(map(int, version.split(".")[:2])))
    q, k = (torch.empty(8, n, width, dtype=dtype, device="meta") for n in (queries, 4096))
    assert explain(attention, q, k, k, device="mps").route == route


def test_a_device_with_complete_kernels_gets_the_whole_call(monkeypatch):
    """CUDA's route, with the CPU's kernel standing in."""
    monkeypatch.setattr(ops, "_HAND_OVER", ops.TunedRoutes(cpu=ops.fused.hand_over))
    tensors = randn((4, 9, 8), (2, 9, 8), (2, 9, 8))
    stats(reset=True)
    assert_matches(*(partial(f, enable_gqa=True) for f in (attention, reference)), tensors, "cpu")
    assert stats()["attention"].route == "fused" and "attention_backward" not in stats()
    assert explain(attention, *tensors, enable_gqa=True).tile_count == 1


@pytest.mark.parametrize("kind", ["plain", "causal", "learned mask", "dropout", "grouped"])
def test_gradcheck(kind):
    shapes = [(4 if kind == "grouped" else 2, 3, 2), (2, 5, 2), (2, 5, 3)]
    tensors = randn(*shapes, *[(3, 5)] * (kind == "learned mask"), dtype=torch.float64)
    options = {"is_causal": kind == "causal", "enable_gqa": kind == "grouped"}

    def function(*tensors):
        torch.manual_seed(1)
        return attention(*tensors, dropout_p=0.4 if kind == "dropout" else 0.0, **options)

    with config(max_elements=9), expect_tiling(*BOTH):
        leaves = [each.requires_grad_() for each in tensors]
        assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_batched_grad=False)


@pytest.mark.parametrize("wanted", range(4))
def test_one_gradient_alone(wanted, backend):
    tensors = randn((2, 20, 4), (2, 30, 4), (2, 30, 4), (20, 30))
    tensors[wanted].requires_grad_()
    (expected,) = torch.autograd.grad(reference(*tensors).square().sum(), tensors[wanted])
    with config(max_elements=130), expect_tiling(*BOTH):
        (found,) = torch.autograd.grad(attention(*tensors).square().sum(), tensors[wanted])
    assert_close(found, expected)


def test_causal_tiles_know_their_place(device):
    zeros, values = torch.zeros(4, 1, device=device), torch.arange(4.0, device=device)[:, None]
    with tiny(device, 4), expect_tiling("attention"):
        assert explain(attention, zeros, zeros, values, is_causal=True).tile_shape[-2] == 2
        result = attention(zeros, zeros, values, is_causal=True)
    assert result.cpu().flatten().tolist() == [0, 0.5, 1, 1.5]


def test_causal_tiles_in_the_future_are_skipped(mps):
    x = torch.randn(64, 2).to(mps)

    def products(is_causal):
        with tiny(mps, 64), config(backend="portable"), simulated_mps.watch() as seen:
            attention(x, x, x, is_causal=is_causal)
        return seen.ops.count("bmm")

    assert products(True) == 2 * 36 and products(False) == 2 * 64


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("limit", [100, 10**6])
def test_a_wholly_masked_row_gives_zeros(additive, limit, device, backend):
    mask = torch.ones(20, 20, dtype=torch.bool)
    mask[3] = False
    tensors = [*randn(*[(20, 4)] * 3), mask.float().log() if additive else mask]
    with tiny(device, limit):
        found = with_gradients(attention, tensors, device)
    assert not found[0][3].any() and not found[1][3].any()
    assert all(each.isfinite().all() for each in found)


@pytest.mark.parametrize("low", [-1e9, torch.finfo().min])
def test_a_row_masked_by_a_huge_number_is_uniform_as_in_torch(low, backend):
    mask = torch.zeros(20, 20)
    mask[3] = mask[5, :7] = low
    tensors = [*randn(*[(20, 4)] * 3)]
    with config(max_elements=100):
        found = with_gradients(partial(attention, attn_mask=mask), tensors)
    expected = with_gradients(partial(reference, attn_mask=mask), tensors)
    assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("limit", [None, 4096])
@pytest.mark.parametrize("low", [-1e9, -1e12, None], ids=["1e9", "1e12", "lowest"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_kernel_does_not_lose_a_row_masked_by_a_huge_number(dtype, low, limit, gpu):
    mask = torch.zeros(48, 48, dtype=dtype)
    mask[3] = mask[4] = mask[5, :7] = low or torch.finfo(dtype).min
    mask[4, 9:] = -torch.inf
    tensors = randn(*[(2, 2, 48, 64)] * 3, dtype=dtype)
    exact = partial(reference, attn_mask=mask.float())
    expected = with_gradients(exact, tensors, dtype=torch.float32)
    limits = limit and config(max_elements=limit)
    for _ in range(4):  # A call that repeats is replayed, and must look at its mask again.
        with_gradients(partial(attention, attn_mask=torch.zeros_like(mask).to(gpu)), tensors, gpu)
    found = with_gradients(partial(attention, attn_mask=mask.to(gpu)), tensors, gpu, limits=limits)
    assert_close(found, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
    if gpu.type == "cuda" or HAS_MPS_FLASH:
        assert stats()["attention"].route == "fused"


@pytest.mark.parametrize("keys", [5, 40])
@pytest.mark.parametrize("which", range(3))
def test_nan_spreads_as_in_torch(which, keys, backend):
    tensors = randn((2, 6, 4), (2, keys, 4), (2, keys, 4))
    tensors[which][0, 1, 2] = torch.nan
    assert_close(attention(*tensors), reference(*tensors), equal_nan=True)


@pytest.mark.parametrize("empty", range(5))
def test_empty_dimensions(empty, device):
    batch, queries, keys, width, value_width = (0 if n == empty else 3 for n in range(5))
    tensors = randn((batch, queries, width), (batch, keys, width), (batch, keys, value_width))

    def by_hand(q, k, v):
        return (q @ k.mT / 3**0.5).softmax(-1) @ v

    assert_matches(attention, by_hand, tensors, device)


def test_keys_and_values_may_have_different_numbers_of_heads():
    tensors = randn((12, 5, 4), (2, 7, 4), (3, 7, 4))
    assert_matches(*(partial(f, enable_gqa=True) for f in (attention, reference)), tensors, "cpu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_sum_in_float32(dtype, backend):
    """Each of 16 values gets 1/16 from each of 8192 queries, under a hundred at a time."""
    q, k, v = (torch.ones(n, 1, dtype=dtype, requires_grad=True) for n in (8192, 16, 16))
    with config(max_elements=16 * 90), expect_tiling(*BOTH):
        attention(q, k * 0, v).sum().backward()
    assert v.grad.eq(512).all()


def test_a_float32_mask_is_not_rounded_to_a_half_type(device, backend):
    tensors = randn(*[(20, 32)] * 3, dtype=torch.bfloat16)
    mask = 1000 + torch.randn(20, 20)
    found = attention(*(each.to(device) for each in (*tensors, mask)))
    assert_close(found.cpu(), reference(*tensors, mask), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("columns", [1, 32, 33])
def test_views_that_start_between_two_vectors(device, dtype, columns):
    def on_views(function, *tensors):
        query, key, value = (each[..., 1:] for each in tensors)
        mask = masks.to(query)[1:].view(24, columns)
        return function(query, key, value, mask)

    keys, masks = max(columns, 32), torch.randn(24 * columns + 1).to(dtype)
    tensors = randn((2, 24, 17), (2, keys, 17), (2, keys, 17), dtype=dtype)
    assert_matches(partial(on_views, attention), partial(on_views, reference), tensors, device)


@pytest.mark.parametrize("scale", [0, -0.3])
def test_a_scale_that_is_not_positive(device, scale):
    tensors = randn(*[(2, 33, 8)] * 3, dtype=torch.float16)
    ours, theirs = (partial(each, scale=scale) for each in (attention, reference))
    assert_matches(ours, theirs, tensors, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_row_that_a_boolean_mask_hides_gives_zeros(device, dtype):
    mask = torch.arange(64)[:, None] > torch.arange(64)
    ours, theirs = partial(attention, attn_mask=mask.to(device)), partial(reference, attn_mask=mask)
    tensors = randn(*[(2, 2, 64, 64)] * 3, dtype=dtype)
    assert_matches(ours, theirs, tensors, device)
    assert not ours(*(each.to(device) for each in tensors))[..., 0, :].any()


def dropout_mask(device, p, heads=2, size=96):
    """Equal weights on one-hot values show which weights were kept."""
    zeros = torch.zeros(heads, size, 1, device=device)
    return attention(zeros, zeros, torch.eye(size).to(device), dropout_p=p).cpu() * size


def test_dropout_follows_the_seed_and_not_the_tiles(device):
    torch.manual_seed(3)
    whole, following = dropout_mask(device, 0.25), dropout_mask(device, 0.25)
    torch.manual_seed(3)
    with tiny(device, 2000), expect_tiling("attention"):
        assert_close(dropout_mask(device, 0.25), whole)
    assert not torch.equal(following, whole)
    assert_close(whole.unique(), torch.tensor([0, 1 / 0.75]))
    assert not dropout_mask(device, 1.0).any()


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_is_independent_between_rows_columns_and_heads(p):
    kept = (dropout_mask("cpu", p, heads=4, size=256) > 0).double()
    noise = (kept - (1 - p)) / (p * (1 - p)) ** 0.5
    square = noise * noise.roll(1, 1) * noise.roll(1, 2) * noise.roll((1, 1), (1, 2))
    for each in (
        noise,
        square,
        noise * noise.mT.triu(1),
        *(noise * noise.roll(1, d) for d in range(3)),
    ):
        assert each.mean().abs() < 5 / noise.numel() ** 0.5
    # No two rows are more alike than chance allows.
    assert (noise @ noise.mT / 256).triu(1).abs().max() < 7 / 16


def test_backward_drops_the_same_weights_under_other_limits(device):
    zeros = torch.zeros(24, 1, device=device)
    values = torch.eye(24).half().to(device).requires_grad_()
    weights = attention(zeros.half(), zeros.half(), values, dropout_p=0.5)
    with tiny(device, 100), expect_tiling("attention_backward"):
        weights.backward(torch.eye(24).half().to(device))
    assert_close(values.grad.cpu().T, weights.detach().cpu())


SCRATCH = {
    "3-D": lambda n: (randn(*[(4, n, 64)] * 3), {}),
    "dropout": lambda n: (randn(*[(1, 4, n, 64)] * 3), {"dropout_p": 0.1}),
    "narrow values": lambda n: (randn((1, 4, n, 64), (1, 4, n, 64), (1, 4, n, 32)), {}),
}


def scratch_bytes(tensors, **options):
    """The peak of forward and backward, less the result and the gradients."""
    leaves = [each.requires_grad_(each.is_floating_point()) for each in tensors]
    grad = torch.ones(*tensors[0].shape[:-1], tensors[2].shape[-1], dtype=tensors[0].dtype)
    with peak_cpu_bytes() as peak:
        result = attention(*leaves, **options)
        grads = torch.autograd.grad(result, [x for x in leaves if x.requires_grad], grad)
    return peak.bytes - sum(each.nbytes for each in (result, *grads))


@pytest.mark.parametrize("name", SCRATCH)
def test_scratch_is_a_few_tiles_where_stock_keeps_the_scores(name):
    tensors, options = SCRATCH[name](4096)
    assert scratch_bytes(tensors, **options) <= 64 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("name", ["3-D", "dropout"])
def test_scratch_at_ten_times_the_length(name):
    tensors, options = SCRATCH[name](40960)
    # The fused kernel returns a tile's gradients for all the keys. The portable loop needs none.
    linear = tensors[1].nbytes + tensors[2].nbytes if name == "3-D" else 0
    assert scratch_bytes(tensors, **options) <= 64 * MIB + linear


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "causal", "dropout", "boolean", "learned", "grouped"])
def test_scratch_keeps_the_budget(kind, dtype, backend):
    tensors = randn((4, 300, 16), *[(2 if kind == "grouped" else 4, 260, 16)] * 2, dtype=dtype)
    mask = torch.randn(300, 260).to(dtype)
    tensors += {"boolean": [(mask > 0).expand(4, -1, -1)], "learned": [mask]}.get(kind, [])
    options = {"is_causal": kind == "causal", "enable_gqa": kind == "grouped"}
    budget, log_sum_exp = 400_000, 4 * 300 * 8
    with config(memory_budget=budget), expect_tiling(*BOTH):
        used = scratch_bytes(tensors, dropout_p=0.1 * (kind == "dropout"), **options)
    assert used <= budget + log_sum_exp


@pytest.mark.parametrize("failing", [5, 9, 14])
def test_running_out_of_memory_in_backward_changes_nothing(failing, mps):
    tensors = [each.to(mps).requires_grad_() for each in randn(*[(2, 24, 4)] * 3)]
    with tiny(mps, 200):
        result = attention(*tensors, dropout_p=0.3)
        expected = torch.autograd.grad(result, tensors, result.detach(), retain_graph=True)
        simulated_mps.fail_allocation(failing)
        found = torch.autograd.grad(result, tensors, result.detach())
    assert_close([each.cpu() for each in found], [each.cpu() for each in expected])


@pytest.mark.parametrize("in_dims", [(0, 0, 0, None), (None, 1, None, None), (None, None, None, 0)])
def test_vmap_and_gradients_per_sample(in_dims):
    shapes = [(2, 5, 4), (2, 20, 4), (2, 20, 4), (5, 20)]
    tensors = [
        torch.randn(shape) if dim is None else torch.randn(3, *shape).movedim(0, dim)
        for shape, dim in zip(shapes, in_dims, strict=True)
    ]

    def transformed(function):
        loss = torch.func.grad_and_value(lambda *x: function(*x).square().sum(), (0, 1, 3))
        return torch.vmap(loss, in_dims)(*tensors)

    with config(max_elements=100), expect_tiling(*BOTH):
        assert_close(transformed(attention), transformed(reference))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_obeys_its_randomness(randomness):
    x = torch.randn(8, 4).expand(2, 8, 4)
    results = torch.vmap(lambda x: attention(x, x, x, dropout_p=0.5), randomness=randomness)(x)
    assert torch.equal(*results) == (randomness == "same")


def test_compile_without_graph_breaks():
    def function(q, k, v, mask):
        dropped = attention(q, k, v, dropout_p=1.0, is_causal=True, enable_gqa=True)
        return attention(q, k, v, mask, enable_gqa=True) + dropped

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    tensors = randn((4, 9, 5), (2, 7, 5), (2, 7, 3), (9, 7))
    with config(max_elements=40), expect_tiling(*BOTH):
        assert_matches(compiled, partial(reference, enable_gqa=True), tensors, "cpu")


def test_the_operators_keep_torchs_rules():
    tensors = [each.requires_grad_() for each in randn(*[(1, 2, 1, 20, 4)] * 3)]
    arguments = "attention", *tensors, None, None, 0.0, True, None
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(torch.ops.torch_tiled.attend.default, arguments, test_utils=checks)


def test_autocast_and_inference_mode(device):
    x = torch.randn(2, 20, 8).to(device)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        assert_close(attention(x, x, x), F.scaled_dot_product_attention(x, x, x), atol=2e-2, rtol=0)


def test_a_retained_graph_gives_its_gradient_again(device):
    x = torch.randn(1, 2, 20, 64).to(device).requires_grad_()
    total = attention(x, x, x, torch.full((20, 20), -1e9).to(device)).sum()
    first, second = (torch.autograd.grad(total, x, retain_graph=True) for _ in range(2))
    assert_close(first, second)


X = torch.ones(4, 5, 8)
BAD = {
    "mask shape": ((X, X, X, torch.ones(3, 5)), {}, r"attn_mask has shape \[3, 5\]"),
    "mask rank": ((X, X, X, torch.ones(2, 4, 5, 5)), {}, "does not broadcast"),
    "mask dtype": ((X, X, X, torch.ones(5, 5).long()), {}, "torch.int64"),
    "mask and causal": ((X, X, X, torch.ones(5, 5)), {"is_causal": True}, "is_causal"),
    "heads": ((X, X[:3], X[:3]), {"enable_gqa": True}, "4, 3 and 3"),
    "no heads": ((X[0], X[0], X[0]), {"enable_gqa": True}, "out of range"),
    "batch": ((X, X[:2], X[:2]), {}, "do not broadcast"),
    "dropout": ((X, X, X), {"dropout_p": 1.5}, "1.5"),
    "negative dropout": ((X[None],) * 3, {"dropout_p": -0.5}, "-0.5"),
    "widths": ((X, X[..., :3], X), {}, r"\[4, 5, 3\]"),
    "lengths": ((X, X, X[:, :3, :4]), {}, r"\[4, 3, 4\]"),
    "dtypes": ((X, X.half(), X), {}, "same dtype"),
    "integers": ((X.long(),) * 3, {}, "torch.int64"),
    "vector": ((X[0, 0], X, X), {}, "at least 2-D"),
    "not a tensor": ((X, X, [1.0]), {}, "must be a Tensor"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_raises_torchs_exception_before_any_work(name):
    args, options, text = BAD[name]
    with pytest.raises((RuntimeError, IndexError, TypeError)) as stock:
        F.scaled_dot_product_attention(*args, **options)
    stats(reset=True)
    with pytest.raises(stock.type, match=f"attention: .*{text}"):
        attention(*args, **options)
    assert not stats()


@pytest.mark.parametrize("shape", [(32, 20064, 128), (1, 12, 29640, 64)])
@pytest.mark.parametrize("target", ["cpu", "mps"])
def test_real_sizes_have_a_plan_within_the_limits(shape, target, backend):
    x = torch.empty(shape, device="meta")
    plan = torch_tiled.explain(F.scaled_dot_product_attention, x, x, x, device=target)
    assert plan.tile_count > 1 and plan.scratch_bytes <= 257 * MIB


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_cuda_graph_captures_a_masked_call_that_has_repeated():
    query, mask = (each.cuda() for each in randn((2, 2, 48, 64), (48, 48)))
    for _ in range(5):
        attention(query, query, query, mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = attention(query, query, query, mask)
    mask[3] = torch.finfo().min
    graph.replay()
    assert_close(found, reference(query, query, query, mask), atol=2e-5, rtol=2e-5)
