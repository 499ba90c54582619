"""Each kind of op gives stock's values and gradients, and builds the result only if it must."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_tiled
from tests.deferring.comparing import (
    COLUMNS,
    DIMS,
    ROWS,
    assert_like_stock,
    deferring,
    inputs,
    materialized,
    points,
)
from tests.support.tiling import skip_without_mps_kernel, tiny
from torch_tiled import Deferred


def labels(like, count=ROWS, classes=COLUMNS):
    return (torch.arange(count) * 13 % classes).to(like.device)


def ramp(like, *shape):
    return torch.linspace(0.5, 2, math.prod(shape)).view(shape).to(like.device)


def ignoring(like):
    return labels(like).masked_fill(labels(like) % 3 == 0, -100)


def batched(x):
    return torch.stack([x, x.flip(0) * 2])


SOURCES = {
    "@": lambda x, y: x @ y.T,
    "mm": lambda x, y: torch.mm(x, y.T),
    "bmm": lambda x, y: batched(x).bmm(batched(y).mT),
    "matmul broadcast": lambda x, y: torch.matmul(batched(x)[:, None], batched(y).mT),
    "addmm": lambda x, y: torch.addmm(y[:, 0], x, y.T, beta=0.5, alpha=2),
    "addmm without its input": lambda x, y: torch.addmm(ramp(x, 1) * math.nan, x, y.T, beta=0),
    "baddbmm": lambda x, y: torch.baddbmm(x[:, :1], batched(x), batched(y).mT),
    "linear": lambda x, y: F.linear(batched(x), y, y[:, 1]),
    "einsum": lambda x, y: torch.einsum("id,jd->ji", x, y),
    "einsum implicit": lambda x, y: torch.einsum("...jd, id", [batched(x), y]),
    "einsum heads": lambda x, y: torch.einsum(
        "ihd,jhd->hij", batched(x).transpose(0, 1), y[:, None]
    ),
    "einsum outer": lambda x, y: torch.einsum("i,j->ij", x[:, 0], y[:, 0]),
    "inner": torch.inner,
    "tensordot": lambda x, y: torch.tensordot(batched(x), y, ([2], [1])),
    "cosine_similarity": lambda x, y: F.cosine_similarity(x[:, None], y, -1, eps=1.5),
    "broadcast": lambda x, y: (x[:, None] - y[None]).pow(2).sum(2),
    "broadcast of expansions": lambda x, y: (
        x[:, None].expand(-1, COLUMNS, -1) - y.expand(ROWS, -1, -1)
    ).norm(dim=2),
    "wide broadcast": lambda x, y: (
        (torch.cat([x] * 13, 1)[:, None] * torch.cat([y] * 13, 1)).sin().mean(-1)
    ),
    "norms and a product": lambda x, y: (
        x.square().sum(1)[:, None] + y.square().sum(1) - 2 * x @ y.T
    ),
    "outer": lambda x, y: torch.outer(x[:, 0], y[:, 0]),
    "pairwise_distance": lambda x, y: F.pairwise_distance(x[:, None], y),
    "addr": lambda x, y: torch.addr(y[:, 1], x[:, 0], y[:, 0], beta=2),
    "baddbmm into empty": lambda x, y: torch.baddbmm(
        x.new_empty(2, ROWS, COLUMNS), batched(x), batched(y).mT, beta=0
    ),
    "factories": lambda x, y: (
        torch.eye(ROWS, COLUMNS, device=x.device) * y[:, 0]
        + x.new_ones(ROWS, COLUMNS).triu(1) * torch.full((ROWS, COLUMNS), 2.0, device=x.device)
    ),
    "one_hot": lambda x, y: F.one_hot(labels(x), COLUMNS) * y[:, 0],
    "repeat": lambda x, y: y[:, 0].repeat(ROWS, 1),
    "index_select": lambda x, y: y.T.index_select(0, labels(x, ROWS, DIMS)),
    "embedding": lambda x, y: F.embedding(
        labels(x)[:, None] + labels(x, COLUMNS), y.repeat(2, 1)[:, :2]
    ).sum(-1),
    "cdist": torch.cdist,
    "cdist p=1": lambda x, y: torch.cdist(batched(x), y, p=1),
}

STAYING = {
    "arithmetic": lambda d: 2 ** (1 - d / 3) * -d + 1 / (d**2 + 1),
    "aliases": lambda d: torch.special.expit(d).multiply(d).arctan().clip(-1, 0.3).square(),
    "activations": lambda d: F.gelu(d) + F.leaky_relu(d, 0.2) + F.logsigmoid(d) + F.softplus(d),
    "comparisons": lambda d: ((d > 0) & ~(d >= 1)) | d.isinf(),
    "casts": lambda d: d.to(torch.int32) + d.float().type_as(d) + d.bool(),
    "vectors": lambda d: d * ramp(d, COLUMNS) - ramp(d, ROWS, 1) + torch.tensor(2.0),
    "dense matrix": lambda d: ramp(d, ROWS, COLUMNS) / d.exp(),
    "more dimensions": lambda d: d * ramp(d, 3, 1, 1),
    "where": lambda d: torch.where(d > 0, d, 0.0) + d.where(ramp(d, COLUMNS) > 1, -d),
    "masked_fill": lambda d: d.masked_fill(d < 0, -3),
    "in place": lambda d: d.mul_(2).add_(ramp(d, COLUMNS)).masked_fill_(d > 2, 1).sigmoid_(),
    "relu in place": lambda d: F.relu(d, inplace=True),
    "like": lambda d: torch.zeros_like(d) + torch.full_like(d, 3) * d.clone(),
    "dropout at rest": lambda d: F.dropout(d, training=False),
    "transposes": lambda d: d.T.exp().mT + d.t().transpose(0, 1) + d.permute(1, 0).movedim(0, 1),
    "slices": lambda d: d[1:, :-1] - d[:-1, 1:] + d.narrow(0, 1, ROWS - 1)[..., 1:],
    "new dimensions": lambda d: d[None, :, None].expand(2, -1, 3, -1).flatten(0, 1),
    "leading views": lambda d: (d.view(4, -1, COLUMNS) * ramp(d, 4, 1, 1)).reshape(2, -1, COLUMNS),
    "shifted": lambda d: d.view(2, -1, COLUMNS)[:, :-1].contiguous().view(-1, COLUMNS),
    "contiguous": lambda d: d.T.contiguous().view(2, -1, ROWS),
    "chunks": lambda d: torch.mul(*d.repeat(1, 2).chunk(2, dim=1)),
    "many rows": lambda d: d[labels(d, 70, ROWS)],
    "softmax": lambda d: d.softmax(1) + F.log_softmax(d, dim=0) + torch.softmax(d - 1e4, -1) * 0,
    "softmax under a mask": lambda d: d.masked_fill(ramp(d, ROWS, 1) > 1, -1e9).softmax(1),
    "triangles": lambda d: d.tril(3) + 2 * d.triu(-2),
    "triangles in place": lambda d: d.tril_(9).T.triu_(-4),
    "fill_diagonal_": lambda d: d.fill_diagonal_(-9),
    "mask assignment": lambda d: (d.__setitem__(d < 0, 7), d)[1],
    "written in Python": lambda d: F.normalize(d) + F.softmin(d, 0) * F.normalize(d, 1, 0),
    "written in C++": lambda d: F.rms_norm(d, [COLUMNS]).diff(dim=0),
    "element assignment": lambda d: (
        d.__setitem__((range(ROWS), labels(d) - 9), -7),
        d.__setitem__(([4, -1], [0, 0]), d.mean(0)[:2]),
        d,
    )[-1],
    "scatter": lambda d: d.scatter(1, d.topk(3).indices, -5).scatter_(
        0, labels(d, COLUMNS, ROWS)[None], d.mean(0, keepdim=True)
    ),
    "cat": lambda d: torch.cat([d.mean(1, keepdim=True), d, d[:, 1:].sin()], dim=1),
    "a sum of a few": lambda d: (
        (d / ramp(d, 5, 1, 1)).sin().sum(0) + d.expand(3, -1, -1).mean(0, True)
    ),
    "unreduced loss": lambda d: F.mse_loss(d, d.tanh(), reduction="none"),
}

ALONG = {
    "sum": torch.sum,
    "mean": torch.mean,
    "nansum": lambda d, **dim: d.masked_fill(d > 1, math.nan).nansum(**dim),
    "min": torch.min,
    "max": torch.max,
    "amin": torch.amin,
    "amax with ties": lambda d, **dim: d.clamp(max=1).add(d - d.detach()).amax(**dim),
    "aminmax": lambda d, **dim: d.detach().aminmax(**dim),
    "argmin": torch.argmin,
    "argmax with ties": lambda d, **dim: d.round().argmax(**dim),
    "logsumexp": lambda d, dim=(0, 1), **keep: d.logsumexp(dim, **keep),
    "any": lambda d, **dim: (d > 5).any(**dim),
    "all": lambda d, **dim: (d < 5).all(**dim),
    "count": lambda d, **dim: (d > 0).sum(**dim),
    "norm": torch.norm,
    "norm of 1": lambda d, **dim: d.norm(p=1, **dim),
    "norm of inf": lambda d, **dim: torch.linalg.vector_norm(d, math.inf, **dim),
    "norm of zeros": lambda d, **dim: torch.linalg.vector_norm(
        d * (ramp(d, COLUMNS) > 1), 3, **dim
    ),
    "norm of 0": lambda d, **dim: torch.linalg.vector_norm(d.detach().relu(), 0, **dim),
    "std": torch.std,
    "var_mean": lambda d, **dim: torch.var_mean(d, correction=0, **dim),
}

REDUCING = {
    "topk": lambda d: (d.topk(3), torch.topk(d, k=20, dim=0, largest=False)),
    "max of NaN": lambda d: d.detach().sqrt().max(1),
    "logsumexp of infinities": lambda d: (
        d.detach() + (ramp(d, ROWS, 1) - 1).relu().log()
    ).logsumexp(1),
    "cross_entropy": lambda d: F.cross_entropy(d, labels(d)),
    "cross_entropy of columns": lambda d: F.cross_entropy(d.T, labels(d, COLUMNS, ROWS)),
    "cross_entropy with options": lambda d: [
        F.cross_entropy(d, ignoring(d), ramp(d, COLUMNS), reduction=how, label_smoothing=0.1)
        for how in ("mean", "sum", "none")
    ],
    "cross_entropy of sequences": lambda d: torch.nn.CrossEntropyLoss(ignore_index=13)(
        d.view(4, -1, COLUMNS).mT, labels(d).view(4, -1)
    ),
    "cross_entropy of probabilities": lambda d: F.cross_entropy(
        d, (d * 2).softmax(1), ramp(d, COLUMNS), label_smoothing=0.2
    ),
    "nll_loss": lambda d: F.nll_loss(d.log_softmax(1), ignoring(d), ramp(d, COLUMNS)),
    "binary loss": lambda d: F.binary_cross_entropy_with_logits(d, ramp(d, ROWS, COLUMNS) / 2),
    "kl_div": lambda d: F.kl_div(d.log_softmax(1), (d / 2).softmax(1), reduction="batchmean"),
    "similarities": lambda d: (F.cosine_similarity(d, d.sin()), F.pairwise_distance(d, d[0] + 1)),
    "losses made of other ops": lambda d: [
        F.multilabel_soft_margin_loss(d, (d > 0).float()),
        F.margin_ranking_loss(d, d.sin(), d.detach().sign()),
        F.triplet_margin_loss(d, d.sin(), d.cos()),
    ],
    "distribution": lambda d: torch.distributions.Categorical(logits=d).log_prob(labels(d)),
    "product": lambda d: (d.exp() @ ramp(d, COLUMNS, 3), d.sum(1).view(1, -1) @ d),
    "product with vectors": lambda d: (d @ d.mean(0), ramp(d, ROWS) @ d, d.mv(d[0])),
    "linear": lambda d: F.linear(d.relu(), d[:3], d[0, :3]),
    "einsum": lambda d: torch.einsum("ij,jab->bia", d, ramp(d, COLUMNS, 2, 3)),
    "diagonal": lambda d: (d.diagonal(), d.diagonal(-30), d.diagonal(5, 1, 0), d.diag(), d.trace()),
    "gather": lambda d: (d.gather(1, labels(d, 60).view(30, 2)), d.gather(0, d.argmax(0)[None])),
    "rows": lambda d: (d[3], d[-2:], d[:, 7], d[5, 6], d[::20, ::3], d[labels(d)[1]], d[:0]),
    "chosen rows": lambda d: (d[[1, -1, 1]], d[:, labels(d, 3)], d[ramp(d, ROWS) > 1.8]),
    "chosen parts of rows": lambda d: (d[3, labels(d, 4)], d[[1, 2], 5:], d[None, ..., [7], None]),
    "chosen tokens": lambda d: (d.view(4, -1, COLUMNS)[:, -1, [1, 9]], d[None][0, np.arange(3)]),
    "index_select": lambda d: d.index_select(1, labels(d, 4)),
    "elements": lambda d: (d[torch.arange(ROWS), labels(d)], d[labels(d, 90, 9), labels(d, 90)]),
    "iteration": lambda d: [row.sum() for row in d],
}

# What once had to build the matrix, and the other ways to a small answer.
WITHOUT_BUILDING = {
    "sort": lambda d: (d.sort(1), d.argsort(0, descending=True)[:10]),
    "scans": lambda d: (d.cumsum(0), d.cummax(1), d.logcumsumexp(1), torch.fft.rfft(d).abs()),
    "flatten": lambda d: (
        d.flatten().topk(5),
        d.T.flatten().max(0),
        d.detach().round().flatten().argmax(),
    ),
    "cat": lambda d: torch.cat([d, ramp(d, 2, COLUMNS)]),
    "a reshape of a transpose": lambda d: d.T.reshape(4, -1).sin().reshape(ROWS, -1).sum(0),
    "moves": lambda d: (
        d.flip(0, 1),
        d.roll(3, 1),
        F.pixel_shuffle(d.view(4, 11, -1), 2),
        F.pad(d, [2, -1]),
    ),
    "two elements of a row": lambda d: (d.__setitem__(([1, 1], [2, 3]), 7), d)[1],
    "a column": lambda d: (d.__setitem__((slice(None), 0), -math.inf), d.softmax(1))[1],
    "the diagonal": lambda d: (d.diagonal().fill_(0), d)[1],
    "index_fill_": lambda d: d.index_fill_(1, labels(d, 5), 2).index_add_(
        0, labels(d, 3, 2), d[:3] * 1
    ),
    "nested list": lambda d: d[[[0, 1], [2, 3]]],
    "masked": lambda d: (d[d > 1], d.masked_select(d < -2), (d > 2).nonzero()),
    "ranks": lambda d: (
        d.median(),
        d.nanmedian(),
        d.flatten().kthvalue(700),
        d.kthvalue(3),
        d.median(0),
    ),
    "a rank among ties": lambda d: d.detach().relu().flatten().kthvalue(900).values,
    "quantiles": lambda d: (
        d.quantile(0.3),
        d.nanquantile(ramp(d, 3) / 2, interpolation="lower"),
        d.quantile(0.4, 1),
    ),
    "histc": lambda d: (d.detach().round().histc(7, -3.5, 3.5), d.detach().sign().histc(2)),
    "multinomial": lambda d: (d == d.amax(1, True)).float().multinomial(1),
    "comparisons": lambda d: (d.equal(d * 1), d.equal(-d), d.allclose(d + 1e-9, atol=1e-6)),
    "square product": lambda d: d @ d.T,
    "longer product": lambda d: torch.einsum("i,ij,j->j", ramp(d, ROWS), d, ramp(d, COLUMNS)),
    "into a tensor": lambda d: ramp(d, ROWS, COLUMNS).add_(d),
    "out=": lambda d: torch.exp(d.detach(), out=ramp(d, ROWS, COLUMNS)),
    "out= itself": lambda d: torch.exp(d.detach(), out=d.detach()),
    "radii": lambda d: (d < ramp(d, COLUMNS).repeat(ROWS, 1)).any(0),
}


def systems(d):
    """A batch of well-conditioned matrices."""
    return d.view(-1, 4, 4).tanh() + 5 * torch.eye(4, device=d.device)


def definite(d):
    return systems(d) @ systems(d).mT


def image(d):
    return d.view(1, 4, 11, COLUMNS)


# The ops of the table in docs/deferred.md that no case above calls.
LISTED = {
    "products": lambda d: (
        torch.addbmm(d[:11, :3], d.view(4, 11, -1), ramp(d, 4, COLUMNS, 3)),
        torch.addmv(d[:, 0], d, d[0]),
        d.flatten().dot(d.flatten()),
        torch.addr(d, d[:, 0], d[0]),
    ),
    "integer products": lambda d: (
        torch._int_mm(d.char(), d[:8].char().T),
        torch._weight_int8pack_mm(d.detach()[:, :48].contiguous(), d[:8, :48].char(), ramp(d, 8)),
    ),
    "adaptive pooling": lambda d: (
        F.adaptive_avg_pool2d(image(d), (5, 9)),
        F.adaptive_avg_pool3d(image(d), (3, 5, 9)),
    ),
    "pooling of volumes": lambda d: (F.avg_pool3d(image(d), 2), F.max_pool3d(image(d), 2)),
    "padding": lambda d: [F.pad(image(d), [2, 1, 0, 1], how) for how in ("reflect", "circular")],
    "searches": lambda d: (
        torch.bucketize(d, ramp(d, 5)),
        torch.searchsorted(ramp(d, 5), d, right=True),
        torch.isin(d.round(), d.new_tensor([1, 3])),
    ),
    "searches in rows": lambda d: (
        torch.searchsorted(d.sort().values, ramp(d, ROWS, 2)),
        torch.searchsorted(ramp(d, ROWS, 5), d),
    ),
    "scans": lambda d: (d.cummin(0), d.tanh().cumprod(1), d.detach().round().mode().values),
    "cholesky": lambda d: (
        factor := torch.linalg.cholesky(definite(d)),
        factor.cholesky_inverse(),
        torch.cholesky_solve(systems(d.cos()), factor),
    ),
    "triangular systems": lambda d: (
        torch.linalg.solve_triangular(systems(d), d.view(-1, 4, 4), upper=True),
        torch.triangular_solve(d.view(-1, 4, 4), systems(d)).solution,
    ),
    "solve": lambda d: (
        torch.linalg.solve(systems(d), d.view(-1, 4, 4)),
        torch.linalg.solve(systems(d), d.view(-1, 4, 4)[..., 0]),
        torch.linalg.solve(systems(d).mT, ramp(d, 4, 2)),
    ),
    "lu": lambda d: (
        torch.linalg.lu(systems(d)),
        factors := torch.linalg.lu_factor(systems(d)),
        torch.lu_unpack(*factors),
        torch.linalg.lu_solve(*factors, d.view(-1, 4, 4)),
    ),
    "qr": lambda d: (
        torch.linalg.qr(systems(d)),
        torch.linalg.householder_product(*torch.geqrf(systems(d.detach()))),
    ),
    "det": lambda d: (systems(d).det(), systems(d).mT.slogdet()),
    "det of a small view": lambda d: systems(d)[:, 1:, 1:].det(),
    "inv": lambda d: torch.linalg.inv(systems(d)),
    "spectra": lambda d: [
        (torch.linalg.eigvalsh(each), torch.linalg.svdvals(each))
        for each in (definite(d), definite(d.detach()))
    ],
    "matrix_exp": lambda d: torch.linalg.matrix_exp(systems(d) / 5),
    "eigvals": lambda d: torch.linalg.eigvals(systems(d)).real.sum(1),
    "reductions": lambda d: (d.relu().count_nonzero(0), d.cos().prod(1), torch.std_mean(d, 0)),
    "index_copy": lambda d: d.index_copy(0, labels(d, 3), d[:3].sin()),
    "in order": lambda d: (
        d.masked_scatter(d > 3, d.cos()),
        d.put(labels(d, 9), d[0, :9]),
        d.take(labels(d)),
    ),
    "scatter_add": lambda d: (
        d.scatter_add(1, labels(d)[:, None], d[:, :1] * 2),
        ramp(d, 3, COLUMNS).scatter_add(0, (d > 0).long(), d),
    ),
    "many indices that reach a part": lambda d: (
        d.gather(1, d[:40].argsort()),
        d.scatter(1, d[:40].argsort(), d[:40].cos()),
    ),
    "scatter with reduce": lambda d: [
        target.scatter(0, (d > 0).long(), source, reduce=how)
        for target in (d.detach(), ramp(d, 3, COLUMNS))
        for source, how in [(d.detach(), "add"), (1.5, "multiply")]
    ],
    "scatters through views": lambda d: (
        d.diagonal_scatter(d[:, 0] * 2),
        d.select_scatter(d[0] * 2, 0, 5),
        d.slice_scatter(d[:3] * 2, 0, 4, 10, 2),
    ),
    "copies of views": lambda d: (
        torch.t_copy(d) + torch.permute_copy(d, [1, 0]) + torch.transpose_copy(d, 0, 1),
        torch.squeeze_copy(torch.unsqueeze_copy(torch.alias_copy(d), 0)),
        torch.expand_copy(torch.view_copy(d, [1, -1]), [2, -1]),
        torch.diagonal_copy(d),
        torch.narrow_copy(d.detach(), 0, 1, 40),
        torch.unfold_copy(d, 0, 2, 2),
        torch.as_strided_copy(d, [40, 55], [56, 1], 1),
    ),
    "losses": lambda d: [
        loss(d, d.detach().cos())
        for loss in (F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss, torch.dist)
    ],
    "shuffles": lambda d: (
        F.channel_shuffle(image(d), 2),
        F.pixel_unshuffle(d[None], 2),
        d.rot90(),
        torch.stack([d, d.sin()], 1),
        d.view(-1, 2).diag_embed(),
    ),
    "made of others": lambda d: (
        F.glu(d),
        torch.linalg.cross(d[:, 2:].view(ROWS, -1, 3), ramp(d, 1, 1, 3)),
        d.exp().add(1).mvlgamma(2),
        d.renorm(2, 0, 9),
        torch.ops.aten._unsafe_index(d, [labels(d, 3, ROWS)]),
        torch.ops.aten._euclidean_dist(d, d[:3] + 1),
    ),
}

# The method, and then the target, the dimension, the index and the source.
REDUCING_WRITES = {
    "into a small tensor": lambda d: ("scatter", d[:3] * 1, 0, (d[:, 2:] > 0).long(), d[:, 2:]),
    "of integers": lambda d: ("scatter", d[:3].long(), 0, (d > 0).long(), d.long()),
    "of a few": lambda d: ("scatter", d, 1, labels(d, 60, 5).view(20, 3), d[:20, :3].cos()),
    "of many": lambda d: ("scatter", d, 1, d.abs().long(), d.cos()),
    "of rows into a small tensor": lambda d: ("index", d[:4] * 1, 0, labels(d, ROWS, 3), d.cos()),
    "of columns": lambda d: ("index", d, 1, labels(d, 9, 5), d[:, :9].cos()),
}

# Each with the mean of what it draws.
DRAWS = {
    "cauchy": (lambda d: d.cauchy_(2).atan(), math.pi / 4),
    "exponential": (lambda d: d.exponential_(2), 0.5),
    "geometric": (lambda d: d.geometric_(0.8), 1.25),
    "log_normal": (lambda d: d.log_normal_(1, 0.5).log(), 1),
    "normal_": (lambda d: d.normal_(3), 3),
    "normal of means": (lambda d: (torch.normal(d, 0.5) - d).square(), 0.25),
    "normal of deviations": (lambda d: ((torch.normal(2, d.exp()) - 2) / d.exp()).square(), 1),
    "normal of both": (lambda d: ((torch.normal(d[0], d.exp()) - d[0]) / d.exp()).square(), 1),
    "randn_like": (lambda d: torch.randn_like(d).square(), 1),
    "random": (lambda d: d.random_(1, 3), 1.5),
    "uniform": (lambda d: d.uniform_(1, 2), 1.5),
    "dirichlet": (lambda d: torch._sample_dirichlet(d.sigmoid() + 1) * COLUMNS, 1),
}

BUILDING = {
    "unique": lambda d: d.detach().round().unique(),
    "svdvals": torch.linalg.svdvals,
    "one long scan": lambda d: d.flatten().cumsum(0),
    "tolist": lambda d: d.tolist()[3],
}


def on_both_devices(names):
    """The simulated device is slow, so the quick suite gives it every fourth case."""
    gpu = "cuda" if torch.cuda.is_available() else "mps"
    cases = [(name, "cpu") for name in names]
    for place, name in enumerate(names):
        cases.append(pytest.param(name, gpu, marks=[pytest.mark.slow] if place % 4 else []))
    return pytest.mark.parametrize(("name", "device"), cases, indirect=["device"])


@on_both_devices(SOURCES)
def test_sources(name, device):
    def program(x, y):
        result = SOURCES[name](x, y)
        return result.tanh().sum(-1), result, result.is_contiguous()

    assert_like_stock(program, *inputs(), device=device)


@on_both_devices(STAYING)
def test_ops_that_stay_deferred(name, device):
    def program(x, y):
        d = x @ y.T
        result = STAYING[name](d)
        assert isinstance(result, Deferred) == isinstance(d, Deferred)
        return result

    assert_like_stock(program, *inputs(), device=device)


@on_both_devices(ALONG)
def test_reductions_along_rows_columns_and_both(name, device):
    def program(x, y):
        ways = {"dim": -1}, {"dim": 0, "keepdim": True}, {}
        return [ALONG[name](x @ y.T, **way) for way in ways]

    assert_like_stock(program, *inputs(), device=device)


@on_both_devices(REDUCING)
def test_other_reductions(name, device):
    def program(x, y):
        results = REDUCING[name](x @ y.T)
        assert "Deferred" not in repr(results)
        return results

    assert_like_stock(program, *inputs(), device=device)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@on_both_devices(WITHOUT_BUILDING)
def test_writes_moves_and_selections(name, device):
    assert_like_stock(lambda x, y: WITHOUT_BUILDING[name](x @ y.T), *inputs(), device=device)


@pytest.mark.filterwarnings("ignore:.*(in beta|deprecated)")
@pytest.mark.parametrize("name", LISTED)
def test_the_other_listed_ops(name):
    assert_like_stock(lambda x, y: LISTED[name](x @ y.T), *inputs())


@pytest.mark.filterwarnings("ignore:.*in beta")
@pytest.mark.parametrize("how", ["prod", "mean", "amax"])
@on_both_devices(REDUCING_WRITES)
def test_writes_that_reduce(name, device, how):
    def program(x, y):
        method, target, *others = REDUCING_WRITES[name](x @ y.T)
        write = getattr(target, f"{method}_reduce")
        return [write(*others, how, include_self=each).sum(1) for each in (True, False)]

    assert_like_stock(program, *inputs(), device=device)
    assert not materialized()


@pytest.mark.parametrize("name", DRAWS)
def test_random_ops_draw_once_from_their_distribution(name, device):
    if name in ("cauchy", "geometric", "log_normal", "dirichlet"):
        skip_without_mps_kernel(device, name)
    (draw, mean), (x, y) = DRAWS[name], (each.detach().to(device) for each in inputs())
    torch_tiled.stats(reset=True)
    with deferring():
        drawn = draw(x @ y.T)
    assert drawn.mean().item() == pytest.approx(mean, rel=0.1) and drawn.equal(drawn * 1)
    assert isinstance(drawn, Deferred) and not materialized()


@pytest.mark.parametrize("name", BUILDING)
def test_anything_else_materializes(name):
    assert_like_stock(lambda x, y: BUILDING[name](x @ y.T), *inputs(), builds=True)


@pytest.mark.parametrize("name", ["@", "linear", "einsum", "cdist"])
def test_a_product_of_deferred_factors_is_deferred(name):
    def program(x, y):
        features = (x @ y.T).cos()
        result = SOURCES[name](features, features + 1)
        assert isinstance(result, Deferred) == isinstance(features, Deferred)
        return result.logsumexp(-1)

    assert_like_stock(program, points(150, DIMS), points(20, DIMS), builds=None)


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_nearest_distances_come_from_knn(p, device):
    def program(x, y):
        d, other, third = (torch.cdist(x, y, p) for _ in range(3))
        return (
            d.topk(3, largest=False),
            d.min(1),
            d.min(0),
            other.min(0),
            third.T.argmin(1),
            d.sum(1),
        )

    assert_like_stock(program, *inputs(), device=device)
    assert torch_tiled.stats()["knn"].calls == 3


def test_a_nan_distance_is_the_least():
    x, y = (each.detach() for each in inputs())
    y[7, 0] = math.nan
    assert_like_stock(lambda x, y: torch.cdist(x, y).min(1), x, y)


def test_a_value_that_was_read_equals_itself_in_later_passes():
    x, y = torch.randn(700, 96), torch.randn(900, 96)
    with deferring("1 MiB"):
        scores, distances = x @ y.T, torch.cdist(x, y)
        for found in scores.diagonal(), scores.amax(1), scores[torch.arange(700), labels(x, 700)]:
            assert (scores == found[:, None]).any(1).all()
        fifth = distances.topk(5, largest=False).values[:, -1:]
        assert (distances <= fifth).sum(1).tolist() == [5] * 700


def test_argmin_changes_no_distance():
    with deferring("1 MiB"):
        d = torch.cdist(torch.randn(700, 96), torch.randn(900, 96))
        least, _ = d.amin(1, keepdim=True), d.argmin(1)
        assert (d == least).any(1).all()


def test_no_label_in_bytes_is_taken_for_the_ignored_one():
    target = torch.full((ROWS,), 256 - 100, dtype=torch.uint8)
    assert_like_stock(
        lambda x, y: F.cross_entropy(x @ y.T, target), points(ROWS, DIMS), points(200, DIMS)
    )


def test_blocks_keep_the_limits_of_the_device(device):
    def program(x, y):
        d = torch.cdist(x, y)
        return F.cross_entropy(x @ y.T, labels(x)), (-d).exp() @ y, d.topk(2), d.diagonal()

    with tiny(device, 300):
        assert_like_stock(program, *inputs(), device=device)
    stats = torch_tiled.stats()
    assert all(stats[op].calls_tiled for op in ("log_softmax", "mm", "topk"))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64, torch.int64])
def test_other_dtypes(dtype):
    x, y = (torch.randint(-3, 4, (n, DIMS)).to(dtype) for n in (80, 90))
    x.requires_grad_(dtype != torch.int64)

    def program(x, y):
        d = x @ y.T
        return d.sum(0), (d * 2).abs().amax(1), d.T @ x, d.diagonal()

    assert_like_stock(program, x, y, rtol=2e-2 if dtype == torch.bfloat16 else 1e-5)


MISTAKES = {
    "shapes": lambda d: d + torch.ones(3),
    "dim": lambda d: d.sum(2),
    "k": lambda d: d.topk(COLUMNS + 1),
    "label": lambda d: F.cross_entropy(d, labels(d) + 30),
    "count of labels": lambda d: F.cross_entropy(d, labels(d, 5)),
    "index": lambda d: d.gather(1, labels(d)[:, None] - 1),
    "scattered index": lambda d: d.scatter(1, labels(d)[:, None] + 30, 1),
    "assigned index": lambda d: d.__setitem__(([0], [COLUMNS]), 1),
    "deviation": lambda d: torch.normal(0, d),
    "reduction": lambda d: d.index_reduce(0, labels(d, ROWS, 3), d, "sum"),
    "reduced index": lambda d: d[:3].scatter_reduce(0, (d > 0) * 3, d, "amax"),
    "reduced source": lambda d: d[:3].scatter_reduce(0, (d > 0).long(), d[1:], "amax"),
    "joined shapes": lambda d: torch.cat([d, d.T]),
    "row": lambda d: d[[ROWS]],
    "view": lambda d: d.T.view(-1),
    "inner": lambda d: d @ torch.ones(3, 2),
    "dtype": lambda d: d @ torch.ones(COLUMNS, dtype=torch.float64),
    "cast in place": lambda d: d.long().add_(0.5),
    "growth in place": lambda d: d.add_(torch.ones(2, 1, 1)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes_raise_what_stock_raises(name):
    x, y = inputs()
    with pytest.raises((RuntimeError, IndexError, ValueError)) as stock:
        MISTAKES[name](x @ y.T)
    with deferring(), pytest.raises(stock.type):
        MISTAKES[name](x @ y.T)
