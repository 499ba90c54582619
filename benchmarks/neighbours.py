"""Exact neighbour searches."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_tiled
from torch_tiled.backends.shared.neighbours import METRICS

from .case import Case, Options, Peer, close

CHUNK_ELEMENTS = 2**24  # Of the distance matrix that chunked torch holds.
_CLOSE = close(rtol=1e-3, atol=1e-3)  # The peers' distances cancel.

Inputs = Callable[[], list[Tensor]]


def cases(options: Options) -> Iterator[Case]:
    search = partial(_search, options)
    yield search(4000, 200_000, 100, 3, faiss=1.6, is_headline=True)
    yield search(1000, 100_000, 768, 10, faiss=1.5)
    yield search(10_000, 100_000, 3, 16, faiss=8, is_headline=True)
    yield search(1, 1_000_000, 100, 10, faiss=1)
    yield search(1000, 100_000, 100, 1000, faiss=1)
    yield search(256, 30_000, 64, 10_000, stock=0.8)
    yield search(1000, 30_000, 100, 10, metric="manhattan", faiss=1)
    yield from _arranged_searches(options)
    yield from _searches_of_tables(options)

    count, size, dims = 1000, 200_000 * options.scale, 100
    yield Case(
        f"radius {count}x{size}x{dims}",
        partial(_normal, options, count, size, dims),
        partial(torch_tiled.radius, r=11.0),
        [Peer("faiss", partial(_faiss_radius, r=11.0), requires="faiss", cpu_only=True)],
        check=_same_counts,
        flops=2 * count * size * dims,
    )
    if options.full:
        largest = search(100_000, 200_000, 100, 3)
        yield dataclasses.replace(largest, peers=largest.peers[:1])


def _normal(options: Options, count: int, size: int, dims: int) -> list[Tensor]:
    return [torch.randn(rows, dims, device=options.device) for rows in (count, size)]


def _search(
    options: Options,
    count: int,
    size: int,
    dims: int,
    k: int,
    *,
    metric: str = "euclidean",
    faiss: float | None = None,
    stock: float | None = None,
    is_headline: bool = False,
) -> Case:
    """`faiss` and `stock` are the floors against those peers."""
    size *= options.scale
    p, note = (1, ", manhattan") if metric == "manhattan" else (2, "")
    on_cpu = partial(Peer, cpu_only=True)
    peers = [
        on_cpu("faiss", partial(_faiss, k=k, p=p), floor=faiss, requires="faiss"),
        on_cpu("scikit-learn", partial(_sklearn, k=k, p=p), requires="sklearn.neighbors"),
        Peer("chunked torch", partial(_chunked_torch, k=k, p=p), floor=stock),
    ]
    if dims <= 4:
        tree = partial(on_cpu, requires="scipy.spatial")
        peers += [
            tree("SciPy's KD-tree", lambda *inputs: _ask_tree(*_with_tree(*inputs), k=k)),
            tree("the tree once built", partial(_ask_tree, k=k), prepare=_with_tree),
        ]
    return Case(
        f"knn {count}x{size}x{dims}, k={k}{note}",
        partial(_normal, options, count, size, dims),
        partial(torch_tiled.knn, k=k, metric=metric),
        peers,
        check=_same_neighbours,
        flops=2 * count * size * dims if count > 1 else None,
        bytes=4 * size * dims if count == 1 else None,
        headline=f"knn, {count} x {size} x {dims}" if is_headline else None,
    )


def _on_normal_data(search: Callable[..., Any], inputs: Inputs, floor: float) -> Peer:
    name = "ours on normal data"
    return Peer(name, search, floor=floor, prepare=lambda *_: inputs(), check=_unrelated)


def _arranged_searches(options: Options) -> Iterator[Case]:
    count, size, dims, k = 1000, 200_000 * options.scale, 100, 3
    inputs, search = partial(_normal, options, count, size, dims), partial(torch_tiled.knn, k=k)
    for name, arrange in ARRANGEMENTS.items():
        peers = [_on_normal_data(search, inputs, 1 / 3)]
        name = f"knn {count}x{size}x{dims}, k={k}, {name}"
        group = f"knn {count}x{size}x{dims}, k={k}, on sorted or equal points"
        yield Case(name, partial(arrange, inputs), search, peers, group=group)


def _searches_of_tables(options: Options) -> Iterator[Case]:
    count, size, dims, k = 256, 30_000 * options.scale, 64, 10

    def inputs(change: Callable[[Tensor], object] = lambda table: None) -> list[Tensor]:
        table = torch.randn(size, dims, device=options.device)
        change(table)
        return [table[torch.randperm(size)[:count]], table]

    for name, change in TABLES.items():
        for metric in METRICS if options.full else ("euclidean", "cosine"):
            search = partial(torch_tiled.knn, k=k, metric=metric)
            yield Case(
                f"knn {count}x{size}x{dims}, k={k}, {metric}, {name}",
                partial(inputs, change),
                search,
                [_on_normal_data(search, inputs, 1 / 4)],
                group=f"knn {count}x{size}x{dims}, k={k}, on hard tables",
            )


def _with_a_year(table: Tensor) -> None:
    table[:, 0] = torch.randint(2015, 2026, (len(table),))


def _with_a_code_for_missing(table: Tensor, shape: Sequence[int], share: float) -> None:
    table.masked_fill_(torch.rand(shape, device=table.device) < share, -9999)


def _in_clusters(table: Tensor, count: int) -> None:
    centres = 1000 * torch.nn.functional.normalize(torch.randn_like(table[:count]))
    table += centres[torch.randint(count, (len(table),))] * 0.5**0.5


TABLES: dict[str, Callable[[Tensor], object]] = {
    "one column is a year": _with_a_year,
    "all columns near 300": lambda table: table.add_(300),
    "a tenth of the rows are -9999": lambda x: _with_a_code_for_missing(x, (len(x), 1), 0.1),
    "a fiftieth of the cells are -9999": lambda x: _with_a_code_for_missing(x, x.shape, 0.02),
    "two clusters 1000 apart": partial(_in_clusters, count=2),
    "forty clusters 1000 apart": partial(_in_clusters, count=40),
}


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


def _faiss(queries: Tensor, points: Tensor, k: int, p: int) -> Any:
    import faiss

    metric = faiss.METRIC_L1 if p == 1 else faiss.METRIC_L2
    powers, indices = faiss.knn(queries.numpy(), points.numpy(), k, metric)
    return powers ** (1 / p), indices


def _faiss_radius(queries: Tensor, points: Tensor, r: float) -> Any:
    import faiss

    index = faiss.IndexFlatL2(points.shape[1])
    index.add(points.numpy())
    return index.range_search(queries.numpy(), r * r)


def _sklearn(queries: Tensor, points: Tensor, k: int, p: int) -> Any:
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=k, algorithm="brute", p=p).fit(points.numpy())
    return search.kneighbors(queries.numpy())


def _with_tree(queries: Tensor, points: Tensor) -> tuple[Tensor, Any]:
    from scipy.spatial import KDTree

    # These options halve the time to build, and leave the search as fast.
    return queries, KDTree(points.numpy(), balanced_tree=False, compact_nodes=False)


def _ask_tree(queries: Tensor, tree: Any, k: int) -> Any:
    return tree.query(queries.numpy(), k, workers=torch.get_num_threads())


def _chunked_torch(queries: Tensor, points: Tensor, k: int, p: int) -> list[Tensor]:
    chunks = queries.split(math.ceil(CHUNK_ELEMENTS / len(points)))
    found = [torch.cdist(chunk, points, p).topk(k, largest=False) for chunk in chunks]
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
