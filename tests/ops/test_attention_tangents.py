"""Forward mode and second derivatives of attention."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jvp
from torch.testing import assert_close

from tests.support import simulated_mps
from tests.support.attention import reference
from tests.support.memory import peak_cpu_bytes
from tests.support.tiling import expect_tiling, tiny
from torch_tiled import attention, config

TANGENT = "attention_tangent"
CALLS = {
    "plain": ([(2, 3, 19, 4)] * 3, {}),
    "causal": ([(2, 21, 4), (2, 17, 4), (2, 17, 3)], {"is_causal": True, "scale": 0.7}),
    "grouped": ([(2, 4, 9, 3), (2, 2, 19, 3), (2, 2, 19, 5)], {"enable_gqa": True}),
    "broadcast": ([(19, 4), (2, 1, 3, 13, 4), (2, 3, 13, 4), (3, 1, 13)], {}),
    "learnt mask": ([(2, 19, 4), (2, 19, 4), (2, 19, 4), (19, 19)], {}),
}


def penalty_gradients(attend, *tensors):
    """Backward twice, as in a gradient penalty."""
    leaves = [each.detach().requires_grad_() for each in tensors]
    grads = torch.autograd.grad(attend(*leaves).sin().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in grads), leaves)


def tangent(attend, *tensors):
    return jvp(attend, tensors, tuple(each.cos() for each in tensors))[1]


def tangents_of_gradients(attend, *tensors):
    gradients = grad(lambda *given: attend(*given).sin().sum(), tuple(range(len(tensors))))
    return tangent(gradients, *tensors)


def gradients_of_tangent(attend, *tensors):
    everything = tuple(range(len(tensors)))
    return grad(lambda *given: tangent(attend, *given).sin().sum(), everything)(*tensors)


DERIVATIVES = [penalty_gradients, tangent, tangents_of_gradients, gradients_of_tangent]


@pytest.mark.parametrize("derive", DERIVATIVES)
@pytest.mark.parametrize("name", CALLS)
def test_against_the_plain_formula(derive, name, device):
    shapes, options = CALLS[name]
    tensors = [torch.randn(shape) for shape in shapes]
    expected = derive(partial(reference, **options), *(each.double() for each in tensors))
    moved = [each.to(device) for each in tensors]
    with tiny(device, 60), expect_tiling(TANGENT):
        found = derive(partial(attention, **options), *moved)
    assert_close(found, expected, atol=1e-4, rtol=1e-4, check_device=False, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_err_no_more_than_their_rounding(dtype, device):
    tensors = [torch.randn(2, 40, 4).to(dtype) for _ in range(3)]
    expected = penalty_gradients(reference, *(each.double() for each in tensors))
    moved = [each.to(device) for each in tensors]
    with tiny(device, 100), expect_tiling(TANGENT):
        found = penalty_gradients(attention, *moved)
    for ours, exact in zip(found, expected, strict=True):
        assert (ours.cpu().double() - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("hidden", [False, -torch.inf, -1e9])
def test_a_wholly_masked_row(hidden, device):
    mask = torch.ones(9, 9, dtype=torch.bool) if hidden is False else torch.zeros(9, 9)
    mask[3], mask[:, 5] = hidden, hidden
    tensors = [torch.randn(1, 2, 9, 3) for _ in range(3)]  # CUDA takes no such width whole.
    expected = penalty_gradients(partial(reference, attn_mask=mask), *tensors)
    ours = partial(attention, attn_mask=mask.to(device))
    found = penalty_gradients(ours, *(each.to(device) for each in tensors))
    assert_close(found, expected, atol=1e-4, rtol=1e-4, check_device=False)


def test_dropout_keeps_its_draw():
    def attend(*tensors):
        torch.manual_seed(3)
        return attention(*tensors, dropout_p=0.4)

    tensors = [torch.randn(2, 7, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    with config(max_elements=24), expect_tiling(TANGENT):
        assert torch.autograd.gradcheck(attend, tensors, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(
            attend, tensors, check_fwd_over_rev=True, fast_mode=True
        )


def test_a_hessian_of_the_queries_alone():
    query, key = torch.randn(2, 5, 2)
    found, expected = (
        hessian(lambda x, attend=attend: attend(x, key, key).sin().sum())(query)
        for attend in (attention, reference)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("derive", DERIVATIVES)
def test_through_the_patch(derive, mps):
    tensors = [torch.randn(1, 2, 30, 4) for _ in range(3)]
    moved = [each.to(mps) for each in tensors]
    with simulated_mps.tiny(300), expect_tiling("attention"):
        found = derive(F.scaled_dot_product_attention, *moved)
    assert_close(found, derive(reference, *tensors), atol=1e-4, rtol=1e-4, check_device=False)


def test_the_scores_are_never_held():
    tensors = [torch.randn(1, 1024, 8) for _ in range(3)]
    with config(memory_budget=2**19), peak_cpu_bytes() as peak:
        penalty_gradients(attention, *tensors)
    assert peak.bytes < 2**19 + 24 * tensors[0].nbytes < 1024 * 1024 * 4


def test_a_third_derivative_is_refused_with_a_remedy():
    x = torch.randn(4, 4, requires_grad=True)
    derivative = attention(x, x, x)
    for _ in range(2):
        (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"beyond the second.*torch_tiled\.softmax"):
        derivative.sum().backward()


def test_forward_mode_twice_is_refused():
    with pytest.raises(NotImplementedError, match="forward mode twice"):
        tangent(partial(tangent, attention), *torch.randn(3, 4, 4))


def test_forward_mode_under_the_compiler():
    tensors = [torch.randn(5, 4) for _ in range(3)]
    compiled = torch.compile(partial(tangent, attention), backend="aot_eager")
    assert_close(compiled(*tensors), tangent(reference, *tensors))
