"""Matrix products with torch's signatures, all through one broadcasting primitive."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.cpu import products as cpu
from torch_tiled.backends.dtypes import HALF_TYPES
from torch_tiled.backends.mps import products as mps
from torch_tiled.backends.portable import products as portable
from torch_tiled.backends.routes import Routes
from torch_tiled.backends.shared.products import Scalar, contract
from torch_tiled.ops import checks, destination
from torch_tiled.ops.primitive import Operator, Primitive, Result, backward_name, samples_first
from torch_tiled.ops.repeats import replayed
from torch_tiled.ops.streaming import Index, iter_matrices
from torch_tiled.ops.sums import autocast, sum_to
from torch_tiled.tiling import device_of

_MULTIPLY = Routes(portable=portable.multiply, cpu=cpu.multiply, mps=mps.multiply)


class _Product(Primitive):
    """`beta * addend + alpha * (a @ b)`, with the batch dimensions summed down to `batch`.

    That sum makes the gradient of a broadcast operand another product, with no temporary.
    """

    schema = (
        "(str op, Tensor a, Tensor b, Tensor? addend, Scalar alpha, Scalar beta, SymInt[] batch,"
        " ScalarType dtype) -> Tensor"
    )
    takes_out = True
    in_place_argument = 2
    saved, saved_shapes = ("a", "b"), ("addend",)

    def result(self, op: str, a: Tensor, b: Tensor, *others: Any) -> Result:
        *_, batch, dtype = others
        return Result([*batch, a.shape[-2], b.shape[-1]], dtype)

    def compute(self, op: str, a: Tensor, b: Tensor, *others: Any, out: Tensor) -> None:
        addend, alpha, beta, *_ = others
        if alpha == 0:  # As in BLAS, the operands are then not read.
            a, b = a[..., :0], b[..., :0, :]
        product = contract(a, b, None if beta == 0 else addend, out, alpha, beta)
        _MULTIPLY.run(op, device_of(a), product)

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        op, alpha = backward_name(ctx.op), ctx.alpha.conjugate()
        grad_a = grad_b = grad_addend = None
        if ctx.needs_input_grad[1]:
            grad_a = _product(op, grad, b.mH, None, alpha, 0, a.shape[:-2], a.dtype)
        if ctx.needs_input_grad[2]:
            # In b's own layout, or autograd would copy the gradient of `k.mT` or a linear weight.
            is_transposed = b.stride(-2) == 1 and b.stride(-1) != 1
            factors = (grad.mT, a.conj()) if is_transposed else (a.mH, grad)
            grad_b = _product(op, *factors, None, alpha, 0, b.shape[:-2], b.dtype)
            grad_b = grad_b.mT if is_transposed else grad_b
        if ctx.needs_input_grad[3]:
            grad_addend = grad
            if ctx.beta != 1 or ctx.addend != (grad.shape, grad.dtype):
                shape, dtype = ctx.addend
                grad_addend = sum_to(op, grad, shape, ctx.beta.conjugate(), dtype)
        return None, grad_a, grad_b, grad_addend, None, None, None, None

    def jvp(self, ctx: Any, _: None, da: Tensor, db: Tensor, d_addend: Any, *rest: None) -> Any:
        a, b = ctx.saved_tensors
        partial = _product(ctx.op, da, b, d_addend, ctx.alpha, ctx.beta, ctx.batch, ctx.dtype)
        return _product(ctx.op, a, db, partial, ctx.alpha, 1, ctx.batch, ctx.dtype)

    def vmap(self, info: Any, in_dims: Sequence[Any], op: str, *arguments: Any) -> Any:
        a, b, addend, alpha, beta, batch, dtype = arguments
        a_dim, b_dim, addend_dim = in_dims[1:4]
        ndim = max(a.dim() - (a_dim is not None), b.dim() - (b_dim is not None), len(batch) + 2)
        a, b = samples_first(a, a_dim, ndim), samples_first(b, b_dim, ndim)
        addend = None if addend is None else samples_first(addend, addend_dim, ndim)
        padded = [info.batch_size, *[1] * (ndim - 2 - len(batch)), *batch]
        result = _product(op, a, b, addend, alpha, beta, padded, dtype)
        return result.view(info.batch_size, *batch, *result.shape[-2:]), 0


_product = Operator(_Product)


def multiply(
    op: str,
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    alpha: Scalar = 1,
    beta: Scalar = 1,
    *,
    sum_batches: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`beta * addend + alpha * torch.matmul(a, b)`: the checks and shapes of every product."""
    if addend is not None:
        checks.dense_tensors(op, input=addend)
    if out is None and out_dtype is None:
        a, b = autocast(a), autocast(b)
        addend = None if addend is None else autocast(addend)
    dtype = _check_operands(op, a, b, addend, out_dtype)
    alpha, beta = _scalar(op, "alpha", alpha, dtype), _scalar(op, "beta", beta, dtype)
    batch = [] if sum_batches else checks.broadcast(op, a.shape[:-2], b.shape[:-2])
    shape = [*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())]
    if addend is not None:
        checks.expands_to(op, "the added tensor", addend, shape)
    if out is not None:
        destination.prepare(op, out, shape, dtype, [a, b, addend])

    def as_matrices(result: Tensor) -> Tensor:
        result = result.unsqueeze(-1) if b.dim() == 1 else result
        return result.unsqueeze(-2) if a.dim() == 1 and result.dim() > 0 else result

    factors = a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(-1) if b.dim() == 1 else b
    addend = None if addend is None else as_matrices(addend)
    target = None if out is None else as_matrices(out)
    result = _product(op, *factors, addend, alpha, beta, batch, dtype, out=target)
    if out is not None:
        return out
    return result.view(shape) if a.dim() == 1 or b.dim() == 1 else result


def _check_operands(
    op: str, a: Tensor, b: Tensor, addend: Tensor | None, out_dtype: torch.dtype | None
) -> torch.dtype:
    """Returns the dtype of the result."""
    if a.shape[-1] != b.shape[-2 if b.dim() > 1 else 0]:
        raise RuntimeError(
            f"{op}: shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied. The first "
            "must have as many columns as the second has rows."
        )
    tensors = {"the left operand": a, "the right operand": b}
    if addend is not None:
        tensors["the added tensor"] = addend
    checks.same_device(op, **tensors)
    if addend is not None and addend.dtype == out_dtype:
        del tensors["the added tensor"]
    checks.same_dtype(op, **tensors)
    if a.dtype == torch.bool:
        raise NotImplementedError(f"{op}: not implemented for torch.bool. Cast to a number type.")
    if out_dtype not in (None, a.dtype, torch.float32 if a.dtype in HALF_TYPES else None):
        raise RuntimeError(
            f"{op}: out_dtype must be the operands' dtype, or float32 for half types, but got "
            f"{out_dtype} for {a.dtype}."
        )
    return out_dtype or a.dtype


def _scalar(op: str, name: str, value: Any, dtype: torch.dtype) -> Scalar:
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.item()
    if isinstance(value, complex) and not dtype.is_complex:
        raise RuntimeError(f"{op}: {name} must be real for {dtype} operands, but got {value}.")
    if not hasattr(value, "real") or isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a number, but got {type(value).__name__}.")
    return value if dtype.is_floating_point or dtype.is_complex else int(value)


def _check_factors(op: str, ndim: int, **operands: Tensor) -> None:
    """Two matrices, or with an `ndim` of 3 two batches of as many."""
    checks.dense_tensors(op, **operands)
    checks.ndim(op, ndim, **operands)
    first, second = operands.values()
    if ndim == 3 and first.shape[0] != second.shape[0]:
        raise RuntimeError(
            f"{op}: batch sizes must be equal, but the shapes are {list(first.shape)} and "
            f"{list(second.shape)}. To broadcast them, use matmul."
        )


@replayed
def bmm(
    input: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`torch.bmm` at any size. `out` may be on another device, or a mapped file."""
    _check_factors("bmm", 3, input=input, mat2=mat2)
    return multiply("bmm", input, mat2, out_dtype=out_dtype, out=out)


@replayed
def mm(
    input: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`torch.mm` at any size. `out` may be on another device, or a mapped file."""
    _check_factors("mm", 2, input=input, mat2=mat2)
    return multiply("mm", input, mat2, out_dtype=out_dtype, out=out)


@replayed
def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.matmul` at any size. A broadcast operand is never copied whole."""
    checks.dense_tensors("matmul", input=input, other=other)
    checks.least_ndim("matmul", 1, input=input, other=other)
    return multiply("matmul", input, other, out=out)


@replayed
def baddbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: Scalar = 1,
    alpha: Scalar = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.baddbmm` at any size. With `beta=0`, `input` is never read."""
    _check_factors("baddbmm", 3, batch1=batch1, batch2=batch2)
    return multiply("baddbmm", batch1, batch2, input, alpha, beta, out_dtype=out_dtype, out=out)


@replayed
def addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: Scalar = 1,
    alpha: Scalar = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.addmm` at any size. With `beta=0`, `input` is never read."""
    _check_factors("addmm", 2, mat1=mat1, mat2=mat2)
    return multiply("addmm", mat1, mat2, input, alpha, beta, out_dtype=out_dtype, out=out)


@replayed
def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`torch.nn.functional.linear` at any size."""
    checks.dense_tensors("linear", input=input, weight=weight)
    checks.least_ndim("linear", 1, input=input, weight=weight)
    if weight.dim() > 2:
        raise RuntimeError(
            f"linear: weight must be 1-D or 2-D, but has shape {list(weight.shape)}."
        )
    return multiply("linear", input, weight.t(), bias, out=out)


def iter_bmm(a: Tensor, b: Tensor) -> Iterator[tuple[Index, Tensor]]:
    """Yields `(index, tile)` with `torch.bmm(a, b)[index] == tile`, each element once.

    The caller owns each tile. Tiles hold whole rows if one row fits the limits.
    """
    _check_factors("iter_bmm", 3, a=a, b=b)
    a, b = autocast(a), autocast(b)
    dtype = _check_operands("iter_bmm", a, b, None, None)

    def compute(index: Index) -> Tensor:
        batch, rows, columns = index
        count = [batch.stop - batch.start]
        return _product("bmm", a[batch, rows], b[batch, :, columns], None, 1, 0, count, dtype)

    return iter_matrices("iter_bmm", [*a.shape[:2], b.shape[2]], a, compute)
