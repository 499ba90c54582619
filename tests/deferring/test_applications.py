"""Programs as their authors write them give stock's values and gradients, and build nothing."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_tiled
from tests.deferring.comparing import assert_like_stock, materialized, outcome, points
from tests.support.tiling import small_mac
from torch_tiled import Deferred

COUNT = 48
LABELS = torch.arange(COUNT)


def siglip(x, y):
    logits = F.normalize(x) @ F.normalize(y).T * x[0, 0].exp() + y[0, 0]
    signs = torch.full_like(logits, -1).fill_diagonal_(1)
    return -F.logsigmoid(signs * logits).sum() / len(x)


def nt_xent(x, y):
    z = torch.cat([x, y])
    scores = F.cosine_similarity(z[:, None], z[None], dim=-1) / 0.5
    scores[range(len(z)), range(len(z))] = -math.inf
    return F.cross_entropy(scores, torch.cat([LABELS + COUNT, LABELS]))


def moco(x, y):
    positive = torch.einsum("nc,nc->n", [x, y]).unsqueeze(-1)
    logits = torch.cat([positive, torch.einsum("nc,ck->nk", [x, y.T.detach()])], dim=1)
    logits /= 0.7
    return F.cross_entropy(logits, torch.zeros_like(LABELS))


def arcface(x, y):
    cosines = F.linear(F.normalize(x), F.normalize(y))
    cosines[LABELS, LABELS.flip(0)] -= 0.3
    return F.cross_entropy(cosines * 8, LABELS.flip(0))


def sinkhorn(x, y):
    cost, f, g = torch.cdist(x, y) ** 2, torch.zeros(COUNT), torch.zeros(COUNT)
    for _ in range(3):
        f = -torch.logsumexp(g[None] - cost, dim=1)
        g = -torch.logsumexp(f[:, None] - cost, dim=0)
    plan = (f[:, None] + g[None] - cost).exp()
    return (plan * cost).sum(), torch.einsum("ij,ij->", plan, cost), plan @ y


def swav(x, y):
    q = torch.exp(x @ y.T / 5).detach().t()
    q /= q.sum()
    for _ in range(3):
        q /= q.sum(dim=1, keepdim=True)
        q /= q.sum(dim=0, keepdim=True)
    return -torch.mean(torch.sum(q.t() * F.log_softmax(x @ y.T, dim=1), dim=1))


def k_means(x, y):
    squares = x.square().sum(1, keepdim=True) - 2 * x @ y.T + y.square().sum(1)
    shares = F.softmin(squares, dim=1)
    return squares.min(1), shares.T @ x / shares.sum(0)[:, None]


def mmd(x, y):
    z = torch.cat([x, y])
    squares = torch.cdist(z, z) ** 2
    widths = squares.data.mean() * 2.0 ** torch.arange(-2, 3)
    kernel = torch.exp(-squares[None] / widths[:, None, None]).sum(dim=0)
    assert isinstance(kernel, Deferred) == isinstance(squares, Deferred)
    return kernel[:COUNT, :COUNT].mean() - 2 * kernel[:COUNT, COUNT:].mean()


def t_sne(x, y):
    p = (-(torch.cdist(x.detach(), x.detach()) ** 2)).fill_diagonal_(-math.inf).softmax(1)
    p = ((p + p.T) / (2 * COUNT)).clamp(min=1e-12)
    q = 1 / (1 + torch.cdist(y, y).pow(2))
    q = (q / (q.sum() - q.trace())).clamp(min=1e-12)
    return (p * (p / q).log()).sum(), F.binary_cross_entropy(q, p)


def retrieval(x, y):
    scores = x @ y.T
    ranks = (scores > scores.diag()[:, None]).sum(1)
    same = LABELS[:, None] % 4 == LABELS % 4
    hardest = scores.masked_fill(same, -math.inf).max(1).values
    return ranks, scores.topk(5).indices, F.relu(0.2 + hardest - scores.diagonal()).mean()


def distillation(x, y):
    student, teacher = F.linear(x.view(4, -1, 5), y), F.linear(x.view(4, -1, 5).cos(), y).detach()
    logs, targets = F.log_softmax(student / 2, -1), F.log_softmax(teacher / 2, -1)
    mixture = torch.logaddexp(logs, targets) - math.log(2)
    return (
        F.kl_div(logs, targets.exp(), reduction="batchmean"),
        F.kl_div(mixture, logs, reduction="none", log_target=True).sum(-1),
        F.mse_loss(student, teacher),
    )


def smoothing_and_z_loss(x, y):
    logits = 30 * torch.tanh(F.linear(x, y).float() / 30)
    with torch.no_grad():
        wanted = torch.zeros_like(logits)
        wanted.fill_(0.1 / (COUNT - 1))
        wanted.scatter_(1, LABELS.unsqueeze(1), 0.9)
    return (-wanted * logits.log_softmax(-1)).sum(-1).mean() + logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize(
    "program",
    [
        *(siglip, nt_xent, moco, arcface, sinkhorn, swav, k_means, mmd, t_sne, retrieval),
        *(distillation, smoothing_and_z_loss),
    ],
)
def test_programs(program):
    assert_like_stock(program, points(COUNT, 5), points(COUNT, 5))


def places(x):
    return torch.arange(len(x), device=x.device)


def assigned(d, index, value):
    d[index] = value
    return d.softmax(1)


def without_diagonal(d):
    d.diagonal().fill_(0)
    return d


def exp_into_itself(x, y):
    d = (x @ y.T).detach() / 9
    return torch.exp(d, out=d)


def merged_adapter(x, y):
    weight = x.new_zeros(len(x), len(y)) + y[:, 0]
    weight += x @ y.T
    return weight


def dropped_attention(x, y):
    """Other numbers are drawn than in stock, so what was dropped is put back."""
    shares = (x @ y.T).softmax(1)
    kept = F.dropout(shares, 0.5)
    return kept @ y / 2 + shares.masked_fill(kept != 0, 0) @ y


def t5_attention(x, y):
    distances = (places(y) - places(x)[:, None]).abs()
    far = 4 + ((distances.float() / 4).log() / math.log(7.3) * 4).long()
    buckets = torch.where(distances < 4, distances, far.minimum(torch.full_like(far, 7)))
    scores = (x @ y.T).expand(2, -1, -1).clone()
    scores += F.embedding(buckets, y[:8, :2]).permute(2, 0, 1)
    return scores.softmax(-1) @ y


def deberta_attention(x, y):
    distances, table = places(x)[:, None] - places(y), x[:8].cos()
    to_position = (x @ table.T).gather(-1, (distances + 4).clamp(0, 7))
    to_content = (y @ table.T).gather(-1, (4 - distances).clamp(0, 7)).T
    return (x @ y.T + to_position + to_content).softmax(-1) @ y


def sam_attention(x, y):
    """The bias of a pair of pixels is a term for their rows plus one for their columns."""
    image, terms = x.view(1, 8, -1, x.shape[1]), []
    for side, formula in zip(image.shape[1:3], ["bhwc,hkc->bhwk", "bhwc,wkc->bhwk"], strict=True):
        offsets = torch.arange(side)[:, None] - torch.arange(side) + side - 1
        terms.append(torch.einsum(formula, image, y[offsets]))
    scores = x[None] @ y.T
    bias = (terms[0][..., None] + terms[1][..., None, :]).reshape_as(scores)
    return (scores + bias).softmax(-1, dtype=torch.float32) @ y


def mutual_matches(x, y):
    """As kornia's `match_nn` and `match_mnn`."""
    d = torch.cdist(x, y)
    (distances, forth), back = d.min(1), d.min(0).indices
    return distances, forth, distances[back[forth] == places(x)]


def ratio_matches(x, y):
    """As kornia's `match_snn`, which for many descriptors hides each minimum to find the next."""
    two = torch.cdist(x, y).topk(2, largest=False).values
    squares = (x.square().sum(1, True) + y.square().sum(1) - 2 * x @ y.T).detach().nan_to_num_()
    least, index = squares.min(1, keepdim=True)
    following = squares.scatter_(1, index, math.inf).amin(1)
    return two[:, 0] / two[:, 1], following, squares.scatter_(1, index, least).amin(1)


def segmentation(x, y):
    logits = F.interpolate(x.T.reshape(1, 5, 8, -1), scale_factor=4, mode="bilinear")
    classes = logits.argmax(1)
    return classes, F.cross_entropy(logits, classes.flip(1))


def image_decoder(x, y):
    kernel, scale = y.flatten()[:225].view(5, 5, 3, 3) / 5, y[0]
    skip = F.interpolate(x.T.reshape(1, 5, 8, -1), scale_factor=3)
    h = F.silu(F.group_norm(skip, 5, scale, y[1]), inplace=True)
    h = F.leaky_relu_(F.conv2d(F.pad(h, [0, 2, 1, 1]), kernel).add_(skip), 0.2)
    h = torch.cat([F.rms_norm(h.movedim(1, -1), [5], scale).movedim(-1, 1), h], 1)
    return F.avg_pool2d(F.pixel_shuffle(h.split([8, 2], 1)[0], 2), 3)


def video_decoder(x, y):
    """Each chunk of frames hands its last two on to the next."""
    kernel, cache, frames = y.flatten()[:75].view(5, 5, 3, 1, 1) / 3, None, []
    for chunk in x.T.reshape(1, 5, 4, 4, -1).split(2, 2):
        h = F.interpolate(chunk, scale_factor=(2, 4, 4))
        h = F.pad(h, [0, 0, 0, 0, 2, 0], "replicate") if cache is None else torch.cat([cache, h], 2)
        cache = h[:, :, -2:].clone()
        h = F.normalize(F.conv3d(h, kernel), dim=1)
        h = F.layer_norm(h.permute(0, 2, 3, 4, 1).contiguous().flatten(0, 1), [5], y[0])
        frames += [each.mean(0) for each in h.unbind()]
    return frames


# In stock, each of these holds a tensor with an element for every pair, or for every pixel.
MATRICES = {
    "broadcast": lambda x, y: (x[:, None] - y[None]).pow(2).sum(2),
    "expansions": lambda x, y: (
        (x[:, None].expand(-1, len(y), -1) - y[None].expand(len(x), -1, -1)).pow(2).sum(2)
    ),
    "norms and a product": lambda x, y: x[:, 0, None] + y[:, 0] - 2 * x @ y.T,
    "outer": lambda x, y: torch.outer(x[:, 0], y[:, 0]),
    "pairwise_distance": lambda x, y: F.pairwise_distance(x[:, None], y),
    "baddbmm": lambda x, y: torch.baddbmm(
        torch.empty(1, len(x), len(y), device=x.device), x[None], y[None].mT, beta=0
    ),
    "eye": lambda x, y: torch.eye(len(x), device=x.device) * y[:, 0],
    "triu": lambda x, y: torch.ones(len(x), len(y), device=x.device).triu(1) * y[:, 0],
    "zeros_like": lambda x, y: torch.zeros_like(x @ y.T) + y[:, 0],
    "one_hot": lambda x, y: F.one_hot(places(x).flip(0)) * y[:, 0],
    "same labels": lambda x, y: (places(x)[:, None] % 4 == places(y) % 4) * (x @ y.T),
    "repeat": lambda x, y: (torch.cdist(x, y) < y[:, 0].repeat(len(x), 1) + 2).sum(0),
    "cat": lambda x, y: torch.cat([x, x @ y.T], -1),
    "reshape": lambda x, y: (x @ y.T).T.reshape(2 * len(x), -1),
    "out=": exp_into_itself,
    "+=": merged_adapter,
    "assigned entries": lambda x, y: assigned(x @ y.T, (places(x), places(y).flip(0)), -math.inf),
    "assigned column": lambda x, y: assigned(x @ y.T, (slice(None), 0), -math.inf),
    "assigned diagonal": lambda x, y: without_diagonal(x @ y.T),
    "index_fill_": lambda x, y: (x @ y.T).index_fill_(1, places(y)[::7], 2),
    "nonzero": lambda x, y: (x @ y.T > 6).nonzero(),
    "masked": lambda x, y: (d := x @ y.T)[d > 6],
    "entries": lambda x, y: (x @ y.T)[places(x), places(y).flip(0)],
    "ranks": lambda x, y: ((d := x @ y.T).median(), d.quantile(0.3), d.flatten().kthvalue(9)),
    "histc": lambda x, y: (x @ y.T).detach().round().histc(7, -3.5, 3.5),
    "topk": lambda x, y: (x @ y.T).flatten().topk(5),
    "argsort": lambda x, y: (x @ y.T).argsort(1)[:, :10].clone(),
    "multinomial": lambda x, y: (x @ y.T * 1e7).softmax(1).multinomial(1),
    "allclose": lambda x, y: torch.allclose(x @ y.T, (y @ x.T).T, atol=1e-4),
    "einsum": lambda x, y: torch.einsum("i,ij,j->j", x[:, 0], x @ y.T, y[:, 0]),
    "dropout": dropped_attention,
    "T5": t5_attention,
    "DeBERTa": deberta_attention,
    "SAM": sam_attention,
    "mutual matches": mutual_matches,
    "ratio matches": ratio_matches,
    "segmentation": segmentation,
    "image decoder": image_decoder,
    "video decoder": video_decoder,
}


def reduced(name):
    """The program, with a sum of each large result, so that comparing it builds nothing either."""

    def program(x, y):
        results = tree_leaves(MATRICES[name](x, y))
        is_large = [torch.is_tensor(each) and each.numel() >= len(x) * len(y) for each in results]
        return [r.sin().sum(-1) if large else r for r, large in zip(results, is_large, strict=True)]

    return program


@pytest.mark.parametrize("name", MATRICES)
def test_no_matrix_is_built_in_forward_or_backward(name):
    assert_like_stock(reduced(name), points(COUNT, 5), points(COUNT, 5))
    assert not materialized()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("SAM", "+=", "video decoder") else pytest.mark.slow)
        for name in MATRICES
    ],
)
def test_a_bare_import_serves_a_device_with_no_room_for_the_matrix(name, mps):
    inputs = points(160, 5), points(160, 5)
    expected = outcome(reduced(name), inputs)[:2]
    torch_tiled.stats(reset=True)
    with small_mac(max_buffer_bytes=160 * 160):  # A quarter of it.
        found = outcome(reduced(name), inputs, mps)[:2]
    assert "deferred" in {each.route for each in torch_tiled.stats().values()}
    for ours, stock in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        scale = max(stock.double().abs().max().item(), 0.1)
        torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4 * scale)


def test_a_written_diagonal_leaves_the_blocks_large():
    assert_like_stock(reduced("assigned diagonal"), points(COUNT, 5), points(COUNT, 5))
    assert torch_tiled.stats()["mm"].tiles < COUNT**2 / 8
