"""A call whose form repeats replays a tape, and gives what the long way would."""

import math
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import torch_tiled
from tests.promises.table import SMALL, for_each_op
from tests.support import simulated_mps
from tests.support.metal import launches
from tests.support.replays import forget_tapes
from tests.support.threads import threads
from tests.support.tiling import expect_tiling, tiny
from torch_tiled import internals, quant, settings
from torch_tiled.backends.gpu import verdicts
from torch_tiled.backends.gpu.route import RouteWarning, all_routes
from torch_tiled.common import tape
from torch_tiled.ops import repeats
from torch_tiled.tiling import planner

pytestmark = pytest.mark.counts_work

WARM = repeats._CALLS_BEFORE_RECORDING + 1


@pytest.fixture
def plans(monkeypatch):
    """Counts the jobs that get planned."""
    spy = Mock(wraps=planner._as_one_tile)
    monkeypatch.setattr(planner, "_as_one_tile", spy)
    return spy


def warm(call):
    for _ in range(WARM):
        call()


def assert_identical(found, expected):
    assert type(found) is type(expected)
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert ours.stride() == theirs.stride()
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=0, atol=0, equal_nan=True)


@pytest.fixture(autouse=True)
def _sums_in_a_fixed_order():
    """On CUDA, the `index_add_` in a search's gradient would otherwise add in any order."""
    torch.use_deterministic_algorithms(torch.cuda.is_available())
    yield
    torch.use_deterministic_algorithms(False)


def assert_repeats_change_nothing(op, device):
    sets = [[torch.randn_like(x).to(device) for x in op.inputs(SMALL)] for _ in range(WARM + 2)]
    sets[-1][0].view(-1)[:2] = 0
    for call in (op.run, lambda inputs: op.call(*inputs)):
        for found, inputs in [(call(inputs), inputs) for inputs in sets][WARM - 1 :]:
            forget_tapes()
            assert_identical(found, call(inputs))


@for_each_op()
def test_a_repeat_with_other_values_gives_the_bits_of_a_first_call(op, device):
    assert_repeats_change_nothing(op, device)


@for_each_op(lambda op: not op.streams)
def test_so_it_does_on_the_gpu_kernels(op, native_gpu):
    assert_repeats_change_nothing(op, native_gpu)


# What these do next depends on a value that they have just found.
FOLLOW_THEIR_DATA = ("radius", "to_nf4", "dequantize", "nf4_linear", "histc")


@for_each_op(lambda op: not op.streams and op.public_name not in FOLLOW_THEIR_DATA)
def test_a_repeat_is_not_planned_but_is_counted(op, plans):
    warm(lambda: op.call(*op.inputs(SMALL)))
    plans.reset_mock()
    torch_tiled.stats(reset=True)
    op.call(*map(torch.randn_like, op.inputs(SMALL)))
    assert plans.call_count == 0 and torch_tiled.stats()[op.public_name].calls == 1


def test_nor_is_a_training_step_of_an_nf4_layer(device, plans):
    layer = quant.NF4Linear(64, 8, device=device)
    x = torch.randn(2, 64, device=device, requires_grad=True)
    warm(lambda: layer(x).backward(torch.ones(2, 8, device=device)))
    plans.reset_mock()
    layer(x).backward(torch.ones(2, 8, device=device))
    assert plans.call_count == 0


def test_a_first_call_is_planned_once(plans):
    torch_tiled.cdist(torch.ones(3, 2), torch.ones(4, 2))
    assert plans.call_count == 1


def test_slices_of_one_tensor_share_a_tape(plans):
    x, weight = torch.randn(40, 4), torch.randn(3, 4)
    found = torch.cat([torch_tiled.linear(rows, weight) for rows in x.split(2)])
    assert plans.call_count == WARM
    torch.testing.assert_close(found, x @ weight.T)


def test_arguments_that_shared_memory_need_not_do_so_again():
    x, y = torch.randn(2, 5, 4, 4)
    warm(lambda: torch_tiled.bmm(x, x))
    for a, b in [(x, y), (y, x), (x, y.clone()), (y, y)]:
        torch.testing.assert_close(torch_tiled.bmm(a, b), a @ b)


@pytest.mark.parametrize("repeats", [0, 5])
@pytest.mark.parametrize("first", [0, 2])
def test_a_freed_storage_is_an_error_and_no_crash(repeats, first):
    x, weight = torch.randn(7, 64)[first:], torch_tiled.quant.to_nf4(torch.randn(3, 64))
    calls = lambda: torch_tiled.cdist(x, x), lambda: torch_tiled.quant.nf4_linear(x, weight)
    for call in calls * repeats:
        call()
    x.untyped_storage().resize_(0)
    for call in calls:
        with pytest.raises((RuntimeError, ValueError), match="storage"):
            call()


def test_equal_numbers_of_another_type_are_checked_again():
    x = torch.randn(5, 2)
    warm(lambda: torch_tiled.knn(x, x, 1))
    for k in (True, 1.0):
        with pytest.raises(TypeError, match="k must be an integer"):
            torch_tiled.knn(x, x, k)


def test_lazy_conjugates_and_negations_count():
    z = torch.randn(3, 3, dtype=torch.complex64)
    warm(lambda: (torch_tiled.mm(z, z), torch_tiled.mm(z.imag, z.imag)))
    for _ in range(WARM + 1):
        torch.testing.assert_close(torch_tiled.mm(z.conj(), z), z.conj() @ z)
        torch.testing.assert_close(torch_tiled.mm(z.conj().imag, z.imag), -z.imag @ z.imag)


def test_values_that_are_read_may_change():
    x, q, scale = torch.randn(50), torch.tensor(0.5), torch.tensor([0.1])
    warm(lambda: (torch_tiled.quantile(x, q), quant.fake_quantize(x, scale, 0, -8, 7)))
    torch.testing.assert_close(torch_tiled.quantile(x, q.fill_(0.2)), x.quantile(0.2))
    with pytest.raises(RuntimeError, match="scale must be positive"):
        quant.fake_quantize(x, scale.neg_(), 0, -8, 7)
    warm(lambda: torch_tiled.quantile(x, 0.3))
    x[7] = math.nan
    assert torch_tiled.quantile(x, 0.3).isnan()


def test_dropout_draws_as_it_does_the_first_time():
    x = torch.randn(1, 2, 8, 4)

    def draw(seed):
        torch.manual_seed(seed)
        return torch_tiled.attention(x, x, x, dropout_p=0.5), torch.rand(1)

    for seed, found in [(seed, draw(seed)) for seed in range(3 * WARM)]:
        forget_tapes()
        assert_identical(found, draw(seed))


def test_so_it_does_after_a_replay_that_failed(mps):
    if not simulated_mps.is_loaded():
        pytest.skip("plants a fault in the simulated device")
    x = torch.randn(1, 2, 8, 4).to(mps)

    def draw():
        torch.manual_seed(0)
        return torch_tiled.attention(x, x, x, dropout_p=0.5)

    expected = draw()
    warm(lambda: warm(draw))  # The public op's recordings come before its primitive's.
    simulated_mps.fail_allocation(3)  # After the seeds.
    assert_identical(draw(), expected)


def test_a_view_follows_the_strides_that_a_kernel_chose():
    def attend(x):  # As on CUDA, where torch's own attention takes the whole call.
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)[0]

    x = torch.randn(1, 8, 2, 4).transpose(1, 2)
    warm(lambda: repeats.run_or_replay(attend, [x], {}))
    with sdpa_kernel(SDPBackend.MATH):
        assert_identical(repeats.run_or_replay(attend, [x], {}), attend(x))


def test_a_replay_that_diverges_is_not_counted():
    def counts():
        torch_tiled.stats(reset=True)
        torch_tiled.radius(torch.zeros(9, 2), torch.zeros(9, 2), 1.0)
        return dict(torch_tiled.stats())

    expected, x = counts(), torch.randn(9, 2)
    forget_tapes()
    warm(lambda: torch_tiled.radius(x, x.clone(), 1.0))
    assert counts() == expected


def test_what_surrounds_a_call_still_counts(plans):
    x = torch.randn(8, 8)
    warm(lambda: torch_tiled.mm(x, x))
    with torch.autocast("cpu"):
        assert torch_tiled.mm(x, x).dtype == torch.bfloat16
    with torch.profiler.profile() as profile:
        torch_tiled.mm(x, x)
    assert "torch_tiled::product" in [event.name for event in profile.events()]
    plans.reset_mock()
    with threads(torch.get_num_threads() + 1):
        torch_tiled.mm(x, x)
    assert plans.call_count == 1
    assert torch_tiled.mm(x.requires_grad_(), x).requires_grad
    with tiny("cpu", 20), expect_tiling("mm"):
        torch_tiled.mm(x.detach(), x.detach())


def test_a_result_is_the_callers_own():
    x, change = torch.randn(4), torch.ones((), requires_grad=True)
    with torch.no_grad():
        results = [torch_tiled.matmul(x, x) for _ in range(WARM + 2)]
    results[-1].add_(change).backward()
    assert torch.equal(results[-2], results[0]) and change.grad == 1


def test_threads_share_a_tape():
    matrices = torch.randn(200, 6, 6)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: torch_tiled.mm(x, x), matrices))
    torch.testing.assert_close(torch.stack(found), matrices @ matrices)


def test_a_replay_that_runs_out_of_memory_takes_the_long_way(mps):
    if not simulated_mps.is_loaded():
        pytest.skip("plants a fault in the simulated device")
    x = torch.randn(6, 6).to(mps)
    warm(lambda: torch_tiled.mm(x, x))
    simulated_mps.fail_allocation(1)
    torch.testing.assert_close(torch_tiled.mm(x, x).cpu(), x.cpu() @ x.cpu())


def test_a_route_that_was_switched_off_is_not_replayed(native_gpu):
    x = torch.randn(20, 3).to(native_gpu)
    warm(lambda: torch_tiled.cdist(x, x))
    with pytest.warns(RouteWarning):
        verdicts.switch_off(all_routes()["cdist"], native_gpu, "a test")
    with launches() as seen:
        torch_tiled.cdist(x, x)
    assert not seen and torch_tiled.stats()["cdist"].route == "portable"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.new_zeros(len(x[x > 0])),
        lambda x: x[x.argmax()].clone(),
        lambda x: x * float(x.numpy()[0]),
        lambda x: x.clone().unsqueeze_(0).sum(0),
        lambda x: torch.add(x, 1, out=x.new_empty(0))[1:],
        lambda x: x[2:].view(torch.int32)[1::2] + 1,
        lambda x: torch.complex(x, x).imag + 1,
        lambda x: torch.complex(x, x)[None].mH + 1,
    ],
    ids=["shape", "index", "numpy", "unsqueeze_", "resized out", "bits", "imag", "mH"],
)
def test_a_tape_is_right_or_unused(function):
    for _ in range(4 * WARM):
        x = torch.randn(30)
        assert_identical(repeats.run_or_replay(function, [x], {}), function(x))
        assert tape.active.recorder is None


def test_a_tape_is_recorded_where_other_modes_are_switched_off(plans):
    matrices = torch.randn(4 * WARM, 4, 4)
    with torch.device("meta"), internals.without_function_modes():
        for x in matrices:
            torch.testing.assert_close(torch_tiled.mm(x, x), x @ x)
    assert 0 < plans.call_count <= WARM


def test_a_stock_op_that_the_patch_takes_over_is_not_replayed_past_it(mps):
    with tiny(mps, 20):
        for x in torch.randn(2 * WARM, 50):
            found = repeats.run_or_replay(torch.neg, [x.to(mps)], {})
            assert torch.equal(found.cpu(), -x)


def test_forms_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(repeats, "_MOST_FORMS", 8)
    for length in range(1, 30):
        torch_tiled.softmax(torch.ones(length), 0)
    assert len(settings.current().cache[repeats._History]) <= 8
