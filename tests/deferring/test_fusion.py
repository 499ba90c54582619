"""A large pass runs as one compiled kernel. Here the least size for that is lowered."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import torch_tiled
from tests.deferring.comparing import assert_like_stock, deferring, points
from tests.support import simulated_mps
from tests.support.simulated_mps.inductor import running_metal
from torch_tiled import internals
from torch_tiled.deferring.graph import fusion, kernels

BUDGET = 2**16


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """The kernels of this test."""
    monkeypatch.setattr(fusion, "LEAST_ELEMENTS", 2**14)
    monkeypatch.setattr(fusion, "LEAST_BLOCK", 2**6)
    monkeypatch.setattr(kernels, "built", {})
    monkeypatch.setattr(kernels, "_without_compiler", set())
    yield kernels.built.values()
    torch._dynamo.reset()


@pytest.fixture
def compiler(monkeypatch):
    """Sets what stands in for Inductor, which takes seconds for each kernel."""
    monkeypatch.setattr(
        internals.compiler, "compiled_on_call", lambda f, samples, build: build(f, samples)
    )

    def use(compile):
        monkeypatch.setattr(internals.compiler, "compile_exactly", lambda graph, _: compile(graph))

    use(lambda graph: graph)
    return use


def cloud(rows=150, columns=170, dims=3, **options):
    return points(rows, dims, **options), points(columns, dims, **options)


def kernel_sum(x, y, width=2.0):
    return torch.exp(-(torch.cdist(x, y) ** 2) / width) @ y[:, :1]


def info_nce(x, y):
    logits, labels = x @ y[: len(x)].T / 0.7, torch.arange(len(x), device=x.device)
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)


def masked(x, y):
    scores = (3 * torch.tanh(x @ y.T / 3)).masked_fill(x[:, :1] < y[:, 0] - 3, -math.inf)
    return scores.logsumexp(1)


PROGRAMS = {
    "a kernel sum": kernel_sum,
    "one by broadcasting": lambda x, y: (-(x[:, None] - y).pow(2).sum(-1)).exp() @ y[:, :1],
    "InfoNCE": info_nce,
    "a softcap and a mask": masked,
    "a count": lambda x, y: ((x @ y.T * 2 + 1).abs() > 1.5).sum(1),
    "an extreme": lambda x, y: (x[:, :1] ** 2 + y[:, 0] ** 2 - 2 * x @ y.T).min(1),
    "a transposed term": lambda x, y: ((x @ y.T).T.sigmoid() * (y @ x.T) - 1).mean(0),
}


def assert_all_ran(built):
    assert built
    assert any(each.calls > 1 for each in built)
    assert all(each.works for each in built)


@pytest.mark.parametrize("name", PROGRAMS)
def test_joined_ops_give_stocks_values(name, compiler, built, device):
    assert_like_stock(PROGRAMS[name], *cloud(), budget=BUDGET, device=device)
    assert_all_ran(built)


@pytest.mark.toolchain
@pytest.mark.parametrize("name", PROGRAMS)
def test_inductors_kernels_give_stocks_values(name, built):
    assert_like_stock(PROGRAMS[name], *cloud(), budget=BUDGET)
    assert_all_ran(built)


@pytest.mark.toolchain
def test_one_kernel_serves_every_size_and_number(built, monkeypatch):
    compiled, compile_exactly = [], internals.compiler.compile_exactly
    monkeypatch.setattr(
        internals.compiler, "compile_exactly", lambda *a: compiled.append(1) or compile_exactly(*a)
    )
    counts = []
    for rows, columns, width in [(256, 256, 2.0), (512, 384, 0.5), (128, 1024, 3.0)]:
        x, y = torch.randn(rows, 3), torch.randn(columns, 3)
        with deferring(4 * BUDGET // 3):
            found = kernel_sum(x, y, width)
        torch.testing.assert_close(found, kernel_sum(x, y, width), rtol=1e-4, atol=1e-4)
        counts.append((len(built), len(compiled)))
    assert counts == [(1, 1)] * 3


@pytest.mark.toolchain
def test_a_fused_pass_runs_as_metal(mps, built):
    if not simulated_mps.is_loaded():
        pytest.skip("only the simulated device shows its launches")
    with running_metal() as launches:
        assert_like_stock(
            lambda x, y: ((x @ y.T).abs() - 1).exp().sum(1),
            *(each.detach() / 2 for each in cloud()),
            budget=BUDGET,
            device=mps,
        )
    assert_all_ran(built)
    assert len(launches) == sum(each.calls for each in built)


def test_a_small_job_never_meets_the_compiler(compiler, built):
    compiler(lambda graph: pytest.fail("it compiled"))
    assert_like_stock(kernel_sum, *cloud(100, 120), budget=BUDGET // 2)
    assert not built


def no_compiler(graph):
    raise RuntimeError("no working C++ compiler found")


@pytest.mark.parametrize(
    "fault",
    [
        no_compiler,
        lambda graph: lambda *blocks: [each * 1.01 for each in graph(*blocks)],
        lambda graph: lambda *blocks: [each * math.nan for each in graph(*blocks)],
    ],
    ids=["no compiler", "a wrong kernel", "NaN"],
)
def test_the_plain_way_runs_after_a_fault(fault, compiler, built):
    compiler(fault)
    assert_like_stock(kernel_sum, *cloud(), budget=BUDGET)
    assert built
    assert not any(each.works or each.calls for each in built)


def test_a_kernel_that_fills_a_block_must_give_the_same_bits(compiler, built):
    def nudged(graph):
        return lambda *blocks: [each.mul_(1 + 2**-22) for each in graph(*blocks)]

    compiler(nudged)
    x, y = (each.detach() for each in cloud())
    with deferring(BUDGET):
        scores = x @ y.T
        found = (scores * 3 + 1).abs().amax(1)
    assert [each.is_wrong for each in built] == [True]
    assert torch.equal(found, (scores.materialize() * 3 + 1).abs().amax(1))


@pytest.mark.toolchain
def test_comparisons_and_extremes_see_each_elements_one_value(built):
    x, y = (each.detach() for each in cloud())
    with deferring(BUDGET):
        scores = torch.exp(-(torch.cdist(x, y) ** 2) / 3) * 7 + 1
        peaks = scores.amax(1, keepdim=True)
        hits, row = (scores / 2 >= peaks / 2).sum(1), scores[7].clone()
        norms, others = scores.norm(math.inf, dim=1), (scores - peaks).norm(0, dim=1)
    assert_all_ran(built)
    whole = scores.materialize()
    assert torch.equal(norms, whole.amax(1))
    assert torch.equal(others, (whole != peaks).sum(1).float())
    assert torch.equal(peaks, whole.amax(1, keepdim=True))
    assert torch.equal(hits, (whole == peaks).sum(1))
    assert torch.equal(row, whole[7])


def test_the_bar_says_that_it_is_compiling_only_the_first_time(compiler, capsys):
    x, y = (each.detach() for each in cloud())
    for is_first in True, False:
        with deferring(BUDGET), torch_tiled.config(progress=True):
            kernel_sum(x, y)
        assert ("compiling" in capsys.readouterr().err) == is_first


@pytest.mark.toolchain
def test_a_clamped_zero_has_one_sign(built):
    x, y = torch.randn(256, 1).index_fill_(0, torch.tensor(200), 0), torch.randn(512)
    with deferring(BUDGET):
        found = (y / (x * y * 2).clamp_min(0)).materialize()
    assert_all_ran(built)
    assert torch.equal(found, y / (x * y * 2).clamp_min(0))


@pytest.mark.toolchain
def test_a_kernel_of_halves_takes_numbers_that_a_half_cannot_hold(built):
    x, y = torch.rand(256, 3).half() + 0.5, torch.rand(512, 3).half() + 0.5
    for factor, divisor in (1, 2.0), (1e4, 1e8), (1e-3, 1e-5):
        with deferring(BUDGET):
            found = ((x * factor) @ y.T / divisor - 1e-4).mean(1)
        expected = ((x * factor) @ y.T / divisor - 1e-4).mean(1)
        torch.testing.assert_close(found, expected, rtol=2e-3, atol=0)
    assert_all_ran(built)


@pytest.mark.toolchain
def test_threads_may_compile_together_and_beside_a_compiled_function(built):
    x, y = torch.randn(256, 3), torch.randn(512, 3)
    call, compiled = torch.nn.Module.__call__, torch.compile(torch.sin, backend="eager")
    compiled(x)

    def work():
        with torch_tiled.deferred():
            return kernel_sum(x, y)

    with torch_tiled.config(memory_budget=BUDGET), ThreadPoolExecutor() as pool:
        jobs = [pool.submit(work) for _ in range(3)]
        while not all(job.done() for job in jobs):
            compiled(x)
            time.sleep(0.001)
    for job in jobs:
        torch.testing.assert_close(job.result(), kernel_sum(x, y), rtol=1e-4, atol=1e-4)
    assert_all_ran(built)
    assert torch.nn.Module.__call__ is call
