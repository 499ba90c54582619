"""Each form of the CPU kernels, at each SIMD level."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import torch_tiled
from tests.ops.test_distances import NORMS, assert_like_float64, with_gradients
from tests.support.blas import stand_in_blas
from tests.support.points import HARD_POINTS, assert_accurate, exact_distances
from tests.support.replays import forget_tapes
from tests.support.threads import threads
from torch_tiled.backends.cpu import distances as cpu
from torch_tiled.backends.shared.distances import NO_PRODUCTS, Pairs
from torch_tiled.common import native

# Rows, columns and dims that end inside a vector, a patch, a block and a pass.
AWKWARD_SIZES = [(1, 1, 1), (7, 67, 19), (500, 9, 3), (5, 1030, 2), (13, 70, 300)]


@pytest.fixture(params=cpu.Form, ids=lambda form: form.name.lower())
def form(request, monkeypatch):
    monkeypatch.setattr(cpu, "fastest_form", lambda pairs: request.param)
    yield request.param
    assert torch_tiled.stats()["cdist"].route == "cpu"


def norms_of(form):
    return [2] if form == cpu.Form.PRODUCTS else NORMS


def test_awkward_sizes_and_strides(form, simd_level):
    for rows, columns, dims in AWKWARD_SIZES:
        x1, x2 = torch.randn(2, rows, dims), torch.randn(dims, columns).T
        for p in norms_of(form):
            assert_accurate(torch_tiled.cdist(x1, x2, p), x1, x2, p, f"p={p}, {dims} dims")
        out = torch.empty(2, columns, rows).mT
        assert_accurate(torch_tiled.cdist(x1, x2, out=out), x1, x2, 2)


def test_accuracy(form, simd_level):
    for kind, draw in HARD_POINTS.items():
        points = draw(40, 200)
        for p in norms_of(form):
            found = torch_tiled.cdist(points[:9], points, p)
            assert_accurate(found, points[:9], points, p, f"{kind}, p={p}")


def test_error_does_not_grow_with_the_dimensions(form):
    points = HARD_POINTS["constant rows"](6, 300000)
    for p in {0.5, 1, 2} & {*norms_of(form)}:
        assert_accurate(torch_tiled.cdist(points[:2], points, p), points[:2], points, p)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(dtype, form, simd_level):
    x1, x2 = (torch.randn(count, 150).to(dtype) for count in (13, 70))
    tolerance = 1e-14 if dtype == torch.float64 else 0.51 * torch.finfo(dtype).eps
    for p in (0, 1, 2, math.inf):
        found = torch_tiled.cdist(x1, x2, p).double()
        assert_close(found, exact_distances(x1, x2, p), rtol=tolerance, atol=0)


def test_float64_at_any_magnitude(form):
    x1, x2 = torch.randn(7, 5).double(), torch.randn(20, 5).double()
    for scale in (2.0**-1000, 2.0**1000):
        found = torch_tiled.cdist(x1 * scale, x2 * scale) / scale
        assert_close(found, exact_distances(x1, x2, 2), rtol=1e-14, atol=0)


@pytest.mark.parametrize("p", NORMS[1:])
def test_gradients(p, simd_level):
    for rows, columns, dims in [
        (1, 1, 1),
        (53, 67, 19),
        (3, 5, 1100),
        (70, 131, 2),
        (65, 64, 7),
        (20, 21, 3),
    ]:
        x1, x2 = torch.randn(2, 1, rows, dims), torch.randn(2, dims, columns).mT
        grad = torch.randn(2, 2, rows, columns)
        # Whole numbers keep the largest difference the same one in float64, and bring ties.
        x1, x2 = (x1 * 9).round(), (x2 * 9).round()
        assert_like_float64(x1, x2, p, grad, with_gradients(torch_tiled.cdist, x1, x2, p, grad))
    assert torch_tiled.stats()["cdist_backward"].route == "cpu"


def assert_gradients_by_products(x1, x2, grad):
    forget_tapes()  # A replayed call would go around the mock.
    with mock.patch.object(native, "run", wraps=native.run) as run:
        found = with_gradients(torch_tiled.cdist, x1, x2, 2, grad)
    calls = [call.args for call in run.call_args_list if call.args[0] == "add_distances_gradient"]
    assert len(calls) == 2 and all(arguments[-1] is not None for arguments in calls)
    assert_like_float64(x1, x2, 2, grad, found)


def test_gradients_by_products_at_awkward_sizes_and_strides(simd_level):
    for rows, columns, dims in [(49, 200, 32), (197, 53, 47), (50, 391, 135), (48, 50, 520)]:
        x1, x2 = torch.randn(2, rows, dims), torch.randn(dims, columns).T
        grads = torch.randn(2, rows, columns), torch.randn(2, columns, rows).mT
        for grad in (*grads, torch.ones(()).expand(2, rows, columns)):
            assert_gradients_by_products(x1, x2, grad)


@pytest.mark.parametrize("blas", [contextlib.nullcontext, stand_in_blas])
@pytest.mark.parametrize("dims", [40, 300])
def test_gradients_by_products_are_accurate_on_hard_points(blas, dims):
    for draw in HARD_POINTS.values():
        points = draw(230, dims)
        with blas():
            assert_gradients_by_products(points[:60], points, torch.randn(60, 230))


def test_gradients_by_products_keep_nan_and_infinite_weights_in_their_pairs():
    x2, grad = torch.randn(300, 40), torch.ones(60, 300)
    x1 = x2[:60].clone()
    grad.fill_diagonal_(torch.inf)  # At distance 0.
    assert all(each.isfinite().all() for each in with_gradients(torch_tiled.cdist, x1, x2, 2, grad))
    x1[7, 3] = torch.nan
    is_nan = with_gradients(torch_tiled.cdist, x1, x2, 2, grad)[1].isnan()
    assert is_nan[7].all() and is_nan.sum() == 40


def test_threads_repeat_their_bits():
    x1, x2, grad = torch.randn(1100, 40), torch.randn(600, 40), torch.randn(1100, 600)
    with threads(3):
        first, second = (with_gradients(torch_tiled.cdist, x1, x2, 2, grad) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_like_float64(x1, x2, 2, grad, first)


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ((1, 9000, 100), (2,), cpu.Form.PAIRS),
        ((900, 900, 3), (2,), cpu.Form.DIFFERENCES),
        ((900, 900, 100), (1,), cpu.Form.DIFFERENCES),
        ((900, 900, 100), (2, NO_PRODUCTS), cpu.Form.DIFFERENCES),
        ((900, 900, 100), (2,), cpu.Form.PRODUCTS),
    ],
)
def test_choice_of_form(sizes, options, expected):
    x1, x2 = (torch.empty(1, count, sizes[2], device="meta") for count in sizes[:2])
    assert cpu.fastest_form(Pairs(x1, x2, *options)) == expected


@pytest.mark.parametrize("kind", HARD_POINTS)
def test_the_platform_blas_supplies_the_products(kind):
    for count, dims in [(530, 33), (60, 300)]:
        points = HARD_POINTS[kind](count, dims)
        with threads(2), stand_in_blas() as calls:
            found = torch_tiled.cdist(points[:101], points)
            assert calls() > 0 or points.square().sum(1).isinf().any()  # Those take differences.
        assert_accurate(found, points[:101], points, 2)


def test_the_kernel_checks_its_arguments():
    x, out, scratch = torch.ones(3, 4), torch.empty(3, 3), torch.empty(1, 64, dtype=torch.uint8)
    for arguments, message in [
        ((x, x[:2], out, 2.0, cpu.Form.PAIRS), "wrong shape"),
        ((x, x, out.double(), 2.0, cpu.Form.PAIRS), "dtypes differ"),
        ((x, x, out, 2.0, cpu.Form.PRODUCTS), "too little scratch"),
    ]:
        with pytest.raises(ValueError, match=message):
            native.run("distances", *arguments, scratch)
