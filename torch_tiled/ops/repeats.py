"""The short way for a call whose form has come before: it replays a tape of the kernels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, cast

import torch
from torch import Tensor

from torch_tiled import internals, settings
from torch_tiled.common import native, tape
from torch_tiled.errors import is_late
from torch_tiled.tiling import limits_for
from torch_tiled.tiling.context import flag, scope, state

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

_DEVICES = ("cpu", "mps", "cuda")
_CALLS_BEFORE_RECORDING = 2  # Recording costs several calls, which a rare form would not repay.
_MOST_RECORDINGS = 2  # A form whose tapes keep diverging depends on its data.
_MOST_FORMS = 1024
# A tape frees no scratch before its end. A GPU uses much more in the time that one saves.
_MOST_CPU_SCRATCH, _MOST_GPU_SCRATCH, _BUDGET_SHARE = 2**22, 2**28, 8
_VECTOR_BYTES = 16  # GPU kernels load vectors where a tensor starts on one.
_set_inside_op = partial(setattr, state, "inside_op")
_PAST_THE_PATCH = scope((partial(_set_inside_op, True), partial(_set_inside_op, False)))


@dataclass(slots=True)
class _History:
    """Of the calls of one form."""

    calls: int = 0
    recordings: int = 0
    tape: "tape.Tape | None" = None


def replayed(function: tape.Function) -> tape.Function:
    """For a public op that writes to nothing but `out=`, so that a repeat skips its checks too."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or keywords.get("out") is not None or _is_watched():
            return function(*arguments, **keywords)
        return run_or_replay(function, arguments, keywords)

    # Or torch.compile would count the compilations of all ops against one limit.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(tape.Function, wraps(function)(call))


def run_or_replay(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """`function(*arguments, **keywords)`, for a function that changes none of them.

    Autocast must be off, since a tape would not notice it.
    """
    if tape.active.recorder or state.ledger or state.dry_run_device:
        return function(*arguments, **keywords)
    chosen = state.settings or settings.current()
    form = [function, torch.get_num_threads(), torch.get_default_dtype(), native.simd_level()]
    form += keywords
    tensors: list[Tensor] = []
    if not _describe((*arguments, *keywords.values()), form, tensors, {}, chosen):
        return function(*arguments, **keywords)
    history = _history_of(tuple(form), chosen)
    if recorded := history.tape:
        try:
            if state.inside_op:
                return recorded.replay(tensors)
            with _PAST_THE_PATCH:
                return recorded.replay(tensors)
        except tape.DivergedError:
            history.tape = None
        except Exception as error:
            # The long way can shrink its tiles, change its route, or explain the error.
            if is_late(error):
                raise
        return function(*arguments, **keywords)
    history.calls += 1
    if history.calls <= _CALLS_BEFORE_RECORDING or history.recordings >= _MOST_RECORDINGS:
        return function(*arguments, **keywords)
    history.recordings += 1
    history.tape, result = _record(lambda: function(*arguments, **keywords), tensors, chosen)
    return result


def is_casting() -> bool:
    enabled = torch.is_autocast_enabled
    return enabled("cpu") or enabled("mps") or enabled("cuda")


def _is_watched() -> bool:
    """Whether torch would do more for a public op's own calls than run their kernels."""
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_captured or is_casting() or internals.is_observed() or internals.is_in_transform()


def _history_of(form: tuple[Any, ...], chosen: settings.Settings) -> _History:
    histories = chosen.cache.setdefault(_History, {})
    history = histories.get(form)
    if history is None:
        if len(histories) >= _MOST_FORMS:
            histories.clear()
        history = histories[form] = _History()
    return history


def _describe(
    values: Iterable[Any],
    form: list[Any],
    tensors: list[Tensor],
    first_offsets: dict[int, tuple[int, int]],
    chosen: settings.Settings,
) -> bool:
    """Adds all but the values of their tensors to `form`. False if no tape could stand for them."""
    for value in values:
        kind = type(value)
        if kind in PLAIN_TENSORS:
            try:  # Quicker than asking whether it is sparse or nested.
                storage, shape, strides = value.untyped_storage(), value.shape, value.stride()
            except RuntimeError:
                return False
            learns, offset = value.requires_grad, value.storage_offset()
            if (learns and torch.is_grad_enabled()) or not internals.has_own_values(value):
                return False
            if not storage.nbytes() and value.numel():  # Freed, as FSDP does between uses.
                return False
            # Where it lies matters beside another tensor on its storage, and to a device's limits.
            owner, start = first_offsets.setdefault(id(storage), (len(tensors), offset))
            form += shape, strides, value.dtype, learns, value.is_conj(), owner, offset - start
            if not value.is_cpu:
                form += value.device, value.is_cuda and value.data_ptr() % _VECTOR_BYTES
            if chosen.max_elements or value.is_mps:
                form += offset, storage.nbytes()
            tensors.append(value)
        elif kind in tape.CONSTANT_TYPES:
            form += kind, value  # With its type, since 1 == 1.0 == True.
        elif isinstance(value, (tuple, list)):
            form += kind, len(value)
            if not _describe(value, form, tensors, first_offsets, chosen):
                return False
        else:
            return False
    return True


def _record(
    call: Callable[[], Any], tensors: list[Tensor], chosen: settings.Settings
) -> tuple[tape.Tape | None, Any]:
    devices = {tensor.device for tensor in tensors}
    if not devices or any(device.type not in _DEVICES for device in devices):
        return None, call()
    budget = min(limits_for(device).budget for device in devices)
    most = _MOST_CPU_SCRATCH if all(each.is_cpu for each in tensors) else _MOST_GPU_SCRATCH
    recorder = tape.Recorder(tensors, min(most, budget // _BUDGET_SHARE))
    watching = internals.function_mode_switches(recorder)
    with scope(flag("settings", chosen), recorder.switch(), *watching):
        result = call()
    return recorder.finish(result), result
