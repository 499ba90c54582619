"""Calls that go wrong on a Mac although they are small, and cures that need no tiles."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import torch_tiled
from tests.support import simulated_mps
from tests.support.tiling import expect_tiling, playing, tiny, unpatched

NAN = torch.full((2, 3, 3), torch.nan)


def with_gradient(function):
    def both(x):
        result = function(x := x.detach().requires_grad_())
        return result, *torch.autograd.grad(result, x, result.detach())

    return both


def pad(padding, mode):
    return with_gradient(lambda x: F.pad(x, padding, mode))


def randn(*shapes, dtype=torch.float32):
    return lambda: [torch.randn(shape, dtype=dtype) for shape in shapes]


OLD = {"torch": "2.13"}
# The versions played, the call, and its inputs.
FAULTS = {
    "constant padding": (OLD, pad((0, 0, 0, 0, 1, 0), "constant"), randn((1, 1, 1, 256, 256))),
    "reflection": (OLD, pad((0, 0, 1, 0, 1, 0), "reflect"), randn((1, 1, 2, 256, 256))),
    "replication": (OLD, pad((1, 1, 0, 0, 0, 2), "replicate"), randn((1, 1, 1, 256, 256))),
    "long replication": ({"torch": "2.12"}, pad((2, 2), "replicate"), randn((1, 1, 70000))),
    "long convolution": ({"macos": (15, 0)}, F.conv1d, randn((1, 1, 70000), (1, 1, 3))),
    "its gradient": (
        {"macos": (14, 5)},
        with_gradient(lambda x: F.conv1d(x, x.new_ones(1, 1, 3))),
        randn((1, 1, 70000)),
    ),
    "half-precision decoding": (
        {"torch": "2.10"},
        F.scaled_dot_product_attention,
        randn((1, 4, 1, 64), (1, 4, 1024, 64), (1, 4, 1024, 64), dtype=torch.bfloat16),
    ),
    "unique": (
        {"torch": "2.13"},
        lambda x: x.unique(return_inverse=True, return_counts=True),
        lambda: [torch.tensor([3, 1, 2, 1]) + 2**40],
    ),
}
# These need one copy or a zero, and then torch's own kernel.
CURES = {
    "baddbmm": lambda a: torch.baddbmm(NAN.to(a), a, a, beta=0),
    "baddbmm_": lambda a: NAN.to(a, copy=True).baddbmm_(a, a, beta=0, alpha=2),
    "addbmm": lambda a: torch.addbmm(NAN[0].to(a), a, a, beta=0),
    "expanded bmm": lambda a: a[:, :1].expand(2, 3, 3) @ a,
    "expanded mm": lambda a: with_gradient(lambda x: (x @ x).sum())(a[0]),
    "expanded linear": lambda a: with_gradient(lambda x: F.linear(x, x).sum())(a[0]),
    "strided out": lambda a: torch.bmm(a, a, out=a.new_zeros(2, 3, 6)[..., ::2]),
}


def assert_needs_the_patch(call, tensors, mps, **tolerances):
    expected, moved = call(*tensors), [each.to(mps) for each in tensors]
    with unpatched(), pytest.raises(simulated_mps.Violation):
        call(*moved)
    simulated_mps.forget_violations()
    torch_tiled.stats(reset=True)
    assert_close(tree_map(torch.Tensor.cpu, call(*moved)), expected, **tolerances)
    assert not simulated_mps.violations()
    assert torch_tiled.stats() and not any(n.calls_on_host for n in torch_tiled.stats().values())


@pytest.mark.parametrize("name", FAULTS)
def test_faults_at_ordinary_sizes(name, mps):
    versions, call, inputs = FAULTS[name]
    rounding = {"rtol": 2**-6, "atol": 2**-9} if "half" in name else {}
    with playing(**versions):
        assert_needs_the_patch(call, inputs(), mps, **rounding)


@pytest.mark.parametrize("name", CURES)
def test_small_faults_are_cured_without_tiles(name, mps):
    with playing("2.11", (15, 5)):
        assert_needs_the_patch(CURES[name], [torch.randn(2, 3, 3)], mps)
    assert {each.route for each in torch_tiled.stats().values()} == {"stock"}


@pytest.mark.parametrize("name", ["baddbmm", "addbmm", "expanded bmm", "expanded mm"])
def test_mended_versions_are_left_alone(name, mps):
    torch_tiled.stats(reset=True)
    with playing("2.14", (26, 4)):
        CURES[name](torch.randn(2, 3, 3).to(mps))
    assert not torch_tiled.stats()


def test_a_large_selection_from_a_small_table(mps):
    table, index = torch.randn(5, 8), torch.arange(40) % 5
    with playing("2.14"), tiny(mps, 100), expect_tiling("index_select"):
        assert_needs_the_patch(lambda x, rows: x.index_select(0, rows), [table, index], mps)


def test_a_solution_that_is_larger_than_its_system(mps):
    a, b = torch.randn(2, 9), torch.randn(2, 9)
    with tiny(mps, 50), warnings.catch_warnings(), simulated_mps.skip_if_stock_lacks_a_kernel():
        warnings.simplefilter("ignore")  # That it runs on the CPU.
        found = torch.linalg.lstsq(a.to(mps), b.to(mps)).solution
    assert_close(found.cpu(), torch.linalg.lstsq(a, b).solution)


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("clamp", lambda x: x.clamp(x.flip(0), x[0] + 1)),
        ("lerp", lambda x: x.lerp(x.flip(0), x[0])),
    ],
)
def test_kernels_that_count_bytes_fail_at_a_quarter_of_the_limit(op, call, mps):
    with playing("2.13"), tiny(mps, 400):
        assert_needs_the_patch(call, [torch.randn(20, 10)], mps)
    assert torch_tiled.stats()[op].calls_tiled


def test_a_cast_to_the_host_from_far_into_a_storage(mps):
    with playing("2.13"), tiny(mps, 400):
        assert_needs_the_patch(lambda x: x[-5:].to("cpu", torch.half), [torch.randn(300)], mps)


def test_every_operand_may_be_expanded(mps):
    def call(mask, x):
        gradient = with_gradient(lambda x: torch.where(mask, x, 0.0).sum())(x)
        return torch.where(mask.expand(3, 4), 1.0, 0.0), gradient

    with tiny(mps, 11), expect_tiling("where"):
        assert_needs_the_patch(call, [torch.tensor([[1], [0], [1]]) > 0, torch.randn(3, 4)], mps)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("version", ["2.10", "2.13"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.scatter(0, x.argsort(0), x * 2),
        lambda x: F.conv2d(x, x.new_ones(2, 3, 2, 2), padding="same"),
        lambda x: torch.ops.aten._native_batch_norm_legit_functional(
            x, None, None, x.new_zeros(3), x.new_ones(3), True, 0.1, 1e-5
        )[0].tanh(),
        lambda x: torch.ops.aten._native_batch_norm_legit_no_training(
            x, None, None, x.new_zeros(3), x.new_ones(3), 0.1, 1e-5
        )[0],
    ],
    ids=["scatter", "same padding", "traced batch norm", "traced frozen batch norm"],
)
def test_other_overloads(call, version, mps):
    with playing(version), tiny(mps, 200):
        tensors = [torch.randn(2, 3, 8, 8)]
        assert_needs_the_patch(with_gradient(call), tensors, mps, rtol=1e-5, atol=1e-4)


def test_adding_booleans_by_index(mps):
    def call(x):
        index = torch.arange(len(x), device=x.device).flip(0)
        return [x.clone().index_add_(0, index, x, alpha=alpha) for alpha in (0, 1)]

    with playing("2.13"), tiny(mps, 50), expect_tiling("index_add"):
        assert_needs_the_patch(call, [torch.randn(40, 3) > 0], mps)
