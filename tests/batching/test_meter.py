"""Real ops under `auto_batch`: refused in time, counted exactly, and otherwise unchanged."""

import concurrent.futures
import contextlib

import pytest
import torch
import torch.nn.functional as F

import torch_tiled
from tests.support import simulated_mps
from tests.support.memory import peak_cpu_bytes
from tests.support.tiling import expect_tiling, patched, playing
from torch_tiled import auto_batch
from torch_tiled.tiling import devices

MIB = 2**20
MODES = [contextlib.nullcontext, torch.inference_mode]


def once(function, *args):
    """One metered try, whose refusal surfaces."""
    return auto_batch(start=1)(lambda batch_size: function(*args))()


def settle(function, start):
    """The size at which `function(size)` first works."""
    return auto_batch()(lambda batch_size: (function(batch_size), batch_size))(start)[1]


@contextlib.contextmanager
def staying_under(most, device):
    with peak_cpu_bytes() if device.type == "cpu" else simulated_mps.watch() as peak:
        yield
    held = peak.bytes if device.type == "cpu" else peak.peak_bytes
    print(f"peak {held / MIB:.1f} MiB of {most / MIB:.1f}")
    assert 0 < held <= most


@auto_batch()
def nearest(queries, points, batch_size, p=2.0):
    parts = [
        torch.cdist(part, points, p).topk(3, largest=False) for part in queries.split(batch_size)
    ]
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def test_a_batch_that_memory_cannot_hold_is_refused_unallocated(monkeypatch):
    """The allocator would grant it, and the system would kill the process once it was written."""
    monkeypatch.setattr(devices, "free_bytes", lambda device: 40 * MIB)
    with staying_under(32 * MIB, torch.device("cpu")):
        assert settle(lambda size: torch.ones(size, MIB, dtype=torch.uint8), 2**9) == 32


def test_real_free_memory_is_a_limit_without_any_budget():
    with pytest.raises(
        torch.OutOfMemoryError, match=r"aten.empty.*4\.0 TiB on cpu and free memory"
    ):
        once(torch.empty, 2**40)


def test_live_tensors_count_until_their_last_view_dies(device):
    def hold(size):
        first = torch.ones(size, device=device)[:1]
        return first, torch.ones(size, device=device)

    def release(size):
        for _ in range(10):
            torch.ones(size, device=device).add_(1).view(-1, 2).t()

    with torch_tiled.config(memory_budget=4096):
        assert (settle(hold, 4096), settle(release, 4096)) == (512, 1024)


def test_what_was_there_before_does_not_count():
    x, out = torch.ones(9000), torch.empty(9000)
    with torch_tiled.config(memory_budget=100):
        once(lambda: torch.mul(x.mul_(2).reshape(90, 100).flatten().to(x.dtype), 2, out=out).sum())
    assert out.eq(4).all()


@pytest.mark.parametrize(
    "grow",
    [
        lambda x: torch.mul(x, x[:, None], out=torch.empty(0)),
        lambda x: torch.empty(0).resize_(1000, 1000),
        lambda x: x.expand(1000, -1).contiguous(),
        lambda x: x[x.long().expand(1000, -1)],
        lambda x: torch.einsum("i,j->ij", x, x),
        lambda x: torch.randn(1000, 1000, generator=torch.Generator()),
        lambda x: torch.arange(0.0, 1e6),
        lambda x: torch_tiled.mm(x[:, None], x[None]),
    ],
)
@pytest.mark.parametrize("mode", MODES)
def test_ways_to_allocate(grow, mode):
    x = torch.ones(1000)
    refused = pytest.raises(torch.OutOfMemoryError, match=r"memory_budget is 1\.0 MiB")
    with torch_tiled.config(memory_budget=MIB), mode(), peak_cpu_bytes() as peak, refused:
        once(grow, x)
    assert peak.bytes <= MIB


def test_a_size_that_depends_on_the_data_is_counted_afterwards():
    x = torch.ones(4096)
    with torch_tiled.config(memory_budget=8192):
        assert settle(lambda size: x[:size].nonzero(), 4096) == 1024


def test_backward_is_metered_and_saved_tensors_count(device):
    weight = torch.ones(256, device=device, requires_grad=True)

    def step(size):
        x = torch.ones(size, 256, device=device)
        torch.autograd.grad((x * weight).sin().sin().sum(), weight)

    with torch_tiled.config(memory_budget=MIB), staying_under(MIB, device):
        assert settle(step, 1024) == 128


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("p", [1.0, 2.0])
@pytest.mark.parametrize("is_patched", [False, True])
def test_cdist_then_topk_keeps_the_budget(is_patched, p, mode, device):
    queries, points = torch.randn(300, 8), torch.randn(1000, 8)
    expected = torch.cdist(queries.double(), points.double(), p).topk(3, largest=False)
    queries, points = queries.to(device), points.to(device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(device))
        if not is_patched:
            torch_tiled.unpatch(device)
            stack.callback(torch_tiled.patch, device)
        with torch_tiled.config(memory_budget=MIB), staying_under(MIB, device), mode():
            values, indices = nearest(queries, points, p=p)
    assert torch.equal(indices.cpu(), expected.indices)
    torch.testing.assert_close(values.cpu(), expected.values.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("leading", [(), (1,)])
def test_attention_scores_count(leading, mode, device):
    x = torch.randn(*leading, 32, 128, 4).to(device)

    def attend(size):
        part = x.narrow(-3, 0, size)
        return F.scaled_dot_product_attention(part, part, part[..., :2])

    with torch_tiled.config(memory_budget=MIB), staying_under(MIB, device), mode():
        assert settle(attend, 32) >= 4


def test_a_tiled_op_leaves_room_for_the_batch(mps):
    a, b = torch.randn(400, 300).half().to(mps), torch.randn(300, 400).half().to(mps)

    def multiply():
        return torch.empty(MIB // 3, dtype=torch.uint8, device=mps), torch_tiled.addmm(
            a[:, :1], a, b
        )

    with torch_tiled.config(memory_budget=MIB), staying_under(MIB, mps), expect_tiling("addmm"):
        once(multiply)


def test_nested_tries_share_one_budget():
    def outer():
        held = torch.empty(768)
        return settle(torch.empty, 1024), held

    with torch_tiled.config(memory_budget=4096):
        assert once(outer)[0] == 256


def test_the_devices_own_refusals_are_retried(mps):
    with simulated_mps.limits(max_buffer_bytes=5000):
        assert settle(lambda size: torch.ones(size, device=mps), 4096) == 1024
    with playing("2.13"), simulated_mps.limits(max_elements=600):  # Later, flip does not refuse.
        assert settle(lambda size: torch.ones(size, device=mps).flip(0), 4096) == 512


def test_other_threads_are_not_held_to_the_budget():
    with torch_tiled.config(memory_budget=100), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert len(once(lambda: pool.submit(torch.ones, 1000).result())) == 1000


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_nor_are_forked_workers():
    def load():
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(
            [0], collate_fn=lambda _: len(torch.ones(1000)), **options
        )
        return list(loader)

    with torch_tiled.config(memory_budget=100):
        assert once(load) == [1000]


def test_a_tensor_subclass_is_counted_by_the_ops_that_it_calls():
    from torch.testing._internal.two_tensor import TwoTensor

    pair = TwoTensor(torch.ones(4096), torch.ones(4096))
    with torch_tiled.config(memory_budget=4096):
        assert settle(lambda size: pair[:size] + 1, 4096) == 512


def autocast(function):
    return torch.autocast("cpu", torch.bfloat16)(function)


UNCHANGED = {
    "dropout": lambda x: F.dropout(x) + torch.rand(30, 30),
    "conjugates": lambda x: torch.linalg.vecdot(torch.complex(x, x.T), torch.complex(x.T, x)),
    "pseudoinverse": lambda x: torch.linalg.pinv(torch.complex(x, x.T)),
    "autocast inside a composite": autocast(lambda x: torch.tensordot(x, x, 1)),
    "autocast to float32": autocast(lambda x: torch.cdist(x, x.T)),
    "autocast of attention": autocast(lambda x: F.scaled_dot_product_attention(x, x, x)),
    "numbers": lambda x: torch.multiply(x, 2).true_divide(3) + x[0, 0].item(),
    "sparse": lambda x: (x.to_sparse() @ x).to_sparse_csr().to_dense(),
    "vmap": torch.func.vmap(lambda row: row.outer(row).softmax(0)),
    "meta": lambda x: x.new_ones(torch.empty(2**40, device="meta").add(1).dim()),
    "numpy": lambda x: torch.from_numpy(x.numpy() * 2) + torch.tensor(x.tolist()),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", UNCHANGED)
def test_the_meter_changes_no_result(name, mode):
    x, results = torch.randn(30, 30), []
    for call in (UNCHANGED[name], lambda x: once(UNCHANGED[name], x)):
        torch.manual_seed(1)
        with mode():
            results.append(call(x))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_compiled_functions_stay_compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: x.sin() + 1, backend=backend, fullgraph=True)
    x = torch.randn(5)
    assert torch.equal(once(compiled, x), x.sin() + 1) and len(graphs) == 1


def test_a_compiled_caller_still_retries():
    caller = torch.compile(lambda: settle(torch.ones, 64), backend="eager")
    with torch_tiled.config(memory_budget=64):
        assert caller() == 16


@pytest.mark.slow
@pytest.mark.parametrize("count", [10_000, 100_000], ids=["tenth", "whole"])
def test_nearest_of_200_000_points_in_512_mib(count, device):
    queries, points = torch.randn(count, 100), torch.randn(200_000, 100)
    moved = queries.to(device), points.to(device)
    with torch_tiled.config(memory_budget="512 MiB"), staying_under(512 * MIB, device):
        values, indices = (each.cpu() for each in nearest(*moved))
    sample = torch.randint(count, (100,))
    exact = torch.cdist(queries[sample].double(), points.double())
    best = exact.topk(3, largest=False).values
    assert values.shape == (count, 3)
    torch.testing.assert_close(values[sample].double(), best, rtol=1e-5, atol=0)
    torch.testing.assert_close(exact.gather(1, indices[sample]), best, rtol=1e-5, atol=0)


@pytest.mark.parametrize("start", [torch.cdist, torch.nn.functional.linear])
def test_a_deferred_result_stays_deferred_and_takes_no_room(device, start):
    x, sizes = torch.randn(2000, 8, device=device), []

    @torch_tiled.auto_batch(start=len(x))
    def weights(batch_size):
        sizes.append(batch_size)
        scores = start(x[:batch_size], x).mul_(0.5)
        return scores, scores.softmax(1).amax(1)

    torch_tiled.stats(reset=True)
    with torch_tiled.config(memory_budget="2 MiB"), torch_tiled.deferred():
        scores, found = weights()
    assert sizes == [2000] and isinstance(scores, torch_tiled.Deferred)
    assert "materialized" not in {each.route for each in torch_tiled.stats().values()}
    torch.testing.assert_close(found, (start(x, x) / 2).softmax(1).amax(1), atol=1e-4, rtol=1e-3)
