"""histc, and the counting pass that observers share."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.cpu import histograms as cpu
from torch_tiled.backends.dtypes import FLOAT_TYPES, INTEGER_TYPES, accumulation_dtype
from torch_tiled.backends.gpu import histograms as gpu
from torch_tiled.backends.portable import histograms as portable
from torch_tiled.backends.routes import Routes
from torch_tiled.backends.shared.binning import Bins, FloatBins, IntegerBins, rounded_to
from torch_tiled.backends.shared.histograms import ready_to_round
from torch_tiled.ops import checks, destination
from torch_tiled.ops.extremes import Range, range_of
from torch_tiled.ops.primitive import Operator, Primitive, Result
from torch_tiled.ops.repeats import replayed
from torch_tiled.ops.sums import sum_to
from torch_tiled.tiling import aliasing, allocate, device_of, inside_op, layout, ranks

INPUT_DTYPES = (*FLOAT_TYPES, *INTEGER_TYPES, torch.uint16, torch.uint32)

_COUNT = Routes(portable=portable.count, cpu=cpu.count, gpu=gpu.count)


@replayed
def histc(
    input: Tensor,
    bins: int = 100,
    min: float = 0,
    max: float = 0,
    *,
    dtype: torch.dtype | None = None,
    group: ranks.Group | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `torch.histc`, in scratch that grows with the bins and not with the input.

    Counts are exact, and are rounded once to the result's dtype.

    Args:
        dtype: The result's dtype, by default the input's. `torch.int64` keeps the counts exact.
        group: A `torch.distributed` group. Each rank passes its part of the values, and gets the
            histogram of them all.
    """
    if group is not None:
        return _histc_on_ranks(input, bins, min, max, dtype, group, out)
    bins, low, high, dtype = _checked(input, bins, min, max, dtype)
    return _histc("histc", input.detach(), bins, low, high, dtype, out=out)


def count_into(op: str, tensor: Tensor, bins: Bins, out: Tensor) -> None:
    """out = the histogram of `tensor`. `out` may be on another device."""
    values = layout.in_any_order(tensor)
    repeats = tensor.numel() // values.numel() if values.numel() else 1
    _COUNT.run(op, device_of(tensor), values, bins, repeats, out)


class _Histc(Primitive):
    schema = (
        "(str op, Tensor input, SymInt bins, Scalar low, Scalar high, ScalarType dtype) -> Tensor"
    )
    takes_out = True

    def result(self, op: str, input: Tensor, bins: int, *others: Any) -> Result:
        return Result((bins,), others[-1])

    def compute(self, op: str, input: Tensor, *others: Any, out: Tensor) -> None:
        bins, low, high, dtype = others
        span = (range_of(op, input) if low == high else None) or (low, high)
        binning = _bins_over(op, span, bins, input.dtype)
        if dtype.is_floating_point or input.numel() <= torch.iinfo(dtype).max:
            count_into(op, input, binning, out)
        else:
            _store(op, _exact_counts(op, input, binning), out)


_histc = Operator(_Histc)


def _histc_on_ranks(
    input: Tensor, bins: int, low: float, high: float, dtype: Any, group: Any, out: Tensor | None
) -> Tensor:
    op = "histc"
    with ranks.failing_together(group):
        bins, low, high, dtype = _checked(input, bins, low, high, dtype)
        if out is not None:
            destination.prepare(op, out, (bins,), dtype, [input.detach()])
            aliasing.check_memory(op, out, [input])
        own_span = range_of(op, input) if low == high else None
    answers = ranks.gather_objects(((bins, low, high, input.dtype), own_span), group)
    calls, spans = zip(*answers, strict=True)
    if len(set(calls)) > 1:
        raise RuntimeError(
            f"{op}: all ranks must pass the same bins, min, max and input dtype, but got {calls}."
        )
    binning = _bins_over(op, _widest(filter(None, spans)) or (low, high), bins, input.dtype)
    with inside_op():
        with ranks.failing_together(group):
            counts = _exact_counts(op, input, binning)
            out = allocate(op, (bins,), dtype, input.device) if out is None else out
        _store(op, ranks.sum_tensors(counts, group), out)
    torch.autograd.graph.increment_version(out)
    return out


def _exact_counts(op: str, input: Tensor, bins: Bins) -> Tensor:
    """On the host if the input is on MPS, where they are wanted next and no limit applies."""
    device = torch.device("cpu") if input.is_mps else device_of(input)
    counts = allocate(op, (bins.count,), torch.int64, device)
    count_into(op, input, bins, counts)
    return counts


def _store(op: str, counts: Tensor, out: Tensor) -> None:
    if not out.is_floating_point() and (most := int(counts.max())) > torch.iinfo(out.dtype).max:
        raise RuntimeError(
            f"{op}: a count of {most:,} does not fit {out.dtype}. Pass dtype=torch.int64 to "
            "torch_tiled.histc."
        )
    sum_to(op, ready_to_round(counts, out.dtype), out.shape, 1, out.dtype, out=out)


def _widest(spans: Iterable[Sequence[float]]) -> Range | None:
    ends = [end for span in spans for end in span]
    if any(math.isnan(end) for end in ends):
        return math.nan, math.nan
    return (min(ends), max(ends)) if ends else None


def _bins_over(op: str, span: Range, count: int, input_dtype: torch.dtype) -> Bins:
    low, high = span
    dtype = accumulation_dtype(input_dtype) if input_dtype.is_floating_point else torch.float64
    if not all(map(math.isfinite, rounded_to(dtype, low, high))):
        raise RuntimeError(
            f"{op}: range of [{low}, {high}] is not finite in {dtype}. Pass a finite min and a "
            "larger max; values outside them, and NaN, are then left out."
        )
    if not input_dtype.is_floating_point:
        return IntegerBins(low - (low == high), high + (low == high), count)
    if low == high:
        # As in torch: by 1 each way, or to the next floats where 1 is too little to tell.
        largest = torch.finfo(dtype).max
        start, limits = torch.tensor([[low, low], [-largest, largest]], dtype=dtype, device="cpu")
        below, above = start.nextafter(limits).tolist()
        low, high = min(below, low - 1), max(above, high + 1)
    return FloatBins.between(low, high, count, dtype)


def _checked(
    input: Tensor, bins: int, low: Any, high: Any, dtype: torch.dtype | None
) -> tuple[int, float, float, torch.dtype]:
    checks.dense_tensors("histc", input=input)
    if input.dtype not in INPUT_DTYPES:
        raise NotImplementedError(
            f"histc: input must hold real numbers, but is {input.dtype}. Cast it with .to(dtype)."
        )
    if isinstance(bins, bool) or not isinstance(bins, Integral | torch.SymInt):
        raise TypeError(f"histc: bins must be an int, but got {type(bins).__name__}.")
    if bins <= 0:
        raise RuntimeError(f"histc: bins must be > 0, but got {bins}.")
    low, high = _number("min", low), _number("max", high)
    if low > high:
        raise RuntimeError(
            f"histc: max must be larger than min, but got min={low} and max={high}. Swap them, or "
            "leave both at 0 for the input's own range."
        )
    dtype = input.dtype if dtype is None else dtype
    if not isinstance(dtype, torch.dtype) or dtype not in INPUT_DTYPES:
        raise TypeError(f"histc: dtype must be a float or integer dtype, but got {dtype!r}.")
    return bins, low, high, dtype


def _number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.item()
    if isinstance(value, int) and not -(2**63) <= value < 2**63:  # Too large for an op's argument.
        return float(value)
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return value  # type: ignore[return-value]
    if not isinstance(value, Real):
        raise TypeError(f"histc: {name} must be a real number, but got {type(value).__name__}.")
    return int(value) if isinstance(value, Integral) else float(value)
