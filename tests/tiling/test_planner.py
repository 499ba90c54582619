import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_tiled
from tests.support import simulated_mps
from torch_tiled import _C
from torch_tiled.tiling import UNLIMITED

INNER = 3
sizes = st.integers(1, 40) | st.integers(1, 2**62)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@st.composite
def problems(draw):
    count = draw(st.integers(1, 5))
    axes = [
        (draw(sizes), draw(st.sampled_from([1, 1, 3])), draw(sizes), draw(sizes), draw(sizes))
        for _ in range(count)
    ]
    subsets = st.lists(st.integers(0, count - 1), unique=True)
    footprint = st.tuples(subsets, st.integers(1, 4), sizes, st.integers(0, 8))
    return axes, draw(st.lists(footprint, max_size=4)), draw(sizes)


def scratch_if_allowed(lengths, footprints, budget):
    counts = [factor * math.prod(lengths[a] for a in axes) for axes, factor, _, _ in footprints]
    scratch = sum(count * each[3] for count, each in zip(counts, footprints, strict=True))
    is_small = all(count <= each[2] for count, each in zip(counts, footprints, strict=True))
    return scratch if is_small and scratch <= budget else None


@settings(max_examples=400)
@given(problems())
def test_keeps_every_limit_and_refuses_only_the_impossible(problem):
    axes, footprints, budget = problem
    smallest = [min(least, extent) for extent, least, *_ in axes]
    tiling = _C.choose_tiling(axes, footprints, budget)
    assert (tiling is None) == (scratch_if_allowed(smallest, footprints, budget) is None)
    if tiling is not None:
        lengths, scratch = tiling
        assert scratch == scratch_if_allowed(lengths, footprints, budget)
        for length, least, (extent, _, _, most, _) in zip(lengths, smallest, axes, strict=True):
            assert least <= length <= max(least, min(most, extent))


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 8)), max_size=4))
def test_walk_covers_each_element_once_in_few_shapes(axes):
    extents, lengths = [extent for extent, _ in axes], [length for _, length in axes]
    visits, shapes = torch.zeros(extents), set()
    for spans in _C.TileWalk([(0, extent) for extent in extents], lengths):
        visits[tuple(slice(*span) for span in spans)] += 1
        shapes.add(tuple(stop - start for start, stop in spans))
    assert (visits == 1).all()
    assert len(shapes) <= 2 ** len(axes)


@given(st.integers(2**61, UNLIMITED), st.integers(2**58, UNLIMITED))
def test_walk_does_not_overflow(extent, length):
    spans = [span for (span,) in _C.TileWalk([(0, extent)], [length])]
    assert spans == [(start, min(start + length, extent)) for start in range(0, extent, length)]


def test_walk_holds_no_list_of_tiles():
    walk = _C.TileWalk([(0, 2**62)] * 3, [1] * 3)
    assert [next(walk), next(walk)] == [[(0, 1)] * 3, [(0, 1), (0, 1), (1, 2)]]


@pytest.mark.parametrize(
    ("max_elements", "is_split"),
    [
        (2**23, [False, False, False, False]),
        (2**21, [True, False, False, False]),
        (2**19, [True, True, False, False]),
        (2**17, [True, True, True, False]),
        (2**16, [True, True, True, True]),
    ],
)
def test_splits_batch_then_rows_then_columns_then_inner(max_elements, is_split):
    with torch_tiled.config(max_elements=max_elements):
        plan = torch_tiled.explain("bmm", meta(8, 1024, 512), meta(8, 512, 1024), device="mps")
    assert [t < n for t, n in zip(plan.tile_shape, plan.shape, strict=True)] == is_split


def test_plans_the_main_job_for_mps_on_any_machine():
    factors = meta(32, 20064, 128), meta(32, 128, 20064)
    with torch_tiled.config(backend="portable"):
        plan = torch_tiled.explain(torch.bmm, *factors, device="mps")
    batch, rows, columns, inner = plan.tile_shape
    assert (batch, columns, inner) == (1, 20064, 128)
    assert rows * columns * 4 < plan.scratch_bytes < 2**31
    assert plan.tile_count == 32 * math.ceil(20064 / rows)
    assert "12,882,051,072 elements" in plan.why
    assert f"{rows} rows" in str(plan)


@pytest.mark.parametrize(
    ("side", "inner", "longest"), [(16, 32767, 16384), (16, 32766, 32766), (15, 40000, 40000)]
)
def test_long_inner_dimension_is_split_only_where_it_is_faulty(side, inner, longest):
    if not simulated_mps.is_loaded():
        pytest.skip("this Mac's GPU may not have the fault")
    plan = torch_tiled.explain("bmm", meta(2, side, inner), meta(2, inner, side), device="mps")
    assert plan.tile_shape[INNER] == longest


def test_explain_runs_nothing_and_agrees_with_the_run():
    a, b = torch.randn(3, 20, 10), torch.randn(3, 10, 20)
    torch_tiled.stats(reset=True)
    with torch_tiled.config(max_elements=100):
        plan = torch_tiled.explain(torch_tiled.bmm, a, b)
        assert not torch_tiled.stats()
        torch_tiled.bmm(a, b)
    counts = torch_tiled.stats()["bmm"]
    assert (counts.calls_tiled, counts.tiles, counts.route) == (1, plan.tile_count, plan.route)
    row = f"bmm 1 1 0 {plan.tile_count} {plan.route}"
    assert str(torch_tiled.stats()).splitlines()[1].split() == row.split()


def test_explain_lists_the_ops():
    with pytest.raises(ValueError, match=r"'patch' is not a tiled op.*bmm"):
        torch_tiled.explain("patch")
