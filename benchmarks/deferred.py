"""Programs in stock torch's words, under `deferred()` with a budget of 64 MiB."""

import contextlib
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
        context=_deferring,
    )

    count = round(16384 * options.scale**0.5)
    yield Case(
        f"symmetric InfoNCE with backward, {count}x128",
        lambda: [F.normalize(randn(count, 128)) for _ in range(2)],
        _with_backward(_info_nce),
        [Peer("torch", _with_backward(_info_nce), floor=1.3)],
        check=close(atol=1e-7),
        context=_deferring,
    )

    points = round(12000 * options.scale**0.5)
    yield Case(
        f"Gaussian kernel sum with backward, {points}x{points}x3",
        lambda: [randn(points, 3), randn(points, 3), randn(points, 1)],
        _with_backward(_kernel_sum),
        [
            Peer("torch", _with_backward(_kernel_sum), floor=3),
            Peer("KeOps", _with_backward(_keops_kernel_sum), requires="pykeops", cpu_only=True),
        ],
        check=close(rtol=1e-3, atol=1e-5),
        context=_deferring,
    )

    tokens = 4096 * options.scale
    peers = [Peer("torch", _with_backward(_language_loss), floor=1)]
    if hasattr(F, "linear_cross_entropy"):
        within_budget = _with_backward(partial(_chunked_loss, batch_chunk_size=256))
        peers.append(Peer("F.linear_cross_entropy, 256 rows at a time", within_budget))
        if options.full:  # Its own choice is 16 rows.
            peers.append(Peer("F.linear_cross_entropy", _with_backward(_chunked_loss), floor=1.2))
    yield Case(
        f"linear and cross-entropy with backward, {tokens}x256x49152",
        lambda: [
            randn(tokens, 256),
            randn(49152, 256) / 16,
            torch.randint(49152, (tokens,), device=options.device),
        ],
        _with_backward(_language_loss),
        peers,
        check=close(atol=1e-7),
        context=_deferring,
    )


def _budget() -> contextlib.AbstractContextManager[Any]:
    return torch_tiled.config(memory_budget="64 MiB")


@contextlib.contextmanager
def _deferring() -> Iterator[None]:
    with _budget(), torch_tiled.deferred():
        yield


def _with_backward(loss_of: Callable[..., Tensor]) -> Callable[..., Sequence[Tensor]]:
    def run(*inputs: Tensor) -> Sequence[Tensor]:
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        loss = loss_of(*leaves)
        return loss, *torch.autograd.grad(loss, [x for x in leaves if x.requires_grad])

    return run


def _info_nce(images: Tensor, texts: Tensor) -> Tensor:
    logits = images @ texts.T / 0.07
    labels = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def _kernel_sum(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return (torch.exp(-(torch.cdist(x, y) ** 2) / 2) @ weights).mean()


def _keops_kernel_sum(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    from pykeops.torch import LazyTensor

    squares = LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))
    return ((-squares / 2).exp() @ weights).mean()


def _language_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), labels)


def _chunked_loss(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Tensor:
    chunking = torch.nn.LinearCrossEntropyOptions(**options)
    return F.linear_cross_entropy(hidden, weight, labels, options=chunking)
