"""Trees, the search in float64 and the log of `radius` change no bit of a result."""

from unittest import mock

import pytest
import torch

import torch_tiled
from tests.support.memory import peak_cpu_bytes
from tests.support.neighbours import TABLES, assert_identical, awkward_sets, table
from tests.support.simd import force_simd_level
from tests.support.threads import threads
from tests.support.tiling import expect_tiling
from torch_tiled import knn, radius
from torch_tiled.backends.cpu import neighbours as cpu
from torch_tiled.backends.shared.neighbours import METRICS
from torch_tiled.common import native

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def in_trees():
    return mock.patch.object(cpu, "_tiles_for", cpu._Trees)


def the_old_way(dtype):
    if dtype == torch.float64:
        return torch_tiled.config(backend="portable")
    return mock.patch.object(cpu, "_tiles_for", cpu._Filters)


def searches(queries, points, k, **options):
    found = knn(queries, points, k, **options)
    r = found.distances[:, -1].nan_to_num(0, torch.inf, 0).median()
    return *found, *radius(queries, points, r, **options)


def hard_sets(count, dims, dtype):
    sets = awkward_sets(count, dims) | {kind: table(kind, 40, count, dims) for kind in TABLES}
    grid = torch.randint(12, (count, dims), dtype=dtype) * 0.1  # Full of near-ties.
    largest = torch.finfo(dtype).max
    sets |= {"grid": (grid[:40], grid), "vast": (grid[:40] * largest, grid * -(largest / 2))}
    sets["minute"] = grid[:40] / largest, grid / largest
    return [(kind, *(each.to(dtype) for each in pair)) for kind, pair in sets.items()]


@pytest.fixture
def kernels():
    """The name and the result of each native call."""
    run, calls = native.run, []

    def recording(kernel, *arguments):
        calls.append((kernel, run(kernel, *arguments)))
        return calls[-1][1]

    with mock.patch.object(native, "run", recording):
        yield lambda start: [result for name, result in calls if name.startswith(start)]


@both_dtypes
@pytest.mark.parametrize("metric", METRICS[:5])
@pytest.mark.parametrize("dims", [2, 3, 7])
def test_trees_give_the_same_bits_and_ties(dtype, metric, dims):
    for number, (kind, queries, points) in enumerate(hard_sets(600, dims, dtype)):
        k = (1, 8, 20, 70)[(number + dims) % 4]
        options = {"metric": metric, "exclude_self": number % 3 == 0}
        with the_old_way(dtype):
            expected = searches(queries[:12], points, k, **options)
        for level in native.simd_levels():
            with in_trees(), force_simd_level(level):
                assert_identical(
                    searches(queries[:12], points, k, **options), expected, (kind, level)
                )


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dims", [1, 37])
def test_float64_has_the_bits_of_the_portable_backend(metric, dims):
    for number, (kind, queries, points) in enumerate(hard_sets(100, dims, torch.float64)):
        options = {"metric": metric, "exclude_self": number % 3 == 0}
        with the_old_way(torch.float64):
            expected = searches(queries[:8], points, 4, **options)
        with threads(1 + number % 3):
            assert_identical(searches(queries[:8], points, 4, **options), expected, kind)
        assert torch_tiled.stats()["knn"].route == "cpu"


@both_dtypes
def test_large_trees_on_several_threads(kernels, dtype):
    points = torch.randn(50_000, 3, dtype=dtype).mul_(20).round_()
    points[::97, 1] = torch.nan
    with the_old_way(dtype):
        expected = knn(points[:40], points, 9)
    with threads(3):
        found = knn(points[:3000], points, 9)
    assert kernels("add_nearest_in_trees")
    assert_identical([each[:40] for each in found], expected)


@both_dtypes
def test_a_tree_that_is_over_the_budget_is_built_in_parts(kernels, dtype):
    points, budget = torch.randint(50, (60_000, 2)).to(dtype), 2**19
    queries = points[:200]
    expected = searches(queries, points, 5, exclude_self=True)
    with torch_tiled.config(memory_budget=budget), peak_cpu_bytes() as peak, expect_tiling("knn"):
        found = searches(queries, points, 5, exclude_self=True)
    assert len(kernels("grow_trees")) > 4
    assert peak.bytes <= budget + sum(each.nbytes for each in found)
    assert_identical(found, expected)


def test_a_budget_too_small_for_a_tree_changes_no_bit():
    points = torch.randn(3000, 2)
    index, expected = torch_tiled.Index(points), knn(points[:64], points, 1000)
    with threads(3), torch_tiled.config(memory_budget="200 KiB"):
        for found in (knn(points[:64], points, 1000), index.knn(points[:64], 1000)):
            assert torch_tiled.stats()["knn"].route == "cpu"
            assert_identical(found, expected)


@pytest.mark.parametrize("count", [1, 3])
def test_batches_of_trees(kernels, count):
    queries, points = torch.randn(7, 70, 2), torch.randn(7, 1300, 2)
    with the_old_way(torch.float32):
        expected = knn(queries, points, 4)
    with threads(count):
        assert_identical(knn(queries, points, 4), expected)
    assert kernels("add_nearest_in_trees")


CLOUDS = {
    "uniform": lambda x: x,
    "clustered": lambda x: x / 1000 + torch.randint(5, (len(x), 1)) * 100,
    "flat": lambda x: x * torch.tensor([1.0, 0, 1]),
    "sorted": lambda x: x[x[:, 0].argsort()],
    "duplicated": lambda x: (x * 3).floor() + 1,
    "all equal": torch.ones_like,
    "with outliers": lambda x: x.masked_fill(torch.rand(x.shape) < 0.02, -1e9),
    "with NaN": lambda x: x.masked_fill(torch.rand(x.shape) < 0.1, torch.nan),
}


@pytest.mark.parametrize("metric", ["euclidean", "chebyshev", "cosine"])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_a_query_measures_a_small_share_of_the_points(kernels, cloud, metric):
    """A launch ends after the work of 2**28 pairs. All pairs would take ten, and ties far more."""
    points = CLOUDS[cloud](torch.rand(50_000, 3))
    with threads(1):
        knn(points, points, 4, metric=metric)
    assert 1 <= len(kernels("add_nearest_in_trees")) <= 2


def test_data_that_defeats_a_tree_takes_several_launches(kernels):
    points = torch.nn.functional.normalize(torch.randn(20_000, 3))
    queries = torch.randn(3000, 3) / 1e7  # All points are equally far.
    with threads(1):
        found = knn(queries, points, 2)
    assert len(kernels("add_nearest_in_trees")) > 1
    with the_old_way(torch.float32):
        assert_identical([each[::50] for each in found], knn(queries[::50], points, 2))


@both_dtypes
@pytest.mark.parametrize("dims", [2, 20])
def test_radius_searches_again_only_if_its_log_was_too_short(kernels, dtype, dims):
    points = torch.randn(500, dims, dtype=dtype)
    r = knn(points[:1], points, 10).distances[0, -1]
    expected = radius(points, points, r)
    assert len(kernels("add_within")) == 1 and len(kernels("grow_trees")) == (dims == 2)
    with mock.patch.object(cpu, "_log_length", lambda search: 100):
        assert_identical(radius(points, points, r), expected)
    assert len(kernels("add_within")) == 3


@both_dtypes
@pytest.mark.parametrize("metric", METRICS)
def test_gradients_are_those_of_the_portable_backend(simd_level, dtype, metric):
    inputs = [torch.randn(*shape, 19, dtype=dtype) for shape in [(2, 1, 70), (3, 40)]]
    inputs[0][0, 0, :2] = inputs[1][0, 0] * torch.tensor([[1], [0]])
    if metric in ("euclidean", "cosine"):
        inputs[0][1, 0, :2] *= torch.tensor([[1e30], [1e-30]])
    distances = knn(*(each.requires_grad_() for each in inputs), 40, metric=metric).distances
    grad = torch.randn_like(distances)

    def gradients():
        return torch.autograd.grad(distances, inputs, grad, retain_graph=True)

    found = gradients()
    assert torch_tiled.stats()["knn_backward"].route == "cpu"
    with threads(3):
        assert_identical(gradients(), found)
    with torch_tiled.config(backend="portable"):
        for ours, theirs in zip(found, gradients(), strict=True):
            sizes = theirs.abs().amax(-1, keepdim=True)
            assert ((ours - theirs).abs() <= 100 * torch.finfo(dtype).eps * sizes).all()
