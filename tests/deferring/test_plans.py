"""How much work a deferred program takes: its passes, its routes and its waits."""

import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import torch_tiled
from tests.deferring.comparing import assert_like_stock, deferring, outcome, points
from tests.support import simulated_mps
from torch_tiled.deferring.graph import boxes, pairs

BUDGET = 2**16


@pytest.fixture
def walks(monkeypatch):
    """How many times each product or distance has been computed, by its shape."""
    counts = Counter()

    def counting(compute):
        def counted(node, box, *others):
            counts[node.shape] += boxes.volume(box) / math.prod(node.shape)
            return compute(node, box, *others)

        return counted

    for kind in pairs.Product, pairs.Distances:
        monkeypatch.setattr(kind, "compute", counting(kind.compute))
    return counts


def attend(query, key, value):
    return (query @ key.mT / 2).softmax(-1) @ value


def language_loss(hidden, weight, bias):
    return F.cross_entropy(F.linear(hidden, weight, bias), torch.arange(len(hidden)))


PASSES = {
    "both factors' gradients": (lambda x, y: (x @ y.T).tanh().sum(), [(150, 8), (170, 8)], 2),
    "those of a distance": (lambda x, y: torch.cdist(x, y).exp().sum(), [(150, 8), (170, 8)], 2),
    "a pick costs no pass": (language_loss, [(150, 8), (170, 8), (170,)], 2),
    "heads": (lambda x, y: (x @ y.mT).tanh().sum(), [(2, 3, 90, 4), (2, 3, 70, 4)], 2),
}


@pytest.mark.parametrize("name", PASSES)
def test_reductions_of_the_same_nodes_share_a_pass(name, walks):
    program, shapes, passes = PASSES[name]
    assert_like_stock(program, *(points(*shape) for shape in shapes), budget=BUDGET)
    assert sum(walks.values()) == pytest.approx(passes)


def test_a_product_under_a_second_one_is_computed_once(walks):
    def segment(classes, queries, features):
        masks = torch.einsum("qc,chw->qhw", queries, features).sigmoid()
        return torch.einsum("qc,qhw->chw", classes, masks).amax(0)

    inputs = torch.randn(20, 30), torch.randn(20, 4), torch.randn(4, 64, 64)
    assert_like_stock(segment, *inputs, budget=BUDGET)
    assert [*walks.values()] == pytest.approx([1, 1])


def test_a_loop_over_rows_computes_each_once(walks):
    def best(x, y):
        scores = x @ y.T
        return torch.stack([scores[row].topk(3).values for row in range(len(x))])

    assert_like_stock(best, torch.randn(1500, 4), torch.randn(256, 4), budget=2**20)
    assert sum(walks.values()) == pytest.approx(1)


SEARCHES = {
    "cdist": lambda x, y: torch.cdist(x, y).topk(3, largest=False),
    "its square, transposed": lambda x, y: (torch.cdist(y, x) ** 2).T.min(1),
    "a norm": lambda x, y: (x[:, None] - y).norm(dim=-1).argmin(1),
    "squares": lambda x, y: (x[:, None] - y).pow(2).sum(-1).topk(2, largest=False),
    "a product of differences": lambda x, y: ((d := x[:, None] - y) * d).mean(-1).amin(1),
    "magnitudes": lambda x, y: (x[:, None] - y).abs().sum(-1).min(0),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_reaches_the_tuned_kernels_however_it_is_spelt(name, walks, device):
    assert_like_stock(SEARCHES[name], points(150, 5), points(170, 5), budget=BUDGET, device=device)
    if name == "a product of differences":
        assert walks[150, 170] >= 1
    else:
        assert "knn" in torch_tiled.stats()


def test_squared_distances_between_round_points_stay_exact():
    x, y = torch.randint(9, (150, 3)).float(), torch.randint(9, (170, 3)).float()
    with deferring(BUDGET):
        squares = (x[:, None] - y).pow(2).sum(-1)
        assert isinstance(squares, torch_tiled.Deferred)
        counts = (squares == 2).sum(1)
    assert torch.equal(counts, ((x[:, None] - y).pow(2).sum(-1) == 2).sum(1))


ATTENTIONS = {
    "scaled scores": attend,
    "scaled queries": lambda q, k, v: F.softmax((q * 0.5) @ k.transpose(-1, -2), dim=-1) @ v,
    "einsum": lambda q, k, v: torch.einsum(
        "bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v
    ),
    "a bias": lambda q, k, v: (q @ k.mT * 0.5 + k[..., :1].mT.detach()).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_product_softmax_and_product_go_to_attention(name, device):
    inputs = [points(1, 14, 100, 4) for _ in range(3)]
    assert_like_stock(ATTENTIONS[name], *inputs, budget=8 * BUDGET, device=device)
    assert "attention" in torch_tiled.stats()


def test_a_row_that_is_all_masked_gives_nan_as_in_stock():
    mask = torch.zeros(100, 1).index_fill_(0, torch.tensor(3), -math.inf)
    inputs = [torch.randn(14, 100, 4) for _ in range(3)]
    assert_like_stock(lambda q, k, v: (q @ k.mT + mask).softmax(-1) @ v, *inputs, budget=8 * BUDGET)


ON_A_GPU = {
    "a kernel sum": lambda x, y: (-torch.cdist(x, y)).exp() @ y,
    "a loss": lambda x, y: F.cross_entropy(x @ y.T, torch.arange(len(x), device=x.device)),
    "an extreme": lambda x, y: (x @ y.T).max(1).values,
    "topk": lambda x, y: (x @ y.T).topk(3).values,
    "a softmax": lambda x, y: (x @ y.T).tanh().softmax(1) @ y,
}


@pytest.mark.parametrize("name", ON_A_GPU)
def test_the_host_reads_nothing_between_blocks(name, mps):
    if not simulated_mps.is_loaded():
        pytest.skip("only the simulated device counts its launches")
    seen = []
    for side in 128, 512:
        inputs = points(side, 5), points(side + 128, 5)
        with simulated_mps.watch() as watched:
            outcome(ON_A_GPU[name], inputs, mps, lambda: deferring(BUDGET))
        seen.append(watched)
    small, large = seen
    assert large.host_reads == small.host_reads
    assert 3 * len(small.ops) < len(large.ops) < 16 * len(small.ops)  # For ten times the pairs.
    assert large.synchronizations < len(large.ops) / 20


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_attention_keeps_a_narrowing_cast(dtype):
    def narrowed(q, k, v):
        return (q @ k.mT).to(dtype).float().softmax(-1) @ v

    inputs = [torch.randint(-9, 9, (14, 100, 4)) / 4 for _ in range(3)]  # Their scores are exact.
    assert_like_stock(narrowed, *inputs, budget=8 * BUDGET)


def test_a_half_row_that_is_masked_by_a_number_loses_its_scores_as_in_stock():
    mask = torch.zeros(100, 1).index_fill_(0, torch.tensor(3), -6e4).half()

    def masked(q, k, v):
        return ((q @ k.mT + mask).softmax(-1, dtype=torch.float32).half() @ v)[:, 3]

    inputs = [torch.randn(28, 100, 4).half() for _ in range(3)]
    assert_like_stock(masked, *inputs, budget=8 * BUDGET, rtol=2e-3)


def test_a_loss_picks_from_the_mask_that_every_other_read_sees():
    def loss(x, y):
        best, labels = (scores := x @ y.T).topk(5)
        scores = scores.masked_fill(scores < best[:, -1:], -math.inf)
        return F.cross_entropy(scores, labels[:, -1], reduction="none")

    assert_like_stock(loss, points(150, 64), points(170, 64), budget=BUDGET)


def test_a_loop_reads_no_row_ahead_that_is_over_the_budget():
    with deferring(2**20):
        line = torch.ones(2**40) * 2
        assert [line[at : at + 10].sum() for at in range(0, 40, 10)] == [20] * 4


def test_a_row_that_was_read_ahead_stays_deferred_when_it_is_expanded():
    with deferring(2**20):
        scores = torch.ones(3000, 8) @ torch.ones(8, 500)
    for row in range(3):
        assert scores[row].sum() == 4000
        assert isinstance(scores[row].expand(10**9, 500) * 2, torch_tiled.Deferred)


def test_a_write_over_a_small_view_computes_nothing(walks):
    with deferring(BUDGET):
        scores = torch.ones(150, 8) @ torch.ones(8, 170)
        scores[:, 0], scores[1] = -1, torch.arange(170.0)
        assert not walks
        assert scores[:3, :2].tolist() == [[-1, 8], [0, 1], [-1, 8]]


def test_repeating_the_first_frame_costs_no_pass(walks):
    with deferring(BUDGET):
        frames = torch.ones(150, 8) @ torch.ones(8, 170)
        padded = torch.cat([frames[:1], frames[:1], frames])
        assert not walks
        assert padded.sum(0).tolist() == [152 * 8] * 170


def test_a_diagonal_is_read_without_its_whole_square(walks):
    x = torch.randn(8192, 4)
    with deferring(2**30, above=2**26):
        found = (x @ x.T).diagonal().clone()
    torch.testing.assert_close(found, x.square().sum(1))
    assert 0 < walks[8192, 8192] < 0.3


def test_a_product_with_no_columns(device):
    inputs = points(150, 4), points(170, 4), points(170, 0)
    assert_like_stock(lambda x, y, z: x @ y.T @ z, *inputs, budget=BUDGET, device=device)
