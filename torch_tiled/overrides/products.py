"""The leaves that `@`, matmul, einsum, mv and F.linear reach, forward and backward."""

from typing import Any

from torch import Tensor

from torch_tiled.backends.shared.products import Scalar
from torch_tiled.ops import products
from torch_tiled.ops.sums import sum_to
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import Limits, layout, limits_for


def _is_safe(
    a: Tensor, b: Tensor, count: int, rows: int, inner: int, columns: int, out: Tensor | None
) -> bool:
    """Whether torch may run `count` products of this shape. Cheap, sufficient tests come first."""
    limits = limits_for(a.device)
    elements = count * rows * columns
    if elements > limits.safe_count and not limits.holds(elements, a.itemsize):
        return False
    if inner > limits.safe_inner and inner > limits.longest_inner(rows, inner, columns, a.dtype):
        return False
    if not limits.restricts_tensors:
        return True
    if out is None and 0 not in a.stride() + b.stride():
        stored = a.untyped_storage().nbytes() + b.untyped_storage().nbytes()
        if stored + a.numel() + b.numel() <= limits.max_elements:
            return True
    return _operands_are_safe(limits, a, b, out)


def _operands_are_safe(limits: Limits, a: Tensor, b: Tensor, out: Tensor | None) -> bool:
    if not (limits.admits(a) and limits.admits(b)):
        return False
    if limits.has_expanded_operand_fault and (layout.is_expanded(a) or layout.is_expanded(b)):
        return False
    return out is None or (
        limits.admits(out) and (not limits.has_strided_out_fault or layout.is_plain(out))
    )


def _mm_is_safe(a: Tensor, b: Tensor, out: Tensor | None = None) -> bool:
    (rows, inner), (_, columns) = a.shape, b.shape
    return _is_safe(a, b, 1, rows, inner, columns, out)


def _bmm_is_safe(a: Tensor, b: Tensor, out: Tensor | None = None) -> bool:
    (count, rows, inner), (_, _, columns) = a.shape, b.shape
    return _is_safe(a, b, count, rows, inner, columns, out)


def _mv_is_safe(matrix: Tensor, vector: Tensor, out: Tensor | None = None) -> bool:
    (rows, inner), (_,) = matrix.shape, vector.shape
    return _is_safe(matrix, vector, 1, rows, inner, 1, out)


def _dot_is_safe(a: Tensor, b: Tensor) -> bool:
    (inner,), (_,) = a.shape, b.shape
    return _is_safe(a, b, 1, 1, inner, 1, None)


def _linear_is_safe(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    inner = input.shape[-1]
    return _is_safe(
        input, weight, 1, input.numel() // inner, inner, weight.numel() // inner, None
    ) and (bias is None or limits_for(bias.device).admits(bias))


def _linear_backward_is_safe(input: Tensor, grad: Tensor, weight: Tensor, _: Any) -> bool:
    features = input.shape[-1]
    rows, outputs = input.numel() // features, weight.numel() // features
    return _is_safe(grad, weight, 1, rows, outputs, features, None) and _is_safe(
        grad, input, 1, outputs, rows, features, None
    )


override("mm", "mm", "mm.out", is_safe=_mm_is_safe)(products.mm)
override("bmm", "bmm", "bmm.out", is_safe=_bmm_is_safe)(products.bmm)
# Elsewhere linear is a composite of the ops above.
override("linear", "linear", is_safe=_linear_is_safe, devices=["mps"])(products.linear)


@override("dot", "dot", is_safe=_dot_is_safe)
def _dot(a: Tensor, b: Tensor) -> Tensor:
    return products.multiply("dot", a, b)


@override("dot", "vdot", is_safe=_dot_is_safe)
def _vdot(a: Tensor, b: Tensor) -> Tensor:
    return products.multiply("dot", a.conj(), b)


@override("linear", "linear_backward", is_safe=_linear_backward_is_safe, devices=["mps"])
def _linear_backward(
    input: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    op = "linear_backward"
    matrix = weight if weight.dim() == 2 else weight[None]
    grad = grad if weight.dim() == 2 else grad[..., None]
    grad_rows, rows = (grad, input) if input.dim() > 1 else (grad[None], input[None])
    grad_input = grad_weight = grad_bias = None
    if wanted[0]:
        grad_input = products.multiply(op, grad, matrix.conj())
    if wanted[1]:
        grad_weight = products.multiply(op, grad_rows.mT, rows.conj(), sum_batches=True)
        grad_weight = grad_weight.view(weight.shape)
    if wanted[2]:
        grad_bias = sum_to(op, grad, weight.shape[:-1], 1, grad.dtype)
    return grad_input, grad_weight, grad_bias


def _override_accumulating(name: str, product_is_safe: Any, replacement: Any) -> None:
    """Declares the functional, `out=` and in-place forms of `beta * input + alpha * product`."""

    def is_safe(
        input: Tensor, a: Tensor, b: Tensor, beta: Scalar = 1, alpha: Scalar = 1, out: Any = None
    ) -> bool:
        if beta == 0 and name == "baddbmm" and input.is_mps:
            return False  # NaN in `input` would reach the result (pytorch#194442).
        return product_is_safe(a, b, out) and limits_for(a.device).admits(input)

    def is_safe_in_place(input: Tensor, a: Tensor, b: Tensor, **scalars: Scalar) -> bool:
        return is_safe(input, a, b, out=input, **scalars)

    def in_place(input: Tensor, a: Tensor, b: Tensor, **scalars: Scalar) -> Tensor:
        return replacement(input, a, b, out=input, **scalars)

    override(name, name, f"{name}.out", is_safe=is_safe)(replacement)
    override(name, f"{name}_", is_safe=is_safe_in_place)(in_place)


def _addbmm_is_safe(a: Tensor, b: Tensor, out: Tensor | None) -> bool:
    # MPS builds every product before it sums them.
    return a.shape[0] != b.shape[0] or _bmm_is_safe(a, b, out)


def _addbmm(input: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    return products.multiply("addbmm", a, b, input, sum_batches=True, **options)


def _addmv(input: Tensor, matrix: Tensor, vector: Tensor, **options: Any) -> Tensor:
    return products.multiply("addmv", matrix, vector, input, **options)


_override_accumulating("addmm", _mm_is_safe, products.addmm)
_override_accumulating("baddbmm", _bmm_is_safe, products.baddbmm)
_override_accumulating("addbmm", _addbmm_is_safe, _addbmm)
_override_accumulating("addmv", _mv_is_safe, _addmv)
