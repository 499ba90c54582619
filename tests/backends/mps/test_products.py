"""The in-place product through the public ops: Apple's kernel on a Mac, a stand-in elsewhere."""

import math
from unittest.mock import Mock

import pytest
import torch

import torch_tiled
from tests.support import simulated_mps
from tests.support.tiling import expect_tiling, tiny
from torch_tiled import _C
from torch_tiled.backends.gpu.kernels import FLOAT_DTYPES

LAYOUTS = {
    "packed": lambda base, rows, columns: base[: 3 * rows * columns].view(3, rows, columns),
    "offset": lambda base, rows, columns: LAYOUTS["packed"](base[5:], rows, columns),
    "transposed": lambda base, rows, columns: LAYOUTS["offset"](base, columns, rows).mT,
    "shared": lambda base, rows, columns: LAYOUTS["offset"](base, rows, columns)[1].expand(
        3, -1, -1
    ),
    "strided": lambda base, rows, columns: LAYOUTS["packed"](base, rows, 2 * columns)[..., ::2],
}


def whole_numbers(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(dtype)


def route_of(op):
    return torch_tiled.stats()[op].route


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("left", LAYOUTS)
def test_every_layout_with_a_short_last_tile_in_every_batch(objective_cxx, left, right, dtype):
    base = whole_numbers(2000, dtype=dtype)

    def operands(base):
        return LAYOUTS[left](base, 37, 5), LAYOUTS[right](base, 5, 11)

    on_device = operands(base.to(objective_cxx))
    with tiny(objective_cxx, 200), expect_tiling("bmm"):
        result = torch_tiled.bmm(*on_device)
    assert route_of("bmm") == "objective-c++"
    assert torch.equal(result.cpu(), torch.bmm(*operands(base.float())).to(dtype))


def test_the_stock_op_and_its_backward_with_a_huge_gradient(objective_cxx):
    theirs = [whole_numbers(3, 41, 4).requires_grad_() for _ in range(2)]
    ours = [each.detach().to(objective_cxx).requires_grad_() for each in theirs]
    grad = whole_numbers(3, 41, 41)
    with tiny(objective_cxx, 2000), expect_tiling("bmm"):
        result = torch.bmm(ours[0], ours[1].mT)
        grads = torch.autograd.grad(result, ours, grad.to(objective_cxx))
    expected = theirs[0] @ theirs[1].mT
    assert route_of("bmm") == "objective-c++"
    references = (expected, *torch.autograd.grad(expected, theirs, grad))
    for found, reference in zip((result, *grads), references, strict=True):
        assert torch.equal(found.cpu(), reference)


def test_offsets_past_2_to_the_32(objective_cxx, far_views):
    q, k = whole_numbers(2, 3, 37, 5, dtype=torch.float16)
    out = far_views(torch.full((3, 37, 37), math.nan, dtype=torch.float16))
    with torch_tiled.config(max_elements=600), expect_tiling("bmm"):
        torch_tiled.bmm(far_views(q), far_views(k).mT, out=out)
    assert route_of("bmm") == "objective-c++"
    assert torch.equal(out.cpu().float(), q.float() @ k.float().mT)


def test_nothing_is_copied_and_each_tile_waits_for_torch(objective_cxx):
    q, k = (whole_numbers(3, 37, 5).to(objective_cxx) for _ in range(2))
    out = torch.empty(3, 37, 37, device=objective_cxx)
    with torch_tiled.config(max_elements=600), expect_tiling("bmm"):
        plan = torch_tiled.explain("bmm", q, k.mT, out=out)
        with simulated_mps.watch() as seen:
            torch_tiled.bmm(q, k.mT, out=out)
    assert (plan.route, plan.scratch_bytes, seen.allocations) == ("objective-c++", 0, 0)
    assert seen.synchronizations >= plan.tile_count > 3


@pytest.mark.parametrize(
    "call",
    [
        lambda a: torch_tiled.bmm(a.int(), a.int().mT),
        lambda a: torch_tiled.baddbmm(a[..., :1], a, a.mT),
        lambda a: torch_tiled.baddbmm(a[..., :1], a, a.mT, beta=0, alpha=2),
        lambda a: torch_tiled.bmm(a, a.mT, out=torch.empty(3, 37, 37)),
    ],
    ids=["integers", "addend", "alpha", "host result"],
)
def test_what_it_cannot_express_is_portable(objective_cxx, call):
    a = whole_numbers(3, 37, 5)
    expected = call(a)
    torch_tiled.stats(reset=True)
    with tiny(objective_cxx, 600):
        assert torch.equal(call(a.to(objective_cxx)).cpu(), expected)
    (stats,) = torch_tiled.stats().values()
    assert (stats.route, stats.calls_tiled) == ("portable", 1)


def test_a_long_inner_dimension_is_split_by_the_portable_route(objective_cxx):
    a = torch.ones(2, 16, 40, device=objective_cxx)
    with tiny(objective_cxx, 10_000, max_inner=16), expect_tiling("bmm"):
        assert torch_tiled.bmm(a, a.mT).cpu().eq(40).all()
    assert route_of("bmm") == "portable"


def test_a_command_buffer_that_runs_out_of_memory_is_retried_smaller(objective_cxx, monkeypatch):
    real, rows = _C.mps.multiply, []

    def multiply(*arguments):
        rows.append(arguments[-1][0].result.shape[-2])
        if len(rows) == 1:
            raise MemoryError("std::bad_alloc")
        real(*arguments)

    monkeypatch.setattr(_C.mps, "multiply", multiply)
    a = whole_numbers(2, 70, 5)
    with tiny(objective_cxx, 2500):
        result = torch_tiled.bmm(a.to(objective_cxx), a.to(objective_cxx).mT)
    assert torch.equal(result.cpu(), a @ a.mT)
    assert route_of("bmm") == "objective-c++" and max(rows[1:]) < rows[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_tile_holds_about_a_gibibyte(objective_cxx, dtype):
    q = torch.empty(32, 20064, 16, dtype=dtype, device="meta")
    plan = torch_tiled.explain("bmm", q, q.mT, device="mps")
    tile = dict(zip(plan.axes, plan.tile_shape, strict=True))
    assert plan.route == "objective-c++"
    assert 2**29 < math.prod(tile.values()) // tile["inner"] * dtype.itemsize <= 2**30


def test_a_call_of_one_tile_is_left_to_torch(objective_cxx, monkeypatch):
    monkeypatch.setattr(_C.mps, "multiply", Mock(side_effect=AssertionError))
    a = torch.ones(2, 3, 4, device=objective_cxx)
    assert torch_tiled.bmm(a, a.mT).cpu().eq(4).all()
