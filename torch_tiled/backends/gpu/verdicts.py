"""Decides once whether each native route may be used, and remembers it on disk."""

import contextlib
import hashlib
import json
import os
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from torch_tiled import _C
from torch_tiled.backends.gpu import kernels, self_check
from torch_tiled.backends.gpu.launching import RouteError
from torch_tiled.backends.gpu.route import NativeRoute, RouteWarning
from torch_tiled.common import isolation, tape
from torch_tiled.common.version import VERSION
from torch_tiled.tiling.devices import facts_for, is_present

_PATIENCE_SECONDS = 120.0  # The child imports torch and compiles every variant of a kernel.
_KERNEL_VARIABLES = ("PYTORCH_MPS_FAST_MATH", "PYTORCH_MPS_METAL_VERSION", "NVIDIA_TF32_OVERRIDE")
_CHILD_PROGRAM = "from torch_tiled.backends.gpu import self_check; self_check.main({})"


@dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "failed", "unavailable"]
    reason: str


_PASSED = Verdict("passed", "matched the CPU on its self-check cases")
_known: dict[tuple[str, str], Verdict] = {}  # By the type of device and the route's name.
_lock = threading.RLock()


@tape.step
def is_ruled_out(route: NativeRoute, device: torch.device) -> bool:
    """Whether the answer is already known to be no."""
    return _known.get((device.type, route.name), _PASSED).status != "passed"


def is_trusted(route: NativeRoute, device: torch.device) -> bool:
    """Whether the route may run. The first answer on a machine takes a few seconds."""
    if (device.type, route.name) not in _known:
        with _lock:
            if (device.type, route.name) not in _known:
                _settle(route, device, _look_up(route, device) or _ask_child(route, device))
    return _known[device.type, route.name].status == "passed"


def is_expected_to_run(route: NativeRoute, device: torch.device) -> bool:
    """A guess that starts no process, for plans. Without a GPU it is that of a healthy one."""
    if not is_present(device.type):
        return True
    verdict = _known.get((device.type, route.name)) or _look_up(route, device) or _PASSED
    return verdict.status == "passed"


def examine(route: NativeRoute, device: torch.device) -> Verdict:
    """Runs the self-check afresh and silently, and replaces the remembered verdict."""
    with _lock:
        _known[device.type, route.name] = _obstacle(route, device) or _ask_child(route, device)
        return _known[device.type, route.name]


def switch_off(route: NativeRoute, device: torch.device, reason: str) -> None:
    """For the rest of this process."""
    with _lock:
        if not is_ruled_out(route, device):
            _settle(route, device, Verdict("failed", reason))


def _settle(route: NativeRoute, device: torch.device, verdict: Verdict) -> None:
    _known[device.type, route.name] = verdict
    if verdict.status == "failed":
        warnings.warn(
            f"torch_tiled switched off its native {route.name} route: {verdict.reason}. The "
            "portable route takes over, with right results but less speed. Please report this on "
            "the issue tracker, with the output of `python -m torch_tiled doctor --full`.",
            RouteWarning,
            stacklevel=2,
        )


def _look_up(route: NativeRoute, device: torch.device) -> Verdict | None:
    """The verdict, if it can be had without a self-check."""
    return _obstacle(route, device) or _read_cache(route, device)


def _obstacle(route: NativeRoute, device: torch.device) -> Verdict | None:
    if not is_present(device.type):
        return Verdict("unavailable", f"there is no {device.type} device")
    try:
        reason = route.obstacle(device)
    except RouteError as error:
        return Verdict("failed", str(error))
    return Verdict("unavailable", reason) if reason else None


def _ask_child(route: NativeRoute, device: torch.device) -> Verdict:
    if not isolation.is_possible():
        return Verdict("unavailable", "there is no Python interpreter to run the self-check")
    # The user's limits could leave the cases no room, and the patch is not under test.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TORCH_TILED_")}
    environment["TORCH_TILED_DEVICES"] = "none"
    program = _CHILD_PROGRAM.format(f"{route.name!r}, {str(device)!r}")
    outcome = isolation.run(program, seconds=_PATIENCE_SECONDS, environment=environment)
    if self_check.NO_ROOM in outcome.output:
        return Verdict("failed", "its self-check found no room on the GPU")
    if outcome.failure is None and self_check.PASSED in outcome.output:
        verdict = _PASSED
    else:
        verdict = Verdict("failed", f"its self-check {outcome.failure or 'ended early'}")
    if not outcome.is_inconclusive:
        _write_cache(route, device, verdict)
    return verdict


def _cache_file(route: NativeRoute, device: torch.device) -> Path:
    """Its name covers all that a verdict depends on."""
    facts = facts_for(device)
    versions = [VERSION, torch.__version__, device.type, facts.macos, facts.name]
    # An install from source changes its code without changing its version.
    code = [Path(_C.__file__), *sorted(kernels.SOURCES.iterdir())]
    stamps = [file.stat().st_mtime_ns for file in code]
    identity = repr([versions, stamps, [os.environ.get(name) for name in _KERNEL_VARIABLES]])
    name = f"{route.name}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
    return isolation.cache_folder() / name


def _read_cache(route: NativeRoute, device: torch.device) -> Verdict | None:
    try:
        verdict = Verdict(**json.loads(_cache_file(route, device).read_text("utf-8")))
    except (OSError, TypeError, ValueError):
        return None
    return verdict if verdict.status in ("passed", "failed") else None


def _write_cache(route: NativeRoute, device: torch.device, verdict: Verdict) -> None:
    # A torn write is no valid JSON, so it only costs another check.
    with contextlib.suppress(OSError):
        file = _cache_file(route, device)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(vars(verdict)), "utf-8")
