"""Computes an unsafe call: by the first of its rules that can, or else on the host."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_tiled import internals
from torch_tiled.common import history, tape
from torch_tiled.common.tensors import tensors_in
from torch_tiled.errors import NoTileFits
from torch_tiled.ops import checks, destination
from torch_tiled.overrides import host
from torch_tiled.overrides.hazards import function_named
from torch_tiled.overrides.rules.moves import copy, through_copy
from torch_tiled.table import Fault, Row
from torch_tiled.tiling import aliasing, layout, limits_for, statistics
from torch_tiled.tiling.call import Call, DoubtfulCall
from torch_tiled.tiling.context import flagged, plain_ops, state


def take_over(call: Call, row: Row, hazard: Fault) -> Any:
    """Rules may call unsafe ops in turn. Their work counts as that of the outermost call."""
    tape.abandon()  # A replay of the recorded kernels would bypass the patch.
    outer = state.taken_over
    tally = outer or statistics.Tally(call.label)
    setting = contextlib.nullcontext() if row.is_composite else plain_ops()
    with flagged("taken_over", tally), setting, internals.without_function_modes():
        try:
            results, obstacle = by_rules(call, row, hazard), None
        except NoTileFits as error:
            obstacle = str(error)
        if obstacle is not None:  # After `except`, whose traceback holds the rules' tensors.
            tally, outer = statistics.Tally(call.label, "host"), None
            results = host.run(Call(call.op, call.arguments, call.label), row, obstacle)
    if outer is None:
        statistics.count_call(tally.op, tally.route, tally.tiles, tally.was_cut or tally.jobs > 1)
        shapes = [each.shape for each in tensors_in([results, *call.arguments.values()])]
        history.note(tally.op, hazard.name, max(shapes, key=math.prod), tally.route)
    return results


def by_rules(call: Call, row: Row, hazard: Fault) -> Any:
    """A rule fills `call.results`, or returns results of its own. It may raise NoTileFits, but
    only before it has changed an argument."""
    if not row.is_composite and call.name != "copy" and "fake_quant" not in row.rules:
        _check_devices(call)
    if _may_write_twice(call):
        return through_copy(call)
    obstacle = "it has no rule"  # Or else why the last one gave up.
    for rule in f"{hazard.cure} {row.rules}".split():
        name, _, option = rule.partition(":")
        try:
            found = function_named(name)(call, *option.split())
        except DoubtfulCall:
            raise
        except NoTileFits as error:
            obstacle = str(error).removeprefix(f"{call.label}: ").partition(". ")[0]
            continue
        if not call.signature.result_names:
            return None
        return _delivered(call, call.results if found is None else found)
    if copies := _small_views_copied(call):
        return call.stock(**copies)
    raise NoTileFits(obstacle)


def _may_write_twice(call: Call) -> bool:
    """Whether torch lets the call write an element twice. It refuses most expanded targets."""
    target = call.get("self") if call.signature.is_in_place else None
    if not isinstance(target, Tensor) or not target.numel() or call.name in ("fill", "zero"):
        return False
    if layout.is_expanded(target):
        return call.name in ("masked_fill", "index_fill", "tril", "triu")
    return aliasing.overlaps_itself(target)


def _small_views_copied(call: Call) -> dict[str, Tensor]:
    """Copies of the inputs that are unsafe only for the large storage behind them."""
    limits = limits_for(call.device)
    views = {
        name: value
        for name, value in call.arguments.items()
        if isinstance(value, Tensor) and name not in call.signature.written
        if value.numel() <= limits.max_elements < layout.reach(value)
    }
    if sum(view.nbytes for view in views.values()) > limits.budget:
        return {}
    return {name: view.clone() for name, view in views.items()}


def _check_devices(call: Call) -> None:
    """Staging would move a tensor from any device, where torch refuses."""
    named = {
        name if isinstance(value, Tensor) else f"{name}[{index}]": tensor
        for name, value in call.arguments.items()
        for index, tensor in enumerate(tensors_in(value))
        if tensor.dim() and tensor.numel()
    }
    checks.same_device(call.label, **named)


def _delivered(call: Call, found: Any) -> Any:
    """A rule's results as the overload returns them, copied into `out=` or `self` if need be."""
    results: Sequence[Any] = found if isinstance(found, (list, tuple)) else [found]
    if names := call.signature.destinations:
        for name, result in zip(names, results, strict=True):
            if call[name] is not result:
                destination.prepare(call.label, call[name], result.shape, call[name].dtype, [])
                copy(call[name], result)
        results = [call[name] for name in names]
    return results[0] if len(call.signature.result_names) == 1 else tuple(results)
