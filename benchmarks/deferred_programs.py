"""Many more programs under `deferred()`, each with matrices just over the budget of 64 MiB.

`--full` adds a size at which they are seven times as large. None may peak above stock torch, or
take over three times its time, unless it is a network with norms.
"""

import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_tiled

from . import models
from .case import Case, Options, Peer
from .deferred import deferring, with_backward

_SIDES = 4500, 12000
_OF_MATRICES = "broadcasts, masks, writes and selections"
_MODELS = "metric learning, eager attention and ESRGAN"
_WITH_NORMS = "decoders and a UNet, with norms"  # At the larger size they would take an hour.


def _masked(d: Tensor) -> Tensor:
    rows = torch.arange(len(d), device=d.device)
    d[rows, rows.flip(0)] = -math.inf
    d[:, 0] = -math.inf
    d.diagonal().fill_(0)
    return d.logsumexp(1)


def _biased_attention(x: Tensor, y: Tensor) -> Tensor:
    places = torch.arange(len(x), device=x.device)
    bias = y[0][(places[:, None] - places).clamp(-8, 8) + 8]
    scores = 30 * torch.tanh(x @ y.T / 240) + bias
    return scores.masked_fill(places[:, None] < places, -math.inf).softmax(-1) @ y


def _same_label(x: Tensor) -> Tensor:
    labels = torch.arange(len(x), device=x.device) % 50
    return labels[:, None] == labels


def _scaled(x: Tensor, y: Tensor) -> Tensor:
    empty = x.new_empty(1, len(x), len(y))
    return torch.baddbmm(empty, x[None], y.T[None], beta=0, alpha=1 / 8).softmax(-1) @ y[None]


# Each takes two sets of points with 64 coordinates.
_WITH_GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "broadcast distances": lambda x, y: (x[:, None, :8] - y[:, :8]).pow(2).sum(2).logsumexp(1),
    "expanded distances": lambda x, y: (x[:, :1] ** 2 + y[:, 0] ** 2 - 2 * x @ y.T).amin(1),
    "baddbmm and softmax": _scaled,
    "a mask of labels": lambda x, y: ((x @ y.T) * _same_label(x)).sum(1),
    "a triangle": lambda x, y: ((x @ y.T) * x.new_ones(len(x), len(y)).triu(1)).sum(1),
    "cat": lambda x, y: torch.cat([x[:, :1], x @ y.T], -1).logsumexp(1),
    "writes to parts": lambda x, y: _masked(x @ y.T),
    "einsum of three": lambda x, y: torch.einsum("i,ij,j->j", x[:, 0], x @ y.T, y[:, 0]),
    "attention with a table, a softcap and a mask": _biased_attention,
    "entries by index": lambda x, y: (x @ y.T)[x[:, 0].argsort(), y[:, 0].argsort()],
}
_ANSWERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "a count within radii": lambda x, y: (
        torch.cdist(x, y) < (y[:, 0] + 9).repeat(len(x), 1)
    ).sum(),
    "a boolean index": lambda x, y: (d := x @ y.T)[d > 30].sum(),
    "median": lambda x, y: (x @ y.T).median(),
    "kthvalue of rows": lambda x, y: (x @ y.T).kthvalue(9, 1).values,
    "histc": lambda x, y: (x @ y.T).histc(64, -40, 40),
    "topk of the whole": lambda x, y: (x @ y.T).flatten().topk(5).values,
    "argsort and a slice": lambda x, y: y[:, 0][(x @ y.T).argsort(1)[:, :10]].mean(),
    "allclose": lambda x, y: torch.tensor(float(torch.allclose(x @ y.T, (y @ x.T).T, atol=1e-3))),
}
# The library, the name, the solver, and the width of its second input.
_SOLVERS = [
    ("gpytorch", "conjugate gradients", models.kernel_solve, 1),
    ("ot", "Sinkhorn", models.sinkhorn, 3),
]


def cases(options: Options) -> Iterator[Case]:
    for side in _SIDES[: 1 + options.full]:
        found = _at(round(side * options.scale**0.5), options.device)
        yield from (each for each in found if side == _SIDES[0] or each.group != _WITH_NORMS)


def _at(side: int, device: str) -> Iterator[Case]:
    def case(
        name: str, group: str, run: Callable[..., Any], make: Callable[[], Sequence[Any]]
    ) -> Case:
        floor = None if group == _WITH_NORMS else 1 / 3
        return Case(
            f"{name}, as large as {side}x{side}",
            lambda: [each.to(device) for each in make()],
            run,
            [Peer("torch", run, floor=floor, max_peak_share=1)],
            check=_is_near if "dropout" not in name else partial(_is_near, share=0.2),
            context=deferring,
            group=group,
        )

    def points(*widths: int) -> Callable[[], list[Tensor]]:
        return lambda: [torch.randn(side, width) for width in widths]

    for name, program in _WITH_GRADIENTS.items():
        run = with_backward(lambda x, y, program=program: program(x, y).square().mean())
        yield case(name, _OF_MATRICES, run, points(64, 64))
    for name, program in _ANSWERS.items():
        yield case(name, _OF_MATRICES, program, points(64, 64))
    for name in ["SupCon", "MultiSimilarity"] * _has("pytorch_metric_learning"):
        yield case(name, _MODELS, partial(models.metric_loss, f"{name}Loss"), points(64))
    for module, name, solve, width in _SOLVERS:
        if _has(module):
            within = case(name, "conjugate gradients and Sinkhorn", solve, points(3, width))
            yield within
            yield replace(
                within,
                name=f"{within.name}, with no budget",
                peers=[Peer("torch", solve, floor=1 / 3)],  # It keeps the matrix, as torch does.
                context=partial(_with_no_budget, device),
                group="the same with no budget",
            )
    for name in ["BERT", "T5", "BLOOM", "DeBERTa"] * _has("transformers"):
        dropout = 0.1 * (name == "BERT")
        make = partial(_language_model, name, dropout, side // 2)
        yield case(name + " with dropout" * bool(dropout), _MODELS, models.training_step, make)

    def image(model: Callable[[], Any], length: int, *leading: int) -> Callable[[], list[Any]]:
        return lambda: [model(), torch.randn(1, *leading, length, length)]

    yield case("ESRGAN", _MODELS, models.infer, image(models.Upscaler, side // 16, 3))
    if _has("diffusers"):
        yield case("KL", _WITH_NORMS, models.decode, image(partial(models.kl, 4), side // 32, 4))
        yield case("Wan", _WITH_NORMS, models.decode, image(models.wan, side // 24, 4, 3))
        yield case(
            "CogVideoX", _WITH_NORMS, models.decode, image(models.cogvideox, side // 16, 4, 5)
        )
    if _has("monai"):
        yield case("UNet", _WITH_NORMS, models.segment, image(models.unet, side // 128 * 4, 1, 64))


@contextmanager
def _with_no_budget(device: str) -> Iterator[None]:
    """As after a bare import, where a matrix that fits is kept once it is read often."""
    with ExitStack() as restore, torch_tiled.config(defer_above="64 MiB"):
        if not torch_tiled.is_patched(device):
            restore.callback(torch_tiled.unpatch, device)
            torch_tiled.patch(device)
        yield


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _language_model(name: str, dropout: float, length: int) -> list[Any]:
    model = models.language_model(name, dropout, 128, length)
    return [model.train(), *models.tokens_and_mask(length)]


def _is_near(ours: Any, theirs: Any, share: float = 2e-3) -> None:
    """Within a share of the largest value. Dropout draws other masks than stock's."""
    pairs = [
        *zip(*([each] if torch.is_tensor(each) else each for each in (ours, theirs)), strict=True)
    ]
    scale = max(float(expected.detach().abs().max()) for _, expected in pairs)
    assert max(float((a - b).detach().abs().max()) for a, b in pairs) <= share * scale
