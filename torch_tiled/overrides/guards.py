"""A guard stands in front of one overload on one device.

A kernel, once registered, stays: removing one while another thread calls it crashes torch. So a
guard is only ever switched off.
"""

import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from torch_tiled import internals, table
from torch_tiled.deferring import thresholds
from torch_tiled.internals import TRANSFORMS_KEY, OpOverload
from torch_tiled.overrides import transforms
from torch_tiled.overrides.gate import build
from torch_tiled.overrides.gate.library import Gates
from torch_tiled.overrides.hazards import first_hazard
from torch_tiled.overrides.python_check import PythonKernels
from torch_tiled.table import Fault
from torch_tiled.tiling import Limits, limits_for
from torch_tiled.tiling.call import Call, signature_of, with_numbers_as_tensors
from torch_tiled.tiling.context import state

# The limits last sent to the check, by device. Their `defer_above` is the lowest of any thread.
published_limits: dict[str, Limits] = {}


@cache
def kernels() -> tuple[Gates | PythonKernels, str]:
    """The check that this process uses, native or Python, and a sentence that says why."""
    try:
        binary = build.checked_library()
        return Gates(binary), f"built for this torch, in {binary}"
    except build.Unavailable as reason:
        return PythonKernels(), f"the native check is unavailable, as {reason}"
    except OSError as error:
        return PythonKernels(), f"the native check could not be loaded: {error}"


class Watch(NamedTuple):
    """What a guard looks out for."""

    hazards: list[Fault]
    start: str | None = None  # A formula for the calls whose result may be deferred.
    is_patched: bool = False  # If not, results are deferred only within `deferred()`.
    sees_refusals: bool = False  # Whether MPS's failures to allocate become OutOfMemoryError.


class Guard:
    def __init__(self, overload: str, device: str, notice_use: Callable[[str], None]) -> None:
        self._notice_use = notice_use
        self._overload, self._device = overload, torch.device(device)
        self._row = table.row_of(overload)
        self._watch = Watch([])
        keys = [device.upper()]
        if self._row.is_composite:
            keys += [f"Autograd{keys[0]}", TRANSFORMS_KEY]
        # Prepare every key first: registering at one changes what the op's other keys resolve to.
        prepare = partial(kernels()[0].prepare, overload, device)
        self._setters = {key: prepare(key, partial(self._judge, key)) for key in keys}

    def watch_for(self, watch: Watch) -> None:
        """Gives the check the formulas of `watch`. An empty `Watch` switches the guard off."""
        if watch == self._watch:
            return
        self._watch = watch
        formulas = [hazard.when for hazard in watch.hazards]
        if watch.start or watch.sees_refusals:
            formulas.append(watch.start or "0")  # "0" never holds, but keeps the check on.
        # Under `torch.func` a tensor hides its real size from the check, so every call is judged.
        always = ["1"] if watch.hazards else []
        for key, set_formulas in self._setters.items():
            set_formulas(always if key == TRANSFORMS_KEY else formulas, watch.sees_refusals)

    def _judge(self, key: str, /, *args: Any, **kwargs: Any) -> Callable[[], Any] | None:
        """A function that computes a call flagged by the check, or None to leave it to torch."""
        is_transformed = key == TRANSFORMS_KEY  # That key sees the calls of every device.
        if not is_transformed:
            self._notice_use(self._device.type)
        # A check would write this machine's limits into an exported program, as bounds on sizes.
        if state.inside_op or (torch.compiler.is_exporting() and internals.is_faking_tensors()):
            return None
        op = internals.find_op(self._overload)
        signature = signature_of(op)
        arguments = signature.bind(with_numbers_as_tensors(op, args), kwargs)
        deferral = None if is_transformed else self._deferral(op, arguments, args, kwargs)
        if deferral is not None:
            return None if deferral is NotImplemented else deferral

        def hazard_of(arguments: dict[str, Any]) -> Fault | None:
            limits = limits_for(self._device)
            return first_hazard(self._watch.hazards, signature.for_formulas(arguments), limits)

        if is_transformed:
            hazard = transforms.for_all_samples(hazard_of, arguments, self._device.type)
        else:
            hazard = hazard_of(arguments)
        if hazard is None:
            return None
        from torch_tiled.overrides.takeover import take_over  # Only now, to keep the import quick.

        call = Call(op, arguments, table.label_of(self._overload, self._row))
        return partial(take_over, call, self._row, hazard)

    def _deferral(self, op: OpOverload, arguments: dict[str, Any], args: Any, kwargs: Any) -> Any:
        """A function that defers the call, NotImplemented for torch's own kernel, or else None."""
        may_have_operand = self._row.is_composite and thresholds.has_deferred()
        found = _starts().with_deferred_operand(op, args, kwargs) if may_have_operand else None
        if found is not None:
            return found
        start = self._watch.start
        if not start or state.taken_over or state.dry_run_device or internals.is_transforming():
            return None
        named = signature_of(op).for_formulas(arguments)
        if not first_hazard([Fault("", start, "")], named, published_limits[self._device.type]):
            return None
        terms = thresholds.in_force(self._device, is_patched=self._watch.is_patched)
        return terms and _starts().of_plain_operands(op, args, kwargs, terms)


def _starts() -> Any:
    """Loaded by the first large result, which keeps the import quick."""
    return importlib.import_module("torch_tiled.deferring.starts")
