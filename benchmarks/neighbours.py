"""Exact neighbour searches."""

import dataclasses
import itertools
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
    yield search(10_000, 100_000, 3, 16, faiss=8, is_headline=True)
    for case in [
        search(1000, 100_000, 768, 10, faiss=1.5),
        search(1, 1_000_000, 100, 10, faiss=1),
        search(1000, 100_000, 100, 1000, faiss=1),
        search(256, 30_000, 64, 10_000, stock=0.8),
        search(1000, 30_000, 100, 10, metric="manhattan", faiss=1),
        search(100_000, 64, 32, 1, faiss=1),
    ]:
        yield dataclasses.replace(case, group="knn, six other shapes, k=1 to 10000")
    yield from _searches_of_clouds(options)
    yield from _searches_of_an_index(options)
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


def _cloud(options: Options, size: int, dims: int) -> list[Tensor]:
    return [torch.rand(size, dims, device=options.device)] * 2


def _searches_of_clouds(options: Options) -> Iterator[Case]:
    """A cloud's own neighbours. Every contender builds its tree in each call."""
    scipy = partial(Peer, requires="scipy.spatial", cpu_only=True)
    for dims, size in itertools.product((2, 3), (20_000, 200_000, 2_000_000)):
        size *= options.scale
        inputs, sizes = partial(_cloud, options, size, dims), f"{dims}-D"
        peers = [
            scipy("SciPy", lambda *inputs: _ask_tree(*_with_tree(*inputs), k=8), floor=2),
            Peer(
                "pykdtree",
                lambda *inputs: _ask_pykdtree(*_with_pykdtree(*inputs)),
                floor=2,
                requires="pykdtree",
                cpu_only=True,
            ),
        ]
        search, check = partial(torch_tiled.knn, k=8), _same_neighbours
        yield Case(
            f"knn of a cloud {size}x{dims}, k=8",
            inputs,
            search,
            peers,
            check=check,
            group=f"knn, {sizes} clouds, k=8",
        )
        r = (12 / size / (math.pi if dims == 2 else 4 / 3 * math.pi)) ** (1 / dims)
        ways = [("SciPy's pairs", _pairs_in_tree), ("SciPy's lists", _balls_in_tree)]
        ways = ways if size < 10**6 else ways[:1]  # Its lists of Python numbers take gigabytes.
        yield Case(
            f"radius of a cloud {size}x{dims}",
            inputs,
            partial(torch_tiled.radius, r=r),
            [scipy(name, partial(ask, r=r), floor=1.5) for name, ask in ways],
            check=_same_lengths,
            group=f"radius, {sizes} clouds",
        )


def _searches_of_an_index(options: Options) -> Iterator[Case]:
    """Every contender has prepared its points beforehand."""

    def case(count: int, size: int, dims: int, k: int, *peers: Peer) -> Case:
        def inputs() -> list[Any]:
            queries, points = _normal(options, count, size * options.scale, dims)
            return [queries, points, torch_tiled.Index(points)]

        name = f"Index.knn {count}x{size * options.scale}x{dims}, k={k}"
        return Case(
            name,
            inputs,
            lambda queries, _, index: index.knn(queries, k),
            peers,
            check=_same_neighbours,
            group="Index.knn, 1 or 8 x200000x384, k=10" if dims == 384 else None,
        )

    def peer(name: str, ask: Callable[..., Any], build: Callable[..., Any], **more: Any) -> Peer:
        return Peer(name, ask, prepare=lambda q, points, _: build(q, points), cpu_only=True, **more)

    scipy = partial(peer, "SciPy", partial(_ask_tree, k=8), _with_tree, requires="scipy.spatial")
    pykdtree = peer("pykdtree", _ask_pykdtree, _with_pykdtree, requires="pykdtree", floor=1.5)
    yield case(30_000, 1_000_000, 3, 8, scipy(floor=1.5), pykdtree)
    one = case(1, 1_000_000, 3, 8, scipy())
    nothing = Peer("nothing", lambda *_: None, max_added_seconds=100e-6, check=lambda *_: True)
    yield dataclasses.replace(one, peers=[*one.peers, nothing])
    for count in (1, 8):
        yield case(
            count,
            200_000,
            384,
            10,
            peer("faiss", _ask_flat, _with_flat, requires="faiss", floor=3),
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
    return _with_flat(queries, points)[1].range_search(queries.numpy(), r * r)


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


def _with_pykdtree(queries: Tensor, points: Tensor) -> tuple[Tensor, Any]:
    from pykdtree.kdtree import KDTree

    return queries, KDTree(points.numpy())


def _ask_pykdtree(queries: Tensor, tree: Any) -> Any:
    distances, indices = tree.query(queries.numpy(), 8)
    return distances, indices.view("int32")


def _pairs_in_tree(queries: Tensor, points: Tensor, r: float) -> Any:
    """SciPy's quickest way to all pairs with their distances, which it leaves in no order."""
    tree = _with_tree(queries, points)[1]
    return tree.sparse_distance_matrix(tree, r, output_type="ndarray")


def _balls_in_tree(queries: Tensor, points: Tensor, r: float) -> Any:
    tree = _with_tree(queries, points)[1]
    return tree.query_ball_point(queries.numpy(), r, workers=torch.get_num_threads())


def _with_flat(queries: Tensor, points: Tensor) -> tuple[Tensor, Any]:
    import faiss

    index = faiss.IndexFlatL2(points.shape[1])
    index.add(points.numpy())
    return queries, index


def _ask_flat(queries: Tensor, index: Any) -> Any:
    squares, indices = index.search(queries.numpy(), 10)
    return squares**0.5, indices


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


def _same_lengths(ours: Any, theirs: Any) -> None:
    if theirs.dtype.names:
        lengths = torch.from_numpy(theirs["i"].copy()).bincount()
    else:
        lengths = torch.tensor([len(each) for each in theirs])
    close(rtol=0, atol=1)(ours.offsets.diff(), lengths)


def _unrelated(ours: Any, theirs: Any) -> None:
    """The two ran on different data, so only their shapes compare."""
    assert ours.indices.shape == theirs.indices.shape
