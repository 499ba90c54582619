"""Turns the guards on and off."""

import importlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import torch

from torch_tiled import internals, settings, table
from torch_tiled.common.locks import fork_safe_lock
from torch_tiled.common.version import VERSION
from torch_tiled.deferring import thresholds
from torch_tiled.table.deferral import deferral_of, start_of
from torch_tiled.table.entries import EVERY_DEVICE
from torch_tiled.tiling import UNLIMITED, limits_for
from torch_tiled.tiling.devices import facts_for, may_be_present
from torch_tiled.tiling.limits import platform_of

if TYPE_CHECKING:
    from torch_tiled.overrides.guards import Guard

Device = str | torch.device
Names = str | Iterable[str] | None

_lock = fork_safe_lock()
_switched_on: dict[str, set[str]] = {}  # The overloads, on each device that was ever patched.
_named: dict[str, set[str]] = {}  # Those of them that `patch` was given by name.
_guards: dict[tuple[str, str], "Guard"] = {}
# Any question about MPS starts Metal, which a forked worker then cannot use. So until its first
# call every fault is assumed and the gate has no limits, which sends that call to `notice_use`.
_not_yet_used = {"mps"}
# A device's first call makes a tensor. Guards with no hazard wait for it, to keep the import quick.
_FIRST_CALLS = "empty", "zeros", "ones", "full", "eye"
_deferring: set[str] = set()  # The devices on which `deferred()` has ever been entered.
# A result under the threshold is deferred if the device refuses it. Only one of at least this
# share of the threshold is worth a look.
_REFUSED_SHARE = 16


def patch(*devices: Device, ops: Names = None) -> None:
    """Makes torch's own ops safe on `devices`: "mps" (the default), "cpu" or "cuda".

    `ops` names the ops to patch. By default they are all on MPS, and elsewhere those that may need
    more memory than the budget. A device that is not present is skipped.
    """
    kinds, names = _kinds("patch", devices or ("mps",)), _names("patch", ops)
    for kind in filter(may_be_present, kinds):
        overloads = _by_default(kind) if ops is None else _with_names(kind, names)
        _switch(kind, on=overloads, is_named=ops is not None)


def unpatch(*devices: Device, ops: Names = None) -> None:
    """Gives `ops` (by default all) back to torch on `devices` (by default all)."""
    kinds, names = _kinds("unpatch", devices or EVERY_DEVICE), _names("unpatch", ops)
    for kind in _switched_on.keys() & kinds:
        _switch(kind, off=_overloads(kind) if ops is None else _with_names(kind, names))


def is_patched(device: Device = "mps") -> bool:
    """Whether any op is patched on `device`."""
    return bool(_switched_on.get(*_kinds("is_patched", [device])))


@contextmanager
def deferred() -> Iterator[None]:
    """Runs stock code without building the results that it only goes on to reduce.

    In this thread, on any device, a result that is over the memory budget and larger than its
    operands is a `Deferred`. `@deferred()` does the same for each call of a function.
    """
    _watch_every_device()
    is_outermost = thresholds.thread.context is None
    try:
        if is_outermost:
            thresholds.open_context()
        yield
    finally:
        if is_outermost:
            thresholds.close_context()


def defer_in_every_thread() -> None:
    _watch_every_device()
    thresholds.is_everywhere = True


def _watch_every_device() -> None:
    with _lock:
        for kind in () if _deferring else filter(may_be_present, EVERY_DEVICE):
            _deferring.add(kind)
            _switch(kind)


def patch_from_environment() -> None:
    """What importing the package does."""
    devices = _listed("TORCH_TILED_DEVICES") or ["mps"]
    kinds = [] if devices == ["none"] else _kinds("TORCH_TILED_DEVICES", devices)
    excluded = _names("TORCH_TILED_EXCLUDE", _listed("TORCH_TILED_EXCLUDE"))
    for kind in filter(may_be_present, kinds):
        _switch(kind, on=_by_default(kind) - _with_names(kind, excluded))


def fingerprint() -> str:
    """All that decides which calls are taken over, as a key for `torch.compile`'s cache."""
    switches = sorted((kind, sorted(overloads)) for kind, overloads in _switched_on.items())
    facts = [facts_for(torch.device(kind)) for kind, _ in switches if kind not in _not_yet_used]
    named = [sorted(each) for each in _named.values()]
    return repr([VERSION, switches, named, facts, settings.current()])


def notice_use(kind: str) -> None:
    """At a device's first call, its guards get the real platform and limits."""
    if kind in _not_yet_used:
        _not_yet_used.discard(kind)
        _switch(kind)


def _switch(
    kind: str, *, on: Iterable[str] = (), off: Iterable[str] = (), is_named: bool = False
) -> None:
    """Brings every guard of the device in line with the switches, the table and the platform."""
    from torch_tiled.overrides import guards, hazards  # Only if a device is ever patched.

    with _lock:
        platform, first_call = table.Platform(internals.TORCH_VERSION), [hazards.FIRST_CALL]
        if kind not in _not_yet_used:
            platform, first_call = platform_of(torch.device(kind)), []
        if not _switched_on:
            settings.on_change(_publish_limits)
            thresholds.on_lowering.append(_publish_limits)
            importlib.import_module(f"{__package__}.tracing").install()
        chosen = _switched_on[kind] = _switched_on.get(kind, set()).union(on).difference(off)
        named = _named[kind] = _named.get(kind, set()).union(on if is_named else ()).difference(off)
        _publish_limits()
        for overload, row in _overloads(kind).items():
            watch = guards.Watch([])
            if overload in chosen:
                is_tiled = overload in _tiled(kind) and (kind in row.devices or overload in named)
                found = hazards.hazards_of(row, platform) if is_tiled else []
                may_allocate = kind == "mps" and bool(row.rules or not internals.is_view(overload))
                watch = guards.Watch(found, _start_of(overload, row), True, may_allocate)
            elif kind in _deferring:
                watch = guards.Watch([], _start_of(overload, row))
            is_on = bool(watch.hazards or watch.start or watch.sees_refusals)
            is_due = kind not in _not_yet_used or watch.hazards or overload.startswith(_FIRST_CALLS)
            if is_on and is_due and (kind, overload) not in _guards:
                _guards[kind, overload] = guards.Guard(overload, kind, notice_use)
            if is_on and first_call:  # Nothing is deferred before the limits are known.
                watch = guards.Watch(watch.hazards + first_call, sees_refusals=watch.sees_refusals)
            if guard := _guards.get((kind, overload)):
                guard.watch_for(watch)


def _start_of(overload: str, row: table.Row) -> str | None:
    """The `Watch.start`. "0" keeps a composite op's guard on, to see its deferred operands."""
    return start_of(overload) or ("0" if row.is_composite and deferral_of(overload) else None)


def _publish_limits() -> None:
    from torch_tiled.overrides import guards

    for kind in _switched_on.keys() - _not_yet_used:
        limits = limits_for(torch.device(kind), settings.current())
        lowest = [thresholds.lowest_remembered, limits.budget if kind in _deferring else UNLIMITED]
        if _switched_on[kind] and limits.defers:
            lowest.append(limits.defer_above // _REFUSED_SHARE)
        guards.published_limits[kind] = replace(limits, defer_above=min(lowest))
        guards.kernels()[0].set_limits(kind, guards.published_limits[kind])


@cache
def _overloads(kind: str) -> dict[str, table.Row]:
    """The overloads that could be guarded on a device, for their hazards or for deferral."""
    keys = kind.upper(), "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    kernels = [op for key in keys for op in internals.overloads_with_kernel(key)]
    return {op: table.row_of(op) for op in kernels if start_of(op)} | _tiled(kind)


@cache
def _tiled(kind: str) -> dict[str, table.Row]:
    """The overloads whose unsafe calls can be taken over on a device."""
    own = internals.overloads_with_kernel(kind.upper())
    # A kernel in front of an op that torch takes apart on this device would cut off its gradient.
    taken_apart = set(internals.overloads_with_kernel("CompositeImplicitAutograd"))
    named = table.NAMED_OVERLOADS.items()
    rows = {op: row for op, row in named if row.is_composite or op not in taken_apart}
    rows |= {op: table.row_of(op) for op in own}
    known = {op for op, row in rows.items() if row is not table.UNKNOWN}
    if kind == "mps":
        return {op: row for op, row in rows.items() if op in known or not internals.is_view(op)}
    return {op: row for op, row in rows.items() if op in known and row.rules}


def _by_default(kind: str) -> set[str]:
    """Off MPS, an op that is patched only for deferral keeps its own kernel at every size."""
    return {op for op, row in _overloads(kind).items() if kind in row.devices or start_of(op)}


def _with_names(kind: str, names: set[str]) -> set[str]:
    rows = _overloads(kind).items() if names else ()
    return {op for op, row in rows if not names.isdisjoint(table.names_of(op, row))}


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").lower().replace(",", " ").split()


def _kinds(source: str, devices: Sequence[Device]) -> list[str]:
    kinds = [str(device).partition(":")[0] for device in devices]
    for device, kind in zip(devices, kinds, strict=True):
        if kind not in EVERY_DEVICE:
            choices = ", ".join(EVERY_DEVICE)
            raise ValueError(f"{source}: unknown device {device!r}; use one of {choices}.")
    return kinds


def _names(source: str, ops: Names) -> set[str]:
    names = {ops} if isinstance(ops, str) else set(ops or ())
    for name in sorted(names):
        if name not in table.all_names():
            import difflib

            similar = difflib.get_close_matches(str(name), table.all_names(), n=5)
            hint = f"did you mean {', '.join(similar)}?" if similar else "docs/ops.md lists all."
            raise ValueError(f"{source}: unknown op {name!r}; {hint}")
    return names
