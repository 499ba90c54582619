"""Puts Python kernels in front of torch's own, through `torch.library`.

A kernel, once registered, stays: removing one while another thread calls it crashes torch. So
`unpatch` only turns its switch off.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from torch_tiled.overrides import transforms
from torch_tiled.tiling import inside_op
from torch_tiled.tiling.context import flagged, hide_from_dynamo, state

DISPATCH_KEYS = {"mps": "MPS", "cpu": "CPU", "cuda": "CUDA"}
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE

Replacement = TypeVar("Replacement", bound=Callable[..., Any])


@dataclass(frozen=True)
class Override:
    name: str  # What `patch(ops=...)` calls it. Several overrides may share one.
    overloads: Sequence[str]
    is_safe: Callable[..., bool]
    replacement: Callable[..., Any]
    devices: Sequence[str]
    differentiable: bool


OVERRIDES: list[Override] = []


def override(
    name: str,
    *overloads: str,
    is_safe: Callable[..., bool],
    devices: Sequence[str] = tuple(DISPATCH_KEYS),
    differentiable: bool = False,
) -> Callable[[Replacement], Replacement]:
    """Declares the decorated function as the replacement for unsafe calls of aten `overloads`.

    Both it and `is_safe` take the op's arguments, without the trailing ones that have their
    default value. `is_safe` runs on every call, so it must be quick; it sees malformed calls too,
    and if it raises, torch gets the call and reports the fault. A `differentiable` replacement
    also stands in for the op's autograd formula, as that of a composite op must.
    """

    def declare(replacement: Replacement) -> Replacement:
        OVERRIDES.append(Override(name, overloads, is_safe, replacement, devices, differentiable))
        return replacement

    return declare


@dataclass(slots=True)
class Switch:
    on: bool = False


# Never dropped: a library unregisters its kernels when it is collected.
_library = torch.library.Library("aten", "IMPL")


def install(
    entry: Override, device: str, switch: Switch, library: torch.library.Library = _library
) -> None:
    backend = DISPATCH_KEYS[device]
    checks = {backend: entry.is_safe}
    if entry.differentiable:
        # These keys lie above the tracers, and so see their stand-ins for tensors.
        checks[f"Autograd{backend}"] = _or_exported(entry.is_safe)
        transformed = transforms.for_all_samples(entry.is_safe, device)
        checks[transforms.DISPATCH_KEY] = _or_exported(transformed)
    for overload in entry.overloads:
        if not _exists(overload):
            continue
        # Before any registration, which changes what a composite op's other key resolves to.
        originals = {key: _original(overload, key) for key in checks}
        for key, original in originals.items():
            kernel = _guard(
                checks[key], entry.replacement, switch, original, below_autograd=key == backend
            )
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered")
                library.impl(overload, kernel, key, with_keyset=True, allow_override=True)


def _or_exported(is_safe: Callable[..., bool]) -> Callable[..., bool]:
    """A check would write this machine's limits into the program, as bounds on dynamic sizes."""

    def is_safe_or_exported(*args: Any, **kwargs: Any) -> bool:
        # The flag is global, and another thread may have real work meanwhile.
        is_exported = torch.compiler.is_exporting() and torch._C._get_dispatch_mode(_FAKE_MODE)
        return bool(is_exported) or is_safe(*args, **kwargs)

    return is_safe_or_exported


def _exists(overload: str) -> bool:
    """Some ops come and go between torch versions."""
    name, _, variant = overload.partition(".")
    return hasattr(getattr(torch.ops.aten, name, None), variant or "default")


def _original(overload: str, key: str) -> Callable[..., Any]:
    try:
        return torch.library.get_kernel(f"aten::{overload}", key).call_boxed
    except RuntimeError:

        def missing(*args: Any, **kwargs: Any) -> Any:
            raise NotImplementedError(f"The operator 'aten::{overload}' has no {key} kernel.")

        return missing


def _guard(
    is_safe: Callable[..., bool],
    replacement: Callable[..., Any],
    switch: Switch,
    original: Callable[..., Any],
    *,
    below_autograd: bool,
) -> Callable[..., Any]:
    def guarded_kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            is_stock = not switch.on or is_safe(*args, **kwargs) or state.inside_op
        except (IndexError, RuntimeError, ValueError, ZeroDivisionError):
            is_stock = True  # Malformed, not dense, or traced with sizes that depend on data.
        if is_stock:
            return original(keyset, *args, **kwargs)
        with flagged("via_patch"):
            if not below_autograd:
                return replacement(*args, **kwargs)
            with inside_op():
                return replacement(*args, **kwargs)

    hide_from_dynamo(guarded_kernel)
    return guarded_kernel
