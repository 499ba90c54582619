"""Scaled dot-product attention with torch's signature, in memory that is linear in the length."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.dtypes import HALF_TYPES, accumulation_dtype
from torch_tiled.backends.fused import attention as fused
from torch_tiled.backends.portable import attention as portable
from torch_tiled.backends.routes import Routes, TunedRoutes
from torch_tiled.backends.shared.attention import Attention, Gradients
from torch_tiled.ops import checks
from torch_tiled.ops.primitive import Primitive, Result, define
from torch_tiled.ops.repeats import replayed
from torch_tiled.ops.sums import autocast
from torch_tiled.tiling import allocate, run, stream

_OP, _BACKWARD = "attention", "attention_backward"
_ATTEND = Routes(portable=portable.attend, cpu=fused.attend, gpu=fused.attend)
_DIFFERENTIATE = Routes(portable=portable.differentiate, cpu=fused.differentiate)
_HAND_OVER = TunedRoutes(cuda=fused.hand_over)  # Its fused kernels do all that a call can ask.
_INPUTS = (
    "str op, Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seeds, float dropout_p,"
    " bool is_causal, float? scale"
)
_DTYPES = (torch.float32, torch.float64, *HALF_TYPES)
# A larger log-sum-exp, as of a row masked by -1e9, is too coarse to recover the weights from.
_LARGEST_PRECISE_PEAK = 2**10


def _describe(inputs: Sequence[Any], results: Sequence[Tensor], grads: Any = None) -> Attention:
    query, key, value, mask, seeds, dropout_p, is_causal, scale = inputs
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    out, peaks, totals = results
    call = Attention(
        query, key, value, mask, seeds, dropout_p, is_causal, scale, out, peaks, totals, grads
    )
    return call.simplified()


def _with_samples(size: int, in_dims: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """For vmap rules: every tensor with the mapped dimension first, as one more outer one."""

    def lead(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    pairs = zip(arguments, in_dims, strict=True)
    return [lead(each, dim) if isinstance(each, Tensor) else each for each, dim in pairs]


def _refuse_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "attention: second derivatives and forward-mode derivatives are not implemented, as in "
        "torch's fused kernels. Write it with torch_tiled.matmul and torch_tiled.softmax."
    )


class _Attend(Primitive):
    """The result, and each row's log-sum-exp, for tensors in the form of `Attention`."""

    schema = f"({_INPUTS}) -> (Tensor, Tensor, Tensor)"
    jvp = staticmethod(_refuse_derivative)

    @staticmethod
    def result(op: str, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> list[Result]:
        batch = checks.broadcast(op, query.shape[:-2], key.shape[:-2])
        rows = [*checks.broadcast(op, batch, value.shape[:-2]), query.shape[-2]]
        per_row = Result([*rows, 1], accumulation_dtype(query.dtype))
        return [Result([*rows, value.shape[-1]], query.dtype), per_row, per_row]

    @staticmethod
    def compute(op: str, *inputs: Any, out: Sequence[Tensor]) -> None:
        call = _describe(inputs, out)
        _ATTEND.run(op, call.device, call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.options = inputs[6:]
        ctx.save_for_backward(*inputs[1:6], *output)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 9
        *tensors, out, peaks, totals = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[1:5])
        grads = _attend_backward(
            _BACKWARD, *tensors, *ctx.options, out, peaks, totals, grad, wanted
        )
        kept = [each if is_wanted else None for each, is_wanted in zip(grads, wanted, strict=True)]
        return None, *kept, None, None, None, None

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
        return _attend(*_with_samples(info.batch_size, in_dims, arguments)), (0, 0, 0)


class _AttendBackward(Primitive):
    """The gradients of query, key, value and mask. Those that are not wanted are empty."""

    schema = (
        f"({_INPUTS}, Tensor result, Tensor peaks, Tensor totals, Tensor grad, bool[] wanted)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    )
    backward = jvp = staticmethod(_refuse_derivative)

    @staticmethod
    def result(op: str, *arguments: Any) -> list[Result]:
        nothing = Result([0], arguments[0].dtype)
        pairs = zip(arguments[:4], arguments[-1], strict=True)
        return [Result(each.shape, each.dtype) if wanted else nothing for each, wanted in pairs]

    @staticmethod
    def compute(op: str, *arguments: Any, out: Sequence[Tensor]) -> None:
        *inputs, result, peaks, totals, grad, wanted = arguments
        room = [each if is_wanted else None for each, is_wanted in zip(out, wanted, strict=True)]
        _differentiate(op, _describe(inputs, (result, peaks, totals), Gradients(grad, *room)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
        grads = _attend_backward(*_with_samples(info.batch_size, in_dims, arguments))
        return grads, tuple(0 if is_wanted else None for is_wanted in arguments[-1])


_attend = define(_Attend)
_attend_backward = define(_AttendBackward)


def _differentiate(op: str, call: Attention) -> None:
    if _lacks_log_sum_exp(call):
        _DIFFERENTIATE.run_portable(op, _with_log_sum_exp(op, call))
    else:
        _DIFFERENTIATE.run(op, call.device, call)


def _lacks_log_sum_exp(call: Attention) -> bool:
    # Whether forward could have been fused: our settings, and CUDA's, may have changed since.
    if call.device.type == "cuda":
        return not call.dropout_p
    if call.device.type != "cpu":
        return fused.attend(call) is not None
    if not call.has_additive_mask or call.peaks.numel() == 0:
        return False
    lowest, highest = call.peaks.aminmax()
    return max(-lowest.item(), highest.item()) > _LARGEST_PRECISE_PEAK


def _with_log_sum_exp(op: str, call: Attention) -> Attention:
    """Runs forward again, on values of no width."""
    peaks, totals = (allocate(op, x.shape, x.dtype, call.device) for x in (call.peaks, call.totals))
    call = replace(call, peaks=peaks, totals=totals)
    job = portable.attend(
        replace(call, value=call.value[..., :0], out=call.out[..., :0], seeds=None)
    )
    job.preparatory = True
    run(op, job)
    return call


@replayed
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` at any length.

    The scores are never built whole, forward or backward. A wholly masked row gives zeros.
    """
    if is_causal and attn_mask is not None:
        raise RuntimeError(
            f"{_OP}: Explicit attn_mask should not be set when is_causal=True. Put the causal "
            "pattern into the mask."
        )
    return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `attention`, but a causal call may have a mask too, as in some of torch's kernels."""
    masks = {} if mask is None else {"attn_mask": mask}
    checks.dense_tensors(_OP, query=query, key=key, value=value, **masks)
    checks.same_device(_OP, query=query, key=key, value=value, **masks)
    query, key, value = autocast(query), autocast(key), autocast(value)
    mask = None if mask is None else autocast(mask)
    _check_tensors(query, key, value, mask)
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(
            f"{_OP}: dropout probability has to be between 0 and 1, but got {dropout_p}."
        )
    group = 1
    if enable_gqa:
        key, value, group = _share_heads(query, key, value)
    batch = _batch_shape(query, key, value, group)
    if mask is not None:
        checks.expands_to(_OP, "attn_mask", mask, [*batch, query.shape[-2], key.shape[-2]])

    ndim = max(len(batch) + 2, 4)
    tensors = (
        _grouped(query, ndim, group),
        _grouped(key, ndim, 1),
        _grouped(value, ndim, 1),
        None if mask is None else _grouped(mask, ndim, group),
    )
    options = float(dropout_p), is_causal, None if scale is None else float(scale)
    if _is_eager() and (job := _HAND_OVER.tuned(query.device, *tensors, *options)):
        (result,) = stream(_OP, job)
    else:
        seeds = _draw_seeds(batch, query.device, ndim, group) if dropout_p else None
        result = _attend(_OP, *tensors, seeds, *options)[0]
    return result.view(*batch, query.shape[-2], value.shape[-1])


def _is_eager() -> bool:
    return not torch.compiler.is_compiling() and not internals.is_in_transform()


def _draw_seeds(batch: Sequence[int], device: torch.device, ndim: int, group: int) -> Tensor:
    seeds = torch.randint(2**31 - 1, (*batch, 1, 1), dtype=torch.int32, device=device)
    return _grouped(seeds, ndim, group)


def _grouped(tensor: Tensor, ndim: int, group: int) -> Tensor:
    """A view with `ndim` dimensions, and then its heads split into (heads, group)."""
    *batch, heads, rows, columns = [*[1] * (ndim - tensor.dim()), *tensor.shape]
    group = 1 if heads == 1 else group
    return tensor.view(*batch, heads // group, group, rows, columns)


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    checks.same_dtype(_OP, query=query, key=key, value=value)
    checks.least_ndim(_OP, 2, query=query, key=key, value=value)
    if query.dtype not in _DTYPES:
        raise NotImplementedError(
            f"{_OP}: not implemented for {query.dtype}. Cast to a floating-point type."
        )
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError(
            f"{_OP}: query, key and value must be (..., L, E), (..., S, E) and (..., S, Ev), but "
            f"are {list(query.shape)}, {list(key.shape)} and {list(value.shape)}."
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(
            f"{_OP}: Expected attn_mask dtype to be bool or float or to match query dtype "
            f"{query.dtype}, but got {mask.dtype}. Cast it with .to(dtype)."
        )


def _share_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, int]:
    """Keys and values with one number of heads, and how many query heads share each."""
    counts = [each.shape[checks.dimension(_OP, -3, each)] for each in (query, key, value)]
    heads, key_heads, value_heads = counts
    if any(count != heads and (count == 0 or heads % count) for count in counts):
        raise RuntimeError(
            f"{_OP}: Number of heads in key and value must divide the number of heads in query, "
            f"but query, key and value have {heads}, {key_heads} and {value_heads}."
        )
    if heads == 0:
        return key[..., :0, :, :], value[..., :0, :, :], 1
    if key_heads == value_heads:
        return key, value, heads // key_heads
    shared = math.lcm(key_heads, value_heads)
    key = key.repeat_interleave(shared // key_heads, -3)
    return key, value.repeat_interleave(shared // value_heads, -3), heads // shared


def _batch_shape(query: Tensor, key: Tensor, value: Tensor, group: int) -> list[int]:
    shared = checks.broadcast(_OP, key.shape[:-2], value.shape[:-2])
    if group > 1:
        shared[-1] = 1
    return checks.broadcast(_OP, query.shape[:-2], shared)
