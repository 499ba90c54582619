"""Programs in stock torch's words, under `deferred()` with a budget of 64 MiB."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_tiled

from .case import Case, Options, Peer, close


def cases(options: Options) -> Iterator[Case]:
    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, device=options.device)

    queries = 100_000 * options.scale
    yield Case(
        f"cdist and topk, {queries}x200000x100",
        lambda: [randn(queries, 100), randn(200_000, 100)],
        lambda x, y: torch.cdist(x, y).topk(3, largest=False),
        [Peer("torch_tiled.knn", partial(torch_tiled.knn, k=3), floor=0.9, context=_budget)],
        context=deferring,
    )

    count = round(16384 * options.scale**0.5)
    yield Case(
        f"symmetric InfoNCE with backward, {count}x128",
        lambda: [F.normalize(randn(count, 128)) for _ in range(2)],
        with_backward(_info_nce),
        [Peer("torch", with_backward(_info_nce), floor=1.5)],
        check=close(atol=1e-7),
        context=deferring,
        headline="a contrastive loss with backward, 16384 x 128, deferred",
    )

    points = round(12000 * options.scale**0.5)
    yield Case(
        f"Gaussian kernel sum with backward, {points}x{points}x3",
        lambda: [randn(points, 3), randn(points, 3), randn(points, 1)],
        with_backward(kernel_sum),
        [
            Peer("torch", with_backward(kernel_sum), floor=4),
            Peer(
                "KeOps",
                with_backward(keops_kernel_sum),
                floor=4,
                requires="pykeops",
                cpu_only=True,
            ),
        ],
        check=close(rtol=1e-3, atol=1e-5),
        context=deferring,
        headline="a Gaussian kernel sum with backward, 12000 x 12000, deferred",
    )

    yield Case(
        f"the same sum by broadcasting, {points}x{points}x3",
        lambda: [randn(points, 3), randn(points, 3), randn(points, 1)],
        with_backward(_broadcast_kernel_sum),
        [Peer("torch", with_backward(_broadcast_kernel_sum), floor=6)],
        check=close(rtol=1e-3, atol=1e-5),
        context=deferring,
    )

    length = round(4096 * options.scale**0.5)
    for name, floor, wrap in DIRECTIONS:
        yield Case(
            f"attention by hand{name}, 8x{length}x64",
            lambda: [randn(1, 8, length, 64) for _ in range(3)],
            wrap(attention),
            [Peer("fused attention", wrap(F.scaled_dot_product_attention), floor=floor)],
            check=close(rtol=1e-3, atol=1e-4),
            group=f"attention by hand, 8x{length}x64, with backward or without",
            context=deferring,
        )

    side = round(256 * options.scale**0.5)
    yield Case(
        f"two chained products, 100 queries x 150 classes x {side}x{side}",
        lambda: [randn(1, 100, 150), randn(1, 100, 256) / 16, randn(1, 256, side, side)],
        _segment,
        [Peer("torch", _segment, floor=0.5)],
        check=_nearly_all_equal,
        context=partial(deferring, "8 MiB"),
    )

    rows = round(6000 * options.scale**0.5)
    yield Case(
        f"a loop over each row's topk, {rows}x{rows}x64",
        lambda: [randn(rows, 64), randn(rows, 64)],
        _best_of_each_row,
        [Peer("torch", _best_of_each_row, floor=0.2)],
        context=deferring,
    )

    height = 128 * options.scale
    for name, floor, make, shape in [
        (f"KL decoder, {8 * height}x1024", 1 / 4, _kl_decoder, (4, height, 128)),
        (f"upscaler without norms, {8 * height}x1536", 1 / 1.5, _upscaler, (3, 2 * height, 384)),
    ]:
        if name.startswith("KL") and not importlib.util.find_spec("diffusers"):
            continue
        yield Case(
            name,
            partial(_model_and_input, make, shape, options.device),
            _infer,
            [
                Peer(
                    "torch",
                    _infer,
                    floor=floor,
                    max_peak_share=1 / 3 if name.startswith("KL") else 1,
                )
            ],
            context=deferring,
        )

    tokens = 4096 * options.scale
    peers = [Peer("torch", with_backward(_language_loss), floor=1.2)]
    if hasattr(F, "linear_cross_entropy"):
        within_budget = with_backward(partial(_chunked_loss, batch_chunk_size=256))
        peers.append(Peer("F.linear_cross_entropy, 256 rows at a time", within_budget, floor=0.9))
        if options.full:  # Its own choice is 16 rows.
            peers.append(Peer("F.linear_cross_entropy", with_backward(_chunked_loss), floor=1.2))
    yield Case(
        f"linear and cross-entropy with backward, {tokens}x256x49152",
        lambda: [
            randn(tokens, 256),
            randn(49152, 256) / 16,
            torch.randint(49152, (tokens,), device=options.device),
        ],
        with_backward(_language_loss),
        peers,
        check=close(atol=1e-7),
        context=deferring,
    )


def _budget() -> contextlib.AbstractContextManager[Any]:
    return torch_tiled.config(memory_budget="64 MiB")


@contextlib.contextmanager
def deferring(budget: str = "64 MiB") -> Iterator[None]:
    with torch_tiled.config(memory_budget=budget), torch_tiled.deferred():
        yield


def with_backward(loss_of: Callable[..., Tensor]) -> Callable[..., Sequence[Tensor]]:
    def run(*inputs: Tensor) -> Sequence[Tensor]:
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        loss = loss_of(*leaves)
        return loss, *torch.autograd.grad(loss, [x for x in leaves if x.requires_grad])

    return run


def _info_nce(images: Tensor, texts: Tensor) -> Tensor:
    logits = images @ texts.T / 0.07
    labels = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def kernel_sum(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return (torch.exp(-(torch.cdist(x, y) ** 2) / 2) @ weights).mean()


def keops_kernel_sum(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    from pykeops.torch import LazyTensor

    squares = LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))
    return ((-squares / 2).exp() @ weights).mean()


def _language_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), labels)


def _chunked_loss(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Tensor:
    chunking = torch.nn.LinearCrossEntropyOptions(**options)
    return F.linear_cross_entropy(hidden, weight, labels, options=chunking)


def _broadcast_kernel_sum(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return (torch.exp(-(x[:, None] - y[None]).pow(2).sum(-1) / 2) @ weights).mean()


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query @ key.mT / 8).softmax(-1) @ value


def _summed(function: Callable[..., Tensor]) -> Callable[..., Sequence[Tensor]]:
    return with_backward(lambda *inputs: function(*inputs).square().sum())


# Of attention: the words for the case's name, the floor, and what wraps the function.
DIRECTIONS: list[tuple[str, float, Callable[[Any], Any]]] = [
    ("", 0.8, lambda function: function),
    (" with backward", 0.55, _summed),
]


def _segment(classes: Tensor, queries: Tensor, features: Tensor) -> Tensor:
    masks = torch.einsum("bqc,bchw->bqhw", queries, features).sigmoid()
    return torch.einsum("bqc,bqhw->bchw", classes, masks).argmax(1)


def _nearly_all_equal(ours: Tensor, theirs: Tensor) -> None:
    """Rounding decides the few near ties."""
    assert (ours != theirs).float().mean() < 1e-4


def _best_of_each_row(x: Tensor, y: Tensor) -> Tensor:
    scores = x @ y.T
    return torch.stack([scores[row].topk(3).values for row in range(len(x))])


def _model_and_input(make: Callable[[str], Any], shape: Sequence[int], device: str) -> list[Any]:
    return [make(device), torch.randn(1, *shape, device=device)]


def _kl_decoder(device: str) -> torch.nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    blocks = ("UpDecoderBlock2D",) * 4
    return Decoder(4, 3, blocks, block_out_channels=(32,) * 4, norm_num_groups=8).to(device)


def _upscaler(device: str) -> torch.nn.Module:
    def layer(taken: int) -> list[torch.nn.Module]:
        return [torch.nn.Conv2d(taken, 32, 3, padding=1), torch.nn.LeakyReLU(0.2, inplace=True)]

    double = torch.nn.Upsample(scale_factor=2)
    layers = [*layer(3), double, *layer(32), double, *layer(32), *layer(32)]
    return torch.nn.Sequential(*layers, torch.nn.Conv2d(32, 3, 3, padding=1)).to(device)


@torch.no_grad()
def _infer(model: torch.nn.Module, x: Tensor) -> Tensor:
    return model(x)
