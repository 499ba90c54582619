"""Real models and library calls with random weights, at any size. The tests use them too."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def kl(levels: int = 3) -> nn.Module:
    from diffusers import AutoencoderKL

    blocks = {f"{way}_block_types": [name] * levels for way, name in _KL_BLOCKS.items()}
    return AutoencoderKL(block_out_channels=[16] * levels, norm_num_groups=4, **blocks).eval()


_KL_BLOCKS = {"down": "DownEncoderBlock2D", "up": "UpDecoderBlock2D"}


def wan() -> nn.Module:
    from diffusers import AutoencoderKLWan

    latents = {"z_dim": 4, "latents_mean": [0] * 4, "latents_std": [1] * 4}
    levels = {"dim_mult": [1, 1], "temperal_downsample": [True]}
    return AutoencoderKLWan(base_dim=16, num_res_blocks=1, **levels, **latents).eval()


def cogvideox() -> nn.Module:
    from diffusers import AutoencoderKLCogVideoX

    return AutoencoderKLCogVideoX(
        down_block_types=["CogVideoXDownBlock3D"] * 2,
        up_block_types=["CogVideoXUpBlock3D"] * 2,
        block_out_channels=[16, 16],
        latent_channels=4,
        layers_per_block=0,
        norm_num_groups=4,
        temporal_compression_ratio=2,
    ).eval()


@torch.no_grad()
def decode(model: Any, latents: Tensor) -> list[Tensor]:
    return [model.decode(latents).sample]


class Upscaler(nn.Module):
    """ESRGAN's dense residual block, and its two upsamplings."""

    def __init__(self, width: int = 16, growth: int = 8) -> None:
        super().__init__()
        dense = [(width, growth), (width + growth, growth), (width + 2 * growth, width)]
        sizes = [(3, width), *dense, (width, width), (width, width), (width, 3)]
        self.convolutions = nn.ModuleList(nn.Conv2d(*each, 3, padding=1) for each in sizes)

    def forward(self, x: Tensor) -> Tensor:
        first, *dense, merge, up, up_again, last = self.convolutions
        features = [first(x)]
        for layer in dense:
            features.append(F.leaky_relu(layer(torch.cat(features, 1)), 0.2, inplace=True))
        x = merge(torch.cat(features, 1)) * 0.2 + features[0]
        for layer in up, up_again:
            x = F.leaky_relu(layer(F.interpolate(x, scale_factor=2)), 0.2, inplace=True)
        return last(x)


@torch.inference_mode()
def infer(model: nn.Module, x: Tensor) -> list[Tensor]:
    return [model(x)]


def unet() -> nn.Module:
    from monai.networks.nets import UNet

    return UNet(3, 1, 16, channels=[8, 16, 16], strides=[2, 2], num_res_units=1).eval()


@torch.no_grad()
def segment(model: nn.Module, volume: Tensor) -> list[Tensor]:
    return [model(volume).softmax(1)[:, 1].contiguous()]


def language_model(name: str, dropout: float = 0.0, width: int = 8, length: int = 512) -> nn.Module:
    """One layer with two heads, whose attention is written by hand."""
    t: Any = importlib.import_module("transformers")
    common = {"vocab_size": 16, "attn_implementation": "eager"}
    if name == "BLOOM":
        return t.BloomForCausalLM(t.BloomConfig(**common, hidden_size=width, n_layer=1, n_head=2))
    if name == "T5":
        sizes = {"d_model": width, "d_kv": width // 2, "d_ff": width, "num_layers": 1}
        others = {"num_heads": 2, "dropout_rate": 0.0, "decoder_start_token_id": 0}
        return t.T5ForConditionalGeneration(t.T5Config(**common, **sizes, **others))
    encoder = common | {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    encoder |= {"num_attention_heads": 2, "initializer_range": 0.85 / width**0.5}
    encoder |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": dropout}
    if name == "BERT":
        return t.BertForMaskedLM(t.BertConfig(**encoder, max_position_embeddings=length))
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    return t.DebertaV2ForMaskedLM(
        t.DebertaV2Config(**encoder, **relative, position_biased_input=False)
    )


def tokens_and_mask(length: int) -> list[Tensor]:
    is_real = torch.arange(length) < torch.tensor([[length], [length * 13 // 16]])
    return [torch.randint(1, 16, (2, length)), is_real.long()]


def training_step(model: nn.Module, tokens: Tensor, mask: Tensor) -> list[Tensor]:
    loss = model(input_ids=tokens, attention_mask=mask, labels=tokens).loss
    grads = torch.autograd.grad(loss, [*model.parameters()], allow_unused=True)
    return [loss.detach()[None] / 100, *(each for each in grads if each is not None)]


def metric_loss(name: str, x: Tensor) -> list[Tensor]:
    from pytorch_metric_learning import losses

    x, labels = x.detach().requires_grad_(), torch.arange(len(x), device=x.device) % 40
    loss = getattr(losses, name)()(x, labels)
    return [loss.detach()[None] / 100, *torch.autograd.grad(loss, x)]


@torch.no_grad()
def kernel_solve(x: Tensor, y: Tensor) -> list[Tensor]:
    import gpytorch

    kernel, settings = gpytorch.kernels.RBFKernel().to(x.device), gpytorch.settings
    with settings.max_cholesky_size(0), settings.cg_tolerance(1e-4):
        return [kernel(x).add_jitter(len(x) / 200).solve(y)]


def sinkhorn(x: Tensor, y: Tensor) -> list[Tensor]:
    import ot

    weights, cost = torch.full((len(x),), 1 / len(x), device=x.device), ot.dist(x, y)
    plan = ot.sinkhorn(weights, weights, cost, 2.0, numItermax=30, warn=False)
    return [plan @ y * len(x), (plan * cost).sum()[None]]
