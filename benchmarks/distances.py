"""Pairwise distances."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import torch_tiled

from .case import Case, Options, Peer, close


def cases(options: Options) -> Iterator[Case]:
    def case(p: float, rows: int, columns: int, dims: int, *peers: Peer, **others: Any) -> Case:
        rows *= options.scale
        note, draw = others.pop("note", ""), others.pop("draw", torch.randn)
        wrap = others.pop("wrap", lambda cdist: cdist)
        stock = wrap(partial(torch.cdist, p=p))
        return Case(
            f"cdist p={p:g} {rows}x{columns}x{dims}{note}",
            lambda: [draw(count, dims).to(options.device) for count in (rows, columns)],
            wrap(partial(torch_tiled.cdist, p=p)),
            [Peer("torch", stock, floor=others.pop("floor", None)), *peers],
            flops=2 * rows * columns * dims,
            **others,
        )

    faiss = Peer("faiss", _faiss_distances, floor=1.15, requires="faiss", cpu_only=True)
    yield case(2, 8192, 8192, 100, faiss, floor=2)
    portable = partial(torch_tiled.config, backend="portable")
    yield case(2, 4096, 4096, 768, note=", portable", floor=1 / 2, context=portable)
    yield case(1, 2048, 4096, 100, floor=12)
    yield case(math.inf, 2048, 4096, 100, floor=12)
    yield case(2, 4096, 4096, 768)
    yield case(2, 8192, 8192, 3, check=close(atol=1e-2))  # Stock's error, at small distances.
    yield case(2, 4096, 4096, 100, note=", clustered", draw=_clustered, check=close(atol=1e-2))
    yield case(3, 512, 1024, 100)
    gradients = {"note": ", with backward", "wrap": _with_backward, "check": close(atol=1e-2)}
    yield case(2, 4096, 4096, 100, **gradients)
    yield case(1, 1024, 2048, 100, **gradients)


def _clustered(count: int, dims: int) -> torch.Tensor:
    """Eight tight clusters, in which the fast form of the Euclidean distance cancels."""
    centres = 3 * torch.randn(8, dims, generator=torch.Generator().manual_seed(0))
    return centres[torch.randint(8, (count,))] + 0.1 * torch.randn(count, dims)


def _with_backward(cdist: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def gradients(x1: torch.Tensor, x2: torch.Tensor) -> Any:
        points = x1.detach().requires_grad_(), x2.detach().requires_grad_()
        return torch.autograd.grad(cdist(*points).sum(), points)

    return gradients


def _faiss_distances(x1: torch.Tensor, x2: torch.Tensor) -> torch.Tensor:
    import faiss

    # Torch's square root is threaded, where NumPy's is not.
    return torch.from_numpy(faiss.pairwise_distances(x1.numpy(), x2.numpy())).sqrt_()
