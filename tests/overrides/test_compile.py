"""`torch.compile` on MPS: kernels that would wrap go to the dispatcher, and no others."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor
from torch._inductor.utils import get_code
from torch.testing import assert_close

import torch_tiled
from tests.support import simulated_mps
from tests.support.processes import run_python
from tests.support.simulated_mps.inductor import running_metal
from tests.support.tiling import playing, unpatched
from torch_tiled.overrides import tracing

LIMIT = 100  # So a launch has at most 201 threads.


@pytest.fixture
def grids(mps):
    """Those of the compiled kernels that run."""
    torch._dynamo.reset()
    uncached = inductor.patch(force_disable_caches=True, compile_threads=1)
    with uncached, simulated_mps.tiny(LIMIT), running_metal() as launched:
        torch_tiled.stats(reset=True)
        yield launched


def outer(x, y):
    return x[:, None] * y


def channels_last(x, y):
    return outer(x, y).view(2, 3, 25, 4).permute(0, 3, 1, 2)


def with_gradients(function, tensors):
    leaves = [each.clone().requires_grad_(each.is_floating_point()) for each in tensors]
    result = function(*leaves)
    if not result.requires_grad:
        return [result.cpu()]
    weights = torch.linspace(1, 2, result.numel()).view(result.shape).to(result.device)
    learnt = [each for each in leaves if each.requires_grad]
    return [each.cpu() for each in (result, *torch.autograd.grad(result, learnt, weights))]


def assert_right(compiled, function, tensors):
    found = with_gradients(compiled, [each.to("mps") for each in tensors])
    assert not simulated_mps.violations()
    assert_close(found, with_gradients(function, tensors), rtol=1e-5, atol=1e-4)


def vectors(*lengths):
    return [torch.randn(length) for length in lengths]


WRAPPING = {
    "pointwise": lambda x, y: outer(x, y).tanh() + 1,
    "argmax": lambda x, y: outer(x, y).argmax(),
    "before a product": lambda x, y: outer(x, y).relu() @ outer(y, y[:2]),
    "indexing": lambda x, y: outer(x[:4], y)[(x > 0).long()],
    "a write to a slice": lambda x, y: (z := outer(x, y), z[:, 1:].mul_(2))[0],
    "a branch": lambda x, y: torch.cond(x[0] > 0, lambda z: z.tanh(), lambda z: -z, [outer(x, y)]),
    # MPS lays these out otherwise than their meta kernels.
    "padding": lambda x, y: F.pad(channels_last(x, y), (1, 2)) * 2,
    "flip": lambda x, y: outer(x, y).T.flip(0),
    "logical_and": lambda x, y: (outer(x, y).T > 0).logical_and(x < 1),
}


@pytest.mark.parametrize("name", WRAPPING)
def test_values_and_gradients(name, grids):
    assert_right(torch.compile(WRAPPING[name], fullgraph=True), WRAPPING[name], vectors(30, 20))


@pytest.mark.parametrize("version", ["2.10", "2.13", "2.16"])
@pytest.mark.parametrize("name", ["pointwise", "flip"])
def test_each_version_needs_the_patch(name, version, grids):
    function, tensors = WRAPPING[name], vectors(30, 20)
    with playing(version):
        assert_right(torch.compile(function), function, tensors)
        torch._dynamo.reset()
        with unpatched(), pytest.raises(simulated_mps.Violation, match="a compiled kernel"):
            torch.compile(function)(*(each.to("mps") for each in tensors))


def test_a_huge_tensor_that_is_fused_into_sums_is_never_built(grids):
    def row_sums(x, y):
        return outer(x, y).tanh().sum(1)

    compiled, tensors = torch.compile(row_sums), vectors(30, 20)
    on_device = [each.to("mps") for each in tensors]
    assert_close(compiled(*on_device).cpu(), row_sums(*tensors))
    with simulated_mps.watch() as seen:
        compiled(*on_device)
    assert grids[-1][0] == 30 and seen.peak_bytes == 4 * 30 and not torch_tiled.stats()


def test_a_dynamic_size_that_grows_past_the_limit(grids):
    function = WRAPPING["pointwise"]
    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    assert_right(compiled, function, vectors(9, 8))
    assert [72] in grids and not torch_tiled.stats()
    assert_right(compiled, function, vectors(30, 20))


def test_cached_code_for_a_dynamic_size_is_not_taken_past_the_limit(grids, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    function, counts = WRAPPING["pointwise"], torch._dynamo.utils.counters["aot_autograd"]
    for lengths, hits in (((9, 8), 0), ((7, 6), 1), ((30, 20), 0)):
        torch._dynamo.reset()
        counts.clear()
        with inductor.patch(force_disable_caches=False):
            assert_right(torch.compile(function, dynamic=True), function, vectors(*lengths))
        assert counts["autograd_cache_hit"] == hits


@inductor.patch(force_disable_caches=True)
def test_a_size_that_is_marked_dynamic_stays_so(mps):
    x, weight = torch.randn(5, 4).to(mps), torch.randn(4, 4).to(mps)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=2**40)
    assert_close(torch.compile(lambda x: x @ weight)(x).cpu(), x.cpu() @ weight.cpu())


def test_a_size_that_depends_on_data(grids):
    def function(x, y):
        return outer(x[x > 0], y).exp()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_right(torch.compile(function, fullgraph=True), function, vectors(40, 20))


def test_a_kernel_that_cannot_be_avoided_is_an_error(grids, monkeypatch):
    monkeypatch.setattr(tracing, "FALLBACK_MARK", "ignored by Inductor")
    with pytest.raises(RuntimeError, match="is too large for Metal"):
        torch.compile(outer)(*(each.to("mps") for each in vectors(30, 20)))


@pytest.mark.parametrize(
    ("function", "length", "is_fused"),
    [
        (lambda x, y: outer(x, y).exp(), 2**16 - 1, True),
        (lambda x, y: outer(x, y).exp(), 2**16, False),
        (lambda x, y: outer(x, y).argmax(), 2**16 - 1, True),
        (lambda x, y: outer(x, y).argmax(), 2**16, False),
        (lambda x, y: outer(x, y).argmax(1), 2**17, True),
        (lambda x, y: outer(x, y).softmax(1), 2**17, True),
    ],
)
def test_the_code_for_real_sizes(function, length, is_fused, mps):
    torch._dynamo.reset()
    with inductor.patch(force_disable_caches=True, compile_threads=1):
        code = "".join(
            get_code(torch.compile(function), *(x.to(mps) for x in vectors(length, length)))
        )
    assert ("kernel void" in code, "= torch.ops.aten.mul" in code) == (is_fused, not is_fused)


def test_a_patched_process_and_a_stock_one_keep_their_own_graphs(tmp_path, mps):
    if not simulated_mps.is_loaded():
        pytest.skip("needs the simulated mps device")

    def run(first="", then="", **settings):
        """Whether the graph came from the cache, and whether attention was taken over."""
        done = run_python(
            f"""
            import sys, torch
            from tests.support import simulated_mps
            from tests.support.simulated_mps.inductor import running_metal
            simulated_mps.load()
            {first}
            assert "torch._inductor" not in sys.modules
            import torch._inductor.compile_fx
            {then}
            attend, x = torch.nn.functional.scaled_dot_product_attention, torch.randn(2, 24, 4)
            with running_metal():
                on_device = x.to("mps").requires_grad_()
                found = torch.compile(lambda x: attend(x, x, x))(on_device)
                found.sum().backward()  # Only then is the graph stored.
            torch.testing.assert_close(found.cpu(), attend(x, x, x))
            hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
            print(hits, "torch_tiled" in sys.modules and "attention" in torch_tiled.stats())
            """,
            TORCHINDUCTOR_CACHE_DIR=str(tmp_path),
            TORCHINDUCTOR_COMPILE_THREADS="1",
            **settings,
        )
        return done.stdout.split()

    small = {"TORCH_TILED_MAX_ELEMENTS": "500"}
    assert run() == ["0", "False"]
    assert run(first="import torch_tiled", **small) == ["0", "True"]
    assert run(then="import torch_tiled", **small) == ["1", "True"]
    assert run() == ["1", "False"]
    assert run(first="import torch_tiled") == ["0", "False"]
