"""Pairwise distances."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import torch_tiled

from .case import Case, Options, Peer, close
from .fairness import also_on_small_pages


def cases(options: Options) -> Iterator[Case]:
    case = partial(_case, options)
    portable = partial(torch_tiled.config, backend="portable")
    yield case(2, (8192, 8192, 100), faiss=1.3, both_pages=True, is_headline=True)
    yield case(2, (4096, 4096, 768), ", portable", floor=1 / 2, context=portable)
    yield case(1, (2048, 4096, 100), floor=12, faiss=1, is_headline=True)
    yield case(math.inf, (2048, 4096, 100), floor=12, faiss=1)
    yield case(3, (512, 1024, 100))
    others = "cdist p=2, in 3 or 768 dimensions, or clustered"
    yield case(2, (4096, 4096, 768), faiss=1, group=others)
    # The wide tolerance is for stock's error, at small distances and in long sums.
    case = partial(case, check=close(atol=1e-2))
    yield case(2, (8192, 8192, 3), group=others)
    yield case(2, (4096, 4096, 100), ", clustered", draw=_clustered, group=others)
    case = partial(case, note=", with backward", wrap=_with_backward)
    yield case(2, (4096, 4096, 100), floor=1.3, both_pages=True, is_headline=True)
    yield case(1, (1024, 2048, 100))


def _case(
    options: Options,
    p: float,
    sizes: tuple[int, int, int],
    note: str = "",
    *,
    floor: float | None = None,
    faiss: float | None = None,
    both_pages: bool = False,
    is_headline: bool = False,
    draw: Callable[[int, int], torch.Tensor] = torch.randn,
    wrap: Callable[[Any], Any] = lambda cdist: cdist,
    **settings: Any,
) -> Case:
    """`floor` is that against torch. `faiss` makes it a peer too, with that floor."""
    rows, columns, dims = sizes[0] * options.scale, *sizes[1:]
    stock = Peer("torch", wrap(partial(torch.cdist, p=p)), floor=floor)
    peers = also_on_small_pages(stock) if both_pages else [stock]
    if faiss:
        theirs = partial(_faiss_distances, p=p)
        peers.append(Peer("faiss", theirs, floor=faiss, requires="faiss", cpu_only=True))
    return Case(
        f"cdist p={p:g} {rows}x{columns}x{dims}{note}",
        lambda: [draw(count, dims).to(options.device) for count in (rows, columns)],
        wrap(partial(torch_tiled.cdist, p=p)),
        peers,
        flops=(6 if wrap is _with_backward else 2) * rows * columns * dims,
        headline=f"cdist, p={p:g}, {rows} x {columns} x {dims}{note}" if is_headline else None,
        **settings,
    )


def _clustered(count: int, dims: int) -> torch.Tensor:
    """Eight tight clusters, in which the fast form of the Euclidean distance cancels."""
    centres = 3 * torch.randn(8, dims, generator=torch.Generator().manual_seed(0))
    return centres[torch.randint(8, (count,))] + 0.1 * torch.randn(count, dims)


def _with_backward(cdist: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def gradients(x1: torch.Tensor, x2: torch.Tensor) -> Any:
        points = x1.detach().requires_grad_(), x2.detach().requires_grad_()
        return torch.autograd.grad(cdist(*points).sum(), points)

    return gradients


def _faiss_distances(x1: torch.Tensor, x2: torch.Tensor, p: float) -> torch.Tensor:
    import faiss

    metric = {1: faiss.METRIC_L1, 2: faiss.METRIC_L2, math.inf: faiss.METRIC_Linf}[p]
    found = torch.from_numpy(faiss.pairwise_distances(x1.numpy(), x2.numpy(), metric))
    return found.sqrt_() if p == 2 else found  # Torch's root is threaded, where NumPy's is not.
