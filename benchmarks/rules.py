"""Each rule of the patch, forced to 64 MiB tiles, beside the untiled stock op on the CPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_tiled
from torch_tiled import table

from .case import Case, Options, Peer, close

_TILE = 2**24  # Elements of float32.
_SAMPLE = (64, 256, 256)
aten = torch.ops.aten


def _rows(x: Tensor) -> Tensor:
    return x.view(-1, 4096)


def _targets(x: Tensor) -> Tensor:
    return torch.arange(len(_rows(x))) * 7 % 4096


def _shuffled(x: Tensor) -> Tensor:
    return torch.arange(len(_rows(x))) * 7919 % len(_rows(x))


def _one_plane(x: Tensor) -> Tensor:
    return x.view(1, 1, -1, 8192)


def _convolution(x: Tensor) -> Tensor:
    weight = torch.linspace(-1, 1, 8 * 8 * 9).view(8, 8, 3, 3)
    return F.conv2d(x.view(1, 8, -1, 2048), weight, padding=1)


_CALLS: dict[str, Callable[[Tensor], Any]] = {
    "pointwise: softplus": F.softplus,
    "pointwise: gradient of relu": lambda x: aten.threshold_backward(x, x, 0),
    "pointwise: where": lambda x: torch.where(x[0, 0] > 0, x, 0),
    "slices: sort": lambda x: x.view(-1, 16).sort().values,
    "slices: rfft": torch.fft.rfft,
    "slices: layer_norm": lambda x: F.layer_norm(x, [256]),
    "scan: cumsum": lambda x: _rows(x).cumsum(1),
    "window: max_pool2d": lambda x: F.max_pool2d(x, 2),
    "window: avg_pool2d of one plane": lambda x: F.avg_pool2d(_one_plane(x), 3, 2, 1),
    "window: reflection padding": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "window: bilinear upsampling": lambda x: F.interpolate(x, 300, mode="bilinear"),
    "window: conv2d of one picture": _convolution,
    "reduce: sum": lambda x: x.sum((0, 2)),
    "reduce: var": lambda x: x.var(),
    "reduce: argmax": lambda x: _rows(x).argmax(1),
    "reduce: mse_loss": lambda x: F.mse_loss(x, x[:1].expand_as(x)),
    "reduce: cross_entropy": lambda x: F.cross_entropy(_rows(x), _targets(x)),
    "reduce: batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "move: flip": lambda x: x.flip(0, 2),
    "move: tril": torch.tril,
    "move: cat": lambda x: torch.cat([x, x[:, :8]], 1),
    "move: repeat": lambda x: x[:1].repeat(len(x), 1, 1, 1),
    "move: pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "move: arange": lambda x: torch.arange(x.numel(), dtype=torch.int32),
    "move: nonzero": lambda x: (x.flatten() > 2).nonzero(),
    "index: index_select": lambda x: _rows(x).index_select(0, _shuffled(x)),
    "index: index_add": lambda x: _rows(x).index_add(0, _shuffled(x), _rows(x)),
}


def cases(options: Options) -> Iterator[Case]:
    shape = (12 * options.scale, *_SAMPLE)
    for name, call in _CALLS.items():
        yield Case(
            f"{name}, {'x'.join(map(str, shape))}",
            lambda: [torch.randn(shape)],
            call,
            [Peer("torch", call, floor=0.6)],
            check=close(rtol=1e-3, atol=1e-3),
            context=_in_tiles,
            group=name.split(":")[0],
        )


@contextlib.contextmanager
def _in_tiles() -> Iterator[None]:
    torch_tiled.patch("cpu", ops=table.all_names())
    try:
        with torch_tiled.config(max_elements=_TILE, fallback="error"):
            yield
    finally:
        torch_tiled.unpatch("cpu")
