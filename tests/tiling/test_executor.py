from unittest.mock import Mock

import pytest
import torch

import torch_tiled
from tests.support import simulated_mps
from tests.support.tiling import expect_tiling, tiny
from torch_tiled import quant
from torch_tiled.tiling import (
    Accumulator,
    Axis,
    Input,
    Job,
    Output,
    Packing,
    Temporary,
    limits_for,
    pacing,
    progress,
    run,
    stream,
)
from torch_tiled.tiling.planner import tile_work

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _empty_queues(monkeypatch):
    monkeypatch.setattr(pacing, "_queued", {})


def doubling(values, result, before_write=lambda tile: None):
    axis = Axis("items", len(values), most=16)
    source, target = Input(values, [axis]), Output(result, [axis])

    def kernel(tile):
        before_write(tile.span(axis))
        torch.mul(tile.read(source), 2, out=tile.write(target))

    return Job(route="test", device=CPU, axes=[axis], operands=[source, target], kernel=kernel)


def test_goes_on_with_smaller_tiles_after_running_out_of_memory():
    values, result, seen = torch.arange(64.0), torch.empty(64), []

    def refuse_large(span):
        seen.append((span.start, span.stop))
        if span.start >= 16 and span.stop - span.start > 4:
            raise torch.OutOfMemoryError

    run("double", doubling(values, result, refuse_large))
    assert torch.equal(result, 2 * values)
    assert seen == [(0, 16), (16, 32), (16, 24)] + [(n, n + 4) for n in range(16, 64, 4)]


@pytest.mark.parametrize(("error", "tries"), [(MemoryError("full"), 5), (ValueError("bad"), 1)])
def test_gives_up_with_the_original_error(error, tries):
    seen = []

    def refuse(span):
        seen.append(span)
        raise error

    with pytest.raises(type(error)) as raised:
        run("double", doubling(torch.ones(64), torch.empty(64), refuse))
    assert raised.value is error
    assert len(seen) == tries


def test_gives_up_though_an_untimed_axis_could_grow_again():
    values, bins = Axis("values", 8), Axis("bins", 8, efficient=8)
    kernel = Mock(side_effect=[*[MemoryError] * 20, AssertionError("it never gives up")])
    job = Job(
        route="test",
        device=CPU,
        axes=[values, bins],
        untimed=[bins],
        operands=[],
        temporaries=[Temporary([bins], torch.int64)],
        kernel=kernel,
    )
    with pytest.raises(MemoryError):
        run("count", job)


def test_accumulators_start_again_after_a_failure():
    axis, total = Axis("items", 64, most=16), torch.full((1,), torch.nan)
    values, sums = Input(torch.ones(64), [axis]), Accumulator(total, [axis])
    failures = [MemoryError()]

    def kernel(tile):
        tile.update(sums).add_(tile.read(values).sum())
        if tile.start(axis) == 32 and failures:
            raise failures.pop()

    run("count", Job(route="test", device=CPU, axes=[axis], operands=[values, sums], kernel=kernel))
    assert not failures
    assert total.item() == 64


def test_stream_is_lazy():
    seen = []
    tiles = stream("double", doubling(torch.ones(64), torch.empty(64), seen.append))
    next(tiles)
    assert seen == [slice(0, 16)]


def test_one_tile_is_neither_staged_nor_awaited(mps):
    a, b = torch.randn(2, 8, 4).to(mps), torch.randn(2, 8, 4).to(mps).mT
    with simulated_mps.watch() as seen:
        torch_tiled.bmm(a, b)
    assert (seen.ops, seen.allocations, seen.synchronizations) == (["bmm"], 1, 0)


def test_many_small_tiles_share_buffers_and_never_wait(mps):
    a, b = torch.randn(20, 8, 8).to(mps), torch.randn(20, 8, 8).to(mps)
    with tiny(mps, 64), simulated_mps.watch() as seen:
        torch_tiled.bmm(a, b)
    assert seen.ops.count("bmm") == 20
    assert seen.allocations == 4  # The result, and a buffer for each of the three operands.
    assert seen.synchronizations == 0


def waits(device, *, calls, tiles, work=1, scratch=1):
    """Of so many calls, each of so many tiles with this work and scratch."""
    axis = Axis("tiles", tiles, most=1)
    room = [Temporary([scratch], torch.uint8)]
    job = Job(
        route="test",
        device=device,
        axes=[axis],
        operands=[],
        temporaries=room,
        kernel=id,
        cost=work,
    )
    with torch_tiled.config(memory_budget=2**20), simulated_mps.watch() as seen:
        for _ in range(calls):
            run("idle", job)
    return seen.synchronizations


@pytest.mark.parametrize(("calls", "tiles"), [(1, 32), (32, 1), (16, 2)])
def test_waits_follow_the_work_and_the_scratch_that_are_queued_across_calls(mps, calls, tiles):
    assert waits(mps, calls=calls, tiles=tiles, work=tile_work(mps) // 8) == 4
    assert waits(mps, calls=calls, tiles=tiles, scratch=2**18) == 8
    assert waits(mps, calls=calls, tiles=tiles) == 0


def test_cuda_waits_for_work_alone(monkeypatch):
    cuda, synchronize = torch.device("cuda", 0), Mock()
    monkeypatch.setattr(pacing.devices, "synchronize", synchronize)
    limits = limits_for(cuda)
    for _ in range(8):
        pacing.add_to_queue(cuda, limits, tile_work(cuda) // 4, limits.budget)
    assert synchronize.call_count == 2


def test_a_step_of_an_nf4_layer_does_not_wait(mps):
    layer = quant.NF4Linear(2048, 2048, device=mps)
    x = torch.randn(16, 2048, device=mps, requires_grad=True)
    pacing.wait(mps)
    with simulated_mps.watch() as seen, expect_tiling("nf4_linear", "nf4_linear_backward"):
        layer(x).backward(x.detach())
    assert seen.synchronizations == seen.host_reads == 0


def test_cpu_tiles_are_written_in_place():
    with torch_tiled.config(max_inner=4, backend="portable"):
        plan = torch_tiled.explain("bmm", torch.randn(3, 8, 8), torch.randn(3, 8, 8))
    assert (plan.tile_count, plan.scratch_bytes) == (2, 0)


def test_a_device_smaller_than_the_budget_still_finishes(mps):
    a, b = torch.randn(4, 64, 64), torch.randn(4, 64, 64)
    on_device = a.to(mps), b.to(mps)
    room = torch.mps.current_allocated_memory() + a.nbytes + 12_000
    with simulated_mps.limits(max_total_bytes=room), tiny(mps, 4096), expect_tiling("bmm"):
        result = torch_tiled.bmm(*on_device)
    torch.testing.assert_close(result.cpu(), a @ b, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("setting", "terminal", "patience", "shown"),
    [
        (True, False, 60, True),
        (False, True, 0, False),
        ("auto", True, 0, True),
        ("auto", True, 60, False),
        ("auto", False, 0, False),
    ],
)
def test_progress(setting, terminal, patience, shown, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", patience)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    with torch_tiled.config(progress=setting):
        run("double", doubling(torch.ones(64), torch.empty(64)))
    assert ("double" in capsys.readouterr().err) == shown


def test_patched_calls_show_no_automatic_progress(mps, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    a = torch.randn(4, 8, 8).to(mps)
    with tiny(mps, 64), expect_tiling("bmm"):
        torch.bmm(a, a)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "packing", [Packing(5), Packing(5, 2), Packing(3, 8, first=7), Packing(4, 2, first=1)]
)
def test_a_packed_operand_gives_each_tile_the_entries_that_it_needs(packing):
    axis = Axis("points", 9, most=2)
    items = torch.arange(packing.first, packing.first + 9 * packing.items).view(9, -1)
    entries = Input((items // packing.per_entry).unique(), [axis], packing=packing)

    def kernel(tile):
        needed = (items[tile.span(axis)] // packing.per_entry).unique()
        assert len(needed) <= tile.length(axis) * packing.most_entries
        assert torch.equal(tile.read(entries), needed)

    job = Job(route="test", device=CPU, axes=[axis], operands=[entries], kernel=kernel)
    assert run("packed", job) == 5
