"""Search 75 GiB of distances with plain torch code, stream two results of 16 GiB, and check all.

It needs under 1 GiB of memory.

exit codes: 0 if the sampled values are right, 1 if not, 2 for wrong usage.
"""

import argparse
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import torch_tiled
from torch_tiled.common.peak_memory import Peak, peak_memory
from torch_tiled.common.units import format_bytes
from torch_tiled.table.entries import EVERY_DEVICE
from torch_tiled.tiling import devices
from torch_tiled.tiling.sampling import fetch

_TOLERANCE = 1e-5  # Of the largest value in a row.


@dataclass(frozen=True)
class Showpiece:
    """An op in which each row of one batch of matrices meets each row of another."""

    title: str
    shapes: tuple[tuple[int, int, int], tuple[int, int, int]]
    op: str  # The name of the function that yields its tiles.
    exact_row: Callable[[Tensor, Tensor], Tensor]
    is_transposed: bool = False  # Whether `op` takes the second batch with its rows as columns.


_HEADS, _POINTS = ((11, 20064, 128), (11, 20064, 128)), ((1, 21475, 100), (1, 200_000, 100))
SHOWPIECES = [
    Showpiece("Attention scores, q @ k.mT", _HEADS, "iter_bmm", torch.inner, is_transposed=True),
    Showpiece("Distances, cdist(x, y)", _POINTS, "iter_cdist", lambda x, y: (y - x).norm(dim=1)),
]

SEARCH = (100_000, 100), (200_000, 100)  # The shapes of the queries and of the points.
SEARCH_BUDGET = "256 MiB"  # Also the threshold, or a very large machine would build the distances.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=EVERY_DEVICE, help="default: this machine's GPU, or else its CPU"
    )


def run(options: argparse.Namespace) -> int:
    device = torch.device(options.device) if options.device else devices.default_device()
    if not devices.is_present(device.type):
        raise argparse.ArgumentError(None, f"this machine has no {device.type} device")
    torch.manual_seed(0)
    verdicts = [_search(device), *(_show(showpiece, device) for showpiece in SHOWPIECES)]
    return 0 if all(verdicts) else 1


def _show(showpiece: Showpiece, device: torch.device) -> bool:
    first, second = (torch.randn(shape) for shape in showpiece.shapes)
    x, y = first.to(device), second.to(device)
    operands = x, y.mT if showpiece.is_transposed else y
    shape = [*first.shape[:2], second.shape[1]]
    size = format_bytes(math.prod(shape) * first.itemsize)
    print(f"{showpiece.title}: {shape}, {math.prod(shape):,} elements, {size}")
    print(torch_tiled.explain(showpiece.op, *operands), flush=True)

    samples = {}
    with peak_memory(device.type) as peak:
        start = time.perf_counter()
        for (matrices, rows, columns), tile in getattr(torch_tiled, showpiece.op)(*operands):
            # The end of each tile, so of the result too.
            place = matrices.stop - 1, rows.stop - 1, columns.stop
            samples[place] = fetch(tile[-1, -1, -256:])
            del tile
        seconds = time.perf_counter() - start

    errors = []
    for (matrix, row, stop), found in samples.items():
        others = second[matrix, stop - len(found) : stop]
        exact = showpiece.exact_row(first[matrix, row].double(), others.double())
        errors.append((found - exact).abs().max() / exact.abs().max())
    return _report(seconds, peak, sum(map(len, samples.values())), torch.stack(errors).max().item())


def _search(device: torch.device) -> bool:
    queries, points = (torch.randn(shape) for shape in SEARCH)
    x, y = queries.to(device), points.to(device)
    print("Plain torch under the patch, torch.cdist(x, y).topk(3, largest=False)", flush=True)
    torch_tiled.patch(device)  # On MPS the import has done so.
    settings = torch_tiled.config(memory_budget=SEARCH_BUDGET, defer_above=SEARCH_BUDGET)
    with settings, peak_memory(device.type) as peak:
        start = time.perf_counter()
        distances = torch.cdist(x, y)
        found, indices = (each.cpu() for each in distances.topk(3, largest=False))
        seconds = time.perf_counter() - start
    print(f"  never built: {distances!r}, {format_bytes(distances.nbytes)}")

    rows, points = torch.linspace(0, len(queries) - 1, 16).long(), points.double()
    exact = torch.cdist(queries[rows].double(), points)
    least = exact.topk(3, largest=False).values
    errors = torch.cat([found[rows] - least, exact.gather(1, indices[rows]) - least]) / least.max()
    return _report(seconds, peak, least.numel(), errors.abs().max().item())


def _report(seconds: float, peak: Peak, count: int, error: float) -> bool:
    verdict = "right" if error <= _TOLERANCE else "WRONG"
    print(f"  time     {seconds:.1f} s")
    print(f"  memory   {format_bytes(peak.bytes)} at the peak, beyond the inputs")
    print(f"  check    {count:,} sampled values are within {error:.1e} of float64: {verdict}\n")
    return verdict == "right"
