"""`explain` tells what a run would defer and build, as `run`'s table then shows it."""

import contextlib
import inspect

import pytest
import torch
import torch.nn.functional as F

import torch_tiled
from tests.support.processes import run_python
from tests.support.tiling import patched, skip_without_mps_kernel
from torch_tiled import explain
from torch_tiled.common import history


def meta(*shape):
    return torch.empty(shape, device="meta")


def here(offset):
    return f"test_explain_deferral.py:{inspect.currentframe().f_back.f_lineno + offset}"


def search(x, y):
    torch.cdist(x, y).topk(3, largest=False).values.sum().backward()


def attention(x, y):
    scores = torch.bmm(x[None], y[None].mT)
    torch.bmm(scores.softmax(-1), y[None]).sum().backward()


def contrastive_loss(x, y):
    labels = torch.arange(len(x), device=x.device) % len(y)
    F.cross_entropy(F.linear(x, y) / 0.07, labels).backward()


def kernel_sum(x, y):
    for _ in range(2):
        (x[:, None] - y[None]).pow(2).sum(-1).neg().exp().sum(1)


def mask_and_small_views(x, y):
    scores = x @ y.T
    torch.fft.rfft(scores[0])
    (scores > 0).T.any(1)


def without_a_rule(x, y):
    scores = (x @ y.T).detach().T
    for _ in range(2):  # Only the first builds it.
        torch.linalg.qr(scores)


def rows_and_the_whole(x, y):
    ordered = (x @ y.T).detach().sort(1).values
    ordered.flatten().cumsum(0)


def cache(x, y):
    stored = torch.zeros(len(x), len(y), device=x.device)
    stored.add_(1)
    stored[:, :8] = x.detach()
    stored.exp()


def gradient_of_a_table(x, y):
    table = torch.randn(len(x), len(y), device=x.device, requires_grad=True)
    ((x @ y.T).detach() * table).sum().backward()


def attention_with_a_large_mask(x, y):
    F.scaled_dot_product_attention(x[None], y[None], y[None], x @ y.T)


def in_inference_mode(x, y):
    with torch.inference_mode():
        torch.einsum("ik,jk->ij", x, y).exp().amax(0)
        torch.cdist(x, y).argmin(1)


PROGRAMS = [
    search,
    attention,
    contrastive_loss,
    kernel_sum,
    mask_and_small_views,
    without_a_rule,
    rows_and_the_whole,
    cache,
    gradient_of_a_table,
    attention_with_a_large_mask,
    in_inference_mode,
]


@contextlib.contextmanager
def by_the_patch(device):
    with patched(device), torch_tiled.config(defer_above="256 KiB", memory_budget="8 MiB"):
        yield


@contextlib.contextmanager
def by_the_context(device):
    with torch_tiled.config(memory_budget="256 KiB"), torch_tiled.deferred():
        yield


@pytest.mark.parametrize("way", [by_the_patch, by_the_context])
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_rows_are_those_of_a_run(program, way, device, monkeypatch):
    if program is without_a_rule:
        skip_without_mps_kernel(device, "linalg_qr")
    x, y = (torch.randn(n, 8, device=device, requires_grad=True) for n in (600, 500))
    monkeypatch.setattr(history, "_entries", {})
    with way(device):
        rows = explain(program, x, y)
        assert not history._entries.values()
        program(x, y)
    kinds = "deferred", "materialized"
    told = [(r.op, r.why, r.line, [*r.shape], r.calls, r.action) for r in rows if r.action in kinds]
    seen = [tuple(vars(each).values()) for each in history._entries.values() if each.route in kinds]
    # Under a dispatch mode, torch's backward formulas call `new_zeros` for `zeros`.
    told = [(op.removeprefix("new_"), *others) for op, *others in told]
    seen = [(op.removeprefix("new_"), *others) for op, *others in seen]
    assert told == seen and told[0][-1] == "deferred"


def test_a_result_that_cannot_be_built_names_the_line_that_needs_it():
    def program(x, y):
        distances = torch.cdist(x, y)
        distances.topk(3, largest=False)
        torch.linalg.qr(distances)

    made, needed, *_ = explain(program, meta(100_000, 100), meta(200_000, 100), device="mps")
    assert (made.op, made.line, made.action) == ("cdist", here(-5), "deferred")
    assert (needed.op, needed.line, needed.action) == ("linalg_qr", here(-4), "too large")
    assert needed.shape == (100_000, 200_000) and needed.detail.startswith("74.5 GiB")


@pytest.mark.parametrize(("device", "setting"), [("mps", "never"), ("cpu", "1 MiB")])
def test_only_a_patched_device_with_a_threshold_defers(device, setting):
    def actions(function):
        return [row.action for row in explain(function, meta(2**22), device=device)]

    with torch_tiled.config(defer_above=setting):
        assert actions(lambda x: x[:, None] - x) == ["too large"]
        assert actions(torch_tiled.deferred()(lambda x: x[:, None] - x)) == ["deferred"]


def test_backward_keeps_the_threshold_of_a_context_that_has_ended():
    def program(x):
        with torch_tiled.deferred():
            loss = (x @ x.T).max(1).values.sum()
        loss.backward()

    with torch_tiled.config(memory_budget="1 MiB"):
        rows = explain(program, meta(2000, 8).requires_grad_(), device="cpu")
    found = [(row.op.removeprefix("new_"), row.action) for row in rows]  # That varies with torch.
    assert found == [("mm", "deferred"), ("zeros", "deferred")]


def test_inference_mode_in_a_process_that_has_not_patched_the_cpu():
    """There torch's `cdist` has no kernel for the CPU, and reaches the dry run as a composite."""
    run_python("""
        import torch, torch_tiled
        x = torch.empty(100_000, 8, device="meta")
        nearest = torch.inference_mode()(lambda x: torch.cdist(x, x).argmin(1))
        rows = torch_tiled.explain(nearest, x, device="mps")
        assert [(row.op, row.action) for row in rows] == [("cdist", "deferred")], rows
    """)
