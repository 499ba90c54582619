from functools import partial

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.support import opinfo
from tests.support.attention import assert_matches
from tests.support.memory import peak_cpu_bytes
from tests.support.tiling import expect_tiling, tiny
from torch_tiled import config, explain, softmax

BOTH = "softmax", "softmax_backward"


def test_opinfo_samples_and_their_gradients(device):
    with expect_tiling(*BOTH):
        for sample in opinfo.samples("softmax"):
            if device.type == "mps" and sample.kwargs.get("dtype") == torch.float64:
                continue
            values, dim = sample.args
            ours, theirs = (partial(f, dim=dim, **sample.kwargs) for f in (softmax, torch.softmax))
            with tiny(device, max(values.numel() // 3, 2)):
                assert_matches(ours, theirs, [values], device)


@settings(max_examples=30, phases=[Phase.generate])
@given(
    st.data(),
    st.lists(st.sampled_from([1, 2, 3, 11]), min_size=1, max_size=3),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.sampled_from([5, 12, 40]),
)
def test_any_dimension_and_layout(device, data, shape, dtype, max_elements):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    order = data.draw(st.permutations(range(len(shape))))
    values = (3 * torch.randn(shape)).to(dtype)
    ours, theirs = (lambda x, f=f: f(x.permute(order), dim) for f in (softmax, torch.softmax))
    assert_matches(ours, theirs, [values], device, tiny(device, max_elements))


def test_a_row_longer_than_the_limit(device):
    row = torch.randn(1000) + torch.arange(1000) / 50 + 1e4
    row[:300] = -torch.inf
    with tiny(device, 64), expect_tiling(*BOTH):
        assert_matches(partial(softmax, dim=0), partial(torch.softmax, dim=0), [row], device)


@pytest.mark.parametrize("limit", [3, 8])
def test_nan_and_infinity_as_in_torch(limit, device):
    values = torch.randn(5, 8)
    values[0], values[1, 5], values[2, 1] = -torch.inf, torch.inf, torch.nan
    values[3] = torch.finfo().min
    with tiny(device, limit), expect_tiling("softmax"):
        assert_close(softmax(values.to(device), 1).cpu(), values.softmax(1), equal_nan=True)


@pytest.mark.parametrize("limit", [4, 20])
@pytest.mark.parametrize("given", [torch.int64, torch.float16, torch.float32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dtype_casts_the_input_first(given, dtype, limit, device):
    values = (300 + torch.randn(4, 9)).to(given)
    with tiny(device, limit), expect_tiling("softmax"):
        assert_close(softmax(values.to(device), 1, dtype).cpu(), values.softmax(1, dtype))


def test_half_types_sum_in_float32():
    with config(max_elements=24), expect_tiling("softmax"):
        assert softmax(torch.zeros(8192, dtype=torch.bfloat16), 0).eq(2**-13).all()


@pytest.mark.parametrize("limit", [2, 6])
def test_gradcheck_to_second_order(limit):
    values = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    function = partial(softmax, dim=1)
    with config(max_elements=limit), expect_tiling(*BOTH):
        assert torch.autograd.gradcheck(function, values, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(
            function, values, check_fwd_over_rev=True, fast_mode=True
        )


@pytest.mark.parametrize("limit", [4, 20])
def test_out_may_be_the_input_or_on_the_host(limit, device):
    values = torch.randn(4, 9)
    on_device, out = values.to(device, copy=True), torch.empty(4, 9)
    with tiny(device, limit), expect_tiling("softmax"):
        assert softmax(on_device, 1, out=out) is out
        softmax(on_device, 1, out=on_device)
    assert_close([out, on_device.cpu()], [values.softmax(1)] * 2)


@pytest.mark.parametrize("shape", [(3,), (4, 3, 5)])
def test_vmap_and_hessians(shape):
    values = torch.randn(shape)

    def transformed(function):
        def loss(x):
            return function(x, 0).square().sum()

        both = (partial(function, dim=-1), torch.func.hessian(loss))
        return [torch.vmap(each, -1)(values) for each in both]

    assert_close(transformed(softmax), transformed(torch.softmax))


def test_compile_and_autocast(device):
    compiled = torch.compile(lambda x: softmax(x, -1), backend="aot_eager", fullgraph=True)
    with tiny(device, 10), expect_tiling(*BOTH):
        assert_matches(compiled, partial(torch.softmax, dim=-1), [torch.randn(4, 6)], device)
    values = torch.randn(3).bfloat16().to(device)
    with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
        assert_close(softmax(values, 0), values.softmax(0))


@pytest.mark.parametrize("shape", [(200, 500), (100_000,)])
def test_scratch_keeps_the_budget(shape):
    values = torch.randn(shape).half().requires_grad_()
    grad = torch.randn(shape)
    with config(memory_budget=50_000), expect_tiling(*BOTH), peak_cpu_bytes() as peak:
        result = softmax(values, 0, torch.float32)
        result.backward(grad)
    assert peak.bytes <= result.nbytes + values.nbytes + 50_000


def test_a_row_over_the_real_limit_has_a_plan():
    plan = explain(torch.softmax, torch.empty(2**33, device="meta"), 0, device="mps")
    assert plan.tile_shape[0] < 2**30 and plan.tile_count > 8


def test_bad_input():
    with pytest.raises(IndexError, match="softmax: Dimension out of range"):
        softmax(torch.ones(2), 1)
    with pytest.raises(NotImplementedError, match=r"softmax: not implemented for torch\.int64"):
        softmax(torch.arange(2), 0)
    with pytest.raises(TypeError, match="softmax: input must be a Tensor"):
        softmax([1.0], 0)
