"""No filter, SIMD level, thread count or chunk of the CPU's search changes a bit of its result."""

from unittest import mock

import pytest
import torch

import torch_tiled
from tests.support.blas import stand_in_blas
from tests.support.neighbours import TABLES, assert_nearest, awkward_sets, table
from tests.support.simd import force_simd_level
from tests.support.threads import threads
from torch_tiled import knn, radius
from torch_tiled.backends.cpu import neighbours as cpu
from torch_tiled.backends.cpu.neighbours import _Filter
from torch_tiled.backends.portable.neighbour_metrics import has_product_form
from torch_tiled.backends.shared.neighbours import METRICS, Search
from torch_tiled.common import native


def filters_for(metric):
    """All that this level has, but for the BLAS."""
    suits = {
        _Filter.DIFFERENCES: metric != "inner_product",
        _Filter.PRODUCTS: has_product_form(metric),
        _Filter.BLAS: False,
        _Filter.BYTES: has_product_form(metric) and native.run("has_byte_products"),
        _Filter.FEW_POINTS: has_product_form(metric),
        _Filter.WIDE: False,
    }
    return [each for each in _Filter if suits.get(each, True)]


def filtering(chosen):
    """Lists have no filter for few points."""

    def choose(search, k):
        return _Filter.PRODUCTS if chosen == _Filter.FEW_POINTS and not k else chosen

    return mock.patch.multiple(cpu, _choose_filter=choose, _tiles_for=cpu._Filters)


def unfiltered(queries, points, k, **options):
    """With k as large as it can be, no bound rules out any pair."""
    with filtering(_Filter.NONE), force_simd_level("baseline"):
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
            with force_simd_level(level):
                for chosen in filters_for(metric):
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
    for kind, (queries, points) in awkward_sets(700, 20).items():  # Too many to be few.
        expected = unfiltered(queries, points, 4, metric=metric)
        with force_simd_level("baseline"), stand_in_blas() as calls:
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


def with_last_filter(*arguments, **options):
    """The result of knn, and the filter with which its last step finished."""
    run, used = native.run, []

    def recording(kernel, *values):
        used.append(run(kernel, *values))
        return used[-1]

    with mock.patch.object(native, "run", recording):
        return knn(*arguments, **options), _Filter(used[-1])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dims", [3, 40])
def test_tables_that_defeat_a_filter_give_the_same_bits(metric, dims):
    for kind in TABLES:
        queries, points = table(kind, 20, 1200, dims)
        options = {"metric": metric, "exclude_self": dims == 3}
        expected = unfiltered(queries, points, 5, **options)
        r = expected[0][:, -1].nan_to_num(0, 0, 0).median()
        with filtering(_Filter.NONE):
            assert_identical(knn(queries, points, 5, **options), expected, kind)
            lists = radius(queries, points, r, **options)
        for thread_count, chosen in enumerate(filters_for(metric)[1:]):
            with filtering(chosen), threads(1 + thread_count % 2):
                assert_identical(knn(queries, points, 5, **options), expected, (kind, chosen))
                assert all(map(torch.equal, radius(queries, points, r, **options), lists)), kind


@pytest.mark.parametrize(
    ("kind", "metric", "expected"),
    [
        *((kind, "euclidean", None) for kind in ("normal", "rows of -9999", "cells of NaN")),
        *((kind, "cosine", None) for kind in ("a year", "near 300", "rows of zeros")),
        ("a year", "inner_product", None),
        ("far clusters", "euclidean", _Filter.DIFFERENCES),
        ("far clusters", "cosine", _Filter.DIFFERENCES),
        ("a time", "cosine", _Filter.DOUBLES),
        ("cells of 1e30", "euclidean", _Filter.DOUBLES),
        ("flags", "chebyshev", _Filter.DOUBLES),
    ],
)
def test_a_filter_gives_way_only_where_it_is_too_coarse(kind, metric, expected):
    queries, points = table(kind, 48, 8000, 64)
    with threads(1):
        _, last = with_last_filter(queries, points, 4, metric=metric)
    assert last == (expected or cpu._choose_filter(Search(queries[None], points[None], metric), 4))


def test_cosine_tells_apart_rows_that_are_nearly_parallel():
    queries, points = table("a time", 9, 500, 16)
    units = [torch.nn.functional.normalize(x.double()) for x in (queries, points)]
    expected = ((units[0][:, None] - units[1]).square().sum(-1) / 2).topk(4, largest=False)
    found = knn(queries, points, 4, metric="cosine")
    assert torch.equal(found.indices, expected.indices)
    torch.testing.assert_close(found.distances, expected.values.float(), rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("k", [48, 49, 700, 2999])
@pytest.mark.parametrize("kind", ["normal", "flags"])
def test_many_neighbours_over_several_steps_and_slices(simd_level, kind, k):
    queries, points = table(kind, 9, 3000, 8)
    with threads(2), torch_tiled.config(max_elements=1100 * 8):
        found = knn(queries, points, k)
    assert torch_tiled.stats()["knn"].tiles > 1
    assert_nearest(found, queries, points)
