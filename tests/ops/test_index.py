"""`Index` answers as `knn` and `radius` do, however its points came in."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import torch_tiled
from tests.support.memory import peak_cpu_bytes
from tests.support.neighbours import TABLES, assert_identical, table
from tests.support.simd import force_simd_level
from tests.support.threads import threads
from tests.support.tiling import expect_tiling, tiny
from torch_tiled import Index, knn, radius
from torch_tiled.backends.shared.neighbours import METRICS
from torch_tiled.common import native

# The first keeps trees, and the second packed bytes.
both_kinds = pytest.mark.parametrize("dims", [3, 20])


def grown(points, metric="euclidean", cuts=(0, 1, 700, 701, 1100, 1200)):
    first, *others = points.tensor_split(cuts)
    index = Index(first, metric)
    for more in others:
        index.add(more)
    assert len(index) == len(points)
    return index


def assert_answers(index, queries, points, metric="euclidean", where=""):
    expected = knn(queries, points, 5, metric=metric)
    assert_identical(index.knn(queries, 5), expected, where)
    r = expected.distances[:, -1].cpu().float().nan_to_num(0, 0, 0).median()
    assert_identical(index.radius(queries, r), radius(queries, points, r, metric=metric), where)


@both_kinds
@pytest.mark.parametrize("metric", METRICS)
def test_answers_on_hard_tables(metric, dims):
    for kind in TABLES:
        queries, points = table(kind, 30, 1700, dims)
        index = grown(points, metric)
        for count in (1, 30):
            assert_answers(index, queries[:count], points, metric, kind)


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_every_dtype_and_device(place, dims, dtype):
    if dtype == torch.float64 and place.type == "mps":
        pytest.skip("mps has no float64")
    points = torch.randn(1300, dims).to(dtype).to(place)
    assert_answers(grown(points, "cosine"), points[:9], points, "cosine")


@both_kinds
def test_levels_threads_and_limits_change_no_bit(simd_level, dims):
    points = torch.randn(2600, dims)
    index = grown(points)
    with force_simd_level(native.simd_levels()[-1]), threads(3):
        assert_answers(index, points[:70], points)
        index.add(points[:600])
    points = torch.cat([points, points[:600]])
    for settings in ({}, {"max_elements": 1100 * dims}, {"memory_budget": "400 KiB"}):
        with torch_tiled.config(**settings):
            assert_answers(index, points[:9], points)


@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_a_search_reads_the_packed_bytes(simd_level, metric):
    """A point that is changed behind the index's back is not found, since its bytes rule it out."""
    points, query = torch.randn(2048, 64), torch.randn(1, 64) * 3
    index = Index(points, metric)
    expected = index.knn(query, 1)
    index._contents[0][knn(query, points, 2048, metric=metric).indices[0, -1]] = query
    assert_identical(index.knn(query, 1), expected)


def test_points_stay_within_the_limits_of_mps(mps):
    points = torch.randn(300, 6)
    with tiny(mps, 600), expect_tiling("knn", "radius"):
        index = grown(points.to(mps), cuts=(100, 120))
        index.add(points[:5])
        assert_answers(index, points[:4].to(mps), torch.cat([points, points[:5]]))


@both_kinds
def test_batches_of_queries_and_repeats(dims):
    indexes = [(Index(points), points) for points in torch.randn(2, 600, dims)]
    for _ in range(5):  # The later calls are replayed.
        for index, points in indexes:
            for queries in (torch.randn(1, dims), torch.randn(4, 2, dims).transpose(0, 1)):
                assert_identical(index.knn(queries, 3), knn(queries, points, 3))


@both_kinds
def test_it_keeps_its_own_copy_and_gradients_reach_the_queries(dims):
    points, queries = torch.randn(600, dims, requires_grad=True), torch.randn(7, dims)
    expected = knn(queries.requires_grad_(), points.detach(), 3).distances.sum()
    (expected,) = torch.autograd.grad(expected, queries)
    with torch.inference_mode():
        index = Index(points[:0])
        index.add(points[:599])
        index.add(points[599:])
    points.detach().zero_()
    loss = index.knn(queries, 3).distances.sum()
    index.add(queries)  # Into the room that the search has saved.
    loss.backward()
    assert points.grad is None and torch.equal(queries.grad, expected)


@both_kinds
def test_transforms_and_compilation(dims):
    points, queries = torch.randn(600, dims), torch.randn(2, 7, dims)
    index, expected = Index(points), knn(queries, points, 3)
    assert_identical(torch.func.vmap(lambda each: index.knn(each, 3))(queries), expected)
    compiled = torch.compile(lambda x: index.knn(x, 3), fullgraph=True, backend="aot_eager")
    found = compiled(queries.requires_grad_())
    assert_identical(found, expected)
    wanted = knn(queries, points, 3).distances
    assert_identical(*(torch.autograd.grad(x.sum(), queries) for x in (found.distances, wanted)))


@both_kinds
def test_adding_prepares_only_a_multiple_of_what_is_added(dims):
    points, run, prepared = torch.randn(20_000, dims), native.run, []

    def counting(kernel, *arguments):
        used = run(kernel, *arguments)
        if kernel == "grow_blocks" and used:
            prepared.append(arguments[0].shape[1] - arguments[2])
        if kernel == "grow_trees" and used:
            prepared.append((used - arguments[4]) // 16)  # At least so many bytes for each point.
        return used

    with mock.patch.object(native, "run", counting):
        index = grown(points, cuts=tuple(range(50, 20_000, 50)))
    # Preparing all the points at each call would come to 200 times their number.
    assert len(points) <= sum(prepared) < 20 * len(points)
    assert_answers(index, points[:9], points)


def test_the_packed_bytes_add_under_a_third():
    points = torch.randn(4096, 384)
    with peak_cpu_bytes() as peak:
        Index(points)
    assert points.nbytes < peak.bytes < 1.3 * points.nbytes


@both_kinds
def test_an_interrupted_add_changes_nothing(dims):
    points, run = torch.randn(1900, dims), native.run
    index = grown(points[:1300])

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(native, "run", interrupted), pytest.raises(KeyboardInterrupt):
        index.add(torch.zeros(300, dims))
    assert_answers(index, points[:9] / 9, points[:1300])
    index.add(points[1300:])
    assert_answers(index, points[:9] / 9, points)


@both_kinds
def test_threads_search_while_others_add(dims):
    points = torch.randn(600, dims)
    index, expected = Index(points), knn(points[:40], points, 3)

    def work(number):
        if number % 3 == 0:
            return index.add(torch.randn(90, dims) + 100)
        assert_identical(index.knn(points[:40], 3), expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(90)))
    everything = index.radius(points[:1], torch.inf).indices
    assert sorted(everything.tolist()) == list(range(600 + 30 * 90))


@both_kinds
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("share", ["half", "few", "the farthest"])
def test_allowed(place, dims, count, share):
    points = torch.randint(9, (1500, dims)).float()
    queries = (points[:count] / 9).to(place).requires_grad_()
    allowed = torch.rand(1500) < (0.01 if share == "few" else 0.5)
    if share == "the farthest":
        allowed = points.sum(1) > points.sum(1).median()
    index, chosen = Index(points.to(place)), allowed.nonzero().view(-1)
    expected = knn(queries, points[chosen], 4)
    r = expected.distances[0, -1].item()
    pairs = [
        (index.knn(queries, 4, allowed), expected),
        (index.radius(queries, r, allowed.to(place)), radius(queries, points[chosen], r)),
    ]
    for found, wanted in pairs:
        assert_identical(found, wanted._replace(indices=chosen[wanted.indices.cpu()]))
        ours, theirs = (torch.autograd.grad(x.distances.sum(), queries) for x in (found, wanted))
        torch.testing.assert_close(ours, theirs)


def test_nothing_to_search():
    index, queries = Index(torch.empty(0, 3)), torch.ones(2, 3)
    assert index.knn(queries, 0).indices.shape == (2, 0)
    assert index.radius(queries, 9).offsets.tolist() == [0, 0, 0]
    index.add(queries)
    nothing = torch.zeros(2, dtype=torch.bool)
    assert index.knn(queries, 0, nothing).indices.shape == (2, 0)
    assert index.radius(queries, 9, nothing).offsets.tolist() == [0, 0, 0]
    assert index.knn(queries[:0], 1, ~nothing).indices.shape == (0, 1)


@both_kinds
def test_it_pickles_as_its_points_and_metric(dims):
    points = torch.randn(1300, dims)
    index, file = grown(points, "cosine"), io.BytesIO()
    assert len(pickle.dumps(index)) < points.nbytes + 1000
    torch.save(index, file)
    file.seek(0)
    with torch.serialization.safe_globals([Index]):
        loaded = torch.load(file)
    for other in (loaded, pickle.loads(pickle.dumps(index)), copy.copy(index)):
        assert_answers(other, points[:9], points, "cosine")
        other.add(points[:9])
    assert len(index) == 1300
    with pytest.raises(ValueError, match="format 2"):
        Index.__new__(Index).__setstate__(index.__getstate__() | {"format": 2})


ROWS, SOME = torch.zeros(4, 3), torch.tensor([True, False, True, False])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: Index(ROWS, "l2"), ValueError, "Index: unknown metric"),
        (lambda _: Index(ROWS[None]), RuntimeError, "2-D"),
        (lambda _: Index(ROWS.long()), RuntimeError, "floating-point"),
        (lambda _: Index(ROWS.tolist()), TypeError, "must be a Tensor"),
        (lambda index: index.add(ROWS[0]), RuntimeError, "2-D"),
        (lambda index: index.add(ROWS[:, :2]), RuntimeError, "3 columns, not 2"),
        (lambda index: index.add(ROWS.double()), RuntimeError, "same dtype"),
        (lambda index: index.knn(ROWS, 5), RuntimeError, "k is 5.* 4 points"),
        (lambda index: index.knn(ROWS, 3, SOME), RuntimeError, "only 2 points are allowed"),
        (lambda index: index.knn(ROWS, -1, SOME), RuntimeError, "k is -1"),
        (lambda index: index.knn(ROWS, 1, SOME[1:]), RuntimeError, "each of the 4 points"),
        (lambda index: index.radius(ROWS, 1, SOME.long()), RuntimeError, "one bool"),
        (lambda index: index.radius(ROWS, -1, SOME), ValueError, "r is -1"),
    ],
)
def test_bad_input(call, error, message):
    index = Index(ROWS)
    with pytest.raises(error, match=message):
        call(index)
    assert len(index) == 4
