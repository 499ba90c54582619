"""Stock attention, softmax and the steps between them, on tensors that are over the limits."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support import simulated_mps
from tests.support.attention import assert_matches, reference, with_gradients
from tests.support.tiling import expect_tiling, patched, tiny, unpatched
from torch_tiled import config, stats

sdpa = F.scaled_dot_product_attention
needs_flash = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch's flash kernel")
HIDDEN = torch.ones(24, 24, dtype=torch.bool).triu(1)


def fails_without(ops, call):
    if simulated_mps.is_loaded():
        with unpatched(ops), pytest.raises(simulated_mps.Violation):
            call()


def inputs(*shape):
    return [torch.randn(shape) for _ in range(3)]


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.1, "enable_gqa": True}])
def test_oversize_scores(options, mps):
    tensors = inputs(2, 2, 24, 4)
    on_device = [each.to(mps) for each in tensors]
    with tiny(mps, 500):
        with expect_tiling("attention", "attention_backward"):
            assert_matches(partial(sdpa, **options), partial(reference, **options), tensors, mps)
        with torch.inference_mode(), expect_tiling("attention"):
            assert_close(sdpa(*on_device, **options).cpu(), sdpa(*tensors, **options))
        if "enable_gqa" not in options or torch.__version__ >= "2.13":  # Or it is made of bmm.
            fails_without("attention", lambda: sdpa(*on_device, **options))


def test_scores_over_the_budget(device):
    query, key, value = inputs(4, 64, 8)
    tensors = query, key, value[..., :3]  # No version of torch fuses such narrow values.
    tiled = "attention_backward" if device.type == "cuda" else "attention"  # There it pads them.
    with patched(device), config(memory_budget=30_000), expect_tiling(tiled):
        assert_matches(sdpa, lambda q, k, v: (q @ k.mT / 8**0.5).softmax(-1) @ v, tensors, device)


def test_a_long_inner_dimension(mps):
    q, k = torch.randn(1, 16, 16), torch.randn(1, 32767, 16)
    assert_close(sdpa(q.to(mps), k.to(mps), k.to(mps)).cpu(), sdpa(q, k, k))
    fails_without("attention", lambda: sdpa(q.to(mps), k.to(mps), k.to(mps)))


def test_safe_calls_reach_torch(mps):
    x, hidden = torch.randn(2, 24, 24).to(mps).requires_grad_(), HIDDEN.to(mps)

    def program():
        torch.manual_seed(0)
        results = sdpa(x, x, x), x.softmax(1), x.log_softmax(-1), x.masked_fill(hidden, 0.5)
        results += torch.where(hidden, x, 0.5), torch.where(hidden, 1, 2), F.dropout(x)
        total = sum(results).square().sum()
        return [each.cpu() for each in (*results, *torch.autograd.grad(total, x))]

    stats(reset=True)
    found = program()
    assert not stats()
    with unpatched():
        assert_close(found, program(), atol=0, rtol=0)


@needs_flash
def test_a_fused_call_is_safe_whatever_its_scores(device):
    q, k, v = (each.to(device) for each in inputs(1, 2, 200, 32))
    stats(reset=True)
    with patched(device), tiny(device, 13_000), config(memory_budget=1000):
        sdpa(q, k, v, is_causal=True)
        sdpa(q, k[:, :1], v[:, :1], (k[:, :1, :, :1] > 0).mT.contiguous(), enable_gqa=True)
    assert not stats()


@needs_flash
@pytest.mark.parametrize("why", ["gradients", "dropout", "width", "mask dtype", "mask of rows"])
def test_calls_that_the_mps_flash_kernel_does_not_take(why, mps):
    x = torch.randn(1, 2, 200, 30 if why == "width" else 32).half().to(mps)
    x.requires_grad_(why == "gradients")
    mask = {"mask dtype": torch.zeros(1, 200), "mask of rows": torch.zeros(200, 1).half()}.get(why)
    call = partial(sdpa, x, x, x, mask if mask is None else mask.to(mps), 0.1 * (why == "dropout"))
    with tiny(mps, 13_000):
        stats(reset=True)
        assert call().shape == x.shape and stats()["attention"].calls == 1
        fails_without(None, call)


@pytest.mark.parametrize(
    ("in_dims", "shape", "mask_shape"),
    [
        ((0, 0, 0, None), (4, 2, 60, 32), (60, 60)),  # As one 4-D call, torch would fuse it.
        ((None, None, None, 0), (2, 60, 8), (4, 60, 60)),
    ],
)
def test_under_vmap_the_scores_of_all_samples_count(in_dims, shape, mask_shape, device):
    tensors, function = [*inputs(*shape), torch.randn(mask_shape)], torch.vmap(sdpa, in_dims)
    expected, on_device = function(*tensors), [each.to(device) for each in tensors]
    stats(reset=True)
    with patched(device), tiny(device, 20_000):
        found = function(*on_device)
    assert list(stats()) == ["attention"]
    assert_close(found.cpu(), expected)


def test_a_copy_of_the_keys_over_the_budget(device):
    q, k = torch.randn(2, 1, 40), torch.randn(2, 500, 40)
    expected, on_device = sdpa(q, k, k[..., :8]), [x.to(device) for x in (q, k, k[..., :8])]
    with patched(device), config(memory_budget=100_000):
        stats(reset=True)
        assert_close(sdpa(*on_device).cpu(), expected)
    assert "attention" in stats()


def test_transforms_and_compile_reach_the_patch(mps):
    tensors = inputs(2, 2, 24, 4)

    def function(*tensors):
        return sdpa(*(each.transpose(0, 1) for each in tensors)).transpose(0, 1)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    gradient = torch.func.grad(lambda *x: sdpa(*x).square().sum())
    with tiny(mps, 500):
        with expect_tiling("attention", "attention_backward"):
            assert_matches(compiled, reference, tensors, mps)
        with expect_tiling("attention_backward"):
            found = gradient(*(each.to(mps) for each in tensors))
    assert_close(found.cpu(), gradient(*tensors))


def test_malformed_calls_still_raise(mps):
    x = torch.ones(2, 24, 4, device=mps)
    with tiny(mps, 500):
        for bad in ((x, x, x[:, :3]), (x, x, x, x), (x[0, 0], x, x), (x, x.half(), x)):
            with pytest.raises(RuntimeError):
                sdpa(*bad)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("limit", [7, 40])
@pytest.mark.parametrize("dim", [0, -1])
def test_softmax_and_log_softmax(name, limit, dim, device):
    values, function = 3 * torch.randn(9, 2, 11), partial(getattr(torch, name), dim=dim)
    expected = with_gradients(function, [values], dtype=torch.float64)
    out = torch.empty(0, device=device)
    with patched(device), tiny(device, limit), expect_tiling(name, f"{name}_backward"):
        found = with_gradients(function, [values], device)
        function(values.to(device), out=out)
        if device.type == "mps":
            fails_without(name, lambda: function(values.to(device)))
    assert_close([*found, out.cpu().double()], [*expected, expected[0]], atol=1e-5, rtol=1e-5)


def with_bias(q, k, v, bias):
    return (q @ k.mT * 0.5 + bias).softmax(-1) @ v


def with_baddbmm(q, k, v, bias):
    return torch.bmm(torch.baddbmm(bias, q, k.mT, alpha=0.5).softmax(-1), v)


def with_masked_fill(q, k, v, bias):
    scores = (q @ k.mT / 2 + bias).masked_fill(HIDDEN.to(q.device), -torch.inf)
    return scores.softmax(-1) @ v


def with_masked_fill_in_place(q, k, v, bias):
    scores = (q @ k.mT).div_(2).add_(bias)
    return scores.masked_fill_(HIDDEN.to(q.device), torch.tensor(-1e9)).softmax(-1) @ v


def with_where(q, k, v, bias):
    return torch.where(HIDDEN.to(q.device), -1e9, q @ k.mT + bias).softmax(-1) @ v


BY_HAND = {
    with_bias: "softmax",
    with_baddbmm: "softmax",
    with_masked_fill: "masked_fill",
    with_masked_fill_in_place: "masked_fill",
    with_where: "where",
}


@pytest.mark.parametrize("function", BY_HAND)
def test_attention_written_by_hand(function, mps):
    tensors = [*inputs(3, 24, 4), torch.randn(24, 24)]
    with tiny(mps, 400), expect_tiling(BY_HAND[function], "softmax_backward"):
        assert_matches(function, function, tensors, mps)
        fails_without(BY_HAND[function], lambda: function(*(each.to(mps) for each in tensors)))


def test_where_broadcasts_promotes_and_writes_in_place(mps):
    condition, row, scores = torch.rand(30, 1) > 0.5, torch.arange(20), torch.randn(30, 20)
    expected = [torch.where(condition, row, 0.5), torch.where(condition, scores, torch.tensor(2))]
    condition, row, scores = (each.to(mps) for each in (condition, row, scores))
    with tiny(mps, 100), expect_tiling("where"):
        found = torch.where(condition, row, 0.5)
        torch.where(condition, scores, torch.tensor(2), out=scores)
    assert_close([found.cpu(), scores.cpu()], expected)


def test_dropout_of_oversize_weights(mps):
    weights = torch.ones(40, 50).to(mps).requires_grad_()
    with tiny(mps, 300):
        dropped = F.dropout(weights, 0.2)
        dropped.backward(weights.detach())
    assert_close(weights.grad.cpu(), dropped.detach().cpu())
    assert dropped.cpu().unique().tolist() == [0, 1.25]


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_with_a_dtype(name, mps):
    values, function = torch.randn(20, 9).half(), getattr(torch, name)
    with tiny(mps, 50), expect_tiling(name, f"{name}_backward"):
        assert_matches(
            lambda x: function(x, 1, torch.float32), partial(function, dim=1), [values], mps
        )
        with torch.inference_mode():
            found = function(values.to(mps), 1, torch.float32)
    assert_close(found.cpu(), function(values, 1, torch.float32))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("masks", ["none", "causal", "padding"])
def test_multihead_attention(need_weights, masks, mps):
    layer = nn.MultiheadAttention(8, 2, batch_first=True)
    x, padding = torch.randn(2, 40, 8), torch.arange(40) >= torch.tensor([[40], [25]])
    options = {
        "causal": {"attn_mask": torch.ones(40, 40, dtype=torch.bool).triu(1)},
        "padding": {"key_padding_mask": padding},
    }.get(masks, {})

    def step(device):
        model, leaf = copy.deepcopy(layer).to(device), x.to(device, copy=True).requires_grad_()
        moved = {name: mask.to(device) for name, mask in options.items()}
        result, weights = model(leaf, leaf, leaf, need_weights=need_weights, **moved)
        grads = torch.autograd.grad(result.square().sum(), [leaf, *model.parameters()])
        return [each.cpu() for each in (result, *grads, *[weights] * need_weights)]

    expected, name = step("cpu"), "softmax" if need_weights else "attention"
    with tiny(mps, 2000), expect_tiling(name, f"{name}_backward"):
        assert_close(step(mps), expected, atol=1e-4, rtol=1e-4)
        fails_without(None, lambda: step(mps))


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_trains_with_dropout(need_weights, mps):
    layer, x = nn.MultiheadAttention(8, 2, dropout=0.1).to(mps), torch.randn(40, 2, 8).to(mps)
    with tiny(mps, 2000), expect_tiling("softmax" if need_weights else "attention"):
        layer(x, x, x, need_weights=need_weights)[0].sum().backward()
    assert layer.in_proj_weight.grad.cpu().isfinite().all()
