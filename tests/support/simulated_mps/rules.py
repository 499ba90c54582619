"""What the simulated device refuses: the limits and faults of torch's MPS backend.

Every call passes `check_call` before it runs. To add a fault, write a function under `@rule`.
"""

import functools
import math

import torch

from . import mac_kernels
from .errors import Violation
from .state import state

TOO_LARGE = "MPSGraph does not support tensor dims larger than INT_MAX"

# Metal kernels launched through a TensorIterator, which cuts any tensor or view into 32-bit pieces
# (exec_unary_kernel and exec_binary_kernel in OperationUtils.mm). These are the ones in the macOS
# wheel of 2.13. Every other op is held to the limits of MPSGraph.
_SPLIT_BY_ITERATOR = """
    abs acos add angle asin atan atan2 bernoulli bitwise_and bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor copysign cos cosh digamma div eq erf erfc erfinv exp
    exp2 expm1 fill floor_divide fmax fmin fmod gcd ge gelu gelu_backward gt hardsigmoid hardswish
    hypot isnan lcm le lgamma log log10 log1p log2 logaddexp logaddexp2 lt maximum minimum mul ne
    neg nextafter reciprocal relu remainder round rsqrt rsub sigmoid silu silu_backward sin sinc
    sinh sqrt sub tan tanh xlogy zero
"""
# The first wheel in which each of these is. The arithmetic of attention is in all from 2.10 on.
_SPLIT_SINCE = {
    "2.11": "reciprocal",
    "2.12": "fill relu silu zero",
    "2.13": "bernoulli bitwise_and bitwise_or bitwise_xor eq ge gelu gelu_backward gt le lt ne",
}
_SPLIT = set(_SPLIT_BY_ITERATOR.split()).difference(
    *(ops.split() for since, ops in _SPLIT_SINCE.items() if torch.__version__ < since)
)
ANY_SIZE = {name + suffix for name in _SPLIT for suffix in ("", "_")}
TAKE_HOST_INDICES = {"index", "_index_put_impl_"}

_rules = {}


def rule(*ops):
    """Register `check(op, **arguments)` for all overloads of `ops`. Arguments go by schema name."""

    def register(check):
        for op in ops:
            _rules.setdefault(op, []).append(check)
        return check

    return register


def check_call(op, overload, arguments):
    if op == "copy_":
        return _check_copy(*arguments[:2])
    for tensor in _tensors(arguments):
        if not tensor.is_mps:
            _check_host_operand(op, tensor)
        elif op not in ANY_SIZE:
            _check_operand(op, tensor)
    for check in _rules.get(op, ()):
        check(op, **dict(zip(_argument_names(op, overload), arguments, strict=True)))


def check_result(op, elements):
    if op not in ANY_SIZE:
        _check_count(op, "the result", elements)


@functools.cache
def _argument_names(op, overload):
    return [argument.name for argument in torch._C._get_schema(f"aten::{op}", overload).arguments]


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list):
            yield from _tensors(value)


def _check_count(op, what, elements):
    if elements > (limit := state().max_elements):
        raise Violation(f"{TOO_LARGE}: in {op}, {what} has {elements} elements, over {limit}")


def _is_packed(tensor):
    return tensor.is_contiguous() and tensor.storage_offset() == 0


def _check_operand(op, tensor):
    elements = tensor.numel()
    _check_count(op, "an operand", elements)
    if elements and not _is_packed(tensor):
        # Placeholder wraps a view as a flat array from its offset to the end of the storage.
        stored = tensor.untyped_storage().nbytes() // tensor.element_size()
        _check_count(op, "the storage behind a view", stored - tensor.storage_offset())


def _check_host_operand(op, tensor):
    is_index = op in TAKE_HOST_INDICES and not tensor.is_floating_point()
    if tensor.dim() > 0 and not is_index:
        raise Violation(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"mps:0 and {tensor.device}! (in {op})"
        )


def _span(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _check_copy(target, source):
    on_device = [tensor for tensor in (target, source) if tensor.is_mps]
    casts = target.dtype != source.dtype
    broadcasts = len(on_device) == 2 and target.numel() != source.numel()
    is_blit = not casts and not broadcasts and all(t.is_contiguous() for t in on_device)
    if is_blit or target.numel() == 0:
        return
    for tensor in on_device:
        _check_count("copy_", "the span of a strided or casting copy", _span(tensor))
        if casts:
            _check_operand("copy_", tensor)


def _use_scratch(op, elements, dtype):
    """A temporary inside a kernel: it counts against every limit, and in the peak."""
    _check_count(op, "a temporary", elements)
    torch.empty(elements, dtype=dtype, device="mps")


def _check_product(op, rows, inner, columns, batch=1):
    _check_count(op, "the result", batch * rows * columns)  # before the host computes it
    limit = state().max_inner
    # pytorch/pytorch#195163: M1 and M2 read past the operands.
    if inner > limit > 0 or (inner >= 32767 and min(rows, columns) >= 16):
        raise Violation(f"{op}: an inner dimension of {inner} is too long, and gives wrong numbers")


_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "addbmm": ("batch1", "batch2"),
    "addmv": ("mat", "vec"),
    "dot": ("self", "tensor"),
}


@rule(*_FACTORS, "addmm_", "baddbmm_", "addbmm_", "addmv_")
def _product(op, **arguments):
    left, right = (arguments[name] for name in _FACTORS[op.rstrip("_")])
    if min(left.dim(), right.dim()) == 0:
        return  # malformed: torch's own error follows
    rows = left.shape[-2] if left.dim() > 1 else 1
    columns = right.shape[-1] if right.dim() > 1 else 1
    batch = 1 if op.startswith("addbmm") else math.prod(left.shape[:-2])
    _check_product(op, rows, left.shape[-1], columns, batch)
    out = arguments["self"] if op.endswith("_") else arguments.get("out")
    if out is not None and out.numel() and not _is_packed(out):
        raise Violation(f"{op}: the result never arrives in a strided or offset `out`")


@rule("bmm", "baddbmm", "baddbmm_")
def _expanded_matrix(op, **arguments):
    """pytorch/pytorch#180201: mm works around it, bmm does not."""
    for name in _FACTORS[op.rstrip("_")]:
        factor = arguments[name]
        steps = zip(factor.shape[-2:], factor.stride()[-2:], strict=True)
        if factor.numel() and any(size > 1 and stride == 0 for size, stride in steps):
            raise Violation(f"{op}: a matrix with a stride of 0 gives wrong rows")


@rule("baddbmm", "baddbmm_")
def _ignored_input(op, self, beta, **_):
    """pytorch/pytorch#194442."""
    if beta == 0 and not torch.ops.simulated_mps.host_view(self).isfinite().all():
        raise Violation(f"{op}: with beta=0, NaN and infinity in the input reach the result")


@rule("linear")
def _linear(op, input, weight, **_):
    if input.dim() and weight.dim():
        rows, columns = math.prod(input.shape[:-1]), math.prod(weight.shape[:-1])
        _check_product(op, rows, input.shape[-1], columns)


@rule("linear_backward")
def _linear_backward(op, self, weight, output_mask, **_):
    rows, outputs, inputs = math.prod(self.shape[:-1]), math.prod(weight.shape[:-1]), self.shape[-1]
    if output_mask[0]:
        _check_product(op, rows, outputs, inputs)
    if output_mask[1]:
        _check_product(op, outputs, rows, inputs)


@rule("_scaled_dot_product_attention_math_for_mps")
def _attention(op, query, key, value, attn_mask, is_causal, **_):
    if mac_kernels.has_fused_attention(query, key, value, attn_mask, is_causal):
        if attn_mask is not None and (attn_mask.shape[-1] == 1 or attn_mask.stride(-1) != 1):
            _use_scratch(op, query.shape[:-1].numel() * key.shape[-2], attn_mask.dtype)
        return
    batch, (queries, width), keys = math.prod(query.shape[:-2]), query.shape[-2:], key.shape[-2]
    _check_product(op, queries, width, keys, batch)
    _check_product(op, queries, keys, value.shape[-1], batch)


@rule("_cdist_forward", "_cdist_backward")
def _all_differences(op, x1, x2, **_):
    batch = math.prod(torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]))
    _use_scratch(op, batch * x1.shape[-2] * x2.shape[-2] * x1.shape[-1], x1.dtype)


@rule("histc")
def _counts_for_each_element(op, self, bins, **_):
    """pytorch/pytorch#192164 and #195446, both gone in 2.15."""
    if torch.__version__ >= "2.15":
        return
    if bins > 8180:
        raise Violation(f"{op}: {bins} bins abort the process")
    _use_scratch(op, self.numel() * max(bins, 0), torch.int32)
