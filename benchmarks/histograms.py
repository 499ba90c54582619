"""Histograms, quantiles and calibration."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import torch_tiled

from .case import Case, Options, Peer, close

BINS = 2048


def cases(options: Options) -> Iterator[Case]:
    count = 100_000_000 * options.scale
    size = f"{count // 10**6}M"

    def normal(*shape: int, relu: bool = False) -> list[torch.Tensor]:
        values = torch.randn(shape or count, device=options.device)
        return [values.relu_() if relu else values]

    # Before 2.15, stock on MPS asks for values times bins of memory.
    stock = partial(Peer, "torch", partial(torch.histc, bins=BINS), cpu_only=True)
    for name, relu, floor in (("normal", False, 12), ("after a ReLU", True, 8)):
        yield Case(
            f"histc {size} {name}, {BINS} bins",
            partial(normal, relu=relu),
            partial(torch_tiled.histc, bins=BINS),
            [stock(floor=floor)],
            check=_same_counts,
            bytes=2 * 4 * count,
            headline=None if relu else f"histc, {count // 10**6} million values",
        )

    def quantiles(name: str, inputs: Any, q: Any, dim: int | None = None, **floor: Any) -> Case:
        theirs = partial(_numpy_quantile, q=q, axis=dim)
        peers = [Peer("NumPy", theirs, requires="numpy", cpu_only=True, **floor)]
        if dim is not None:  # Stock refuses longer rows.
            peers.append(Peer("torch", partial(torch.quantile, q=q, dim=dim)))
        ours = partial(torch_tiled.quantile, q=q, dim=dim)
        return Case(f"quantile {name}", inputs, ours, peers, check=close(1e-5, 1e-5))

    one = quantiles(f"{size}, one", normal, 0.9, floor=5)
    yield dataclasses.replace(one, headline=f"quantile, {count // 10**6} million values")
    if options.full:
        yield quantiles(f"{size} after a ReLU, one", partial(normal, relu=True), 0.25)
        yield quantiles(f"{size}, 99 percentiles", normal, [n / 100 for n in range(1, 100)])
    rows = 4096 * options.scale
    yield quantiles(f"{rows} rows of 2048", partial(normal, rows, 2048), 0.9, 1)

    yield Case(
        f"observe {32 * options.scale}x64x112x112 and choose a range",
        partial(normal, 32 * options.scale, 64, 112, 112, relu=True),
        partial(_scale_by, torch_tiled.quant.HistogramObserver),
        [Peer("torch.ao", _scale_by_torch_ao, cpu_only=True)],
        check=close(rtol=0.25, atol=0),  # Both minimize the squared error, whose minimum is flat.
    )


def _same_counts(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    """But for a count that stock's float32 can no longer add to."""
    is_exact = ours < 2**24
    assert torch.equal(ours[is_exact], theirs[is_exact]) and (theirs[~is_exact] >= 2**24).all()


def _numpy_quantile(values: torch.Tensor, q: Any, axis: int | None) -> Any:
    import numpy as np

    return np.quantile(values.numpy(), q, axis)


def _scale_by(kind: Any, activation: torch.Tensor) -> torch.Tensor:
    observer = kind(BINS)
    observer(activation)
    return observer.calculate_qparams()[0]


def _scale_by_torch_ao(activation: torch.Tensor) -> torch.Tensor:
    from torch.ao.quantization import HistogramObserver

    return _scale_by(HistogramObserver, activation)
