"""quantile and nanquantile.

Once the order of the values is fixed, a quantile is linear in them. One primitive is that map and
the other its transpose, so that each is the other's derivative.
"""

from collections.abc import Sequence
from numbers import Integral, Real
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.cpu import quantiles as cpu
from torch_tiled.backends.dtypes import FLOAT_TYPES, HALF_TYPES, INTEGER_TYPES, accumulation_dtype
from torch_tiled.backends.gpu import quantiles as gpu
from torch_tiled.backends.portable import quantiles as portable
from torch_tiled.backends.routes import Routes
from torch_tiled.backends.shared.quantile_ordinals import INTERPOLATIONS, Quantiles
from torch_tiled.backends.shared.quantile_selection import Rows
from torch_tiled.ops import checks, destination
from torch_tiled.ops.primitive import Operator, Primitive, Result, as_batch, backward_name
from torch_tiled.ops.repeats import replayed
from torch_tiled.ops.sums import sum_to
from torch_tiled.tiling import device_of, layout

_PICK = Routes(portable=portable.pick, cpu=cpu.pick, gpu=gpu.pick)
_SPREAD = Routes(portable=portable.spread, cpu=cpu.spread)

_INPUT_DTYPES = (*FLOAT_TYPES, *INTEGER_TYPES, torch.uint16, torch.uint32)
_NUMBER = (float, torch.SymFloat, Real)
Q = float | Sequence[float] | Tensor


@replayed
def quantile(
    input: Tensor,
    q: Q,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    out: Tensor | None = None,
) -> Tensor:
    """As `torch.quantile`, for any size and for half types and integers too, without sorting.

    Places in the sorted order are computed in float64. `q` may also be a list of numbers, which
    keeps their precision.
    """
    return _quantile("quantile", input, q, dim, keepdim, interpolation, out)


@replayed
def nanquantile(
    input: Tensor,
    q: Q,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    out: Tensor | None = None,
) -> Tensor:
    """As `quantile`, of the values that are not NaN."""
    return _quantile("nanquantile", input, q, dim, keepdim, interpolation, out)


def _quantile(
    op: str, input: Tensor, q: Q, dim: Any, keepdim: bool, interpolation: str, out: Tensor | None
) -> Tensor:
    _check(op, input, dim, keepdim, interpolation)
    q = _as_tensor(op, q, input)
    dims = list(range(input.dim()))
    if dim is not None:
        dims = [checks.dimension(op, dim, input)][: input.dim()]  # A scalar has none to reduce.
    kept = _kept_shape(input, dims)
    ones_kept = [1 if d in dims else n for d, n in enumerate(input.shape)]
    shape = [*q.shape, *(ones_kept if keepdim else kept)]
    dtype = _result_dtype(input, interpolation, has_out=out is not None)

    q = (q if interpolation == "linear" else q.detach()).reshape(-1)
    arguments = op, input, q, None, dims, interpolation, op == "nanquantile", False, dtype
    if out is None:
        return _pick(*arguments).view(shape)
    destination.prepare(op, out, shape, dtype, [input, q])
    _pick(*arguments, out=out.view(q.shape[0], *kept))
    return out


def _result_dtype(input: Tensor, interpolation: str, *, has_out: bool) -> torch.dtype:
    if not input.is_floating_point() and interpolation in ("linear", "midpoint"):
        return torch.float32 if input.is_mps else torch.float64  # As NumPy, where float64 exists.
    is_autocast = not has_out and input.is_cpu and torch.is_autocast_enabled("cpu")
    return accumulation_dtype(input.dtype) if is_autocast else input.dtype


def _check(op: str, input: Tensor, dim: Any, keepdim: bool, interpolation: str) -> None:
    checks.dense_tensors(op, input=input)
    if input.dtype not in _INPUT_DTYPES:
        raise RuntimeError(
            f"{op}: input must have a floating point or integer dtype, but is {input.dtype}. Cast "
            "it with .float() or .long()."
        )
    if input.numel() == 0:
        raise RuntimeError(f"{op}: input must be non-empty, but has shape {list(input.shape)}.")
    if dim is not None and not isinstance(dim, Integral):
        raise TypeError(
            f"{op}: dim must be an int or None, but got {type(dim).__name__}. Flatten several "
            "dimensions into one first."
        )
    if not isinstance(keepdim, bool):
        raise TypeError(
            f"{op}: keepdim must be a bool, but got {keepdim!r}. Pass interpolation= by name."
        )
    if interpolation not in INTERPOLATIONS:
        raise RuntimeError(
            f"{op}: interpolation must be one of {', '.join(INTERPOLATIONS)}, but got "
            f"{interpolation!r}."
        )


def _as_tensor(op: str, q: Any, input: Tensor) -> Tensor:
    if not isinstance(q, Tensor):
        if not isinstance(q, _NUMBER) and hasattr(q, "tolist"):  # A NumPy array.
            q = q.tolist()
        numbers = q if isinstance(q, list | tuple) else [q]
        if not all(isinstance(each, _NUMBER) for each in numbers):
            raise TypeError(
                f"{op}: q must be a number, a list of numbers or a Tensor, but got {q!r}."
            )
        _check_range(op, numbers)
        return torch.tensor(q, dtype=torch.float64, device="cpu")
    checks.dense_tensors(op, q=q)
    checks.same_device(op, input=input, q=q)
    if q.dim() > 1:
        raise RuntimeError(f"{op}: q must be a scalar or 1-D, but has shape {list(q.shape)}.")
    if not input.is_floating_point():
        checks.float_dtypes(op, q=q)
    elif not (input.dtype in HALF_TYPES and q.dtype == torch.float32):
        checks.same_dtype(op, input=input, q=q)
    return q


def _check_range(op: str, q: Sequence[Any]) -> None:
    for each in q:
        if not 0 <= each <= 1:
            raise RuntimeError(
                f"{op}: q must be in the range [0, 1], but got {each}. Divide a percentage by 100."
            )


def _kept_shape(input: Tensor, dims: Sequence[int]) -> list[int]:
    return [size for dim, size in enumerate(input.shape) if dim not in dims]


def _rows(tensor: Tensor, dims: Sequence[int]) -> Rows:
    kept = [dim for dim in range(tensor.dim()) if dim not in dims]
    moved = tensor.permute([*kept, *dims])
    return Rows(moved if dims else moved[..., None], len(kept))


def _quantiles(op: str, q: Tensor, interpolation: str, ignore_nan: bool, slope: bool) -> Quantiles:
    numbers = (0.0,) * len(q) if q.is_meta else tuple(q.tolist())
    _check_range(op, numbers)
    return Quantiles(q=numbers, interpolation=interpolation, ignore_nan=ignore_nan, slope=slope)


class _Selecting(Primitive):
    """A map that is linear in `operand`, at the places where `input` has its quantiles.

    Each `dims` is reduced, and the quantiles come first. With `slope`, it is the derivative by q.
    """

    schema = (
        "(str op, Tensor input, Tensor q, Tensor? operand, int[] dims, str interpolation, "
        "bool ignore_nan, bool slope, ScalarType dtype) -> Tensor"
    )
    saved = "input", "q", "operand"
    materializes_grads = False
    samples_in_operand: int  # Under vmap, they are dimension 1 of what has quantiles first, or 0.

    def vmap(self, info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        """Samples become rows."""
        if in_dims[2] is not None:
            return super().vmap(info, in_dims, *arguments)
        op, input, q, operand, dims, *rule = arguments
        (input,), place = as_batch(info, in_dims[1:2], [input]), self.samples_in_operand
        if operand is not None:
            operand = as_batch(info, in_dims[3:4], [operand])[0].movedim(0, place)
        return self.call(op, input, q, operand, [dim + 1 for dim in dims], *rule), 1 - place


class _PickQuantiles(_Selecting):
    """The quantiles of `input`, or those of `operand` in its order."""

    takes_out = True
    samples_in_operand = 0

    def result(self, op: str, input: Tensor, q: Tensor, _: Any, dims: Any, *rule: Any) -> Result:
        return Result([q.shape[0], *_kept_shape(input, dims)], rule[-1])

    def compute(self, op: str, input: Tensor, q: Tensor, *others: Any, out: Tensor) -> None:
        operand, dims, *rule, _ = others
        if operand is None:  # The order of equal values does not matter.
            dims = [dim for dim in layout.storage_order(input) if dim in dims]
        other = None if operand is None else _rows(operand, dims).tensor
        arguments = _rows(input, dims), _quantiles(op, q, *rule), other, out.movedim(0, -1)
        _PICK.run(op, device_of(input), *arguments)

    def backward(self, ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        input, q, operand = ctx.saved_tensors
        grads: list[Tensor | None] = [None] * 9
        op, position = backward_name(ctx.op), 1 if operand is None else 3
        if grad is not None and ctx.needs_input_grad[position]:
            dtype = (input if operand is None else operand).dtype
            grads[position] = _spread(op, input, q, grad, *_rule(ctx), ctx.slope, dtype)
        if grad is not None and ctx.needs_input_grad[2] and not ctx.slope:
            grads[2] = _grad_of_q(op, input, q, operand, grad, ctx)
        return tuple(grads)

    def jvp(self, ctx: Any, _: None, of_input: Any, of_q: Any, of_operand: Any, *__: None) -> Any:
        input, q, operand = ctx.saved_tensors
        tangent = of_input if operand is None else of_operand
        total = input.new_zeros(q.shape[0], *_kept_shape(input, ctx.dims), dtype=ctx.dtype)
        if tangent is not None:
            total = _pick(ctx.op, input, q, tangent, *_rule(ctx), ctx.slope, ctx.dtype)
        if of_q is not None and not ctx.slope:
            slopes = _pick(ctx.op, input, q, operand, *_rule(ctx), True, ctx.dtype)
            total = total + (slopes * _along_quantiles(of_q, slopes)).to(ctx.dtype)
        return total


class _SpreadQuantiles(_Selecting):
    """Gives each quantile's `operand` to the values that it came from, and zero to the others."""

    samples_in_operand = 1

    def result(self, op: str, input: Tensor, *others: Any) -> Result:
        return Result(input.shape, others[-1])

    def compute(self, op: str, input: Tensor, q: Tensor, *others: Any, out: Tensor) -> None:
        operand, dims, *rule, _ = others
        tensors = operand.movedim(0, -1), _rows(out, dims).tensor
        _SPREAD.run(op, device_of(input), _rows(input, dims), _quantiles(op, q, *rule), *tensors)

    def backward(self, ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        input, q, operand = ctx.saved_tensors
        grads: list[Tensor | None] = [None] * 9
        if grad is not None and ctx.needs_input_grad[3]:
            grads[3] = _pick(ctx.op, input, q, grad, *_rule(ctx), ctx.slope, operand.dtype)
        if grad is not None and ctx.needs_input_grad[2] and not ctx.slope:
            grads[2] = _grad_of_q(ctx.op, input, q, grad, operand, ctx)
        return tuple(grads)

    def jvp(self, ctx: Any, _: None, of_input: Any, of_q: Any, of_operand: Any, *__: None) -> Any:
        input, q, operand = ctx.saved_tensors
        tangent = torch.zeros_like(operand) if of_operand is None else of_operand
        total = _spread(ctx.op, input, q, tangent, *_rule(ctx), ctx.slope, ctx.dtype)
        if of_q is not None and not ctx.slope:
            moved = operand * _along_quantiles(of_q, operand)
            total = total + _spread(ctx.op, input, q, moved, *_rule(ctx), True, ctx.dtype)
        return total


_pick, _spread = Operator(_PickQuantiles), Operator(_SpreadQuantiles)
_rule = attrgetter("dims", "interpolation", "ignore_nan")  # Of a context.


def _along_quantiles(vector: Tensor, like: Tensor) -> Tensor:
    return vector[(slice(None), *[None] * (like.dim() - 1))]


def _grad_of_q(op: str, input: Tensor, q: Tensor, values: Any, grad: Tensor, ctx: Any) -> Tensor:
    dtype = accumulation_dtype(input.dtype if input.is_floating_point() else grad.dtype)
    terms = _pick(op, input, q, values, *_rule(ctx), True, dtype) * grad
    return sum_to(op, terms, _along_quantiles(q, terms).shape, 1, q.dtype).view(q.shape)
