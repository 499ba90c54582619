"""The six promises of docs/settings.md, in their order."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_tiled
from tests.promises.table import LARGE, MAX_ELEMENTS, OPS, SMALL, assert_same, for_each_op
from tests.support import simulated_mps
from tests.support.memory import peak_cpu_bytes
from tests.support.simd import force_simd_level
from tests.support.threads import threads
from tests.support.tiling import expect_tiling, patched, tiny, unpatched
from torch_tiled.backends.portable.topk import sorting_bytes
from torch_tiled.common import native
from torch_tiled.explanation.names import known_ops


def test_every_public_op_has_a_row():
    assert {op.public_name for op in OPS} == set(known_ops())


@for_each_op()
def test_nothing_oversize_reaches_the_device(op, mps):
    inputs = op.inputs(SMALL, mps)
    with unpatched(), tiny(mps, MAX_ELEMENTS), expect_tiling(op.public_name):
        found = op.run(inputs)
    assert_same(found, op.expected(inputs))


@for_each_op()
def test_small_views_of_an_oversize_storage(op, mps):
    def in_the_middle(values):
        storage = torch.empty(3 * values.numel() + MAX_ELEMENTS, device=mps)
        return storage[values.numel() :][: values.numel()].view(values.shape).copy_(values)

    inputs = [in_the_middle(each) for each in op.inputs(6)]
    with unpatched(), tiny(mps, MAX_ELEMENTS):
        found = op.run(inputs)
    assert_same(found, op.expected(inputs))


def stored_bytes(*tensors):
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@for_each_op(lambda op: not op.streams)
@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_scratch_stays_within_the_budget(op, backend):
    budget = 2**20
    inputs = [each.requires_grad_(op.differentiable) for each in op.inputs(LARGE)]
    with torch_tiled.config(memory_budget=budget, backend=backend):
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x) or x, lambda x: x
        )
        with hooks, peak_cpu_bytes() as peak:
            results = tree_leaves(op.call(*inputs))
        kept = stored_bytes(*saved, *results, *inputs) - stored_bytes(*results, *inputs)
        assert kept <= stored_bytes(*inputs) / 4
        assert peak.bytes - kept - stored_bytes(*results) <= budget
        for result in filter(lambda each: each.requires_grad, results):
            weights = torch.ones_like(result)
            with peak_cpu_bytes() as peak:
                gradients = torch.autograd.grad(result, inputs, weights)
            assert peak.bytes - sum(each.nbytes for each in gradients) <= budget


SORTING_CALLS = {
    "knn": lambda x: torch_tiled.knn(x[:30], x, 100, metric="inner_product"),
    "radius": lambda x: torch_tiled.radius(x[:30], x[:300], torch.inf),
    "quantile": lambda x: torch_tiled.quantile(x.view(8, -1), 0.3, 1),
    "its gradient": lambda x: torch.func.grad(torch_tiled.quantile)(x, 0.3),
}


@pytest.mark.parametrize("name", SORTING_CALLS)
def test_scratch_counts_the_temporaries_of_a_metal_sort(name, mps, monkeypatch):
    sorts, budget = [], 2**18

    def with_temporaries(method):
        def call(values, *args, **kwargs):
            room = values.new_empty(values.numel() * sorting_bytes(values.dtype), dtype=torch.uint8)
            sorts.append(len(room))
            return method(values, *args, **kwargs)

        return call

    for method in ("sort", "topk"):
        monkeypatch.setattr(torch.Tensor, method, with_temporaries(getattr(torch.Tensor, method)))
    points = torch.randint(3, (2000, 8)).float().to(mps)
    with torch_tiled.config(memory_budget=budget), simulated_mps.watch() as seen:
        results = tree_leaves(SORTING_CALLS[name](points))
    assert sorts and seen.peak_bytes - stored_bytes(*results) <= budget


@for_each_op()
def test_tiling_does_not_change_the_answer(op):
    inputs = op.inputs(3 * SMALL)
    whole = op.run(inputs)
    for backend in ("auto", "portable"):
        with torch_tiled.config(max_elements=1000, backend=backend), expect_tiling(op.public_name):
            assert_same(op.run(inputs), whole)
    with torch_tiled.config(max_inner=3, memory_budget="100 KiB"):
        assert_same(op.run(inputs), whole)
    for level in native.simd_levels():
        with force_simd_level(level):
            assert_same(op.run(inputs), whole)
    with threads(3):
        first, again = op.run(inputs), op.run(inputs)
    assert_same(first, whole)
    assert all(map(torch.equal, first, again))


# Three refuse it. The table moves its NF4 weight in the call, which `torch.func` would wrap.
_NOT_TWICE = "attention", "cdist", "fake_quantize", "nf4_linear"


@for_each_op(lambda op: op.differentiable and op.public_name not in _NOT_TWICE)
def test_forward_mode_twice_agrees_with_reverse_over_forward(op):
    inputs = tuple(op.inputs(SMALL))
    directions = tuple(each.cos() for each in inputs)

    def total(*given):
        (result,) = (each for each in tree_leaves(op.call(*given)) if each.is_floating_point())
        return result.sin().mean()

    def slope(*given):
        return torch.func.jvp(total, given, directions)[1]

    grads = torch.func.grad(slope, tuple(range(len(inputs))))(*inputs)
    expected = sum((grad * each).sum() for grad, each in zip(grads, directions, strict=True))
    assert_same(torch.func.jvp(slope, inputs, directions)[1], expected)


@for_each_op(lambda op: op.traceable)
def test_vmap(op):
    samples = [op.inputs(SMALL), [each.flip(-1) + 0.5 for each in op.inputs(SMALL)]]
    with tiny("cpu", MAX_ELEMENTS), expect_tiling(op.public_name):
        found = torch.func.vmap(op.call)(*map(torch.stack, zip(*samples, strict=True)))
    for number, sample in enumerate(samples):
        assert_same([each[number] for each in tree_leaves(found)], op.stock(*sample))


@for_each_op(lambda op: op.traceable)
def test_compile_without_a_graph_break(op):
    torch.compiler.reset()
    inputs = op.inputs(SMALL)
    compiled = torch.compile(op.call, fullgraph=True, backend="aot_eager")
    with tiny("cpu", MAX_ELEMENTS), expect_tiling(op.public_name):
        found = op.run(inputs, compiled)
    assert_same(found, op.expected(inputs))


@for_each_op(lambda op: not op.streams)
def test_autocast(op):
    inputs = op.inputs(SMALL)
    with torch.autocast("cpu", torch.bfloat16):
        expected = op.expected(inputs)
        with tiny("cpu", MAX_ELEMENTS), expect_tiling(op.public_name):
            found = op.run(inputs)
    if expected[0].dtype != torch.bfloat16:
        return assert_same(found, expected)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=theirs.abs().max().item() * 2**-6)


@for_each_op()
def test_inference_mode(op, device):
    with torch.inference_mode():
        inputs = op.inputs(SMALL, device)
        with tiny(device, MAX_ELEMENTS), expect_tiling(op.public_name):
            found = op.call(*inputs)
    assert_same(found, op.stock(*op.inputs(SMALL)))


@for_each_op()
def test_empty_inputs(op, device):
    inputs = op.inputs(0, device)
    if op.takes_empty:
        return assert_same(op.run(inputs), op.expected(inputs))
    for call in (op.stock, op.call):
        with pytest.raises((IndexError, RuntimeError)):
            call(*inputs)


def _reversed_in_memory(values):
    order = list(reversed(range(values.dim())))
    return values.permute(order).contiguous().permute(order)


LAYOUTS = {
    "transposed": _reversed_in_memory,
    "strided": lambda values: torch.stack([-values, values], -1)[..., 1],
    "expanded": lambda values: values[:1].expand(values.shape),
}


@for_each_op()
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(op, layout, device):
    inputs = [LAYOUTS[layout](each) for each in op.inputs(SMALL, device)]
    # An op may well do an expanded input's work only once.
    must_tile = [] if layout == "expanded" else [op.public_name]
    with tiny(device, MAX_ELEMENTS), expect_tiling(*must_tile):
        found = op.run(inputs)
    assert_same(found, op.expected(inputs))


@for_each_op(lambda op: op.stock_is_patched)
def test_the_patch_takes_unsafe_calls(op, mps):
    inputs = op.inputs(SMALL, mps)
    with tiny(mps, MAX_ELEMENTS):
        found = op.run(inputs, op.stock)
        if simulated_mps.is_loaded():
            with unpatched(), pytest.raises(simulated_mps.Violation):
                op.run(inputs, op.stock)
    assert_same(found, op.expected(inputs))


@for_each_op(lambda op: op.stock_is_patched)
def test_the_patch_leaves_safe_calls_alone(op):
    inputs = op.inputs(SMALL)
    expected, before = op.expected(inputs), dict(torch_tiled.stats())
    with patched("cpu"):
        found = op.run(inputs, op.stock)
    assert dict(torch_tiled.stats()) == before
    assert all(map(torch.equal, found, expected))


@for_each_op()
def test_bad_arguments_are_refused_before_any_work(op):
    call, kind = op.bad
    before = dict(torch_tiled.stats())
    with pytest.raises(kind, match=f"^{op.public_name}: "):
        call(*op.inputs(SMALL))
    assert dict(torch_tiled.stats()) == before


@for_each_op(lambda op: not op.streams)
def test_a_list_is_no_tensor(op):
    first, *others = op.inputs(SMALL)
    with pytest.raises(TypeError, match="must be a Tensor, but got list"):
        op.call(first.tolist(), *others)


@for_each_op(lambda op: op.huge)
def test_a_result_that_cannot_fit_is_refused_at_once(op, device):
    inputs = [torch.ones((), device=device).expand(shape) for shape in op.huge]
    with pytest.raises(torch_tiled.ResultTooLargeError, match=f"^{op.public_name}: "):
        op.call(*inputs)
