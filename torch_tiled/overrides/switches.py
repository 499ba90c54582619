"""Turns the overrides on and off."""

import os
from collections.abc import Iterable, Sequence

import torch

from torch_tiled import lazy
from torch_tiled.locks import fork_safe_lock
from torch_tiled.overrides.registry import DISPATCH_KEYS, Override, Switch, install
from torch_tiled.tiling.devices import is_present

Device = str | torch.device
Names = str | Iterable[str] | None

_lock = fork_safe_lock()
_switches: dict[tuple[str, str], Switch] = {}


def patch(*devices: Device, ops: Names = None) -> None:
    """Makes torch's own ops safe on `devices`: "mps" (the default), "cpu" or "cuda".

    `ops` names the ops to patch, by default all. A device that is not present is skipped.
    """
    kinds, names = _kinds("patch", devices or ("mps",)), _names("patch", ops)
    with _lock:
        for kind in filter(is_present, kinds):
            for name in names:
                _switch_for(kind, name).on = True


def unpatch(*devices: Device, ops: Names = None) -> None:
    """Gives `ops` (by default all) back to torch on `devices` (by default all)."""
    kinds, names = _kinds("unpatch", devices or tuple(DISPATCH_KEYS)), _names("unpatch", ops)
    with _lock:
        for (kind, name), switch in _switches.items():
            if kind in kinds and name in names:
                switch.on = False


def is_patched(device: Device = "mps") -> bool:
    """Whether any op is patched on `device`."""
    kinds = _kinds("is_patched", [device])
    with _lock:
        return any(switch.on for (kind, _), switch in _switches.items() if kind in kinds)


def patch_from_environment() -> None:
    """What importing the package does."""
    devices = _listed("TORCH_TILED_DEVICES") or ["mps"]
    kinds = [] if devices == ["none"] else _kinds("TORCH_TILED_DEVICES", devices)
    if excluded := _listed("TORCH_TILED_EXCLUDE"):
        _names("TORCH_TILED_EXCLUDE", excluded)
    if any(map(is_present, kinds)):
        patch(*kinds, ops=[name for name in _names("patch", None) if name not in excluded])


def _overrides() -> list[Override]:
    return lazy.load("torch_tiled.overrides.families").OVERRIDES


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").lower().replace(",", " ").split()


def _switch_for(kind: str, name: str) -> Switch:
    if (kind, name) not in _switches:
        switch = _switches[kind, name] = Switch()
        for entry in _overrides():
            if entry.name == name and kind in entry.devices:
                install(entry, kind, switch)
    return _switches[kind, name]


def _kinds(source: str, devices: Sequence[Device]) -> list[str]:
    kinds = [str(device).partition(":")[0] for device in devices]
    for device, kind in zip(devices, kinds, strict=True):
        if kind not in DISPATCH_KEYS:
            choices = ", ".join(DISPATCH_KEYS)
            raise ValueError(f"{source}: unknown device {device!r}; use one of {choices}.")
    return kinds


def _names(source: str, ops: Names) -> list[str]:
    known = sorted({entry.name for entry in _overrides()})
    names = known if ops is None else [ops] if isinstance(ops, str) else list(ops)
    for name in names:
        if name not in known:
            raise ValueError(f"{source}: unknown op {name!r}; use some of {', '.join(known)}.")
    return names
