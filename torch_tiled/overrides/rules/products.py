"""The ops that `@`, matmul, einsum, mv and F.linear reach, and cures for their small faults."""

from torch import Tensor

from torch_tiled.errors import NoTileFits
from torch_tiled.ops import products
from torch_tiled.ops.sums import sum_to
from torch_tiled.tiling import inside_op, layout, limits_for
from torch_tiled.tiling.call import Call

_OPTIONS = "alpha", "beta", "out_dtype"
_NDIMS = {"addbmm": (3, 3), "addmv": (2, 1), "dot": (1, 1), "vdot": (1, 1)}  # Of the factors.


def multiply(call: Call) -> Tensor:
    tensors = [call[name] for name in call.signature.tensors]
    options = {name: value for name, value in call.arguments.items() if name in _OPTIONS}
    if call.signature.destinations:
        options["out"] = call[call.signature.destinations[0]]
    with inside_op():
        if call.name not in _NDIMS:
            return getattr(products, call.name)(*tensors, **options)
        *addend, a, b = tensors
        if (a.dim(), b.dim()) != _NDIMS[call.name] or a.shape[:-2] != b.shape[:-2]:
            raise RuntimeError(f"{call.name}: cannot multiply {list(a.shape)} by {list(b.shape)}.")
        if call.name == "addbmm" and addend[0].shape != (a.shape[1], b.shape[2]):
            addend = [addend[0].clone()]  # `addbmm_` grows a `self` that broadcasts.
        a = a.conj() if call.name == "vdot" else a
        return products.multiply(call.label, a, b, *addend, sum_batches=a.dim() == 3, **options)


def linear(call: Call) -> Tensor:
    with inside_op():
        return products.linear(*call.inputs)


def linear_gradients(call: Call) -> tuple[Tensor | None, ...]:
    (input, grad, weight, wanted), op = call.inputs, call.label
    matrix = weight if weight.dim() == 2 else weight[None]
    grad = grad if weight.dim() == 2 else grad[..., None]
    grad_rows, rows = (grad, input) if input.dim() > 1 else (grad[None], input[None])
    grad_input = grad_weight = grad_bias = None
    with inside_op():
        if wanted[0]:
            grad_input = products.multiply(op, grad, matrix.conj())
        if wanted[1]:
            grad_weight = products.multiply(op, grad_rows.mT, rows.conj(), sum_batches=True)
            grad_weight = grad_weight.view(weight.shape)
        if wanted[2]:
            grad_bias = sum_to(op, grad, weight.shape[:-1], 1, grad.dtype)
    return grad_input, grad_weight, grad_bias


def _require_room_for(call: Call, *copied: Tensor) -> None:
    if sum(tensor.nbytes for tensor in copied) > limits_for(call.device).budget:
        raise NoTileFits("a copy would be over the budget")


def copy_expanded(call: Call) -> Tensor:
    tensors = {name: call[name] for name in call.signature.tensors}
    if "beta" in call.arguments:
        del tensors["self"]
    expanded = {name: tensor for name, tensor in tensors.items() if layout.is_expanded(tensor)}
    _require_room_for(call, *expanded.values())
    return call.stock(**{name: tensor.contiguous() for name, tensor in expanded.items()})


def copy_into_out(call: Call) -> Tensor:
    _require_room_for(call, *call.results)
    return call.results[0].copy_(call.functional())


def add_to_zero(call: Call) -> Tensor:
    """Zero is added in place of an input that should be ignored."""
    if call.signature.is_in_place:
        return call.stock(self=call["self"].zero_(), beta=1)
    return call.stock(self=call["self"].new_zeros(()), beta=1)
