"""Attention and its first two derivatives as operators, on tensors in the form of `Attention`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.fused import attention as fused
from torch_tiled.backends.portable import attention as portable
from torch_tiled.backends.portable import attention_tangents
from torch_tiled.backends.routes import Routes
from torch_tiled.backends.shared.attention import Attention, Call, Gradients, Tangents
from torch_tiled.ops import checks
from torch_tiled.ops.primitive import Operator, Primitive, Result, as_batch, or_zeros
from torch_tiled.tiling import allocate, device_of, run

_BACKWARD, _TANGENT = "attention_backward", "attention_tangent"
_ATTEND = Routes(portable=portable.attend, cpu=fused.attend, gpu=fused.attend)
_DIFFERENTIATE = Routes(portable=portable.differentiate, cpu=fused.differentiate)
_INPUTS = (
    "str op, Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seeds, float dropout_p,"
    " bool is_causal, float? scale"
)
_SAVED = f"{_INPUTS}, Tensor result, Tensor peaks, Tensor totals"
_TENSORS = "query", "key", "value", "mask", "seeds"
_NONE_WANTED = [False] * 4  # Of the gradients of query, key, value and mask.


def _describe(kind: type[Call], saved: Sequence[Any], grads: Any = None, **more: Any) -> Call:
    query, *others, scale, out, peaks, totals = saved
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    fields: list[Any] = [query, *others, scale, out, peaks, totals, grads]
    return kind(*fields, **more).simplified()


def _attended(op: str, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> list[Result]:
    batch = checks.broadcast(op, query.shape[:-2], key.shape[:-2])
    rows = [*checks.broadcast(op, batch, value.shape[:-2]), query.shape[-2]]
    per_row = Result([*rows, 1], accumulation_dtype(query.dtype))
    return [Result([*rows, value.shape[-1]], query.dtype), per_row, per_row]


def _gradient_results(op: str, *arguments: Any) -> list[Result]:
    pairs = zip(arguments[:4], arguments[-1], strict=True)
    nothing = Result([0], arguments[0].dtype)
    return [Result(each.shape, each.dtype) if wanted else nothing for each, wanted in pairs]


def _only(wanted: Sequence[bool], tensors: Sequence[Any]) -> list[Any]:
    return [each if is_wanted else None for each, is_wanted in zip(tensors, wanted, strict=True)]


def _saved(ctx: Any) -> tuple[list[Any], Sequence[Any]]:
    """The arguments of `_SAVED` after `op`, and the other tensors that were saved."""
    tensors = ctx.saved_tensors
    return [*tensors[:5], ctx.dropout_p, ctx.is_causal, ctx.scale, *tensors[5:8]], tensors[8:]


def _refuse_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "attention: derivatives beyond the second, and forward mode twice, are not implemented. "
        "Write it with torch_tiled.matmul and torch_tiled.softmax."
    )


class _OfAttention(Primitive):
    materializes_grads = False

    def vmap(self, info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
        found = self.call(*as_batch(info, in_dims, arguments))
        return found, tuple(0 if each.dim() > 1 else None for each in found)  # Or it is unwanted.


class _Attend(_OfAttention):
    """The result, and each row's log-sum-exp."""

    schema = f"({_INPUTS}) -> (Tensor, Tensor, Tensor)"
    result = staticmethod(_attended)
    saved = (*_TENSORS, 0, 1, 2)

    def compute(self, op: str, *inputs: Any, out: Sequence[Tensor]) -> None:
        call = _describe(Attention, [*inputs, *out])
        _ATTEND.run(op, call.device, call)

    def setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        super().setup_context(ctx, inputs, output)
        ctx.mark_non_differentiable(*output[1:])

    def backward(self, ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 9
        wanted = list(ctx.needs_input_grad[1:5])
        grads = _attend_backward(_BACKWARD, *_saved(ctx)[0], grad, wanted)
        return None, *_only(wanted, grads), *[None] * 4

    def jvp(self, ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        d_out, *_ = _move(_TANGENT, *_saved(ctx)[0], *tangents[:4], None, None, _NONE_WANTED)
        return d_out, None, None


class _AttendBackward(_OfAttention):
    """The gradients of query, key, value and mask. Those that are not wanted are empty."""

    schema = f"({_SAVED}, Tensor grad, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)"
    result = staticmethod(_gradient_results)
    saved = (*_TENSORS, "result", "peaks", "totals", "grad")

    def compute(self, op: str, *arguments: Any, out: Sequence[Tensor]) -> None:
        *saved, grad, wanted = arguments
        call = _describe(Attention, saved, Gradients(grad, *_only(wanted, out)))
        if _lacks_log_sum_exp(call):
            _DIFFERENTIATE.run_portable(op, _with_log_sum_exp(op, call))
        else:
            _DIFFERENTIATE.run(op, call.device, call)

    def backward(self, ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        """The Hessian is symmetric, so the cotangents serve as tangents."""
        (saved, (grad,)), wanted = _saved(ctx), list(ctx.needs_input_grad[1:5])
        tangents = _only(ctx.wanted, cotangents)
        d_out, *grads = _move(_TANGENT, *saved, *tangents, grad, None, wanted)
        return None, *_only(wanted, grads), *[None] * 7, d_out, None

    def jvp(self, ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        saved, (grad,) = _saved(ctx)
        return _move(_TANGENT, *saved, *tangents[:4], grad, tangents[-2], ctx.wanted)[1:]


class _AttendTangent(_OfAttention):
    """The tangent of the result, then those of the wanted gradients. None stands for zeros."""

    schema = (
        f"({_SAVED}, Tensor? d_query, Tensor? d_key, Tensor? d_value, Tensor? d_mask, Tensor? grad,"
        " Tensor? d_grad, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    jvp = staticmethod(_refuse_derivative)
    saved = (*_AttendBackward.saved, "d_query", "d_key", "d_value", "d_mask")

    def result(self, op: str, *arguments: Any) -> list[Result]:
        return [_attended(op, *arguments)[0], *_gradient_results(op, *arguments)]

    def compute(self, op: str, *arguments: Any, out: Sequence[Tensor]) -> None:
        *saved, d_query, d_key, d_value, d_mask, grad, d_grad, wanted = arguments
        (query, key, value), totals = saved[:3], saved[-1]
        grads = Gradients(grad, *_only(wanted, out[1:])) if any(wanted) else None
        moves = map(or_zeros, (d_query, d_key, d_value, d_grad), (query, key, value, out[0]))
        more = dict(zip(("d_query", "d_key", "d_value", "d_grad"), moves, strict=True))
        drifts = allocate(op, totals.shape, totals.dtype, device_of(totals))
        call = _describe(Tangents, saved, grads, d_mask=d_mask, d_out=out[0], drifts=drifts, **more)
        call = _with_log_sum_exp(op, call) if _lacks_log_sum_exp(call) else call
        run(op, attention_tangents.move_result(call))
        if any(wanted):
            _DIFFERENTIATE.run_portable(op, call, attention_tangents.MovingBackward)

    def backward(self, ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        saved, (earlier_grad, *tangents) = _saved(ctx)
        if earlier_grad is not None:
            _refuse_derivative()
        of_inputs, of_tangents = (list(ctx.needs_input_grad[at : at + 4]) for at in (1, 12))
        grads = [None] * 8
        if grad is not None and any(of_inputs):
            _, *found = _move(_TANGENT, *saved, *tangents, grad, None, of_inputs)
            grads[:4] = _only(of_inputs, found)
        if grad is not None and any(of_tangents):
            grads[4:] = _only(of_tangents, _attend_backward(_BACKWARD, *saved, grad, of_tangents))
        return None, *grads[:4], *[None] * 7, *grads[4:], *[None] * 3


attend_in_tiles = Operator(_Attend)
_attend_backward = Operator(_AttendBackward)
_move = Operator(_AttendTangent)


def _lacks_log_sum_exp(call: Attention) -> bool:
    # Whether forward could have been fused: our settings, and CUDA's, may have changed since.
    if call.device.type == "cuda":
        return not call.dropout_p
    if call.device.type != "cpu":
        return fused.attend(call) is not None
    if not call.has_additive_mask or call.peaks.numel() == 0:
        return False
    lowest, highest = call.peaks.aminmax()
    return max(-lowest.item(), highest.item()) > fused.LARGEST_PRECISE_PEAK


def _with_log_sum_exp(op: str, call: Call) -> Call:
    """Runs forward again, on values of no width."""
    peaks, totals = (allocate(op, x.shape, x.dtype, call.device) for x in (call.peaks, call.totals))
    call = replace(call, peaks=peaks, totals=totals)
    nothing = call.out.new_empty(*call.out.shape[:-1], 0)  # Writing to a view would age `out`.
    job = portable.attend(replace(call, value=call.value[..., :0], out=nothing, seeds=None))
    run(op, replace(job, preparatory=True))
    return call
