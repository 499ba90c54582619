"""Programs as their authors write them give stock's values and gradients, and build nothing."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.deferring.comparing import assert_like_stock, points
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
