import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_tiled
from tests.ops.test_products import views
from tests.support import opinfo, simulated_mps
from tests.support.memory import peak_cpu_bytes
from tests.support.points import HARD_POINTS, assert_accurate, exact_distances
from tests.support.tiling import expect_tiling, tiny

NORMS = [0, 0.5, 1, 1.5, 2, 3, math.inf]
DIRECT = "donot_use_mm_for_euclid_dist"


def with_gradients(cdist, x1, x2, p, grad):
    points = x1.detach().requires_grad_(), x2.detach().requires_grad_()
    result = cdist(*points, p)
    return result.detach(), *torch.autograd.grad(result, points, grad.to(result))


def assert_like_float64(x1, x2, p, grad, found, tolerance=1e-5):
    expected = with_gradients(exact_distances, x1.cpu().double(), x2.cpu().double(), p, grad.cpu())
    for ours, exact in zip(found, expected, strict=True):
        scale = exact.abs().max().item() if exact.numel() else 0
        assert_close(ours.cpu().double(), exact, rtol=tolerance, atol=tolerance * scale)


def test_opinfo_samples_and_their_gradients(place):
    with expect_tiling("cdist", "cdist_backward"):
        for sample in opinfo.samples("cdist"):
            x1, x2, p, mode = sample.args
            grad = torch.randn_like(torch.cdist(x1, x2))

            def cdist(*arguments, mode=mode):
                return torch_tiled.cdist(*arguments, mode)

            on_device = [each.to(place) for each in (x1, x2, grad)]
            with tiny(place, max(grad.numel() * x1.shape[-1] // 3, 12)):
                found = with_gradients(cdist, *on_device[:2], p, on_device[2])
            assert_like_float64(x1, x2, p, grad, found)


@settings(max_examples=60)
@given(
    st.data(),
    st.sampled_from(NORMS),
    st.sampled_from([torch.float32, torch.float32, torch.float16, torch.bfloat16]),
    st.integers(40, 200),
)
def test_any_shapes_strides_and_dtypes(place, data, p, dtype, max_elements):
    batch = data.draw(st.lists(st.sampled_from([1, 2, 2, 3, 0]), max_size=2))
    rows, columns, dims = (data.draw(st.sampled_from([9, 1, 2, 5, 8, 0])) for _ in range(3))

    def points(count):
        own = [data.draw(st.sampled_from([n, 1])) for n in batch[data.draw(st.integers(0, 1)) :]]
        return data.draw(views([*own, count, dims], dtype))

    x1, x2 = points(rows), points(columns)
    grad = data.draw(views(exact_distances(x1("cpu"), x2("cpu"), 1).shape, dtype))
    on_device = x1(place), x2(place), p, grad(place)
    is_oversize = grad("cpu").numel() > max_elements and dims > 0
    with tiny(place, max_elements), expect_tiling(*["cdist"] * is_oversize):
        found = with_gradients(torch_tiled.cdist, *on_device)
    assert all(each.dtype == dtype for each in found)
    tolerance = max(torch.finfo(dtype).eps, 1e-5)
    assert_like_float64(x1("cpu"), x2("cpu"), p, grad("cpu"), found, tolerance)


@pytest.mark.parametrize("kind", HARD_POINTS)
def test_accuracy(kind, place):
    for dims, norms in [(3, NORMS), (100, NORMS), (768, [0.5, 2]), (5000, [2])]:
        points = HARD_POINTS[kind](60, dims)
        x1, x2 = points[:50], points[2:]
        for p in norms:
            found = torch_tiled.cdist(x1.to(place), x2.to(place), p)
            assert_accurate(found, x1, x2, p, f"p={p}, {dims} dims")


@pytest.mark.parametrize("kind", HARD_POINTS)
def test_accuracy_of_gradients(kind, place):
    points, grad = HARD_POINTS[kind](60, 40), torch.randn(50, 58)
    x1, x2 = points[:50], points[2:]
    for p in (1, 1.5, 2):
        found = with_gradients(torch_tiled.cdist, x1.to(place), x2.to(place), p, grad)
        assert_like_float64(x1, x2, p, grad, found)


@pytest.mark.parametrize("p", NORMS)
def test_points_longer_than_any_tile(p, place):
    x1, x2, grad = torch.randn(2, 300), torch.randn(3, 300), torch.randn(2, 3)
    on_device = x1.to(place), x2.to(place), p, grad.to(place)
    with tiny(place, 100), expect_tiling("cdist", *["cdist_backward"] * (p > 0)):
        found = with_gradients(torch_tiled.cdist, *on_device)
    assert_like_float64(x1, x2, p, grad, found)


@pytest.mark.parametrize("p", [0.05, 40, 1e4, 1e300])
def test_extreme_norms(p, place):
    x1, x2 = torch.randn(20, 4), torch.randn(70, 4)
    sizes = (x1.double()[:, None] - x2.double()).abs()
    largest = sizes.amax(-1)
    expected = largest * (sizes / largest[..., None]).pow(p).sum(-1).pow(1 / p)
    found = torch_tiled.cdist(x1.to(place), x2.to(place), p)
    assert_close(found.cpu().double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("p", NORMS)
def test_nan_and_infinity_stay_in_their_own_pairs(p, place):
    x1, x2 = torch.randn(50, 140), torch.randn(60, 140)
    x1[3, 5], x1[4, 139], x2[0, 139], x2[8, 0] = math.nan, math.inf, math.inf, -math.inf
    differences = x1[:, None] - x2
    expected = torch.linalg.vector_norm(differences, p, dim=-1)
    expected[differences.isnan().any(-1)] = math.nan
    found = torch_tiled.cdist(x1.to(place), x2.to(place), p)
    assert_close(found.cpu(), expected, rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("start", "dtype", "rows"),
    [(100000, torch.float32, 26), (200, torch.float16, 25), (200, torch.float16, 26)],
)
def test_points_on_a_line(start, dtype, rows, place):
    points = torch.arange(start, start + rows).to(dtype)[:, None].to(place)
    assert torch_tiled.cdist(points, points)[0, :4].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("p", [0.05, 0.5, 0.9, 1.1, 1.5])
def test_a_coordinate_whose_ratio_to_the_distance_underflows(p, place):
    x1, x2 = torch.tensor([[1e-37, 1e9], [-1e-30, 1e20]]), torch.zeros(1, 2)
    grad = torch.ones(2, 1)
    expected = with_gradients(exact_distances, x1.double(), x2.double(), p, grad)
    found = with_gradients(torch_tiled.cdist, x1.to(place), x2.to(place), p, grad.to(place))
    for ours, exact in zip(found[:2], expected[:2], strict=True):
        assert_close(ours.cpu(), exact.float(), rtol=1e-5, atol=0)
    if p == 0.5:
        assert found[1][0, 0].item() == pytest.approx(1e23)


def test_a_root_that_overflows_before_it_is_scaled(place):
    x1, x2 = torch.full((1, 100), 1e-20), torch.zeros(1, 100)
    found = torch_tiled.cdist(x1.to(place), x2.to(place), 0.05)
    assert found.item() == pytest.approx(1e20, rel=1e-4)


def test_self_distance_is_zero(place):
    points = (torch.randn(64, 128) + 100).to(place)
    assert not torch_tiled.cdist(points, points).cpu().diagonal().any()


def test_gradient_between_close_points_far_from_the_origin(place):
    points = torch.arange(100000.0, 100026)[:, None].to(place)
    grad = torch.zeros(26, 26)
    grad[0, 1] = 1
    assert with_gradients(torch_tiled.cdist, points, points, 2, grad)[1][0].item() == -1


@pytest.mark.parametrize("p", NORMS)
def test_gradient_at_distance_zero(p, place):
    points = torch.ones(30, 8).to(place)
    # A square root or a logarithm of the distances sends an infinite gradient back.
    grad = torch.full((30, 30), 1.0 if p == 1 else math.inf)
    for found in with_gradients(torch_tiled.cdist, points, points, p, grad):
        assert not found.cpu().any()


def test_second_derivative(place):
    point, origin = torch.tensor([3.0, 4.0]).to(place), torch.zeros(1, 2).to(place)

    def distance(x):
        return torch_tiled.cdist(x[None], origin).sum()

    along_x, expected = torch.tensor([1.0, 0.0]).to(place), torch.tensor([0.128, -0.096])
    assert_close(torch.autograd.functional.hessian(distance, point)[0].cpu(), expected)
    assert_close(torch.autograd.functional.hvp(distance, point, along_x)[1].cpu(), expected)
    assert_close(torch.func.hessian(distance)(point)[0].cpu(), expected)
    assert_close(torch.func.jacrev(torch.func.jacrev(distance))(point)[0].cpu(), expected)


def test_third_derivative_is_refused():
    x = torch.randn(2, 3, requires_grad=True)
    value = torch_tiled.cdist(x, torch.randn(4, 3))
    for _ in range(2):
        (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="beyond the second"):
        torch.autograd.grad(value.sum(), x)


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("p", NORMS)
def test_derivatives(p, backend):
    shapes = (2, 1, 8, 6), (2, 9, 6)
    points = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def cdist(x1, x2):
        return torch_tiled.cdist(x1, x2, p)

    with torch_tiled.config(max_elements=200, backend=backend), expect_tiling("cdist"):
        assert torch.autograd.gradcheck(cdist, points, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(cdist, points, check_fwd_over_rev=True, fast_mode=True)


def test_opcheck():
    x1, x2 = (torch.randn(shape, requires_grad=True) for shape in [(2, 4, 3), (5, 3)])
    grad, ops = torch.randn(2, 4, 5, requires_grad=True), torch.ops.torch_tiled
    with torch_tiled.config(max_elements=12), expect_tiling("cdist", "cdist_backward"):
        torch.library.opcheck(ops.distances.default, ("cdist", x1, x2, 2.0, DIRECT))
        torch.library.opcheck(ops.distance_gradient.default, ("cdist", x1, x2, 3.0, grad, None))


def test_vmap_and_per_sample_gradients():
    x1, x2 = torch.randn(5, 4, 3), torch.randn(2, 6, 3)

    def gradients(cdist):
        loss = torch.func.grad(lambda shared, sample: cdist(sample, shared).square().sum())
        return torch.vmap(loss, in_dims=(None, 1))(x2, x1)

    with torch_tiled.config(max_elements=50), expect_tiling("cdist", "cdist_backward"):
        assert_close(gradients(torch_tiled.cdist), gradients(torch.cdist))


def test_compile_autocast_and_inference_mode():
    x1, x2, grad = torch.randn(9, 3), torch.randn(7, 3), torch.randn(9, 7)
    compiled = torch.compile(torch_tiled.cdist, fullgraph=True, backend="aot_eager")
    assert_like_float64(x1, x2, 1.5, grad, with_gradients(compiled, x1, x2, 1.5, grad))
    with torch.autocast("cpu"), torch.inference_mode():
        assert_close(torch_tiled.cdist(x1.bfloat16(), x2), torch.cdist(x1.bfloat16(), x2))


def test_reduced_matmul_precision_costs_no_accuracy():
    x1, x2 = torch.randn(60, 64), torch.randn(70, 64)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch_tiled.config(backend="portable"):
            assert_accurate(torch_tiled.cdist(x1, x2), x1, x2, 2)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("p", [1, 2, 3])
def test_scratch_stays_within_the_budget(p, dtype, backend):
    budget, points = 2**20, HARD_POINTS["clustered"](600, 32).to(dtype)
    x1, x2 = points[:200].requires_grad_(), points[200:].requires_grad_()
    grad = torch.randn(200, 400).to(dtype)
    with torch_tiled.config(memory_budget=budget, backend=backend):
        with peak_cpu_bytes() as forward:
            result = torch_tiled.cdist(x1, x2, p)
        with peak_cpu_bytes() as backward:
            torch.autograd.grad(result, (x1, x2), grad)
    assert forward.bytes <= result.nbytes + budget
    assert backward.bytes <= points.nbytes + budget


def test_out_on_the_host_holds_more_than_the_device_can(mps, tmp_path):
    x1, x2 = torch.randn(128, 8), torch.randn(128, 8)
    out = torch.from_file(str(tmp_path / "result"), shared=True, size=128 * 128).view(128, 128)
    with simulated_mps.limits(max_buffer_bytes=out.nbytes // 4), tiny(mps, 2000):
        with pytest.raises(torch_tiled.ResultTooLargeError, match=r"(?s)^cdist: .*iter_cdist"):
            torch_tiled.cdist(x1.to(mps), x2.to(mps))
        with expect_tiling("cdist"):
            assert torch_tiled.cdist(x1.to(mps), x2.to(mps), out=out) is out
    assert_accurate(out, x1, x2, 2)


def test_out_may_be_strided_or_empty(place):
    x1, x2 = torch.randn(20, 8), torch.randn(70, 8)
    for out in (torch.empty(70, 40, device=place).T[::2], torch.empty(0, device=place)):
        assert torch_tiled.cdist(x1.to(place), x2.to(place), out=out) is out
        assert_accurate(out, x1, x2, 2)


@pytest.mark.parametrize(("max_elements", "whole_rows"), [(50, True), (9, True), (8, False)])
def test_iter_cdist_yields_each_element_once(max_elements, whole_rows, device):
    x1, x2 = torch.randn(2, 1, 4, 3), torch.randn(2, 9, 3)
    with tiny(device, max_elements), expect_tiling("iter_cdist"):
        tiles = list(torch_tiled.iter_cdist(x1.to(device), x2.to(device), 1))
    visits = torch.zeros(2, 2, 4, 9)
    for index, tile in tiles:
        visits[index] += 1
        assert_close(tile.cpu(), torch.cdist(x1, x2, 1)[index])
        assert (tile.shape[-1] == 9) == whole_rows
    assert (visits == 1).all()


def test_explain_plans_the_real_size_on_mps():
    x1, x2 = (torch.empty(count, 100, device="meta") for count in (21475, 200000))
    plan = torch_tiled.explain("cdist", x1, x2, device="mps")
    assert plan.shape == (1, 21475, 200000, 100)
    assert plan.tile_count > 1 and math.prod(plan.tile_shape[:3]) < 2**31


ones = torch.ones
BAD_CALLS = [
    ((ones(3, 4), ones(3, 5)), RuntimeError, r"same number of columns.*\[3, 4\] and \[3, 5\]"),
    ((ones(4), ones(3, 4)), RuntimeError, "x1 must be at least 2-D"),
    ((ones(2, 3, 4), ones(3, 3, 4)), RuntimeError, "do not broadcast"),
    ((ones(3, 4), [[1.0]]), TypeError, "x2 must be a Tensor"),
    ((ones(3, 4), ones(3, 4).double()), RuntimeError, "float32.*float64"),
    ((ones(3, 4).long(), ones(3, 4).long()), RuntimeError, r"int64.*\.float\(\)"),
    ((ones(3, 4), ones(3, 4, device="meta")), RuntimeError, "same device"),
    ((ones(3, 4), ones(3, 4), -1), RuntimeError, "non-negative p values, but got -1"),
    ((ones(3, 4), ones(3, 4), math.nan), RuntimeError, "non-negative p values, but got nan"),
    ((ones(3, 4), ones(3, 4), "fro"), TypeError, "p must be a real number"),
    ((ones(3, 4), ones(3, 4), 2, "fast"), ValueError, "'fast' is not a valid value"),
    ((ones(3, 4).double(), ones(3, 4).double()), RuntimeError, "out must have"),
    ((ones(3, 4, requires_grad=True), ones(3, 4)), RuntimeError, "differentiation"),
]


@pytest.mark.parametrize(("arguments", "kind", "message"), BAD_CALLS)
def test_bad_arguments_leave_out_alone(arguments, kind, message):
    out = torch.full((7,), 7.0)
    with pytest.raises(kind, match=f"^cdist: .*{message}"):
        torch_tiled.cdist(*arguments, out=out)
    assert out.tolist() == [7] * 7


def test_iter_cdist_checks_before_the_first_tile():
    with pytest.raises(RuntimeError, match=r"^iter_cdist: .*non-negative"):
        torch_tiled.iter_cdist(ones(3, 4), ones(3, 4), -2)


def test_out_must_not_overlap():
    points = torch.randn(4, 4)
    with pytest.raises(RuntimeError, match="overlaps an input"):
        torch_tiled.cdist(points, ones(4, 4), out=points)


def test_a_budget_too_small_for_any_tile(mps):
    points, out = ones(8, 8).to(mps), ones(8, 8)
    with torch_tiled.config(memory_budget=4), pytest.raises(ValueError, match="memory_budget is 4"):
        torch_tiled.cdist(points, points, out=out)
    assert out.all()


REAL_ROWS, REAL_COLUMNS, REAL_DIMS = 21475, 200000, 100


def real_points():
    return torch.randn(REAL_ROWS, REAL_DIMS) + 10, torch.randn(REAL_COLUMNS, REAL_DIMS) + 10


def rows_to_check():
    """The first and last, and those on both sides of elements 2**31 and 2**32."""
    edges = [element // REAL_COLUMNS for element in (2**31, 2**32)]
    rows = {0, REAL_ROWS - 1, *(edge + step for edge in edges for step in (-1, 0, 1))}
    return sorted(row for row in rows if row < REAL_ROWS)


@pytest.mark.slow
def test_real_size_streamed():
    (x1, x2), checked, elements = real_points(), [], 0
    for (rows, _), tile in torch_tiled.iter_cdist(x1, x2):
        elements += tile.numel()
        for row in (row for row in rows_to_check() if rows.start <= row < rows.stop):
            assert_accurate(tile[row - rows.start][None], x1[row][None], x2, 2)
            checked.append(row)
    assert checked == rows_to_check() and elements == REAL_ROWS * REAL_COLUMNS > 2**32


@pytest.mark.slow
def test_real_size_in_one_mapped_file(device, tmp_path):
    """It needs 16 GiB of disk, and little memory."""
    (x1, x2), path, rows = real_points(), tmp_path / "distances", rows_to_check()
    try:
        out = torch.from_file(str(path), shared=True, size=REAL_ROWS * REAL_COLUMNS)
        out = out.view(REAL_ROWS, REAL_COLUMNS)
        with expect_tiling("cdist"):
            torch_tiled.cdist(x1.to(device), x2.to(device), out=out)
        assert_accurate(out[rows], x1[rows], x2, 2)
    finally:
        path.unlink(missing_ok=True)
