"""The Metal kernels of `knn`. test_self_check.py runs their own cases."""

import math

import pytest
import torch

import torch_tiled
from tests.support.neighbours import assert_nearest, awkward_sets
from tests.support.tiling import expect_tiling, tiny
from torch_tiled import knn
from torch_tiled.backends.shared.neighbours import METRICS


def on_metal(device, queries, points, k, **options):
    found = knn(queries.to(device), points.to(device), k, **options)
    assert torch_tiled.stats()["knn"].route == "metal"
    return [each.cpu() for each in found]


@pytest.mark.parametrize("metric", METRICS)
def test_awkward_data_gives_the_true_neighbours(native_mps, metric):
    sets = awkward_sets(150, 21)
    for kind in ("offset", "duplicated", "all magnitudes", "each closer"):
        found = on_metal(native_mps, *sets[kind], 7, metric=metric)
        assert_nearest(found, *sets[kind], metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_tiling_changes_no_bit(native_mps, metric, dtype):
    points = (torch.randint(4, (2, 90, 17)) / 3).to(dtype)
    queries, options = points[:, :70], {"metric": metric, "exclude_self": True}
    whole = on_metal(native_mps, queries, points, 4, **options)
    assert_nearest(whole, queries, points, **options)
    on_device = queries.to(native_mps), points.to(native_mps)
    with tiny(native_mps, 900), expect_tiling("knn"):
        tiled = on_metal(native_mps, *on_device, 4, **options)
    assert all(map(torch.equal, tiled, whole))


def test_long_rows_stay_accurate(native_mps):
    queries, points = torch.rand(8, 2000) + 100, torch.rand(9, 2000) + 100
    assert_nearest(on_metal(native_mps, queries, points, 9), queries, points)


@pytest.mark.parametrize("metric", METRICS)
def test_nan_ranks_last(native_mps, metric):
    queries, points = torch.rand(8, 5), torch.rand(20, 5)
    points[[3, 11], [0, 4]] = queries[1, 2] = math.nan
    distances, indices = on_metal(native_mps, queries, points, 20, metric=metric)
    assert indices[0, -2:].tolist() == [3, 11] and indices[1].tolist() == list(range(20))
    assert distances.isnan().sum(-1).tolist() == [2, 20, *[2] * 6]


def test_points_may_stay_on_the_host(native_mps):
    queries, points = torch.randn(9, 5), torch.randn(300, 5)
    with tiny(native_mps, 600), expect_tiling("knn"):
        found = knn(queries.to(native_mps), points, 3)
    assert torch_tiled.stats()["knn"].route == "metal"
    assert_nearest(found, queries, points)


@pytest.mark.parametrize(
    ("count", "k", "route"), [(100_000, 32, "metal"), (100_000, 33, "portable"), (1, 3, "portable")]
)
def test_routes(native_mps, count, k, route):
    queries, points = (torch.empty(n, 100, device="meta") for n in (count, 200_000))
    assert torch_tiled.explain(knn, queries, points, k, device="mps").route == route
