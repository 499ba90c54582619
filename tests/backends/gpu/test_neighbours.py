"""The GPU's kernels of `knn` and `radius`. test_self_check.py runs their own cases."""

import math

import pytest
import torch

import torch_tiled
from tests.support.gpu import ROUTE
from tests.support.metal import launches
from tests.support.neighbours import (
    assert_nearest,
    assert_same_but_for_near_ties,
    awkward_sets,
    true_keys,
)
from tests.support.tiling import expect_tiling, tiny
from torch_tiled import knn, radius
from torch_tiled.backends.gpu import searching
from torch_tiled.backends.shared.neighbours import METRICS

WITH_PRODUCTS = ["euclidean", "cosine", "inner_product"]


def on_gpu(device, queries, points, k, **options):
    found = knn(queries.to(device), points.to(device), k, **options)
    assert torch_tiled.stats()["knn"].route.startswith(ROUTE)
    return [each.cpu() for each in found]


def survivors(device, queries, points, k, metric="euclidean"):
    """How many pairs of a query pass the filter, on average. Each takes one atomic operation."""
    with launches() as seen:
        assert_nearest(on_gpu(device, queries, points, k, metric=metric), queries, points, metric)
    return sum(launch.atomics for launch in seen) / len(queries)


@pytest.mark.parametrize("dims", [3, 21])
@pytest.mark.parametrize("metric", METRICS)
def test_awkward_data_gives_the_true_neighbours(native_gpu, metric, dims):
    for queries, points in awkward_sets(203, dims).values():
        found = on_gpu(native_gpu, queries[:4], points, 7, metric=metric)
        assert_nearest(found, queries[:4], points, metric)


@pytest.mark.parametrize("metric", WITH_PRODUCTS)
def test_the_filter_allows_for_the_worst_product(native_gpu, monkeypatch, metric):
    """Every estimate is as low as a sum in float16 could make it, among many near ties."""
    real = searching._half_products
    shortfall = (1 + 32 / 16) * 2**-11 * 128**2
    monkeypatch.setattr(searching, "_half_products", lambda a, b: real(a, b) - shortfall)
    points = torch.nn.functional.normalize(torch.randn(600, 32))
    queries = torch.eye(32)[:3] * 50
    points[:, :3] = torch.rand(600, 3) * 1e-3
    assert_nearest(on_gpu(native_gpu, queries, points, 5, metric=metric), queries, points, metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_tiling_changes_no_bit(native_gpu, metric, dtype):
    points = (torch.randint(4, (2, 190, 17)) / 3).to(dtype)
    queries, options = points[:, :9], {"metric": metric, "exclude_self": True}
    whole = on_gpu(native_gpu, queries, points, 4, **options)
    assert_nearest(whole, queries, points, **options)
    on_device = queries.to(native_gpu), points.to(native_gpu)
    for max_elements in (1100, 5000):  # Too few points a tile for estimates, and enough.
        with tiny(native_gpu, max_elements), expect_tiling("knn"):
            tiled = on_gpu(native_gpu, *on_device, 4, **options)
        assert all(map(torch.equal, tiled, whole))


@pytest.mark.parametrize("k", [1024, 2500])
def test_long_lists(native_gpu, k):
    queries, points = torch.randn(2, 12), torch.randn(5000, 12)
    assert_nearest(on_gpu(native_gpu, queries, points, k), queries, points)


def test_long_rows_stay_accurate(native_gpu):
    queries, points = torch.rand(3, 2000) + 100, torch.rand(90, 2000) + 100
    assert_nearest(on_gpu(native_gpu, queries, points, 9), queries, points)


@pytest.mark.parametrize("dims", [5, 13])
@pytest.mark.parametrize("metric", METRICS)
def test_nan_comes_last(native_gpu, metric, dims):
    queries, points = torch.rand(3, dims), torch.rand(80, dims)
    points[[3, 11], [0, 4]] = queries[1, 2] = math.nan
    distances, indices = on_gpu(native_gpu, queries, points, 80, metric=metric)
    assert indices[0, -2:].tolist() == [3, 11] and indices[1].tolist() == list(range(80))
    assert distances.isnan().sum(-1).tolist() == [2, 80, 2]


@pytest.mark.parametrize("dims", [2, 20])
@pytest.mark.parametrize("metric", ["inner_product", "sqeuclidean", "euclidean"])
def test_keys_past_the_range_of_float32_keep_their_order(native_gpu, metric, dims):
    scale = 1e38 if metric == "euclidean" else 2e19
    queries, points = (torch.randn(n, dims).clamp(-3, 3) * scale for n in (4, 200))
    keys, slack = true_keys(queries, points, metric)
    distances, indices = on_gpu(native_gpu, queries, points, 200, metric=metric)
    assert_same_but_for_near_ties(indices, keys.argsort(stable=True), keys, slack)
    assert distances.isinf().any()
    assert torch.equal(on_gpu(native_gpu, queries, points, 3, metric=metric)[1], indices[:, :3])
    assert torch.equal(distances.isinf(), keys.sort().values.float().isinf())


def test_a_zero_vector_is_at_cosine_distance_one(native_gpu):
    queries, points = torch.randn(2, 16), torch.randn(100, 16)
    queries[0] = points[7] = 0
    distances, indices = on_gpu(native_gpu, queries, points, 100, metric="cosine")
    assert distances[0].eq(1).all() and indices[0].tolist() == list(range(100))
    assert distances[1, indices[1] == 7] == 1


def test_points_may_stay_on_the_host(native_gpu):
    queries, points = torch.randn(9, 5), torch.randn(300, 5)
    with tiny(native_gpu, 600), expect_tiling("knn"):
        found = knn(queries.to(native_gpu), points, 3)
    assert torch_tiled.stats()["knn"].route == ROUTE
    assert_nearest(found, queries, points)


@pytest.mark.parametrize("dims", [1, 16])
def test_sorted_points_cost_no_more_than_shuffled_ones(native_gpu, dims):
    line = torch.arange(8000.0)[:, None] * torch.rand(dims)
    queries = line[999::1000]
    in_order = survivors(native_gpu, queries, line, 32)
    shuffled = survivors(native_gpu, queries, line[torch.randperm(8000)], 32)
    assert in_order < 1.05 * shuffled < 500  # The two differ by chance alone.


def with_a_year(x):
    x[:, 3] = torch.randint(2015, 2026, (len(x),))
    return x


CLIFFS = {
    "a year": with_a_year,
    "offset": lambda x: x + 300,
    "missing rows": lambda x: x.masked_fill(torch.rand(len(x), 1) < 0.1, -9999),
    "two clusters": lambda x: x + 1000 * torch.randint(2, (len(x), 1)),
    "rows of zeros": lambda x: x * (torch.rand(len(x), 1) > 0.1),
    "all equal": lambda x: x[0].repeat(len(x), 1),
    "forty clusters": lambda x: x + 90 * torch.randn(40, 64)[torch.randint(40, (len(x),))],
    "missing cells": lambda x: x.masked_fill(torch.rand(x.shape) < 0.02, -9999),
}


@pytest.mark.parametrize("metric", WITH_PRODUCTS)
def test_the_filter_holds_on_tables_that_one_centre_would_not_suit(native_gpu, metric):
    normal = survivors(native_gpu, torch.randn(8, 64), torch.randn(2000, 64), 10, metric)
    assert normal < 200
    for kind, spoil in CLIFFS.items():
        points = spoil(torch.randn(2000, 64))
        # Beside a year squared, float32 itself can hardly tell inner products apart. A missing
        # cell widens their margin until k points have come that miss the same one.
        most = 2.5 if metric == "inner_product" and kind in ("a year", "missing cells") else 1.5
        assert survivors(native_gpu, points[:8], points, 10, metric) < most * normal, kind


def test_a_round_with_too_many_survivors_is_done_again(native_gpu):
    """The rounds grow while nothing survives, until they reach the points that come last."""
    points = torch.full((6000, 1), 9.0)
    order = torch.arange(6000) * searching._golden_step(6000) % 6000
    points[order[:64]], points[order[3000:], 0] = 1.0, torch.rand(3000)
    assert survivors(native_gpu, torch.zeros(1, 1), points, 3) > 2000


@pytest.mark.parametrize("metric", METRICS)
def test_radius_lists_what_lies_within(native_gpu, metric):
    points = torch.randn(300, 11)
    keys, _ = true_keys(points[:9], points, metric, exclude_self=True)
    limit = keys.flatten().sort().values[200:202].mean().item()
    on_device = points[:9].to(native_gpu), points.to(native_gpu)
    r = -limit if metric == "inner_product" else limit
    with tiny(native_gpu, 3000), expect_tiling("radius"):
        offsets, indices, distances = radius(*on_device, r, metric=metric, exclude_self=True)
    assert torch_tiled.stats()["radius"].route.startswith(ROUTE)
    keys, order = keys.sort()
    assert torch.equal(offsets.cpu().diff(), (keys <= limit).sum(1))
    assert torch.equal(indices.cpu(), order[keys <= limit])
    torch.testing.assert_close(distances.cpu().abs(), keys[keys <= limit].abs().float())


def test_radius_includes_r_and_lists_may_be_empty_or_long(native_gpu):
    points = torch.arange(3000.0)[:, None].half()
    queries = torch.tensor([[0.0], [-5000.0], [-1500.0]]).half()
    found = radius(queries.to(native_gpu), points.to(native_gpu), 1500)
    assert found.offsets.tolist() == [0, 1501, 1501, 1502]
    assert found.indices.tolist() == [*range(1501), 0] and found.distances[-1] == 1500


@pytest.mark.parametrize(
    ("dims", "k", "metric", "route"),
    [
        (100, 3, "euclidean", "metal, products"),
        (768, 10_000, "cosine", "metal, products"),
        (100, 1024, "manhattan", "metal"),
        (3, 32, "euclidean", "metal"),
        (40_000, 3, "euclidean", "portable"),
    ],
)
def test_routes(native_mps, dims, k, metric, route):
    queries, points = (torch.empty(n, dims, device="meta") for n in (100_000, 200_000))
    assert torch_tiled.explain(knn, queries, points, k, metric=metric, device="mps").route == route


def test_a_larger_k_makes_tiles_shorter(native_mps):
    x = torch.empty(4_000_000, 1, device="meta")
    tiles = [
        torch_tiled.explain(knn, x[:4000], x, k, device="mps").tile_count for k in (32, 32_000)
    ]
    assert tiles[1] > 3 * tiles[0]


def test_pairs_at_the_very_radius_do_not_fail_the_spot_check(native_gpu):
    """The CPU rounds their distances otherwise, and so counts them otherwise."""
    points = (torch.randint(4, (45, 12)) / 3).to(native_gpu)
    r = knn(points[:20], points, 9, exclude_self=True).distances[0, -1].item()
    whole = radius(points[:20], points, r)
    with tiny(native_gpu, 500), expect_tiling("radius"):
        assert all(map(torch.equal, radius(points[:20], points, r), whole))
    assert torch_tiled.stats()["radius"].route.startswith(ROUTE)
