import warnings
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_tiled
from tests.support import opinfo, simulated_mps
from tests.support.tiling import expect_tiling, tiny
from torch_tiled.backends.cpu import products as cpu
from torch_tiled.backends.dtypes import factor_dtype

STOCK = {name: getattr(torch, name) for name in ("bmm", "mm", "matmul", "baddbmm", "addmm")}
STOCK["linear"] = F.linear


def whole_numbers(*shape, dtype=torch.float32):
    """Products of these are exact in every dtype, so that results can be compared for equality."""
    values = torch.randint(-2, 3, shape).to(dtype)
    return values + 1j * torch.randint(-2, 3, shape) if dtype.is_complex else values


@pytest.mark.parametrize("name", STOCK)
def test_opinfo_samples_and_their_gradients(name, device):
    key = "nn.functional.linear" if name == "linear" else name
    pairs = zip(*(opinfo.samples(key, d, requires_grad=True) for d in ("cpu", device)), strict=True)
    with expect_tiling(name, f"{name}_backward"):
        for theirs, ours in pairs:
            expected = STOCK[name](*theirs.args, **theirs.kwargs)
            grad = torch.randn_like(expected)
            largest = max(tensor.numel() for tensor in (expected, *ours.args))
            with tiny(device, max(largest // 3, 4)):
                result = getattr(torch_tiled, name)(*ours.args, **ours.kwargs)
                grads = torch.autograd.grad(result, ours.args, grad.to(device))
            references = (expected, *torch.autograd.grad(expected, theirs.args, grad))
            for found, reference in zip((result, *grads), references, strict=True):
                assert_close(found.cpu(), reference, atol=1e-4, rtol=1e-5)


@st.composite
def views(draw, shape, dtype):
    """A function that gives, on any device, an offset, strided, permuted or expanded tensor."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, 0])) for _ in shape]
    skip = draw(st.integers(0, 1))
    base = whole_numbers(*[skip + max(shape[d] * steps[d], 1) for d in order], dtype=dtype)
    index = tuple(
        slice(skip, skip + n * step, step) if step else slice(skip, skip + 1)
        for n, step in zip(shape, steps, strict=True)
    )
    inverse = [order.index(dim) for dim in range(len(shape))]
    return lambda device: base.to(device).permute(inverse)[index].expand(shape)


@pytest.fixture(params=[False, True])
def sums_in_half(request):
    torch.backends.cuda.matmul.allow_fp16_accumulation = request.param
    yield request.param
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_factors_stay_half_where_cuda_takes_them(device, dtype, sums_in_half, capability):
    added, a, b = (whole_numbers(2, 40, 40, dtype=dtype) for _ in range(3))
    found = torch_tiled.baddbmm(*(each.to(device) for each in (added, a, b)), beta=0.5)
    assert torch.equal(found.cpu(), (added.double() / 2 + a.double() @ b.double()).to(dtype))
    is_refused = sums_in_half if dtype == torch.float16 else capability < (8, 0)
    facts = {"is_available": lambda: True, "get_device_capability": lambda device: capability}
    with patch.multiple(torch.cuda, **facts):
        assert factor_dtype(torch.device("cuda"), dtype) == (torch.float32 if is_refused else dtype)


DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.complex64]


@settings(max_examples=120)
@given(
    st.data(), st.sampled_from(DTYPES), st.integers(4, 60), st.sampled_from(["auto", "portable"])
)
def test_any_shapes_strides_and_dtypes(device, data, dtype, max_elements, backend):
    assume(dtype != torch.int32 or device.type != "cuda")  # It multiplies no integers.
    batch = data.draw(st.lists(st.sampled_from([1, 2, 2, 3, 3, 0]), max_size=3))
    rows, inner, columns = (data.draw(st.sampled_from([1, 2, 3, 5, 7, 0])) for _ in range(3))

    def operand(*matrix):
        own = [data.draw(st.sampled_from([n, 1])) for n in batch[data.draw(st.integers(0, 1)) :]]
        return data.draw(views([*own, *matrix], dtype))

    a, b = operand(rows, inner), operand(inner, columns)
    wanted = dtype != torch.int32
    theirs = [each("cpu").requires_grad_(wanted) for each in (a, b)]
    ours = [each(device).requires_grad_(wanted) for each in (a, b)]
    expected = torch.matmul(*theirs)
    grad = whole_numbers(*expected.shape, dtype=dtype)
    with tiny(device, max_elements), torch_tiled.config(backend=backend):
        with expect_tiling(*["matmul"] * (expected.numel() > max_elements and inner > 0)):
            result = torch_tiled.matmul(*ours)
        grads = torch.autograd.grad(result, ours, grad.to(device)) if wanted else ()
    references = torch.autograd.grad(expected, theirs, grad) if wanted else ()
    for found, reference in zip((result, *grads), (expected, *references), strict=True):
        assert torch.equal(found.cpu(), reference)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch_tiled.matmul, [(2, 1, 2, 3), (2, 3, 2)]),
        (torch_tiled.matmul, [(3,), (2, 3, 4)]),
        (torch_tiled.linear, [(2, 2, 3), (2, 3), (2,)]),
        (
            lambda *tensors: torch_tiled.baddbmm(*tensors, beta=0.5, alpha=-2),
            [(2, 1), (2, 2, 3), (2, 3, 2)],
        ),
    ],
)
def test_derivatives(function, shapes, dtype):
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    with torch_tiled.config(max_elements=6):
        assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_opcheck():
    a, b, addend = (torch.randn(s, requires_grad=True) for s in [(2, 4, 3), (3, 5), (5,)])
    arguments = ("matmul", a, b, addend, 2.0, 0.5, [2], torch.float32)
    with torch_tiled.config(max_elements=12), expect_tiling("matmul", "matmul_backward"):
        torch.library.opcheck(torch.ops.torch_tiled.product.default, arguments)
        torch.library.opcheck(torch.ops.torch_tiled.sum_to.default, ("sum", a, [3], 2, a.dtype))


def test_per_sample_gradients():
    x, weight = torch.randn(4, 3, 5), torch.randn(2, 5)

    def gradients(linear):
        loss = torch.func.grad(lambda w, sample: linear(sample, w).square().sum())
        return torch.vmap(loss, in_dims=(None, 0))(weight, x)

    with torch_tiled.config(max_elements=10), expect_tiling("linear", "linear_backward"):
        assert_close(gradients(torch_tiled.linear), gradients(F.linear))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_sum_their_tiles_in_float32(dtype, device):
    ones = torch.ones(1, 1, 8192, dtype=dtype).to(device)
    with tiny(device, 8192, max_inner=8), expect_tiling("bmm"):
        assert torch_tiled.bmm(ones, ones.mT).item() == 8192


def test_out_dtype_keeps_the_float32_sum(device):
    a = torch.ones(1, 257, dtype=torch.bfloat16).to(device)
    assert torch_tiled.mm(a, a.T, torch.float32).item() == 257


def test_beta_zero_ignores_nan(device):
    a, b, nan = whole_numbers(2, 3, 4), whole_numbers(2, 4, 5), torch.full((2, 3, 5), torch.nan)
    result = torch_tiled.baddbmm(nan.to(device), a.to(device), b.to(device), beta=0)
    assert torch.equal(result.cpu(), a @ b)


def test_out_on_the_host_holds_more_than_the_device_can(mps, tmp_path):
    a, b = whole_numbers(4, 64, 2), whole_numbers(4, 2, 64)
    path = tmp_path / "result"
    out = torch.from_file(str(path), shared=True, size=4 * 64 * 64).view(4, 64, 64)
    with simulated_mps.limits(max_buffer_bytes=out.nbytes // 4), tiny(mps, 1000):
        with pytest.raises(torch_tiled.ResultTooLargeError, match="mapped file"):
            torch_tiled.bmm(a.to(mps), b.to(mps))
        with expect_tiling("bmm"):
            assert torch_tiled.bmm(a.to(mps), b.to(mps), out=out) is out
    assert path.read_bytes() == (a @ b).numpy().tobytes()


def test_out_may_be_strided_empty_or_the_added_tensor(device):
    a, b, addend = whole_numbers(6, 5), whole_numbers(5, 7), whole_numbers(6, 7)
    expected = torch.addmm(addend, a, b, beta=2)
    a, b, addend = a.to(device), b.to(device), addend.to(device)
    for out in (torch.empty(7, 12, device=device).T[::2], torch.empty(0, device=device), addend):
        version = out._version
        with tiny(device, 12), expect_tiling("addmm"):
            assert torch_tiled.addmm(addend, a, b, beta=2, out=out) is out
        assert torch.equal(out.cpu(), expected)
        assert out._version > version


def test_out_may_interleave_with_an_input():
    table = whole_numbers(4, 8)
    a, out = table[:, :4], table[:, 4:]
    assert torch.equal(torch_tiled.mm(a, a, out=out), a @ a)


def test_out_of_another_shape_is_resized_with_a_warning():
    with pytest.warns(UserWarning, match="resized"):
        assert torch_tiled.mm(torch.ones(2, 3), torch.ones(3, 4), out=torch.ones(5)).shape == (2, 4)


@pytest.mark.parametrize(("max_elements", "whole_rows"), [(50, True), (9, True), (8, False)])
def test_iter_bmm_yields_each_element_once(max_elements, whole_rows, device):
    a, b = whole_numbers(3, 7, 4), whole_numbers(3, 4, 9)
    with tiny(device, max_elements), expect_tiling("iter_bmm"):
        tiles = list(torch_tiled.iter_bmm(a.to(device), b.to(device)))
    visits = torch.zeros(3, 7, 9)
    for index, tile in tiles:
        visits[index] += 1
        assert torch.equal(tile.cpu(), (a @ b)[index])
        assert (tile.shape[-1] == 9) == whole_rows
    assert (visits == 1).all()


def test_iter_bmm_tiles_carry_gradients():
    a, b = whole_numbers(2, 6, 4).requires_grad_(), whole_numbers(2, 4, 5)
    with torch_tiled.config(max_elements=20), expect_tiling("iter_bmm"):
        for _, tile in torch_tiled.iter_bmm(a, b):
            tile.sum().backward()
    assert torch.equal(a.grad, b.sum(-1)[:, None].expand_as(a))


ones = torch.ones
BAD_CALLS = [
    ("bmm", (ones(2, 3, 4), ones(2, 5, 3)), RuntimeError, r"\[2, 3, 4\] and \[2, 5, 3\]"),
    ("bmm", (ones(2, 3, 4), ones(1, 4, 3)), RuntimeError, "use matmul"),
    ("bmm", (ones(3, 4), ones(2, 4, 3)), RuntimeError, "input must be a 3-D"),
    ("bmm", (ones(2, 3, 4), [1]), TypeError, "mat2 must be a Tensor"),
    ("mm", (ones(3, 4), ones(4, 3).double()), RuntimeError, "float32.*float64"),
    ("mm", (ones(3, 4), ones(4, 3, device="meta")), RuntimeError, "same device"),
    ("mm", (ones(3, 4).bool(), ones(4, 3).bool()), NotImplementedError, "bool"),
    ("mm", (ones(3, 4).to_sparse(), ones(4, 3)), NotImplementedError, "dense"),
    ("mm", (ones(3, 4), ones(4, 3), torch.float64), RuntimeError, "out_dtype"),
    ("mm", (ones(3, 4).double(), ones(4, 3).double()), RuntimeError, "out must have"),
    ("mm", (ones(3, 4, requires_grad=True), ones(4, 3)), RuntimeError, "differentiation"),
    ("matmul", (ones(2, 3, 4), ones(3, 4, 3)), RuntimeError, "do not broadcast"),
    ("matmul", (ones(()), ones(3)), RuntimeError, "at least 1-D"),
    ("addmm", (ones(2), ones(3, 4), ones(4, 3)), RuntimeError, "does not broadcast"),
    ("linear", (ones(3, 4), ones(2, 3, 4)), RuntimeError, "weight must be"),
]


@pytest.mark.parametrize(("name", "arguments", "kind", "message"), BAD_CALLS)
def test_bad_arguments_leave_out_alone(name, arguments, kind, message):
    out = torch.full((7,), 7.0)
    with pytest.raises(kind, match=f"^{name}: .*{message}"):
        getattr(torch_tiled, name)(*arguments, out=out)
    assert out.tolist() == [7] * 7


def test_out_must_not_overlap():
    memory = torch.arange(32.0)
    a = memory[:16].view(4, 4)
    for out in (a, a.T, memory[8:24].view(4, 4), memory[15:]):
        with pytest.raises(RuntimeError, match="overlaps an input"):
            torch_tiled.mm(a, torch.eye(4), out=out)
    with pytest.raises(RuntimeError, match="single memory location"):
        torch_tiled.mm(a, a, out=torch.empty(4).expand(4, 4))
    assert torch.equal(memory, torch.arange(32.0))


def test_a_mapped_out_must_be_long_enough_and_writable(tmp_path):
    import numpy as np

    a, path = torch.ones(4, 4), tmp_path / "result"
    short = torch.from_file(str(path), shared=True, size=15)
    with pytest.raises(RuntimeError, match="Map 16 elements"):
        torch_tiled.mm(a, a, out=short)
    path.write_bytes(bytes(64))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        read_only = torch.from_numpy(np.memmap(path, np.float32, "r", shape=(4, 4)))
    with pytest.raises(RuntimeError, match="read-only"):
        torch_tiled.mm(a, a, out=read_only)


def test_a_budget_too_small_for_any_tile(mps):
    a, out = torch.ones(8, 8).to(mps), torch.zeros(8, 8)
    with torch_tiled.config(memory_budget=4), pytest.raises(ValueError, match="memory_budget is 4"):
        torch_tiled.mm(a, a, out=out)
    assert not out.any()


@pytest.mark.parametrize("side", [2**20, 2**40])
def test_a_result_that_cannot_fit_is_refused(side, device):
    column = torch.ones(1, 1).to(device).expand(side, 1)
    with pytest.raises(torch.OutOfMemoryError, match=r"mm: .*iter_bmm.*knn") as raised:
        torch_tiled.mm(column, column.T)
    assert raised.type is torch_tiled.ResultTooLargeError


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "inner", "columns"), [(1, 1, 1), (7, 19, 70), (800, 3, 530), (50, 600, 131)]
)
def test_the_cpu_kernel(rows, inner, columns, dtype, simd_level, monkeypatch):
    monkeypatch.setattr(cpu, "_is_faster_than_blas", lambda product: True)
    a, b = whole_numbers(2, rows, inner, dtype=dtype), whole_numbers(2, inner, columns, dtype=dtype)
    bias = whole_numbers(columns, dtype=dtype)
    exact = a.double() @ b.double()
    assert torch.equal(torch_tiled.bmm(a, b), exact.to(dtype))
    a, b = (each.mT.contiguous().mT for each in (a, b))
    out = torch.empty(2, columns, rows, dtype=dtype).mT
    torch_tiled.baddbmm(bias, a, b, beta=3, alpha=0.5, out=out)
    assert torch.equal(out, (3 * bias + 0.5 * exact).to(dtype))
    assert torch_tiled.stats()["bmm"].route == torch_tiled.stats()["baddbmm"].route == "cpu"
