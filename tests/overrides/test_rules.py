"""What the sweep cannot show: Python numbers, distributions, half types, optimizers, the budget."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_tiled
from tests.support import simulated_mps
from tests.support.tiling import expect_tiling, playing, tiny


@pytest.fixture(autouse=True)
def _most_ops_are_unsafe(mps):
    with playing("2.10"), torch_tiled.config(fallback="error"):
        yield


WITH_NUMBERS = [
    lambda x: x * 0.5,
    lambda x: x.half() * 0.1,
    lambda x: x.to(torch.int8) & 1,
    lambda x: x.to(torch.uint8) << 2,
    lambda x: x.int() > 2.5,
    lambda x: x.int() == 2**40,
    lambda x: 2 ** x.half(),
    lambda x: x.long().pow(0.5),
    lambda x: torch.where(x > 2, x.half(), 0.1),
    lambda x: torch.xlogy(2, x.bfloat16()),
    lambda x: x.bool() | True,
    lambda x: x.half().maximum(torch.tensor(2.5, dtype=torch.float64)),
    lambda x: x.masked_fill(x > 2, torch.tensor(7)),
    lambda x: x.short().clamp(1, 2.5),
]


@pytest.mark.parametrize("limit", [20, 1000])
def test_numbers_promote_as_in_torch(limit, mps):
    x = torch.arange(60.0).view(6, 10) % 7
    torch_tiled.stats(reset=True)
    for call in WITH_NUMBERS:
        with tiny(mps, limit):
            found = call(x.to(mps))
        assert_close(found.cpu(), call(x), rtol=0, atol=0)
    assert bool(torch_tiled.stats()) == (limit == 20)


# The op, how to draw from it, and the mean and the standard deviation.
DISTRIBUTIONS = [
    ("uniform", lambda x: x.uniform_(2, 4), 3, 1 / math.sqrt(3)),
    ("normal", lambda x: torch.randn_like(x), 0, 1),
    ("normal", lambda x: torch.normal(x * 5, 2), 5, 2),
    ("random", lambda x: torch.randint_like(x, 2), 0.5, 0.5),
    ("exponential", lambda x: x.exponential_(4), 0.25, 0.25),
    ("bernoulli", lambda x: (x * 0.2).bernoulli(), 0.2, 0.4),
    ("bernoulli", lambda x: x.bernoulli_(0.8), 0.8, 0.4),
    ("dropout", lambda x: torch.native_dropout(x, 0.2, True)[0], 1, 0.5),
    ("multinomial", lambda x: x[:, :2].multinomial(100, True), 0.5, 0.5),
]


@pytest.mark.parametrize(("op", "draw", "mean", "deviation"), DISTRIBUTIONS)
def test_random_ops_keep_their_distribution(op, draw, mean, deviation, mps):
    def seeded():
        torch.manual_seed(1)
        with tiny(mps, 2000), expect_tiling(op):
            return draw(torch.ones(200, 100).to(mps)).cpu().float()

    values = seeded()
    assert torch.equal(values, seeded())
    assert len(values.unique(dim=0)) == 200  # No tile repeats another.
    error = 5 * deviation / math.sqrt(values.numel())
    assert abs(values.mean() - mean) < error and abs(values.std() - deviation) < 2 * error


@pytest.mark.parametrize(
    "call",
    [
        torch.sum,
        torch.mean,
        torch.var,
        torch.linalg.vector_norm,
        lambda x: x.cumsum(0),
        lambda x: torch.std_mean(x, 0)[0],
        lambda x: F.mse_loss(x, x.flip(0)),
        lambda x: F.nll_loss(x, torch.zeros(len(x), dtype=torch.int64, device=x.device)),
        lambda x: F.adaptive_avg_pool2d(x[None], 1),
        lambda x: x.new_zeros(1, 2).index_add(0, x.new_zeros(len(x), dtype=torch.int64), x),
    ],
)
def test_half_types_accumulate_in_float32(call, mps):
    x = (torch.rand(4000, 2) + 1).bfloat16()
    torch_tiled.stats(reset=True)
    with tiny(mps, 100):
        found = call(x.to(mps))
    assert found.dtype == torch.bfloat16
    assert_close(found.cpu().double(), call(x.double()), rtol=2**-8, atol=0)
    assert any(each.calls_tiled for each in torch_tiled.stats().values())


@pytest.mark.parametrize("way", ["fused", "foreach", "plain"])
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [("Adam", {"amsgrad": True}), ("AdamW", {}), ("SGD", {"momentum": 0.9})],
)
def test_optimizers(optimizer, options, way, mps):
    def train(model):
        choice = {"foreach": False} if way == "plain" else {way: True}
        steps = getattr(torch.optim, optimizer)(model.parameters(), 0.1, **options, **choice)
        for _ in range(3):
            for parameter in model.parameters():
                parameter.grad = parameter.detach().sin()
            steps.step()
        return model.cpu().state_dict()

    model = torch.nn.Linear(30, 20)
    tiled = [f"fused_{optimizer.lower()}"] if way == "fused" else []
    with tiny(mps, 100), expect_tiling(*tiled):
        found = train(copy.deepcopy(model).to(mps))
    assert_close(found, train(model))


@pytest.mark.parametrize(
    "call",
    [
        F.softplus,
        torch.var,
        torch.tril,
        torch.nonzero,
        lambda x: x.sort(),
        lambda x: x.cumsum(0),
        lambda x: x.flip(0, 2),
        lambda x: x.repeat(2, 1, 1),
        lambda x: x.mT.half(),
        lambda x: torch.fft.fft(x),
        lambda x: F.max_pool2d(x, 3, return_indices=True),
        lambda x: F.pad(x, (1, 2), "reflect"),
        lambda x: F.huber_loss(x, x[:1].expand_as(x)),
    ],
)
def test_scratch_keeps_the_budget(call, mps):
    budget, x = 100_000, torch.randn(3, 300, 200)
    moved = x.to(mps)
    with tiny(mps, 30_000), torch_tiled.config(memory_budget=budget), simulated_mps.watch() as seen:
        found = call(moved)
    results = found if isinstance(found, tuple) else [found]
    assert seen.peak_bytes <= sum(each.nbytes for each in results) + budget
    assert_close(found, call(x), check_device=False, rtol=1e-5, atol=1e-4)


def assert_trains_alike(layer, inputs, op, mps, **options):
    def train(layer, device):
        moved = {name: value.to(device) for name, value in options.items()}
        results = tree_leaves(layer(*(each.to(device) for each in inputs), **moved))
        loss = sum(each.sin().sum() for each in results)
        return results, torch.autograd.grad(loss, [*layer.parameters()])

    torch_tiled.stats(reset=True)
    with tiny(mps, 500):
        found = train(copy.deepcopy(layer).to(mps), mps)
    assert_close(found, train(layer, "cpu"), check_device=False)
    assert op in torch_tiled.stats()


@pytest.mark.parametrize("padding", [None, 7, -1, 8])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_from_a_large_table(mode, padding, mps):
    layer = torch.nn.EmbeddingBag(300, 4, mode=mode, padding_idx=padding)
    inputs = torch.tensor([299, 7, 7, 0, 120, 299]), torch.tensor([0, 2, 2, 3])
    weights = {"per_sample_weights": torch.rand(6)} if mode == "sum" else {}
    assert_trains_alike(layer, inputs, "embedding_bag", mps, **weights)


@pytest.mark.parametrize(
    ("shape", "options"),
    [((5, 30, 2), {"bidirectional": True}), ((2, 90, 2), {"batch_first": True})],
)
def test_lstm(shape, options, mps):
    assert_trains_alike(torch.nn.LSTM(2, 3, 2, **options), [torch.randn(shape)], "lstm", mps)


def test_printing(mps):
    x = torch.randn(50, 40)
    with tiny(mps, 100):
        text = str(x.to(mps))
    assert "".join(text.split()).replace(",device='mps:0'", "") == "".join(str(x).split())


def test_sinkhorn(mps):
    def transport(x, y):
        cost, f, g = torch.cdist(x, y).square(), x.new_zeros(len(x), 1), y.new_zeros(len(y))
        for _ in range(3):
            f = -(g - cost).logsumexp(1, keepdim=True)
            g = -(f - cost).logsumexp(0)
        loss = ((f + g - cost).exp() * cost).sum()
        return loss, *torch.autograd.grad(loss, [x, y])

    points = [torch.randn(n, 3, requires_grad=True) for n in (40, 50)]
    for version in ("2.10", "2.13"):
        with playing(version), tiny(mps, 600), expect_tiling("cdist", "sum", "max"):
            found = transport(*(each.to(mps) for each in points))
        assert_close(found, transport(*points), check_device=False, rtol=1e-4, atol=1e-4)


def test_a_destination_that_overlaps_itself_is_refused(device):
    storage, a = torch.zeros(12, device=device), torch.ones(5, 4, device=device)
    with pytest.raises(RuntimeError, match="single memory location"):
        torch_tiled.mm(a, a[:4], out=storage.unfold(0, 4, 2))
    assert not storage.any()
