"""Writes, autograd's modes and hooks, checkpoints and the context itself behave as in stock."""

import _thread
import copy
import io
import re
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import torch_tiled
from tests.deferring.comparing import (
    BUDGET,
    COLUMNS,
    DIMS,
    ROWS,
    assert_like_stock,
    deferring,
    inputs,
    materialized,
    points,
)
from tests.support.memory import peak_cpu_bytes
from torch_tiled import Deferred, ResultTooLargeError
from torch_tiled.common import history


def huge():
    """Its product with itself would take 4 TB."""
    return torch.rand(2**20, 1).fill_(1)


def test_only_a_result_over_the_budget_and_larger_than_its_inputs_is_deferred():
    x, y = inputs()
    with deferring():
        assert isinstance(x @ y.T, Deferred)
        assert type(x[:30] @ y.T) is torch.Tensor
        assert type(torch.rand(ROWS, 100) @ torch.rand(100, COLUMNS)) is torch.Tensor
    with torch_tiled.config(memory_budget=BUDGET):
        assert type(x @ y.T) is torch.Tensor


def test_it_decorates_nests_and_belongs_to_its_thread():
    x, y = inputs()
    kinds = []

    @torch_tiled.deferred()
    def product(depth):
        thread = threading.Thread(target=lambda: kinds.append(type(x @ y.T)))
        thread.start()
        thread.join()
        return product(depth - 1) + 1 if depth else x @ y.T

    with torch_tiled.config(memory_budget=BUDGET):
        result = product(1)
    assert isinstance(result, Deferred) and kinds == [torch.Tensor] * 2
    torch.testing.assert_close(result.sum(1), (x @ y.T + 1).sum(1))


def test_questions_and_printing_build_nothing():
    with deferring():
        d = huge().requires_grad_() @ huge().T
        assert f"{d}" == str(d) == repr(d) and "[1048576, 1048576]" in repr(d)
        assert (len(d), d.size(1), d.ndim, d.numel()) == (2**20, 2**20, 2, 2**40)
        assert d.requires_grad and not d.is_leaf and d.is_floating_point()
        assert d.new_ones(2).tolist() == torch.ones(2).type_as(d).to(d).tolist() == [1, 1]
        assert d[5, -3:].tolist() == [1, 1, 1]


def test_a_result_that_cannot_be_built_names_the_op_and_stays_usable():
    with deferring():
        d = huge() @ huge().T
    words = r"^unique needs the whole.* \[1048576, 1048576\].*4\.0+ TiB"
    words += r".*made at (\S+) and is needed at (\S+)\."
    with pytest.raises(ResultTooLargeError, match=words) as error:
        d.T.unique()
    made, needed = re.search(words, str(error.value)).groups()
    assert (
        made.startswith("test_programs.py:")
        and needed.startswith("test_programs.py:")
        and made < needed
    )
    with pytest.raises(ResultTooLargeError, match=r"^materialize"):
        d.materialize()
    assert d[0, 0] == 1


def test_it_materializes_once_and_says_why(monkeypatch):
    monkeypatch.setattr(history, "_entries", {})
    x, y = inputs()
    torch_tiled.stats(reset=True)
    with deferring():
        d = torch.mm(x, y.T)
        transposed = d.T
        d.unique(), d.sort(), transposed.unique()
    assert type(d.materialize()) is torch.Tensor and d.materialize() is d.materialize()
    assert materialized() == ["unique"] and torch_tiled.stats()["unique"].calls == 1
    assert torch_tiled.stats()["mm"].route == "deferred"
    rows = [(each.op, each.route, each.line.split(":")[0]) for each in history._entries.values()]
    here = "test_programs.py"
    assert rows == [("mm", "deferred", here), ("unique", "materialized", here)]


def test_other_libraries_get_the_values():
    x, y = (each.detach() for each in inputs())
    file = io.BytesIO()
    with deferring():
        torch.save(x @ y.T, file)
        found = [np.asarray(x @ y.T), copy.deepcopy(x @ y.T), torch.nn.Parameter(x @ y.T) * 1]
        found.append(torch_tiled.mm(x @ y.T, torch.eye(COLUMNS)))
    found.append(torch.load(io.BytesIO(file.getvalue())))
    with deferring():
        found.append(torch.from_dlpack(x @ y.T))
        d = x @ y.T
        _row, column = d[1], d[:, 2]
        assert torch.from_dlpack(column)[1] == column[1]
        with pytest.raises(RuntimeError, match="Cannot access data pointer"):
            torch.utils.dlpack.to_dlpack(x @ y.T)  # It passes `__torch_function__` by.
    for each in found:
        torch.testing.assert_close(torch.as_tensor(each), x @ y.T)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_can_become_the_data_of_a_parameter(mode, device):
    x, y = (each.to(device) for each in inputs())
    inside, outside = (torch.nn.Parameter(x.new_ones(ROWS, COLUMNS)) for _ in range(2))
    with mode():
        with deferring():
            inside.data = inside.data + x @ y.T
            update = x @ y.T
        outside.data = outside.data + update
    for each in inside, outside:
        torch.testing.assert_close(each.detach(), (1 + x @ y.T).detach())


def _fused_step(x):
    x.grad = torch.ones_like(x)
    torch.optim.Adam([x], lr=1, fused=True).step()


CHANGES = {
    "in place": lambda x, array: x.detach().add_(1),
    ".data in place": lambda x, array: x.data.add_(1),
    ".data replaced": lambda x, array: setattr(x, "data", x.data + 1),
    "fused optimizer": lambda x, array: _fused_step(x),
    "an earlier NumPy view": lambda x, array: array.__iadd__(1),
    "a later NumPy view": lambda x, array: x.detach().numpy().__iadd__(1),
}


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_later_write_to_an_input_does_not_reach_the_result(name, is_inference):
    with torch.inference_mode(is_inference):
        given = [
            torch.randn(shape) for shape in [(ROWS, DIMS), (COLUMNS, DIMS), (ROWS, COLUMNS), ()]
        ]
        x, y, matrix, number = given
        arrays = [each.numpy() if "earlier" in name else None for each in given]
        expected = ((x @ y.T + matrix) * number).sum(1)
        with deferring():
            d = (x @ y.T + matrix) * number
        for each, array in zip(given, arrays, strict=True):
            before = each.clone()
            CHANGES[name](each, array)
            assert (each != before).all()
    torch.testing.assert_close(d.sum(1), expected)


def through_a_view(d):
    view, earlier = d.T, d * 1
    view.mul_(2)
    d += 1
    return d, view, earlier, d[1:].sum(0)


def rows_follow_their_matrix(d):
    row, diagonal = d[3], d.diagonal()
    d.mul_(2)
    return row, diagonal


def copies_are_their_own(d):
    for each in d.T.contiguous(), d.clone(), d[:, :3].reshape(-1), d.diagonal().contiguous():
        each.zero_()
    d[[1, 2]].zero_()
    return d.sum(1)


def through_a_row(d):
    d[3].mul_(2)
    d.diagonal().zero_()
    return d.sum(1)


def through_a_slice(d):
    view = d.T
    d[:, 1:] *= 2
    d[0, 0] = 5
    return view.sum(1)


def through_chunks(d):
    d = d.detach()
    for number, chunk in enumerate(d.split(10)):
        chunk.add_(number)
    return d.sum(1)


def unseen_by_autograd(d):
    with torch.no_grad():
        d.mul_(2)
    d.data.T.add_(1)
    return d.sin().sum(1)


def through_the_data_of_a_part(d):
    d.diagonal().data.fill_(-9)
    return d.sum(1)


def through_the_data_of_a_kept_part(d):
    column = d[:, 0]
    column.data.zero_()
    return d.sum(1), column


def from_one_part_to_another(d):
    row, column, diagonal = d[3], d[:, 3], d.diagonal()
    row.mul_(2)
    first = column[1:] * 1
    diagonal[2:].add_(1)
    d[3, 3].data.sub_(5)
    return first, row * 1, column * 1, f"{column[3]:.2f}" == f"{row[3]:.2f}"


def from_the_built_result_to_a_part(d):
    row = d[3]
    d.detach().unique()
    d.T[2].mul_(2)
    d.detach().unbind()[3].add_(1)
    return row * 1


def among_detached_views(d):
    detached = d.detach()
    view, row = detached.T, detached[2]
    detached.add_(d.mean(0))
    return view.sum(1), row, d.sum(1)


def after_it_was_built(d):
    view, row = d.T, d[0]
    d.detach().unique()
    d.mul_(3)
    d[:].add_(1)
    return view.sum(1), row


@pytest.mark.parametrize(
    ("program", "builds"),
    [
        *(
            (each, False)
            for each in (through_a_view, rows_follow_their_matrix, copies_are_their_own)
        ),
        *((each, False) for each in (through_a_row, through_a_slice, through_chunks)),
        *((each, False) for each in (through_the_data_of_a_part, through_the_data_of_a_kept_part)),
        *(
            (each, False)
            for each in (unseen_by_autograd, among_detached_views, from_one_part_to_another)
        ),
        *((each, True) for each in (after_it_was_built, from_the_built_result_to_a_part)),
    ],
)
def test_writes_reach_what_they_reach_in_stock(program, builds, device):
    assert_like_stock(lambda x, y: program(x @ y.T), *inputs(), builds=builds, device=device)


@pytest.mark.parametrize(
    "draw",
    [
        lambda d: F.dropout(d, 0.3),
        lambda d: d * torch.rand_like(d).gt(0.3),
        lambda d: d * torch.full_like(d, 0.7).bernoulli(),
    ],
)
def test_a_random_op_draws_by_position(draw, device):
    x, y = (each.detach().to(device).abs().requires_grad_() for each in inputs())
    torch_tiled.stats(reset=True)
    with deferring():
        found = []
        for seed in 1, 1, 2:
            torch.manual_seed(seed)
            found.append(draw(x @ y.T))
        d, sums = found[0], found[0].sum(0)
        (grad,) = torch.autograd.grad(d.sum(), x)
        assert d.equal(found[1]) and not d.equal(found[2]) and not d.equal(draw(x @ y.T))
    assert not materialized()
    factors = (d.materialize() / (x @ y.T)).detach()
    assert 0.26 < (factors == 0).float().mean() < 0.34
    assert len((factors == 0).cpu().unique(dim=0)) == ROWS  # No cell repeats another.
    torch.testing.assert_close((sums, grad), (d.materialize().sum(0), factors @ y.detach()))


def test_a_learnt_temperature_gets_its_gradient(device):
    def program(x, y, scale):
        return (x @ y.T * scale.exp()).logsumexp(1)

    assert_like_stock(program, *inputs(), points(), device=device)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_multi_head_attention_defers_its_scores(mode):
    layer = torch.nn.MultiheadAttention(4, 2)

    def program(x, y):
        with mode():
            mask = torch.ones(ROWS, COLUMNS, dtype=torch.bool).triu(3)
            return [each.clone() for each in layer(x, y, y, attn_mask=mask)]

    assert_like_stock(program, points(ROWS, 4), points(COLUMNS, 4))


def test_a_maximum_gets_its_gradient_though_backward_takes_other_blocks():
    x, y = points(700, 96), points(900, 96)
    expected = torch.autograd.grad(torch.cdist(x, y).amax(1).sum(), [x, y])
    with deferring("2 MiB"):
        total = torch.cdist(x, y).amax(1).sum()
    with torch_tiled.config(max_elements=15000):
        torch.testing.assert_close(torch.autograd.grad(total, [x, y]), expected)


def test_grad_modes_act_as_when_each_op_was_called():
    def program(x, y):
        d = x @ y.T
        with torch.no_grad():
            constant, unrecorded, total = d.exp(), x @ y.T, d.sum(1)
        with torch.inference_mode():
            inferred, mean = (x @ y.T).tanh(), d.mean(0)
            mean = mean + F.cosine_similarity(d, inferred, 0)
        assert mean.is_inference()
        return (d * constant + unrecorded + inferred - d.detach() ** 2).sum(0), total, mean.clone()

    assert_like_stock(program, *inputs())


def test_autocast_acts_as_when_each_op_was_called():
    def program(x, y):
        exact = x @ y.T
        with torch.autocast("cpu", torch.bfloat16):
            rounded, distances = F.linear(x, y, y[:, 0]), torch.cdist(x, y)
            loss = F.cross_entropy(rounded, torch.arange(ROWS))
            inside = exact.sum(1), exact @ y, rounded.softmax(1).amax(0)
            inside += F.cosine_similarity(rounded, exact), F.normalize(rounded).sum(0), x.inner(y)
        return loss, inside, rounded.float().mean(1), distances.sum(1)

    assert_like_stock(program, *inputs(), rtol=3e-2)
    x, y = inputs()
    with deferring():
        d = x @ y.T
        with torch.autocast("cpu", torch.bfloat16):
            total = d.sum(1)
    torch.testing.assert_close(total, x @ y.sum(0))


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("where", ["around", "inside", "nested"])
def test_a_checkpoint_defers_again_in_backward(where, use_reentrant):
    def layer(x, y):
        return (x.sin() @ y.T).softmax(1) @ y

    def own_context(x, y):
        dense = (x @ y.T).tanh() @ y
        with deferring():
            return layer(dense, y)

    def outer(x, y):
        return checkpoint(layer, layer(x, y), y, use_reentrant=use_reentrant).cos()

    x, y = inputs()
    function = {"around": layer, "inside": own_context, "nested": outer}[where]
    function(x, y).sum().backward()
    expected, x.grad, y.grad = (x.grad, y.grad), None, None
    torch_tiled.stats(reset=True)
    with torch.enable_grad() if where == "inside" else deferring():
        loss = checkpoint(function, x, y, use_reentrant=use_reentrant).sum()
    loss.backward()
    assert torch_tiled.stats()["softmax_backward"].route == "deferred" and not materialized()
    torch.testing.assert_close((x.grad, y.grad), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_deferred_result_may_enter_and_leave_a_checkpoint(use_reentrant):
    def program(x, y):
        d = checkpoint(lambda x, y: (x @ y.T).sin(), x, y, use_reentrant=use_reentrant)
        total = checkpoint(lambda d: d.exp().sum(1).log(), d, use_reentrant=use_reentrant)
        other = x @ y.T
        both = checkpoint(lambda d: d.sum(0) * d.sort()[0][0], other, use_reentrant=use_reentrant)
        return total, d.cumsum(0), both

    assert_like_stock(program, *inputs())


def test_a_checkpoint_that_defers_by_itself_keeps_the_budget_of_its_forward():
    layer = torch_tiled.deferred()(lambda x, y: (x @ y.T).tanh().sum(1))
    assert_like_stock(lambda x, y: checkpoint(layer, x, y, use_reentrant=False), *inputs())


def test_a_search_does_not_disturb_a_checkpoint():
    def program(x, y):
        d = torch.cdist(x, y)
        return checkpoint(lambda d: d.sum(1) * d.min(1).values, d, use_reentrant=False), d.min(0)

    assert_like_stock(program, *inputs())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_sequence_of_checkpoints(use_reentrant):
    def program(x, y):
        layers = [lambda x: (x @ y.T).softmax(1) @ y] * 4
        return checkpoint_sequential(layers, 2, x, use_reentrant=use_reentrant)

    assert_like_stock(program, *inputs())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        ctx.save_for_backward(x)
        return how(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0].cos(), None


@pytest.mark.parametrize("how", [torch.sin, lambda x: x, lambda x: x.view_as(x), torch.sum])
def test_a_custom_function_keeps_its_gradient(how):
    assert_like_stock(
        lambda x, y: (Reversed.apply((x @ y.T).mul_(2), how) * 3).sum(), *inputs(), builds=None
    )


class Squared(torch.autograd.Function):
    """In place, and with a gradient that its ops would not give."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.mark_dirty(x)
        return x.square_()

    @staticmethod
    def backward(ctx, grad):
        return -3 * grad, grad.mean()


def on_the_result(d, write):
    view, row = d.T, d[3]
    write(d)
    return row * 1, Reversed.apply(view, torch.sin), view.sum(1), d.sum(1)


def on_a_result_that_is_dropped(d, write):
    d = d * 2
    view = d[1:]
    write(d)
    del d
    return view.sum(1)


def on_a_view_that_is_dropped(d, write):
    write(d[:, 1:])
    return d.sum(1)


def on_the_built_result(d, write):
    d.detach().unique()
    view = d.T[1:]
    write(d)
    return view.sum(1)


def again_and_again(d, write):
    return Reversed.apply(write(write(d).mul_(0.1)), torch.sin), write(write(d / 9)).sum(1)


@pytest.mark.parametrize("has_gradient", [True, False])
@pytest.mark.parametrize(
    "program",
    [
        *(on_the_result, on_a_result_that_is_dropped, on_a_view_that_is_dropped),
        *(on_the_built_result, again_and_again),
    ],
)
def test_a_custom_function_that_writes_is_in_the_history_of_every_view(program, has_gradient):
    assert_like_stock(
        lambda x, y, scale: program(x @ y.T, lambda d: Squared.apply(d, scale)),
        *(each.requires_grad_(has_gradient) for each in inputs()),
        points(),
        builds=program is on_the_built_result,
    )


def test_a_write_through_the_data_of_a_large_slice_reaches_the_whole():
    def program(x, y):
        whole = x @ y.T
        whole[:40].data.zero_()
        return whole.abs().sum(1)

    assert_like_stock(program, *(each.detach() for each in inputs()))


def test_fused_attention_takes_a_deferred_mask(device):
    def program(x, y):
        x, y = x[None, None], y[None, None]
        return F.scaled_dot_product_attention(x, y, y, attn_mask=x @ y.mT)

    assert_like_stock(program, *inputs(), device=device)


def test_a_custom_function_takes_a_write_that_has_no_history():
    class Squared(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            return values.square().sum(1)

    def program(x, y):
        whole = x @ y.T
        whole.diagonal().zero_()
        return Squared.apply(whole)

    assert_like_stock(program, *(each.detach() for each in inputs()))


def test_second_derivatives():
    def program(x, y):
        loss = F.cross_entropy(x @ y.T, torch.arange(ROWS)) + ((x @ y.T).tanh() @ y).sum()
        return torch.autograd.grad(loss, [x, y], create_graph=True)

    assert_like_stock(program, *inputs())


def test_the_gradient_of_a_deferred_result_itself():
    def program(x, y):
        d = x @ y.T
        d.retain_grad()
        d.sin().sum().backward()
        other = x @ y.T
        return d.grad, torch.autograd.grad(other.sum() + other.cumsum(0).sum(), other)

    assert_like_stock(program, *inputs())


def test_a_leaf_in_its_shape_gets_a_gradient():
    def program(x, y):
        d = x @ y.T
        probe = torch.zeros_like(d, requires_grad=True)
        (d + probe).sin().sum().backward()
        return probe.grad

    assert_like_stock(program, *inputs(), builds=True)


def test_transforms_and_the_compiler_give_stocks_values():
    def loss(x, y):
        return (x @ y.T).logsumexp(1).sum()

    def program(x, y):
        d = x @ y.T
        compiled = torch.compile(loss, backend="eager", fullgraph=True)
        mapped = torch.vmap(lambda scale: (d * scale).sum())(x[:3, 0])
        return torch.func.grad(loss)(x, y), compiled(x, y), mapped

    assert_like_stock(program, *inputs())


def test_memory_stays_within_the_budget_backward_included():
    x, y, labels = points(2000, 16), points(3000, 16), torch.arange(2000)
    with deferring(2**21), peak_cpu_bytes() as peak:
        loss = F.cross_entropy(x @ y.T / 2, labels) + (-(torch.cdist(x, y) ** 2)).exp().sum()
        loss.backward()
    assert peak.bytes < 2**21 + 4 * (x.nbytes + y.nbytes)


def test_a_long_reduction_shows_progress_and_obeys_ctrl_c(capsys):
    with deferring("64 MiB"), torch_tiled.config(progress=True):
        d = huge() @ huge().T
        timer = threading.Timer(0.3, _thread.interrupt_main)
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            d.logsumexp(1)
        assert torch.is_grad_enabled() and isinstance(d + 1, Deferred)
    assert "logsumexp" in capsys.readouterr().err
