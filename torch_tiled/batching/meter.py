"""Refuses a torch op before it allocates too much, since a system that overcommits never does."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.batching.forecast import Forecast, device_for, forecast, is_dense, storages_of
from torch_tiled.batching.journal import Effects, effects_of
from torch_tiled.common.tensors import tensors_in
from torch_tiled.deferring import thresholds
from torch_tiled.internals import DispatchKey, OpOverload, exclude_key, hide_from_dynamo
from torch_tiled.table.deferral import start_of
from torch_tiled.tiling.context import Change, Context, flag, flagged, scope, state
from torch_tiled.tiling.layout import distinct_bytes
from torch_tiled.tiling.ledger import Ledger

# Not composites to autograd, but made of other ops, with temporaries as large as their results.
_OPENED_TOO = ("aten::_euclidean_dist", "aten::_safe_softmax")
_NEVER_OPENED = ("aten::linear",)  # A composite, but one kernel on MPS.
_SMALL_BYTES = 2**16  # Such a result is never deferred, and not worth asking about.
_AUTOCAST_KEYS = {
    "cpu": DispatchKey.AutocastCPU,
    "mps": DispatchKey.AutocastMPS,
    "cuda": DispatchKey.AutocastCUDA,
}
_CONJUGATE, _NEGATIVE = DispatchKey.Conjugate, DispatchKey.Negative
_POP_MODE = functools.partial(internals.pop_dispatch_mode, None)


class _Meter(internals.DispatchWatcher):
    """Each of its `_run_*` methods serves one kind of op."""

    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger, *, may_autocast: bool = True) -> None:
        self._ledger = ledger
        self._may_autocast = may_autocast

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or torch.compile would give up on every function called in a try.

    def pushed(self) -> Change:
        """`with self` would also save and restore global flags, which goes wrong across threads."""
        return functools.partial(internals.push_dispatch_mode, self), _POP_MODE

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (leaf := internals.accumulating_leaf()) is not None:
            for journal in self._ledger.journals:
                journal.note_gradient(leaf)
        if types and any(
            each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types
        ):
            return NotImplemented  # A subclass goes first, and the ops that it calls come here.
        # Torch turns these off below a mode, and a kernel that calls `conj()` then goes wrong.
        exclude_key(_CONJUGATE, False)
        exclude_key(_NEGATIVE, False)
        try:
            run, effects = _runners[id(op)]
        except KeyError:
            run, effects = _runners[id(op)] = _runner_for(op), effects_of(op)
        if effects and leaf is None:
            for journal in self._ledger.journals:
                journal.note(effects, args, kwargs or {})
        if run is None or state.inside_op:  # Our own ops report to the ledger.
            return op(*args, **(kwargs or {}))
        if state.ledger is self._ledger:
            return run(self, op, args, kwargs or {})
        with flagged("ledger", self._ledger):  # A GPU's backward runs on a thread of its own.
            return run(self, op, args, kwargs or {})

    def _run_kernel(self, op: OpOverload, args: Any, kwargs: Any, pointwise: bool = False) -> Any:
        expected = forecast(op, args, kwargs, pointwise)
        if expected is None or (expected.peak_bytes > _SMALL_BYTES and _defers(op, args, expected)):
            return self._run_and_count(op, args, kwargs)
        ledger = self._ledger
        ledger.require(op, expected.device, expected.peak_bytes)
        result = internals.entry_of(op)(*args, **kwargs)
        if expected.has_new_results:
            for tensor in result if type(result) in (tuple, list) else (result,):
                if type(tensor) is Tensor:  # A `Deferred` has no memory.
                    ledger.enter(tensor, expected.device)
        return result

    def _run_and_count(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        given = storages_of(tensors_in([args, *kwargs.values()]))
        for tensor in tensors_in([result]):
            is_real = is_dense(tensor) and not tensor.is_meta and type(tensor) is Tensor
            if is_real and internals.storage_id(tensor.untyped_storage()) not in given:
                self._ledger.enter(tensor, tensor.device)
                self._ledger.require(op, tensor.device, 0)
        return result

    def _run_composite(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Runs the kernel that torch would, which may be the patch's, with the meter still on."""
        tensors = tensors_in(args)
        if not tensors:
            return self._run_kernel(op, args, kwargs)
        keys = functools.reduce(operator.or_, map(internals.keys_of, tensors))
        with scope(self._for_parts_of(op, device_for(tensors).type).pushed()):
            return op.redispatch(keys & internals.BELOW_MODES, *args, **kwargs)

    def _run_composite_of_numbers(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """`redispatch` refuses a number in the place of a tensor."""
        with scope(self.pushed()):
            return internals.run_kernel(op, "CompositeImplicitAutograd", *args, **kwargs)

    def _for_parts_of(self, op: OpOverload, device_type: str) -> "_Meter":
        """Torch turns autocast off below a mode. It belongs off only in an op that it has cast."""
        key = _AUTOCAST_KEYS.get(device_type)
        if key is None or not self._may_autocast:
            return self
        with internals.as_above_the_mode():
            if not torch.is_autocast_enabled(device_type):
                return self
        if internals.schema_of(op).name in _OPENED_TOO or internals.has_kernel(op, key):
            return _Meter(self._ledger, may_autocast=False)
        exclude_key(key, False)
        return self


def _defers(op: OpOverload, args: Any, expected: Forecast) -> bool:
    """Whether `deferred()` takes the result. Outside it, a smaller batch is the quicker cure."""
    terms = thresholds.in_force(expected.device, is_patched=False)
    if terms is None or not start_of(internals.name_of(op)):
        return False
    return expected.peak_bytes > max(terms.threshold, sum(map(distinct_bytes, tensors_in(args))))


hide_from_dynamo(_Meter.__torch_dispatch__)

# By id, since an op hashes slowly and lives for ever.
_runners: dict[int, tuple[Callable[..., Any] | None, Effects | None]] = {}


def _runner_for(op: Any) -> Callable[..., Any] | None:
    """None for an op that allocates nothing: a view, or one that works in place."""
    if not isinstance(op, OpOverload) or op.namespace == "prim":
        return None
    if op.namespace != "aten":
        return _Meter._run_and_count  # A dry run could have side effects.
    schema = internals.schema_of(op)
    # Autograd opens composites before a mode sees them, but not under inference_mode.
    is_composite = internals.has_kernel(op, DispatchKey.CompositeImplicitAutograd)
    if schema.name in _OPENED_TOO or (is_composite and schema.name not in _NEVER_OPENED):
        takes_numbers = internals.takes_numbers_as_tensors(op)
        return _Meter._run_composite_of_numbers if takes_numbers else _Meter._run_composite
    may_resize = "resize" in schema.name or any(argument.is_out for argument in schema.arguments)
    is_new = (each.alias_info is None and "Tensor" in str(each.type) for each in schema.returns)
    if not may_resize and not any(is_new):
        return None
    return functools.partial(_Meter._run_kernel, pointwise=torch.Tag.pointwise in op.tags)


def metered(ledger: Ledger) -> Context:
    """In the block, this thread's ops answer to `ledger`."""
    return scope((lambda: None, ledger.close), flag("ledger", ledger), _Meter(ledger).pushed())
