"""Batched products."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import torch_tiled

from .case import Case, Options, Peer, close
from .fairness import also_on_small_pages

ROWS, INNER = 4096, 128


def cases(options: Options) -> Iterator[Case]:
    batch = 4 * options.scale
    shape, flops = f"{batch}x{ROWS}x{INNER}x{ROWS}", 2 * batch * ROWS * INNER * ROWS

    def factors(dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
        shapes = (batch, ROWS, INNER), (batch, INNER, ROWS)
        return [torch.randn(shape, dtype=dtype, device=options.device) for shape in shapes]

    numpy = Peer("NumPy", _numpy_matmul, floor=0.95, requires="numpy", cpu_only=True)
    yield Case(
        f"bmm float32 {shape}",
        factors,
        torch_tiled.bmm,
        [*also_on_small_pages(Peer("torch", torch.bmm, floor=0.95)), numpy],
        flops=flops,
        headline=f"bmm, {batch} x {ROWS} x {INNER} x {ROWS}",
    )

    in_float32 = Peer(
        "ours in float32", torch_tiled.bmm, floor=0.7, prepare=lambda a, b: (a.float(), b.float())
    )
    # On most CPUs stock torch takes half a minute for this.
    stock = [Peer("torch", torch.bmm)] if options.full or options.device != "cpu" else []
    yield Case(
        f"bmm float16 {shape}",
        partial(factors, torch.float16),
        torch_tiled.bmm,
        [in_float32, *stock],
        check=close(rtol=2e-3, atol=1e-2),
        flops=flops,
    )

    yield Case(
        f"bmm float32 {shape}, staged in 64 MiB tiles",
        factors,
        torch_tiled.bmm,
        [Peer("torch", torch.bmm, floor=1 / 1.5)],
        context=partial(torch_tiled.config, backend="portable", max_elements=2**24),
        flops=flops,
    )


def _numpy_matmul(a: torch.Tensor, b: torch.Tensor) -> Any:
    return a.numpy() @ b.numpy()
