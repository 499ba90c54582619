"""The calls at real size that `doctor` times, on each backend."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_tiled
from torch_tiled.cli.cases import Case
from torch_tiled.tiling.sampling import fetch

# Stock torch may lose half the digits of a distance.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2**-7, torch.bfloat16: 2**-4}


@dataclass(frozen=True)
class Trial(Case):
    """A call on batches of matrices. Each row of the first one gives one row of the result."""

    name: str
    ours: Callable[..., Tensor]
    stock: Callable[..., Tensor]  # The same in plain torch, which in CPU float64 is the reference.
    shapes: Sequence[Sequence[int]]
    result_columns: int
    dtype: torch.dtype = torch.float32
    stock_survives: bool = False  # On mps, at this size.
    is_patched: bool = False  # `ours` is plain torch too, and relies on the patch.

    reference = "CPU float64"
    repeats_under_seconds = 10.0  # In a shorter call, compiling kernels is a large share.

    @property
    def backends(self) -> list[str]:
        if self.is_patched:
            return ["auto"]
        return ["auto", "portable", *(["torch"] if self.stock_survives else [])]

    def sizes(self) -> list[int]:
        return [*map(math.prod, self.shapes), math.prod(self.shapes[0][:2]) * self.result_columns]

    def prepare(self, device: torch.device, backend: str) -> tuple[Any, dict[str, Any]]:
        if self.is_patched:
            torch_tiled.patch(device)
        if backend == "torch":
            return self.stock, {"backend": "auto"}
        return self.ours, {"backend": backend}

    def tolerance(self, result: Tensor) -> float:
        return _TOLERANCES[self.dtype]

    def samples(self, inputs: Sequence[Tensor], result: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The first, middle and last row of the first, middle and last matrix."""
        batch, rows, _ = inputs[0].shape
        for matrix in {0, batch // 2, batch - 1}:
            others = [fetch(each[matrix : matrix + 1]).double() for each in inputs[1:]]
            for row in {0, rows // 2, rows - 1}:
                index = slice(matrix, matrix + 1), slice(row, row + 1)
                yield fetch(result[index]), self.stock(fetch(inputs[0][index]).double(), *others)


def _in_both(call: Callable[..., Tensor]) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Ours and torch's, of a call whose first argument is the library."""
    return partial(call, torch_tiled), partial(call, torch)


def _distance_gradient(library: Any, x1: Tensor, x2: Tensor) -> Tensor:
    distances = library.cdist(x1 := x1.detach().requires_grad_(), x2)
    return torch.autograd.grad(distances, x1, torch.ones_like(distances))[0]


def _least_distances(k: int) -> Callable[..., Tensor]:
    return lambda queries, points: torch.cdist(queries, points).topk(k, largest=False).values


def _attention_by_hand(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return torch.bmm(torch.bmm(query, key.mT).softmax(-1), value)


def _through_nf4(x: Tensor) -> Tensor:
    """Torch has no NF4, so on the CPU this is its own reference."""
    return torch_tiled.quant.to_nf4(x.float()).dequantize()


_BMM = torch_tiled.bmm, torch.bmm
_SCORES = _in_both(lambda library, a, b: library.bmm(a, b.mT))
_CDIST = torch_tiled.cdist, torch.cdist
_MANHATTAN = _in_both(lambda library, x1, x2: library.cdist(x1, x2, 1))
_CDIST_BACKWARD = _in_both(_distance_gradient)
_HISTC = _in_both(lambda library, x: library.histc(x, 2048, -4, 4).view(1, 1, -1))
_QUANTILE = _in_both(lambda library, x: library.quantile(x, 0.99, dim=-1, keepdim=True))
_ATTENTION = torch_tiled.attention, torch.nn.functional.scaled_dot_product_attention
_KNN = lambda queries, points: torch_tiled.knn(queries, points, 10)[0], _least_distances(10)
_FAKE_QUANTIZE = (
    lambda x: torch_tiled.quant.fake_quantize(x, 1 / 16, 0, -32, 31),
    lambda x: (x * 16).round().clamp(-32, 31) / 16,
)
_SEARCH = _least_distances(3), _least_distances(3)
_BY_HAND = _attention_by_hand, _attention_by_hand
_HALF = torch.float16

SMALL_TRIAL = Trial("small", *_CDIST, [(2, 301, 19), (2, 203, 19)], 203)
TRIALS = [
    Trial("bmm", *_BMM, [(8, 4096, 128), (8, 128, 4096)], 4096, stock_survives=True),
    Trial("bmm, long inner dimension", *_BMM, [(2, 16, 32767), (2, 32767, 16)], 16),
    Trial("bmm, result over 2**31", *_SCORES, [(9, 16000, 64)] * 2, 16000, _HALF),
    Trial("bmm, result over 2**32", *_SCORES, [(17, 16000, 64)] * 2, 16000, _HALF),
    Trial("bmm, one matrix over 2**32", *_SCORES, [(2, 65600, 16)] * 2, 65600, _HALF),
    Trial("bmm, input over 2**32", *_BMM, [(65552, 256, 256), (65552, 256, 64)], 64, _HALF),
    Trial("bmm, 48 GiB result", *_BMM, [(32, 20064, 128), (32, 128, 20064)], 20064),
    Trial("cdist", *_CDIST, [(1, 8192, 128)] * 2, 8192, stock_survives=True),
    Trial("cdist, p=1", *_MANHATTAN, [(1, 8192, 128)] * 2, 8192),
    Trial("cdist, backward", *_CDIST_BACKWARD, [(1, 4096, 128)] * 2, 128, stock_survives=True),
    Trial("cdist, result over 2**32", *_CDIST, [(1, 21475, 8), (1, 200000, 8)], 200000, _HALF),
    Trial("attention", *_ATTENTION, [(12, 29640, 64)] * 3, 64),
    Trial("knn", *_KNN, [(1, 10000, 64), (1, 200000, 64)], 10),
    Trial("75 GiB cdist, topk", *_SEARCH, [(1, 100000, 100), (1, 200000, 100)], 3, is_patched=True),
    Trial("48 GiB bmm, softmax, bmm", *_BY_HAND, [(32, 20064, 128)] * 3, 128, is_patched=True),
    Trial("quantile", *_QUANTILE, [(1, 8, 2**24)], 1),
    Trial("histc", *_HISTC, [(1, 1, 205_520_896)], 2048),
    Trial("fake_quantize", *_FAKE_QUANTIZE, [(64, 1024, 1024)], 1024),
    Trial("nf4, there and back", _through_nf4, _through_nf4, [(1, 14336, 4096)], 4096),
]
