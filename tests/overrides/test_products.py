import pytest
import torch
import torch.nn.functional as F

import torch_tiled
from tests.ops.test_products import whole_numbers
from tests.support import opinfo, simulated_mps
from tests.support.simulated_mps import skip_if_stock_lacks_a_kernel
from tests.support.tiling import expect_tiling, patched, playing, tiny, unpatched

MATRICES, BATCHES, VECTOR = [(9, 8), (8, 7)], [(3, 9, 8), (3, 8, 7)], [(9, 8), (8,)]


def with_out(function):
    return lambda *tensors: function(*tensors, out=tensors[0].new_empty(0))


def in_place(name):
    def call(input, a, b):
        copy = torch.empty_like(input).copy_(input)
        return getattr(copy, name)(a, b, beta=2, alpha=3)

    return call


# The override that a call needs, the call, and the shapes of its arguments.
DIFFERENTIABLE = {
    "mm": ("mm", torch.mm, MATRICES),
    "bmm": ("bmm", torch.bmm, BATCHES),
    "@": ("bmm", lambda a, b: a @ b, BATCHES),
    "@ folded": ("mm", lambda a, b: a @ b, [(3, 9, 8), (8, 7)]),
    "transposed operand": ("bmm", lambda q, k: q @ k.mT, [(2, 12, 2), (2, 12, 2)]),
    "huge input, small result": ("bmm", torch.bmm, [(3, 4, 40), (3, 40, 2)]),
    "einsum": ("bmm", lambda a, b: torch.einsum("bid,bjd->bij", a, b), [(4, 6, 2)] * 2),
    "addmm": ("addmm", torch.addmm, [(7,), *MATRICES]),
    "baddbmm": ("baddbmm", torch.baddbmm, [(9, 1), *BATCHES]),
    "addbmm": ("addbmm", torch.addbmm, [(9, 7), *BATCHES]),
    "mv": ("addmv", torch.mv, VECTOR),
    "addmv": ("addmv", torch.addmv, [(9,), *VECTOR]),
    "dot": ("dot", torch.dot, [(99,), (99,)]),
    "vdot": ("dot", torch.vdot, [(99,), (99,)]),
    "linear": ("linear", F.linear, [(3, 9, 8), (7, 8), (7,)]),
    "linear of a vector": ("linear", F.linear, [(8,), (9, 8)]),
    "addmm_": ("addmm", in_place("addmm_"), [(9, 7), *MATRICES]),
    "baddbmm_": ("baddbmm", in_place("baddbmm_"), [(3, 9, 7), *BATCHES]),
    "addbmm_": ("addbmm", in_place("addbmm_"), [(9, 7), *BATCHES]),
    "addmv_": ("addmv", in_place("addmv_"), [(9,), *VECTOR]),
    "sum": ("sum", lambda x: x.sum((0, -1)), [(3, 9, 8)]),
    "whole sum": ("sum", torch.sum, [(3, 9, 8)]),
    "mean": ("mean", lambda x: x.mean(-1, keepdim=True), [(3, 9, 8)]),
}
CALLS = DIFFERENTIABLE | {
    f"{name} with out": (needs, with_out(call), shapes)
    for name, (needs, call, shapes) in DIFFERENTIABLE.items()
    if name in ("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
}


@pytest.mark.parametrize("name", CALLS)
def test_stock_call_needs_its_override(name, mps):
    needs, call, shapes = CALLS[name]
    tensors = [whole_numbers(*shape) for shape in shapes]
    on_device = [tensor.to(mps) for tensor in tensors]
    with unpatched(), skip_if_stock_lacks_a_kernel():
        call(*[tensor.clone() for tensor in on_device])
    with simulated_mps.tiny(50):
        with unpatched(needs), pytest.raises(simulated_mps.Violation):
            call(*on_device)
        with expect_tiling(needs):
            result = call(*on_device)
    assert torch.equal(result.cpu(), call(*tensors))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_stock_backward(name, device):
    _, call, shapes = CALLS[name]
    tensors = [whole_numbers(*shape).requires_grad_() for shape in shapes]
    on_device = [tensor.detach().to(device).requires_grad_() for tensor in tensors]
    expected = call(*tensors)
    grad = whole_numbers(*expected.shape)
    with unpatched(), skip_if_stock_lacks_a_kernel():
        call(*on_device)
    with patched(device), tiny(device, 50):
        grads = torch.autograd.grad(call(*on_device), on_device, grad.to(device))
    for found, reference in zip(grads, torch.autograd.grad(expected, tensors, grad), strict=True):
        assert torch.equal(found.cpu(), reference)


def test_linear_backward_needs_its_override(mps):
    x, weight = (torch.ones(shape).to(mps).requires_grad_() for shape in [(9, 8), (7, 8)])
    result, grad = F.linear(x, weight), torch.ones(9, 7).to(mps)
    with playing("2.13"), simulated_mps.tiny(50):  # From 2.14 it is made of other ops.
        with unpatched("linear"), pytest.raises(simulated_mps.Violation):
            result.backward(grad, retain_graph=True)
        with expect_tiling("linear_backward"):
            result.backward(grad)


def long_inner(device):
    a = (torch.arange(2 * 16 * 32767) % 3).float().view(2, 16, 32767).to(device)
    return torch.bmm(a, a.mT)


def ignored_input(device):
    a = torch.ones(2, 3, 3).to(device)
    return torch.baddbmm(torch.full((2, 3, 3), torch.nan).to(device), a, a, beta=0)


def expanded_rows(device):
    row = torch.arange(3.0).to(device)
    return torch.bmm(row.expand(2, 3, 3), row.expand(2, 3, 3))


def strided_out(device):
    a = torch.arange(9.0).view(3, 3).to(device)
    return torch.mm(a, a, out=torch.empty(3, 3, device=device).T)


@pytest.mark.parametrize("fault", [long_inner, ignored_input, expanded_rows, strided_out])
def test_faults_at_the_default_limits(fault, mps):
    with playing("2.13"):  # The last that has them all.
        with unpatched(), pytest.raises(simulated_mps.Violation):
            fault(mps)
        assert torch.equal(fault(mps).cpu(), fault("cpu"))


def test_a_small_view_of_a_large_storage(mps):
    table = whole_numbers(100, 4)
    rows = table.to(mps)[4:8]
    with simulated_mps.tiny(50):
        with unpatched(), pytest.raises(simulated_mps.Violation):
            rows @ rows
        assert torch.equal((rows @ rows).cpu(), table[4:8] @ table[4:8])


@pytest.mark.parametrize("name", ["addbmm", "addmv", "mv", "dot", "sum", "mean"])
def test_opinfo_samples(name, mps):
    call = getattr(torch, name)
    with expect_tiling("addmv" if name == "mv" else name):
        for theirs, ours in zip(opinfo.samples(name), opinfo.samples(name, mps), strict=True):
            with tiny(mps, 4 if name in ("dot", "sum", "mean") else 20):
                result = call(*ours.args, **ours.kwargs)
            expected = call(*theirs.args, **theirs.kwargs)
            torch.testing.assert_close(result.cpu(), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", CALLS)
def test_safe_calls_reach_the_original(name, device):
    _, call, shapes = CALLS[name]
    tensors = [torch.randn(shape).to(device) for shape in shapes]
    with unpatched(), skip_if_stock_lacks_a_kernel():
        expected = call(*tensors)
    before = torch_tiled.stats()
    with patched(device):
        assert torch.equal(call(*tensors), expected)
    assert torch_tiled.stats() == before


@pytest.mark.parametrize(
    "shapes", [[(9, 8), (8, 7)], [(3, 9, 8), (3, 7, 7)], [(3, 9, 8), (2, 8, 7)]]
)
@pytest.mark.parametrize("max_elements", [None, 50])
def test_malformed_calls_still_raise(shapes, max_elements):
    with patched("cpu"), tiny("cpu", max_elements), pytest.raises(RuntimeError):
        torch.bmm(*map(torch.ones, shapes))
