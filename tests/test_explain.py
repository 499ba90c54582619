"""`explain` of functions and modules. The plans of single ops are tested with those ops."""

import copy
import dataclasses
import inspect
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_tiled
from tests.support import simulated_mps
from tests.support.tiling import playing
from torch_tiled import explain, table
from torch_tiled.explanation import names
from torch_tiled.tiling import Plan

PAST = 46341  # A square of this side has just over 2**31 elements.


def meta(*shape, dtype=torch.float32, **options):
    return torch.empty(shape, dtype=dtype, device="meta", **options)


def here(offset):
    return f"test_explain.py:{inspect.currentframe().f_back.f_lineno + offset}"


def actions(function, *args, device="mps", **kwargs):
    return [(row.op, row.action) for row in explain(function, *args, device=device, **kwargs)]


def test_each_oversize_op_has_a_row_with_its_line_and_action():
    def program(x):
        for _ in range(3):
            lower = x.tril()
        lower[:10].relu()
        lower.flatten().roll(1).median()

    rows = explain(program, meta(PAST, PAST, dtype=torch.int8), device="mps")
    with torch_tiled.config(fallback="error"):
        assert ("median", "error") in actions(program, meta(PAST, PAST, dtype=torch.int8))
    listed = [(row.op, row.line, row.calls, row.action) for row in rows]
    assert listed[0] == ("tril", here(-8), 3, "tiles") and rows[0].plan.tile_count > 1
    assert listed[-1] == ("median", here(-7), 1, "host")
    assert rows[0].shape == (PAST, PAST) and rows[0].why == "large operand"
    heading, first, *others = str(rows).splitlines()
    assert heading.split()[:3] == ["op", "why", "line"] and len(others) == len(rows) - 1
    assert first.split()[:6] == ["tril", "large", "operand", rows[0].line, "46341x46341", "3"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        rows[0].op = "triu"


@pytest.mark.parametrize("device", ["mps", "cpu", "cuda"])
def test_a_result_that_cannot_fit_is_listed_even_where_its_op_is_safe(device):
    def program(x):
        return (x[:, None] - x).mT, torch.ones(2**22, 2**22, device=device), x.to(device)

    # Earlier versions also fill unsafely.
    with playing("2.13"), torch_tiled.config(defer_above="never"):
        found = actions(program, meta(2**22), device=device)
    assert found == [("sub", "too large"), ("ones", "too large")]


def test_a_fault_that_a_copy_cures_needs_no_tiles():
    assert actions(lambda x: torch.bmm(x.expand(2, 5, 5), x.mT), meta(2, 1, 5)) == [
        ("bmm", "stock")
    ]


def test_a_program_within_the_limits_has_no_rows():
    rows = explain(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), meta(2, 3, 8, 8), device="mps")
    assert len(rows) == 0 and str(rows) == "No op is oversize."


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("item", lambda x: 1 if x > 0 else 2),
        ("nonzero", torch.nonzero),
        ("masked_select", lambda x: x.masked_select(x > 0)),
        ("tolist", lambda x: x.tolist()),
        ("format", lambda x: f"loss {x:.3f}"),
        ("cpu", lambda x: x.view(1).cpu().numpy()),
        ("radius", lambda x: torch_tiled.radius(x.view(1, 1), x.view(1, 1), 1.0)),
    ],
)
def test_a_step_that_depends_on_data_ends_the_list(name, read):
    def program(x):
        total = x.sum()
        try:
            read(total)
        except Exception:
            pytest.fail("the program could catch it")
        x.tril()

    assert actions(program, meta(PAST, PAST)) == [("sum", "tiles"), (name, "unknown")]


def test_a_stream_has_its_plan_and_ends_the_list():
    rows = explain(lambda x: [*torch_tiled.iter_cdist(x, x)], meta(10**6, 3), device="mps")
    assert [(row.action, row.line) for row in rows] == [("tiles", here(-1)), ("unknown", here(-1))]


def test_small_tensors_on_the_host_still_steer_the_program():
    schedule = torch.tensor([2, 1])

    def program(x):
        count = torch.zeros((), dtype=torch.int64)
        count += schedule.sum()
        for _ in range(count):
            x.sum()
        schedule.add_(1)  # Not carried out, and so no longer known.
        return schedule.tolist()

    rows = explain(program, meta(PAST, PAST), device="mps")
    assert [(row.op, row.calls) for row in rows] == [("sum", 3), ("tolist", 1)]
    assert schedule.tolist() == [2, 1]


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.sum()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.AvgPool2d(2))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.head, self.factor = nn.Linear(8, 50), nn.Parameter(torch.ones(()))

    def forward(self, x):
        tokens = checkpoint(self.images, x, use_reentrant=False).flatten(2).mT
        self.latest = Scale.apply(self.encoder(tokens), self.factor)
        return self.head(self.latest).flatten(0, 1)


def training(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x, labels):
        F.cross_entropy(model.to(x.device)(x), labels).backward()
        optimizer.step()

    return step, optimizer


def test_the_rows_are_the_calls_that_the_patch_takes_over(mps):
    inputs = torch.randn(2, 2, 18, 18), torch.randint(50, (128,))
    step, _ = training(Model().to(mps))
    with simulated_mps.tiny(2000):
        rows = explain(step, *inputs, device="mps")
        torch_tiled.stats(reset=True)
        step(*(each.to(mps) for each in inputs))
    calls = dict.fromkeys((row.op for row in rows), 0)
    for row in rows:
        calls[row.op] += row.calls
    assert calls == {op: each.calls for op, each in torch_tiled.stats().items()}
    assert {"convolution_backward", "attention_backward", "linear", "nll_loss"} <= calls.keys()


def test_a_real_model_its_optimizer_and_the_random_state_stay_as_they_were():
    model, x = Model(), torch.randn(2, 2, 18, 18, requires_grad=True)
    step, optimizer = training(model)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch_tiled.config(max_elements=2000):
        rows = explain(lambda x: step(x, torch.randint(50, (128,)).to("mps")), x, device="mps")
    assert rows and "unknown" not in {row.action for row in rows}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(each.grad is None for each in (x, *model.parameters()))
    assert not optimizer.state and not hasattr(model, "latest")
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_composite_ops_are_judged_whole_in_every_mode(mode):
    def program(x, weight):
        with mode():
            F.linear(x, weight)
            F.scaled_dot_product_attention(x[None], x[None], x[None])

    x = meta(PAST, 20, dtype=torch.half)
    assert [op for op, _ in actions(program, x, x)] == ["linear", "attention"]


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_attention_that_the_device_fuses_is_not_listed(device):
    queries, keys = meta(1, 256, 8, 64), meta(1, 1, 2**19, 64)
    attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
    with torch_tiled.config(memory_budget="1GB"):
        assert actions(attend, queries, keys, keys, device=device) == []
        assert actions(attend, queries, keys, keys, None, 0.1, device=device) == [
            ("attention", "tiles")
        ]


@pytest.mark.skipif(not simulated_mps.is_loaded(), reason="plans for a Mac with 24 GB")
def test_our_own_ops_are_listed_when_they_need_tiles():
    weight = torch_tiled.quant.to_nf4(torch.randn(64, 64))

    def program(x):
        torch_tiled.knn(x[:10], x[:10], 3)
        torch_tiled.knn(x, x[:PAST], 1)
        F.linear(x, weight)

    with torch_tiled.config(backend="portable"):
        assert actions(program, meta(2**25, 64)) == [("knn", "tiles"), ("nf4_linear", "tiles")]


def test_names_of_patched_ops():
    assert actions("topk", meta(3, 2**30), k=10) == [("topk", "tiles")]
    images, weight = meta(1, 3, 30000, 30000), meta(1, 3, 3, 3)
    for options in ([], [None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1]):
        assert actions("convolution", images, weight, *options) == [("convolution", "tiles")]
    for name in set(table.all_names()) - {table.UNKNOWN.names, "linalg_polar"}:  # Of torch 2.14.
        assert callable(names.our_op(name) or names.torchs_op(name))


def test_only_our_ops_and_torchs_give_a_plan():
    def mm(a, b):
        return (a @ b).tril()

    x = meta(3, 3)
    for op in ("mm", torch.mm, torch.Tensor.mm, torch.ops.aten.mm, torch_tiled.mm):
        assert isinstance(explain(op, x, x), Plan)
    assert explain(mm, x, x) == ()


def test_an_error_of_the_program_passes_and_leaves_torch_as_it_was():
    with pytest.raises(RuntimeError, match="same reduction dim"):
        explain(lambda x: x @ x, meta(3, 4))
    x = meta(2, 3, requires_grad=True)
    assert "Mm" in F.linear(x, x).grad_fn.name() and torch.ones(2**17).is_cpu


def test_a_lazy_module_is_refused_and_still_works():
    layer = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="Call it once first"):
        explain(layer, meta(2, 4))
    assert layer(torch.ones(2, 4)).isfinite().all() and layer.weight.is_cpu


def test_a_generator_of_the_program_does_not_advance():
    generator = torch.Generator()
    before = generator.get_state()
    explain(lambda: torch.rand(3, generator=generator))
    assert torch.equal(generator.get_state(), before)


def test_other_threads_compute_meanwhile():
    found = []

    def program(x):
        thread = threading.Thread(target=lambda: found.append(torch.ones(2**17).sum().item()))
        thread.start()
        thread.join()

    explain(program, meta(1))
    assert found == [2**17]
