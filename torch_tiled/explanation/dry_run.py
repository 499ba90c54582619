"""Follows a program on meta tensors, and judges each op as the patch would on the device."""

import math
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals, settings, table
from torch_tiled.common import history
from torch_tiled.common.tensors import tensors_in
from torch_tiled.common.units import format_bytes
from torch_tiled.deferring.rules import distances
from torch_tiled.errors import NoTileFits
from torch_tiled.explanation import composites
from torch_tiled.explanation.deferrals import Deferrals
from torch_tiled.explanation.host_values import HostValues, storages_of
from torch_tiled.explanation.rows import Action, Explanation, Step
from torch_tiled.explanation.stand_ins import NeedsValues, StandIns, keeping_models_real, on_meta
from torch_tiled.internals import OpOverload, TorchDispatchMode, pytree
from torch_tiled.overrides import takeover
from torch_tiled.overrides.hazards import first_hazard, hazards_of
from torch_tiled.overrides.python_check import PythonKernels
from torch_tiled.tiling import UNLIMITED, Plan, limits_for
from torch_tiled.tiling.call import Call, signature_of, with_numbers_as_tensors
from torch_tiled.tiling.context import flagged, state
from torch_tiled.tiling.devices import facts_for, is_present
from torch_tiled.tiling.executor import Planned
from torch_tiled.tiling.limits import platform_of

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CPU = torch.device("cpu")
_current: ContextVar["_DryRun | None"] = ContextVar("dry_run", default=None)


def list_steps(
    function: Callable[..., Any], args: Any, kwargs: Any, device: torch.device
) -> Explanation:
    _intercept_composites()
    dry_run = _DryRun(device)
    stand_ins = StandIns(device, dry_run.host.knows)
    with stand_ins.cleanup as cleanup, keeping_models_real(), torch.random.fork_rng(devices=[]):
        cleanup.callback(_current.reset, _current.set(dry_run))
        args, kwargs = pytree.tree_map_only(Tensor, stand_ins.stand_in_for, (args, kwargs))
        try:
            with flagged("dry_run_device", device), stand_ins, dry_run:
                function(*args, **kwargs)
        except NeedsValues as stop:
            dry_run.steps.append(_unknown_step(stop.op, stop.shape, stop.line))
        except Planned as stream:  # `iter_bmm` and its kin hand their tiles to the program.
            plan, line = stream.plan, str(history.users_line(stream.__traceback__))
            dry_run.steps.append(_with_plan(Step(plan.op, plan.why, line, plan.shape), plan))
            dry_run.steps.append(_unknown_step(plan.op, plan.shape, line))
    return Explanation(replace(step, calls=calls) for step, calls in Counter(dry_run.steps).items())


@cache
def _intercept_composites() -> PythonKernels:
    """Autograd takes a composite op apart before a dispatch mode sees it, and a function mode
    misses the calls within torch's own functions, such as `multi_head_attention_forward`."""

    def judge(op: OpOverload, /, *args: Any, **kwargs: Any) -> Callable[[], Any] | None:
        dry_run = _current.get()
        if dry_run is None or state.inside_op:
            return None
        return partial(dry_run.above_autograd, op, args, kwargs)

    kernels = PythonKernels()
    for overload in table.NAMED_OVERLOADS:
        if internals.has_kernel(op := internals.find_op(overload), composites.IMPLICIT):
            kernels.prepare(overload, "meta", "AutogradMeta", partial(judge, op))(["1"])
    return kernels


class _DryRun(TorchDispatchMode):
    """Sees each op of the program, and collects the `steps` that `explain` returns."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.steps = device, list[Step]()
        self.host = HostValues(limits_for(device).max_elements)
        self.deferrals = Deferrals(device)
        self._composite_keys: list[str] = []  # Of the ops whose parts are running.
        self._is_in_cdist = False  # Only there does one of our own ops defer its result.
        self._taken_over: list[str] = []  # The ops whose rules are running.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # The subclass calls other ops, and those come back here.
        is_listed = not state.inside_op
        with internals.without_function_modes():
            with flagged("inside_op"):  # The host may be patched.
                call = _call_of(op, args, kwargs or {})
                if self._stays_on_host(call):
                    self.host.note_computed(call, results := call.stock())
                    return results
                self.host.note_skipped(call)
                call = _without_data(call)
            return self._follow(call) if is_listed else _results_of(call)

    def _stays_on_host(self, call: Call) -> bool:
        if call.op.namespace != "aten" or not self.host.may_compute(call):
            return False
        try:
            return self.host.are_small(_results_of(_without_data(call)))
        except NeedsValues:
            return True

    def _follow(self, call: Call) -> Any:
        """Lists the op if it is oversize, or else those of its parts that are."""
        first, key = len(self.steps), composites.key_of_parts(call.op, self.device)
        if key == composites.IMPLICIT and _row_of(call.op).is_composite:
            with self:  # In inference mode no autograd has seen it.
                if (results := self._deferred_composite(call)) is not None:
                    return results
        if key != composites.IMPLICIT and (results := self._deferred(call)) is not None:
            return results
        step = self._plan_our_op(call) if call.op.namespace == "torch_tiled" else None
        if hazard := self._hazard_of(call):
            with self:
                step, _ = self._take_over(call, hazard)
        try:
            results = self._descend(call, key) if key and not step else _results_of(call)
        except NeedsValues:
            self.steps += filter(None, [step])
            raise
        self._list_step(call, step, results, first)
        return results

    def above_autograd(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """As `_follow`, for a composite op, whose backward pass depends on what replaces it."""
        call, first = _call_of(op, args, kwargs), len(self.steps)
        if _row_of(op).is_composite and (results := self._deferred_composite(call)) is not None:
            return results
        if not _row_of(op).is_composite or not (hazard := self._hazard_of(call)):
            return composites.as_on(self.device, call)
        step, results = self._take_over(call, hazard)
        if results is None:
            with flagged("inside_op"):
                results = call.by_kernel(composites.IMPLICIT)
        self._list_step(call, step, results, first)
        return results

    def _deferred(self, call: Call) -> Any:
        """Lists what the op builds or defers. Returns its results, or None if its kernel runs."""
        operands, why = self.deferrals.needed_whole(call)
        for built in filter(None, map(self.deferrals.build, operands)):
            label = "gradient" if internals.accumulating_leaf() is not None else call.label
            step = Step(label, why, str(history.users_line()), built.shape, "materialized")
            excess = self._why_too_large(built.nbytes)
            self.steps.append(replace(step, action="too large", detail=excess) if excess else step)
        if self.deferrals.large(call.tensors):
            self.deferrals.continues(call, results := _results_of(call))
            return results
        # A kernel, and a rule of the patch, need real memory from the ops that they call.
        is_in_kernel = self._taken_over or set(self._composite_keys) - {composites.IMPLICIT}
        may_start = self._is_in_cdist if call.op.namespace == "torch_tiled" else not is_in_kernel
        if not may_start or (threshold := self.deferrals.threshold_for(call)) == UNLIMITED:
            return None
        if not self.deferrals.starts(call, result := _results_of(call), threshold):
            return None
        step = _step(call, "large result")
        self.steps.append(replace(step, shape=tuple(result.shape), action="deferred"))
        return result

    def _deferred_composite(self, call: Call) -> Any:
        """Deferral replaces `cdist` by our own op, and follows the parts of any other."""
        has_deferred_operand = bool(self.deferrals.large(call.tensors))
        if call.name != "cdist":
            return call.by_kernel(composites.IMPLICIT) if has_deferred_operand else None
        with flagged("inside_op"), torch.no_grad():
            nbytes = call.by_kernel(composites.IMPLICIT).nbytes
        is_deferred = has_deferred_operand or nbytes > self.deferrals.threshold_for(call)
        if self._taken_over or not is_deferred or not (compute := distances.whole(call)):
            return None
        self._is_in_cdist = True
        try:
            return compute()
        finally:
            self._is_in_cdist = False

    def _descend(self, call: Call, key: str) -> Any:
        """Follows the ops that a composite op is made of."""
        self._composite_keys.append(key)
        try:
            with self:
                return call.by_kernel(key)
        except NeedsValues:  # The whole may have a known shape although a part has none.
            return _results_of(call)
        finally:
            self._composite_keys.pop()

    def _hazard_of(self, call: Call) -> table.Fault | None:
        # A rule asks the meta kernel of its own op for the shapes of the results.
        if call.name in self._taken_over or not composites.is_guarded(call.op, self.device):
            return None
        hazards = hazards_of(_row_of(call.op), platform_of(self.device))
        arguments = call.signature.for_formulas(call.arguments)
        with internals.without_dispatch_modes(), internals.without_function_modes():
            return first_hazard(hazards, arguments, limits_for(self.device))

    def _take_over(self, call: Call, hazard: table.Fault) -> tuple[Step, Any]:
        """Runs the op's rules. Returns the step, and the results unless the rule stopped early."""
        results, step = None, _step(call, hazard.name)
        outer, parts = self.steps, list[Step]()
        self.steps = parts
        self._taken_over.append(call.name)
        try:
            results = takeover.by_rules(call, _row_of(call.op), hazard)
        except Planned as planned:
            return _with_plan(step, planned.plan), None
        except NoTileFits as error:
            action: Action = "host" if settings.current().fallback == "host" else "error"
            return replace(step, action=action, detail=str(error)), None
        except NeedsValues:
            return step, None
        finally:  # Of the rule's own steps, only those that leave the device are listed.
            self._taken_over.pop()
            self.steps = outer + [part for part in self.steps if part.action in ("host", "error")]
        if plan := next((part.plan for part in parts if part.plan), None):
            return _with_plan(step, plan), results
        if not parts:
            step = replace(step, action="stock", detail="torch's kernels, in a safe form")
        return step, results

    def _plan_our_op(self, call: Call) -> Step | None:
        try:
            with self:
                call.by_kernel(composites.EXPLICIT)
        except Planned as planned:
            if planned.plan.tile_count > 1 or self._taken_over:
                return _with_plan(_step(call, planned.plan.why), planned.plan)
        except NoTileFits as error:
            if self._taken_over:
                raise
            return replace(_step(call, "no tile fits"), action="error", detail=str(error))
        return None

    def _list_step(self, call: Call, step: Step | None, results: Any, first: int) -> None:
        """Completes the step from its results. Its parts are `self.steps[first:]`."""
        is_reported = any(part.action == "too large" for part in self.steps[first:])
        deferred = self.deferrals.large(tensors_in(results))
        new = storages_of(results) - storages_of([*call.tensors, *deferred])
        excess = self._why_too_large(max(map(len, new), default=0))
        if excess and (step or not (self._composite_keys or is_reported)):
            step = replace(step or _step(call, "large result"), action="too large", detail=excess)
        if step:
            shapes = [step.shape, *(tuple(each.shape) for each in tensors_in(results))]
            self.steps.append(replace(step, shape=max(shapes, key=math.prod)))

    def _why_too_large(self, needed: int) -> str | None:
        """Why a result cannot exist on the device, however much of its memory is free."""
        if needed < (most := facts_for(self.device).max_buffer_bytes):
            return None
        whose = "this device" if is_present(self.device.type) else "the device assumed"
        return f"{format_bytes(needed)}, where {whose} takes under {format_bytes(most)}"


def _row_of(op: OpOverload) -> table.Row:
    return table.row_of(internals.name_of(op))


def _call_of(op: OpOverload, args: Any, kwargs: Any) -> Call:
    arguments = signature_of(op).bind(with_numbers_as_tensors(op, args), kwargs)
    if op.namespace == "torch_tiled":
        return Call(op, arguments, arguments["op"])
    return Call(op, arguments, table.label_of(internals.name_of(op), _row_of(op)))


def _largest_shape(call: Call) -> tuple[int, ...]:
    return max((tuple(each.shape) for each in call.tensors), key=math.prod, default=())


def _step(call: Call, why: str) -> Step:
    return Step(call.label, why, str(history.users_line()), _largest_shape(call))


def _unknown_step(op: str, shape: tuple[int, ...], line: str) -> Step:
    return Step(op, "it depends on data", line, shape, "unknown", "what follows is not listed")


def _with_plan(step: Step, plan: Plan) -> Step:
    return replace(step, plan=plan, detail=f"{plan.route} route")


def _without_data(call: Call) -> Call:
    is_download = call.name == "_to_copy" and call["device"] == _CPU
    if is_download and call["self"].is_meta and call["self"].dim():  # Autograd moves scalars.
        raise NeedsValues("cpu", call["self"].shape)
    return call.without_data(on_meta)


def _results_of(call: Call) -> Any:
    try:
        return call.stock()
    except RuntimeError as error:
        # Our own operators get arguments that are already checked.
        has_no_shape = isinstance(error, NotImplementedError) or call.op.namespace == "torch_tiled"
        if not has_no_shape and _READS_VALUES.isdisjoint(call.op.tags):
            raise
    raise NeedsValues(call.label.replace("local_scalar_dense", "item"), _largest_shape(call))
