"""What the meter of `auto_batch` costs. Single ops run on the CPU, where it shows most."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch

import torch_tiled
from torch_tiled.batching.meter import metered
from torch_tiled.tiling.ledger import Ledger

from .case import Case, Options, Peer, close

OPS = {
    "add": lambda x: x + x,
    "mm": lambda x: x @ x,
    "topk": lambda x: x.topk(2),
    "cat": lambda x: torch.cat([x, x, x]),
    "view": lambda x: x.view(-1),
}


def cases(options: Options) -> Iterator[Case]:
    for name, op in OPS.items():
        yield Case(
            f"metered {name} 8x8",
            partial(_after_a_first_call, op),
            op,
            [Peer("torch", op, max_added_seconds=20e-6)],
            check=close(rtol=0, atol=0),
            context=_in_a_try,
            group="an op on 8x8 under auto_batch",
        )

    queries, points = 1000 * options.scale, 50_000
    yield Case(
        f"cdist and topk under auto_batch, {queries}x{points}x100 in 128 MiB",
        lambda: [torch.randn(count, 100, device=options.device) for count in (queries, points)],
        torch_tiled.auto_batch(_nearest),
        [Peer("torch, batches of 500", partial(_nearest, batch_size=500))],
        context=partial(torch_tiled.config, memory_budget="128 MiB"),
    )


def _after_a_first_call(op: Callable[[torch.Tensor], object]) -> list[torch.Tensor]:
    """The meter's first rehearsal in a process makes torch import its compiler."""
    x = torch.randn(8, 8)
    with _in_a_try():
        op(x)
    return [x]


def _in_a_try() -> contextlib.AbstractContextManager[None]:
    return metered(Ledger())


def _nearest(queries: torch.Tensor, points: torch.Tensor, batch_size: int) -> torch.Tensor:
    parts = queries.split(batch_size)
    return torch.cat([torch.cdist(part, points).topk(3, largest=False).values for part in parts])
