"""The floors of the GPU kernels, for `--device cuda` or `--device mps`.

On the CPU the same cases run small and without floors, which shows only that they work.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_tiled
from torch_tiled import quant
from torch_tiled.tiling.devices import facts_for

from . import deferred
from .case import Case, Options, Peer, close

_CPU_SHRINKING = 32
_CHUNK_ELEMENTS = 2**28  # Of the scores that chunked torch holds.
_BINS, _LEVELS = 2048, (0, 255)


class _Setup:
    def __init__(self, options: Options) -> None:
        self.device, self.scale = torch.device(options.device), options.scale

    def side(self, length: int) -> int:
        return length // _CPU_SHRINKING if self.device.type == "cpu" else length

    def normal(self, *shapes: tuple[int, ...], **options: Any) -> Callable[[], list[Tensor]]:
        return lambda: [torch.randn(shape, device=self.device, **options) for shape in shapes]

    def peer(self, name: str, run: Callable[..., Any], floor: float, **more: Any) -> Peer:
        on_gpu = self.device.type != "cpu"
        return Peer(name, run, floor=floor if on_gpu else None, context=self._stock, **more)

    def cuda_peers(self, *arguments: Any, **more: Any) -> list[Peer]:
        """One that lacks a kernel for MPS, or has one that would not fit."""
        return [] if self.device.type == "mps" else [self.peer(*arguments, **more)]

    @contextmanager
    def _stock(self) -> Iterator[None]:
        """On MPS the import has patched torch's own ops."""
        was_patched = torch_tiled.is_patched(self.device.type)
        if was_patched:
            torch_tiled.unpatch(self.device.type)
        try:
            yield
        finally:
            if was_patched:
                torch_tiled.patch(self.device.type)


def cases(options: Options) -> Iterator[Case]:
    setup = _Setup(options)
    for family in (_products, _distances, _searches, _deferred, _counts, _fake_quant, _nf4):
        yield from family(setup)


def _products(setup: _Setup) -> Iterator[Case]:
    """All 32 matrices make 48 GiB, so a smaller GPU gets fewer."""
    side, facts = setup.side(20064), facts_for(setup.device)
    room = min(facts.max_buffer_bytes, facts.capacity * 2 // 3)
    batch = max(min(32 * setup.scale, room // (4 * side**2)), 1)

    def last_row(bmm: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda a, b: bmm(a, b)[-1, -1].clone()  # So that one result exists at a time.

    yield Case(
        f"bmm {batch}x{side}x128x{side}",
        setup.normal((batch, side, 128), (batch, 128, side)),
        last_row(torch_tiled.bmm),
        [setup.peer("one stock call", last_row(torch.bmm), 0.9)],
        flops=2 * batch * side * 128 * side,
    )


def _distances(setup: _Setup) -> Iterator[Case]:
    def case(p: int, side: int, dims: int, floor: float, has_backward: bool = False) -> Case:
        def run(cdist: Callable[..., Tensor], x1: Tensor, x2: Tensor) -> Any:
            if not has_backward:
                return cdist(x1, x2, p)
            points = x1.detach().requires_grad_(), x2.detach().requires_grad_()
            distances = cdist(*points, p)
            return torch.autograd.grad(distances, points, distances.detach())

        rows, columns = setup.side(side) * setup.scale, setup.side(side)
        name = f"cdist p={p} {rows}x{columns}x{dims}"
        return Case(
            name + ", with backward" * has_backward,
            setup.normal((rows, dims), (columns, dims)),
            partial(run, torch_tiled.cdist),
            [setup.peer("torch", partial(run, torch.cdist), floor)],
            check=close(1e-4, 1e-5 * columns if has_backward else 1e-4),  # Its sums cancel.
            flops=(6 if has_backward else 2) * rows * columns * dims,
            group=f"{name}, with backward or without" if p == 2 else None,
        )

    for dims, floor in ((100, 1.2), (768, 0.9)):
        yield case(2, 16384, dims, floor)
        yield case(2, 16384, dims, floor, has_backward=True)
    yield case(1, 2048, 100, 5)  # On MPS, torch builds all the differences.


def _searches(setup: _Setup) -> Iterator[Case]:
    count, size = setup.side(100_000), setup.side(200_000) * setup.scale
    for dims, k, floor in (100, 3, 2), (3, 16, 1):
        keops = setup.peer("KeOps", partial(_keops, k=k), floor, requires="pykeops.torch")
        yield Case(
            f"knn {count}x{size}x{dims}, k={k}",
            setup.normal((count, dims), (size, dims)),
            partial(_distances_to_nearest, k=k),
            [setup.peer("chunked torch", partial(_chunked, k=k), 3)]
            + [keops] * (setup.device.type == "cuda"),
            check=close(1e-3, 2e-3),  # The peers' distances cancel.
            flops=2 * count * size * dims,
        )

    def nearest_in(line: Tensor) -> Tensor:
        return _distances_to_nearest(line, line, 32).sort(0).values

    size = setup.side(40_000) * setup.scale
    yield Case(
        f"knn {size}x{size}x1, k=32, sorted",
        lambda: [torch.randn(size, 1).sort(0).values.to(setup.device)],
        nearest_in,
        [setup.peer("ours, shuffled", nearest_in, 0.95, prepare=_shuffled)],
    )


def _distances_to_nearest(queries: Tensor, points: Tensor, k: int) -> Tensor:
    return torch_tiled.knn(queries, points, k).distances


def _shuffled(x: Tensor) -> list[Tensor]:
    return [x[torch.randperm(len(x))]]


def _chunked(queries: Tensor, points: Tensor, k: int) -> Tensor:
    norms, found = points.square().sum(1), []
    for chunk in queries.split(max(_CHUNK_ELEMENTS // len(points), 1)):
        least = torch.addmm(norms, chunk, points.T, alpha=-2).topk(k, largest=False).values
        found.append(least.add_(chunk.square().sum(1, keepdim=True)))
    return torch.cat(found).sqrt_()


def _keops(queries: Tensor, points: Tensor, k: int) -> Tensor:
    from pykeops.torch import LazyTensor

    squares = LazyTensor(queries[:, None]).sqdist(LazyTensor(points[None]))
    return squares.Kmin_argKmin(k, dim=1)[0].sqrt()


def _deferred(setup: _Setup) -> Iterator[Case]:
    budget = partial(deferred.deferring, "1 MiB" if setup.device.type == "cpu" else "512 MiB")
    summed = deferred.with_backward(deferred.kernel_sum)
    by_keops = deferred.with_backward(deferred.keops_kernel_sum)
    keops = [setup.peer("KeOps", by_keops, 0.7, requires="pykeops.torch")]
    # Torch itself has no room for the larger one, which is over the default budget.
    for side, context in (20_000, budget), (100_000, torch_tiled.deferred):
        count = round(setup.side(side) * setup.scale**0.5)
        yield Case(
            f"deferred kernel sum with backward, {count}x{count}x3",
            setup.normal((count, 3), (count, 3), (count, 1)),
            summed,
            [setup.peer("torch", summed, 1)] * (context is budget)
            + keops * (setup.device.type == "cuda"),
            check=close(1e-3, 1e-4),
            context=context,
            group="deferred kernel sum with backward, 20000 or 100000 points",
        )
    length = round(setup.side(8192) * setup.scale**0.5)
    for name, floor, wrap in deferred.DIRECTIONS:
        yield Case(
            f"deferred attention by hand{name}, 8x{length}x64",
            setup.normal(*[(1, 8, length, 64)] * 3),
            wrap(deferred.attention),
            [setup.peer("fused attention", wrap(F.scaled_dot_product_attention), floor)],
            check=close(1e-3, 1e-4),
            context=budget,
            group=f"deferred attention by hand, 8x{length}x64, with backward or without",
        )


def _counts(setup: _Setup) -> Iterator[Case]:
    count = setup.side(100_000_000) * setup.scale
    histc: dict[str, Any] = {"bins": _BINS, "min": -4, "max": 4}
    yield Case(
        f"histc of {count}, {_BINS} bins",
        setup.normal((count,)),
        partial(torch_tiled.histc, **histc),
        setup.cuda_peers("torch", partial(torch.histc, **histc), 1),
        check=close(1e-3, 16),  # Values on an edge may fall either way.
        bytes=4 * count,
    )
    yield Case(
        f"quantile of {count}",
        setup.normal((count,)),
        partial(torch_tiled.quantile, q=0.9, interpolation="lower"),
        [setup.peer("a sort", lambda x: x.sort().values[int(0.9 * (count - 1))].clone(), 5)],
        bytes=4 * count,
    )


def _fake_quant(setup: _Setup) -> Iterator[Case]:
    shape = setup.side(64) * setup.scale, 64, 112, 112

    def inputs() -> list[Tensor]:
        grid = [torch.tensor([value], device=setup.device) for value in (2.0**-5, 120.0)]
        grad, x = setup.normal(shape, shape)()
        return [grad, *(each.requires_grad_() for each in (x, *grid))]

    def both_ways(function: Callable[..., Tensor], grad: Tensor, *tensors: Tensor) -> Tensor:
        values = function(*tensors, *_LEVELS)
        torch.autograd.grad(values, tensors, grad)
        return values.detach()

    stock = partial(both_ways, torch._fake_quantize_learnable_per_tensor_affine)
    yield Case(
        f"learnable fake-quant {'x'.join(map(str, shape))}, with backward",
        inputs,
        partial(both_ways, quant.fake_quantize),
        setup.cuda_peers("torch", stock, 2),
        bytes=20 * torch.Size(shape).numel(),
    )


def _nf4(setup: _Setup) -> Iterator[Case]:
    features, inner = setup.side(14336) * setup.scale, 4096
    shape, count = f"bfloat16 {features}x{inner}", features * inner
    dense = setup.normal((features, inner), dtype=torch.bfloat16)
    theirs = partial(setup.peer, "bitsandbytes", floor=0.8, requires="bitsandbytes")

    def packed(rows: int = 1) -> list[Any]:
        weight, x = setup.normal((features, inner), (rows, inner), dtype=torch.bfloat16)()
        return [quant.to_nf4(weight), x]

    def exported(weight: quant.NF4Tensor, x: Tensor) -> list[Any]:
        return [*weight.to_bitsandbytes(), x]

    def same_weights(ours: quant.NF4Tensor, found: Any) -> None:
        other = quant.NF4Tensor.from_bitsandbytes(*found).dequantize()
        share = (ours.dequantize() != other).float().mean().item()
        assert share < 1e-4, f"{share:.2%} of the values differ"

    yield Case(
        f"NF4 quantize {shape}",
        dense,
        quant.to_nf4,
        [theirs(_quantize_4bit)],
        check=same_weights,
        bytes=2.5 * count,
    )
    yield Case(
        f"NF4 dequantize {shape}",
        packed,
        lambda weight, _: weight.dequantize(),
        [theirs(_dequantize_4bit, prepare=exported)],
        check=close(2**-7, 0),
        bytes=2.5 * count,
    )
    for rows in (1, 512):
        yield Case(
            f"NF4 linear {shape}, {rows} row" + "s" * (rows > 1),
            partial(packed, rows),
            lambda weight, x: quant.nf4_linear(x, weight),
            [theirs(_matmul_4bit, prepare=exported)],
            check=close(2**-6, 2),  # Sums of 4096 terms, which bitsandbytes rounds to bfloat16.
            bytes=0.5 * count if rows == 1 else None,
            group="NF4 linear, the same weight, 1 or 512 rows",
        )


def _quantize_4bit(weight: Tensor) -> Any:
    from bitsandbytes.functional import quantize_4bit

    return quantize_4bit(weight, blocksize=64, quant_type="nf4")


def _dequantize_4bit(data: Tensor, state: Any, x: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(data, state)


def _matmul_4bit(data: Tensor, state: Any, x: Tensor) -> Tensor:
    from bitsandbytes import matmul_4bit

    return matmul_4bit(x, data.t(), state)
