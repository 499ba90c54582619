"""The table's faults, each as one call that `doctor` makes with stock torch and under the patch."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torch_tiled
from torch_tiled.cli.cases import Case
from torch_tiled.table import Fault, faults
from torch_tiled.tiling.limits import platform_of
from torch_tiled.tiling.sampling import fetch


@dataclass(frozen=True)
class Probe(Case):
    """A call whose result on the device must be what it is on the CPU."""

    name: str
    call: Callable[..., Tensor]  # Of random tensors.
    shapes: Sequence[Sequence[int]]
    faults: Sequence[Fault] = ()  # If it shows any of those that lie below the limits.
    dtype: torch.dtype = torch.float32
    # At real size only some rows are compared. A row of the result needs the same row of each
    # input, and the call holds this many tensors as large as the first.
    large_tensors: int = 0
    max_elements: int | None = None  # For a case that tests our tiles, which small ones show.

    backends = "patch", "torch"

    def is_expected_to_fail(self, device: torch.device) -> bool:
        """With stock torch, by the table."""
        if not self.faults:
            return self.large_tensors > 0
        return any(fault.affects(platform_of(device)) for fault in self.faults)

    def sizes(self) -> list[int]:
        return [math.prod(self.shapes[0])] * max(self.large_tensors, 1)

    def prepare(self, device: torch.device, backend: str) -> tuple[Any, dict[str, Any]]:
        (torch_tiled.patch if backend == "patch" else torch_tiled.unpatch)(device)
        return self.call, {"max_elements": self.max_elements} if self.max_elements else {}

    def tolerance(self, result: Tensor) -> float:
        return {torch.bfloat16: 2**-6, torch.float16: 2**-9}.get(result.dtype, 1e-3)

    def samples(self, inputs: Sequence[Tensor], result: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        rows = _sampled_rows(len(result)) if self.large_tensors else []
        for part in [slice(row, row + 1) for row in rows] or [slice(None)]:
            expected = self.call(*(fetch(each[part]).float() for each in inputs))
            yield fetch(result[part]).double(), expected.double()


def _sampled_rows(count: int) -> set[int]:
    return {0, count // 2, count - 1 - count // 100, count - 1}


def _cross_entropy(logits: Tensor, draws: Tensor) -> Tensor:
    classes = (draws.float().cpu().sigmoid() * (logits.shape[1] - 1)).long()
    return functional.cross_entropy(logits, classes.to(logits.device), reduction="none")


def _cast_by_rows(x: Tensor) -> Tensor:
    result = torch.zeros(len(x), 16, dtype=torch.float16)
    for row in _sampled_rows(len(x)):
        result[row] = x[row, :16].to("cpu", torch.float16)
    return result


def _inverse(x: Tensor) -> Tensor:
    values = (2**40 + x.cpu().argsort() // 2).to(x.device)
    return values.unique(return_inverse=True)[1]


def _expanded(rows: Tensor, b: Tensor) -> Tensor:
    return (torch.mm if b.dim() == 2 else torch.bmm)(rows.expand_as(b), b)


def _into_a_view(*inputs: Tensor) -> Tensor:
    *batch, rows, columns = inputs[-1].shape
    wide = inputs[0].new_zeros(*batch, rows, 2 * columns)
    (torch.baddbmm if batch else torch.mm)(*inputs, out=wide[..., columns:])
    return wide


def _ignoring_nan(multiply: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    return multiply(a.new_full((a.shape[1], b.shape[2]), math.nan), a, b, beta=0)


def _where_gradient(x: Tensor, column: Tensor) -> Tensor:
    """Of a sum, so that backward starts from an expanded tensor."""
    x = x.detach().requires_grad_()
    return torch.autograd.grad(torch.where(column > column.min(), x, 0.0).sum(), x)[0]


def _scatter_gradient(src: Tensor, x: Tensor) -> Tensor:
    index, src = x.cpu().argsort(0).to(x.device), src.detach().requires_grad_()
    return torch.autograd.grad((x.scatter(0, index, src) * x).sum(), src)[0]


def _traced_batch_norm(x: Tensor, mean: Tensor) -> Tensor:
    """The overload that `torch.compile` calls."""
    normalize = torch.ops.aten._native_batch_norm_legit_functional
    return normalize(x, None, None, mean, mean.abs(), True, 0.1, 1e-5)[0]


def _add_nothing(x: Tensor, source: Tensor) -> Tensor:
    return (x > 0).index_add_(0, torch.arange(len(x), device=x.device), source > 0, alpha=0)


def _showing(fault: Fault, call: Any, *shapes: Sequence[int], name: str = "", **more: Any) -> Probe:
    """A call that meets one fault, and by default has that fault's name."""
    return Probe(name or fault.name, call, shapes, [fault], **more)


def _tiles_of(what: str, call: Any, *shapes: Sequence[int], max_elements: int = 999) -> Probe:
    return Probe(f"tiles of {what}", call, shapes, max_elements=max_elements)


def _padding(mode: str, fault: Fault) -> Probe:
    call = partial(functional.pad, pad=(0, 0, 0, 0, 1, 0), mode=mode)
    return _showing(fault, call, (1, 1, 2, 256, 256), name=f"5-D {mode} padding")


_SQUARE, _SQUARES = (64, 64), (4, 64, 64)
_OVER_2_GIB = [(8200, 2**16), (8200, 1), (8200, 1)]
_LONG = (1, 1, 70000)

CROSS_ENTROPY = Probe(
    "cross-entropy over 2**31",
    _cross_entropy,
    [(14400, 151936), (14400,)],
    dtype=torch.bfloat16,
    large_tensors=2,
)
PROBES = [
    CROSS_ENTROPY,
    Probe(
        "clamp with two bounds",
        lambda x, low, high: x.clamp(-low.abs(), high.abs()),
        _OVER_2_GIB,
        [faults.TWO_BOUNDS],
        large_tensors=2,
    ),
    Probe("lerp by a tensor", torch.lerp, _OVER_2_GIB, [faults.TENSOR_WEIGHT], large_tensors=2),
    _showing(faults.CAST_TO_HOST, _cast_by_rows, (16400, 2**16), large_tensors=1),
    _padding("constant", faults.CONSTANT_PADDING_5D),
    _padding("reflect", faults.EDGE_PADDING_5D),
    _padding("replicate", faults.EDGE_PADDING_5D),
    _showing(faults.LONG_REPLICATION, partial(functional.pad, pad=(2, 3), mode="replicate"), _LONG),
    _showing(faults.LONG_CONVOLUTION, torch.conv1d, _LONG, (1, 1, 3)),
    _showing(faults.ROUNDED_INVERSE, _inverse, (100,)),
    Probe(
        "histc with many bins",
        lambda x: x.histc(2**14, -8, 8),
        [(1000,)],
        [faults.BINS_FOR_EACH_VALUE],
    ),
    _showing(faults.LONG_INNER, torch.mm, (16, 32767), (32767, 16)),
    _showing(
        faults.COMPLEX_INNER,
        lambda *pairs: torch.view_as_real(torch.bmm(*map(torch.view_as_complex, pairs))),
        (2, 16, 4096, 2),
        (2, 4096, 16, 2),
    ),
    Probe("expanded operand of mm", _expanded, [(1, 64), _SQUARE], faults.EXPANDED_FACTOR_OF_MM),
    Probe("expanded operand of bmm", _expanded, [(4, 1, 64), _SQUARES], [faults.EXPANDED_FACTOR]),
    Probe("strided out of mm", _into_a_view, [_SQUARE] * 2, [faults.STRIDED_OUT_BEFORE_2_14]),
    Probe("strided out of baddbmm", _into_a_view, [_SQUARES] * 3, [faults.STRIDED_OUT]),
    *(
        Probe(f"{op.__name__}, beta=0", partial(_ignoring_nan, op), [_SQUARES] * 2, [fault])
        for op in (torch.baddbmm, torch.addbmm)
        for fault in faults.IGNORED_INPUT[1:]  # The first is that of complex numbers.
    ),
    _showing(
        faults.HALF_DECODING,
        functional.scaled_dot_product_attention,
        *[(1, 4, length, 64) for length in (1, 1024, 1024)],
        dtype=torch.bfloat16,
    ),
    _tiles_of(
        "expanded operands",
        lambda column: torch.where((column > column.min()).expand(3, 4), 1.0, 0.0),
        (3, 1),
        max_elements=11,
    ),
    _tiles_of("where's gradient", _where_gradient, (3, 4), (3, 1), max_elements=11),
    _tiles_of("scatter's gradient", _scatter_gradient, _SQUARE, _SQUARE),
    _tiles_of("traced batch norm", _traced_batch_norm, _SQUARES, (64,)),
    _tiles_of(
        "uneven padding", partial(torch.conv2d, padding="same"), (1, *_SQUARES), (2, 4, 2, 2)
    ),
    _tiles_of("booleans", _add_nothing, _SQUARE, _SQUARE),
]
