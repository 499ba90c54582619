"""Unedited models, after a bare import, with buffers a quarter of their largest tensor."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_tiled
from benchmarks import models
from benchmarks.models import training_step
from tests.deferring.comparing import assert_like_stock, deferring, materialized, outcome, points
from tests.support.tiling import skip_without_mps_kernel, small_mac


class Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(results) if torch.is_tensor(x)]
        self.nbytes = max([self.nbytes, *sizes])
        return results


def assert_like_the_cpu(run, model, inputs, mps, tolerance=2e-4):
    with Largest() as largest:
        expected = run(model, *inputs)
    model, inputs = copy.deepcopy(model).to(mps), [each.to(mps) for each in inputs]
    model.zero_grad()
    torch_tiled.stats(reset=True)
    with small_mac(max_buffer_bytes=largest.nbytes // 4):
        found = [each.cpu() for each in run(model, *inputs)]
    assert "deferred" in {each.route for each in torch_tiled.stats().values()}
    scale = max(each.abs().max().item() for each in expected)
    torch.testing.assert_close(found, list(expected), rtol=tolerance, atol=tolerance * scale)


VAES = {
    "KL": (models.kl, [1, 4, 16, 16]),
    "KL with deferred attention": (partial(models.kl, levels=2), [1, 4, 16, 16]),
    "Wan": (models.wan, [1, 4, 2, 24, 24]),
    "CogVideoX": (models.cogvideox, [1, 4, 3, 24, 24]),
}


def slow_after_the_first(first, *others):
    return [first, *(pytest.param(each, marks=pytest.mark.slow) for each in others)]


@pytest.mark.parametrize("name", slow_after_the_first(*VAES))
def test_a_vae_decodes(name, mps):
    pytest.importorskip("diffusers")
    make, shape = VAES[name]
    assert_like_the_cpu(models.decode, make(), [torch.randn(shape)], mps)


def test_an_upscaler(mps):
    assert_like_the_cpu(models.infer, models.Upscaler(), [torch.randn(1, 3, 24, 24)], mps)


@pytest.mark.slow
def test_a_unet_on_one_volume(mps):
    pytest.importorskip("monai")
    assert_like_the_cpu(models.segment, models.unet(), [torch.randn(1, 1, 32, 32, 32)], mps)


@pytest.mark.parametrize("name", slow_after_the_first("BERT", "T5", "BLOOM", "DeBERTa"))
def test_a_training_step_with_eager_attention(name, mps):
    model = models.language_model(name).train()
    assert_like_the_cpu(training_step, model, models.tokens_and_mask(160), mps)


def test_a_training_step_with_dropout_matches_the_cpu_under_the_same_mask(mps, monkeypatch):
    model, inputs = models.language_model("BERT", dropout=0.3).train(), models.tokens_and_mask(160)
    dropout, masks = F.dropout, []

    def noting(x, p=0.5, training=True, inplace=False):
        found = dropout(x, p, training)
        masks.extend([(found.detach() != 0).cpu()] if p else [])
        return found

    monkeypatch.setattr(F, "dropout", noting)
    torch_tiled.stats(reset=True)
    with small_mac(max_buffer_bytes=2 * 2 * 160 * 160):
        found = training_step(copy.deepcopy(model).to(mps), *(each.to(mps) for each in inputs))
    assert 0.25 < 1 - masks[0][0].float().mean() < 0.35 and not materialized()
    monkeypatch.setattr(F, "dropout", lambda x, p=0.5, *_, **__: x * masks[0] / (1 - p) if p else x)
    torch.testing.assert_close(
        [each.cpu() for each in found], training_step(model, *inputs), rtol=1e-3, atol=1e-5
    )


LIBRARIES = {
    "SupCon": ("pytorch_metric_learning", partial(models.metric_loss, "SupConLoss"), [8]),
    "MultiSimilarity": (
        "pytorch_metric_learning",
        partial(models.metric_loss, "MultiSimilarityLoss"),
        [8],
    ),
    "gpytorch": ("gpytorch", models.kernel_solve, [3, 1]),
    "POT": ("ot", models.sinkhorn, [3, 3]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_of_pairs(name, mps):
    module, run, widths = LIBRARIES[name]
    pytest.importorskip(module)
    inputs = [torch.randn(200, width) for width in widths]
    assert_like_the_cpu(lambda _, *x: run(*x), nn.Identity(), inputs, mps, tolerance=1e-3)


def _segmentation(x, weight):
    logits = F.interpolate(F.conv2d(x, weight), scale_factor=4, mode="bilinear")
    return logits.argmax(1), F.cross_entropy(
        logits, torch.arange(576, device=x.device).view(1, 24, 24) % 6
    )


def _layers(x, weight):
    x = F.conv_transpose2d(x, weight.transpose(0, 1), stride=4)
    x = F.group_norm(F.pad(x, [1, 2, 0, 1], "replicate"), 2, weight[:, 0, 0, 0], weight[:, 1, 0, 0])
    x = F.batch_norm(F.max_pool2d(F.silu(x), 3, 1, 1), None, None, training=True)
    x = F.layer_norm(x.permute(0, 2, 3, 1), [6], weight[:, 0, 0, 0]).permute(0, 3, 1, 2)
    return F.conv2d(F.avg_pool2d(x, 2, 1), weight.transpose(0, 1), stride=2)


def _affine_norms(x, weight):
    """On CUDA, torch has other ops for these."""
    x, (gain, bias) = F.conv_transpose2d(x, weight.transpose(0, 1), stride=4), weight[:, :, 0, 0].T
    for is_training in (True, False):
        x = F.batch_norm(x, x.new_zeros(6), x.new_ones(6), gain, bias, is_training).tanh()
    return F.rms_norm(x.permute(0, 2, 3, 1), [6], gain).square().mean((1, 2))


def _sampling(x, weight):
    ramp = torch.linspace(-1, 1, 40, device=x.device)
    grid = ramp[:, None, None] * weight[0, :, 0, 0] + ramp[None, None, :, None] / 3
    return F.grid_sample(x, grid, align_corners=True).square().mean((2, 3))


@pytest.mark.parametrize("program", [_segmentation, _layers, _affine_norms, _sampling])
def test_windows_and_norms_with_gradients(program, device):
    if program is _sampling:
        skip_without_mps_kernel(device, "grid_sampler_2d_backward")
    assert_like_stock(program, points(1, 2, 6, 6), points(6, 2, 1, 1), device=device)


def _biased(q, k, table):
    places = torch.arange(len(q), device=q.device)
    bias = table[(places[:, None] - places).clamp(-8, 8) + 8]
    scores = (30 * torch.tanh(q @ k.T / 30) + bias).masked_fill(
        places[:, None] < places, -torch.inf
    )
    return scores.softmax(-1) @ k


def test_attention_by_hand_with_a_table_a_softcap_and_a_mask(device):
    assert_like_stock(_biased, points(60, 4), points(60, 4), points(17), device=device)


@pytest.mark.parametrize(
    ("learns", "share", "is_taken_over"), [(True, 15, True), (True, 17, False), (False, 15, False)]
)
def test_saved_scores_may_take_a_sixteenth_of_the_budget(learns, share, is_taken_over, mps):
    x = torch.randn(1, 2, 64, 4)
    query = x.to(mps).requires_grad_(learns)
    torch_tiled.stats(reset=True)
    with torch_tiled.config(memory_budget=share * 2 * 64 * 64 * 4):
        found = F.scaled_dot_product_attention(query, query, query)
    assert ("attention" in torch_tiled.stats()) == is_taken_over
    torch.testing.assert_close(found.detach().cpu(), F.scaled_dot_product_attention(x, x, x))


def _mixed_precision(x, weight):
    scores = F.layer_norm(x @ weight.T, [len(weight)])
    mixed = (scores.softmax(-1) @ weight).float()
    return mixed, F.cross_entropy(scores, torch.arange(len(x), device=x.device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gives_the_dtypes_and_values_of_stock(device, dtype):
    program = torch.autocast(device.type, dtype)(_mixed_precision)
    inputs = points(100, 8), points(120, 8)
    expected = outcome(program, inputs, device)[:2]
    torch_tiled.stats(reset=True)
    *found, built = outcome(program, inputs, device, deferring)
    assert not built and "deferred" in {row.route for row in torch_tiled.stats().values()}
    for ours, stock in zip(*(results + grads for results, grads in (found, expected)), strict=True):
        assert ours.dtype == stock.dtype
        assert (ours - stock).norm() < 4 * torch.finfo(dtype).eps * stock.norm()
