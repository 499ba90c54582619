"""Other people's programs, unchanged, on a device whose limits stock torch cannot keep."""

import copy

import pytest
import torch
from torch.testing import assert_close

import torch_tiled
from tests.support import simulated_mps
from tests.support.processes import run_python
from tests.support.tiling import expect_tiling, unpatched

pytestmark = pytest.mark.slow


def assert_needs_and_matches(program, model, mps, limit, ops, **tolerances):
    """`program(model, device)` fails in stock torch, and with the patch gives the CPU's result."""
    expected, on_device = program(model, "cpu"), copy.deepcopy(model).to(mps)
    torch_tiled.stats(reset=True)
    with simulated_mps.tiny(limit):
        with unpatched(), pytest.raises(simulated_mps.Violation):
            program(on_device, mps)
        with expect_tiling(*ops):
            found = program(on_device, mps)
    print(torch_tiled.stats())
    assert_close(found, expected, check_device=False, **tolerances)


def unet():
    """Stable Diffusion's architecture, with fewer blocks and channels, and random weights."""
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
    )


# Under the first limit only the attention scores are oversize; under the second, every activation.
SCORES, ACTIVATIONS = 200_000, 12_000
IMAGE_OPS = ["attention", "convolution", "group_norm", "upsample", "linear"]


@pytest.mark.parametrize(
    ("processor", "limit", "ops"),
    [
        ("AttnProcessor", SCORES, ["baddbmm", "softmax", "bmm"]),
        ("AttnProcessor2_0", ACTIVATIONS, [*IMAGE_OPS, "layer_norm", "cat", "clone"]),
    ],
    ids=["scores", "activations"],
)
def test_denoising_with_a_unet(processor, limit, ops, mps):
    from diffusers import DDIMScheduler
    from diffusers.models import attention_processor

    model = unet().eval()
    model.set_attn_processor(getattr(attention_processor, processor)())
    noise, prompt = torch.randn(2, 4, 24, 24), torch.randn(2, 7, 16)

    @torch.no_grad()
    def denoise(model, device):
        scheduler, latents = DDIMScheduler(), noise.to(device)
        scheduler.set_timesteps(2)
        for step in scheduler.timesteps:
            predicted = model(latents, step, prompt.to(device)).sample
            latents = scheduler.step(predicted, step, latents).prev_sample
        return latents

    assert_needs_and_matches(denoise, model, mps, limit, ops, rtol=1e-4, atol=1e-4)


def test_a_unets_gradients(mps):
    noisy, noise, prompt = (
        torch.randn(2, 4, 24, 24),
        torch.randn(2, 4, 24, 24),
        torch.randn(2, 7, 16),
    )

    def gradients(model, device):
        predicted = model(noisy.to(device), 10, prompt.to(device)).sample
        loss = torch.nn.functional.mse_loss(predicted, noise.to(device))
        return torch.autograd.grad(loss, list(model.parameters()))

    ops = [f"{op}_backward" for op in IMAGE_OPS]
    assert_needs_and_matches(gradients, unet(), mps, ACTIVATIONS, ops, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("channels", "side", "limit", "ops"),
    [
        (272, 36, 1_500_000, ["attention"]),  # Like the usual 512, too wide for a fused kernel.
        (32, 24, ACTIVATIONS, IMAGE_OPS),
    ],
    ids=["scores", "activations"],
)
def test_decoding_with_a_vae(channels, side, limit, ops, mps):
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(
        block_out_channels=(8, channels),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    )
    latents = torch.randn(1, 4, side, side)

    @torch.inference_mode()
    def decode(model, device):
        return model.decode(latents.to(device)).sample

    assert_needs_and_matches(decode, vae.eval(), mps, limit, ops, rtol=1e-4, atol=1e-5)


# Each model's embedding width, and the ops in which it passes the limit.
PYKEEN_MODELS = {
    "RESCAL": (64, ["bmm", "index_select"]),
    "ComplEx": (256, ["bmm"]),
    "ConvE": (64, ["convolution", "batch_norm", "linear"]),
    "TransE": (256, ["norm"]),
}


def evaluate_with_pykeen():
    from pykeen import datasets, evaluation, models

    nations = datasets.Nations()

    def evaluate(model, device):
        metrics = evaluation.RankBasedEvaluator().evaluate(
            model,
            nations.testing.mapped_triples,
            additional_filter_triples=[nations.training.mapped_triples],
            batch_size=32,
            use_tqdm=False,
        )
        assert model.device.type == device
        return {key: float(value) for key, value in metrics.to_flat_dict().items()}

    for name, (width, ops) in PYKEEN_MODELS.items():
        print(name)
        model = getattr(models, name)(
            triples_factory=nations.training, embedding_dim=width, random_seed=0
        )
        assert_needs_and_matches(evaluate, model, "mps", 70_000, ops, rtol=0, atol=0)


@pytest.mark.skipif(not simulated_mps.is_loaded(), reason="needs the simulated mps device")
def test_evaluating_with_pykeen(tmp_path):
    """In a process of its own: PyKEEN cannot be imported after both torchao and bitsandbytes."""
    code = """
        import tests.conftest
        from tests.test_real_programs import evaluate_with_pykeen
        evaluate_with_pykeen()
    """
    print(run_python(code, timeout=900, PYSTOW_HOME=str(tmp_path)).stdout)
