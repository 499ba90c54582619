"""No filter, SIMD level, thread count or chunk of the CPU's search changes a bit of its result."""

from unittest import mock

import pytest
import torch

import torch_tiled
from tests.support.blas import stand_in_blas
from tests.support.neighbours import assert_nearest, awkward_sets
from tests.support.threads import threads
from torch_tiled import knn, native, radius
from torch_tiled.backends.cpu import neighbours as cpu
from torch_tiled.backends.cpu.neighbours import _Filter
from torch_tiled.backends.shared.neighbours import METRICS


def filters_for(metric, dims):
    """All that this level has, but for the BLAS."""
    if metric in ("cosine", "inner_product"):
        differences = []
    else:
        differences = [_Filter.DIFFERENCES, *[_Filter.BOXES] * (dims <= 4)]
    products = [_Filter.PRODUCTS, *[_Filter.BYTES] * native.run("has_byte_products")]
    return [_Filter.NONE, *differences, *([] if metric in ("manhattan", "chebyshev") else products)]


def filtering(chosen):
    return mock.patch.object(cpu, "_choose_filter", lambda search: chosen)


def unfiltered(queries, points, k, **options):
    """With k as large as it can be, no bound rules out any pair."""
    with filtering(_Filter.NONE), native.force_simd_level("baseline"):
        everything = knn(queries, points, points.shape[-2] - 1, **options)
    return [each[..., :k] for each in everything]


def assert_identical(found, expected, where=None):
    assert torch_tiled.stats()["knn"].route == "cpu"
    assert torch.equal(found[1], expected[1]), where
    assert torch.equal(found[0].view(torch.int32), expected[0].view(torch.int32)), where


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dims", [1, 4, 64, 263])
def test_no_filter_loses_a_neighbour(metric, dims):
    for kind, (queries, points) in awkward_sets(200, dims).items():
        queries = queries[:13]
        expected = unfiltered(queries, points, 4, metric=metric)
        for level in native.simd_levels():
            with native.force_simd_level(level):
                for chosen in filters_for(metric, dims):
                    with filtering(chosen):
                        found = knn(queries, points, 4, metric=metric)
                    assert_identical(found, expected, (kind, level, chosen))


@pytest.mark.parametrize("metric", ["sqeuclidean", "inner_product"])
def test_the_margin_covers_the_worst_rounding_to_bytes(simd_level, metric):
    # Equal coordinates all round the same way, which for some of these widths is down by nearly
    # half a step. Opposite rows keep both centres near zero.
    signs = torch.tensor([1.0, -1.0]).repeat(6)[:, None]
    for dims in range(40, 129, 4):
        queries = signs * torch.ones(dims)
        points = queries * torch.linspace(1.1, 1.2, 12)[:, None]
        distances, indices = unfiltered(queries, points, 3, metric=metric)
        lists = radius(queries, points, distances[0, -1], metric=metric)
        assert lists.indices[: lists.offsets[1]].tolist() == indices[0].tolist()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_the_platform_blas_supplies_the_products(metric):
    for kind, (queries, points) in awkward_sets(300, 20).items():
        expected = unfiltered(queries, points, 4, metric=metric)
        with native.force_simd_level("baseline"), stand_in_blas() as calls:
            before = calls()
            assert_identical(knn(queries, points, 4, metric=metric), expected, kind)
            assert calls() > before


@pytest.mark.parametrize("kind", ["normal", "clustered", "duplicated", "each closer"])
@pytest.mark.parametrize(("batch", "count"), [(1, 1), (1, 9), (1, 200), (7, 9)])
def test_threads_and_chunks(simd_level, kind, batch, count):
    points = awkward_sets(batch * 400, 16)[kind][1].view(batch, 400, 16)
    queries = points[:, :count] + 0.001
    expected = unfiltered(queries, points, 6, exclude_self=True)
    r = expected[0][0, 0, -1]
    lists = radius(queries[0], points[0], r)
    for thread_count, chunk_bytes in [(3, 2**22), (3, 5000), (1, 1500)]:
        with threads(thread_count), mock.patch.object(cpu, "_CHUNK_BYTES", chunk_bytes):
            assert_identical(knn(queries, points, 6, exclude_self=True), expected)
            assert all(map(torch.equal, radius(queries[0], points[0], r), lists))


@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_a_query_of_zeros_gets_the_first_points_that_are_not_nan(simd_level, metric):
    queries, points = torch.randn(9, 16), torch.randn(300, 16)
    queries[4], points[1:90, 0] = 0, torch.nan
    with mock.patch.object(cpu, "_CHUNK_BYTES", 2000):
        found = knn(queries, points, 3, metric=metric)
    assert found.indices[4].tolist() == [0, 90, 91]
    assert_identical(found, unfiltered(queries, points, 3, metric=metric))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("dims", [2, 3])
def test_boxes_lose_no_neighbour(simd_level, metric, dims):
    sets = awkward_sets(2500, dims)
    for kind in ("normal", "far apart", "whole numbers", "all magnitudes"):
        queries, points = sets[kind]
        queries[3, 0], points[::50, 0], points[7::200, 1] = torch.nan, torch.nan, torch.inf
        with filtering(_Filter.NONE):
            expected = knn(queries, points, 70, metric=metric)
            lists = radius(queries, points, expected.distances[0, -1], metric=metric)
        with filtering(_Filter.BOXES), threads(2):
            assert_identical(knn(queries, points, 70, metric=metric), expected, kind)
            found = radius(queries, points, expected.distances[0, -1], metric=metric)
        assert all(map(torch.equal, found, lists)), kind


@pytest.mark.parametrize(("kind", "rests"), [("normal", False), ("clustered", True)])
def test_bytes_give_way_to_floats_where_they_are_too_coarse(kind, rests):
    if not native.run("has_byte_products"):
        pytest.skip("this CPU has no filter in bytes")
    queries, points = awkward_sets(4000, 64)[kind]
    two_steps = torch_tiled.config(max_elements=2000 * 64)
    with two_steps, mock.patch.object(native, "run", wraps=native.run) as run:
        assert_nearest(knn(queries, points, 2), queries, points)
    steps = [call.args for call in run.call_args_list if call.args[0] == "add_nearest"]
    resting = steps[1][-4]
    assert (resting > 0) == rests
