"""Exact neighbour searches."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_tiled

from .case import Case, Options, Peer, close

# Queries, points, dimensions, k, and the floor against faiss.
SEARCHES = [
    (4000, 200_000, 100, 3, 1.6),
    (1000, 100_000, 768, 10, 1.5),
    (10_000, 100_000, 3, 16, 8.0),
    (1, 1_000_000, 100, 10, 1.0),
    (1000, 100_000, 100, 1000, 1.0),
]
CHUNK_ELEMENTS = 2**24  # Of the distance matrix that chunked torch holds.
_CLOSE = close(rtol=1e-3, atol=1e-3)  # The peers' distances cancel.


def cases(options: Options) -> Iterator[Case]:
    def normal(*shapes: tuple[int, int]) -> list[Tensor]:
        return [torch.randn(shape, device=options.device) for shape in shapes]

    for count, size, dims, k, floor in SEARCHES:
        size *= options.scale
        yield Case(
            f"knn {count}x{size}x{dims}, k={k}",
            partial(normal, (count, dims), (size, dims)),
            partial(torch_tiled.knn, k=k),
            [
                Peer("faiss", partial(_faiss, k=k), floor=floor, requires="faiss", cpu_only=True),
                Peer("scikit-learn", partial(_sklearn, k=k), requires="sklearn", cpu_only=True),
                Peer("chunked torch", partial(_chunked_torch, k=k)),
            ],
            check=_same_neighbours,
            flops=2 * count * size * dims if count > 1 else None,
            bytes=4 * size * dims if count == 1 else None,
        )

    count, size, dims, k = 1000, 200_000 * options.scale, 100, 3
    shape, inputs = f"{count}x{size}x{dims}", partial(normal, (count, dims), (size, dims))
    search = partial(torch_tiled.knn, k=k)
    usual = Peer(
        "ours on normal data", search, floor=1 / 3, prepare=lambda *_: inputs(), check=_unrelated
    )
    for name, arrange in ARRANGEMENTS.items():
        yield Case(f"knn {shape}, k={k}, {name}", partial(arrange, inputs), search, [usual])

    yield Case(
        f"radius {shape}",
        inputs,
        partial(torch_tiled.radius, r=11.0),
        [Peer("faiss", partial(_faiss_radius, r=11.0), requires="faiss", cpu_only=True)],
        check=_same_counts,
        flops=2 * count * size * dims,
    )

    if options.full:
        yield Case(
            f"knn 100000x{size}x{dims}, k={k}",
            partial(normal, (100_000, dims), (size, dims)),
            search,
            [Peer("faiss", partial(_faiss, k=k), requires="faiss", cpu_only=True)],
            check=_same_neighbours,
            flops=2 * 100_000 * size * dims,
        )


Inputs = Callable[[], list[Tensor]]


def _along_a_line(inputs: Inputs) -> list[Tensor]:
    queries, points = inputs()
    steps = torch.arange(len(points), 0, -1, device=points.device)
    return [queries, steps[:, None] * points[0]]


def _from_all_sides(inputs: Inputs) -> list[Tensor]:
    queries, points = inputs()
    return [queries / 1e4, points[points.norm(dim=1).argsort(descending=True)]]


def _all_equal(inputs: Inputs) -> list[Tensor]:
    queries, points = inputs()
    return [queries, points[0].repeat(len(points), 1)]


ARRANGEMENTS = {
    "each point closer, along a line": _along_a_line,
    "each point closer, from all sides": _from_all_sides,
    "all points equal": _all_equal,
}


def _faiss(queries: Tensor, points: Tensor, k: int) -> Any:
    import faiss

    squares, indices = faiss.knn(queries.numpy(), points.numpy(), k)
    return squares**0.5, indices


def _faiss_radius(queries: Tensor, points: Tensor, r: float) -> Any:
    import faiss

    index = faiss.IndexFlatL2(points.shape[1])
    index.add(points.numpy())
    return index.range_search(queries.numpy(), r * r)


def _sklearn(queries: Tensor, points: Tensor, k: int) -> Any:
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(points.numpy())
    return search.kneighbors(queries.numpy())


def _chunked_torch(queries: Tensor, points: Tensor, k: int) -> list[Tensor]:
    chunks = queries.split(math.ceil(CHUNK_ELEMENTS / len(points)))
    found = [torch.cdist(chunk, points).topk(k, largest=False) for chunk in chunks]
    return [torch.cat(parts) for parts in zip(*found, strict=True)]


def _same_neighbours(ours: Any, theirs: Any) -> None:
    _CLOSE(ours[0], theirs[0])
    # Rounding makes the peers swap a few near-ties.
    share = (ours[1].cpu() == torch.as_tensor(theirs[1]).cpu()).double().mean().item()
    assert share > 0.99, f"only {share:.1%} of the indices agree"


def _same_counts(ours: Any, theirs: Any) -> None:
    counts = torch.tensor(theirs[0].astype("int64")).diff()
    close(rtol=1e-3, atol=1)(ours.offsets.diff(), counts)


def _unrelated(ours: Any, theirs: Any) -> None:
    """The two ran on different data, so only their shapes compare."""
    assert ours.indices.shape == theirs.indices.shape
