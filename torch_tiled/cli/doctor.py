"""Report versions, device, limits, and whether each route works on this machine.

Every route is checked afresh against the CPU, and its remembered verdict is replaced. With --full,
the real-size cases that fit this machine are run and timed too, and so is each known fault of MPS,
stock and patched. That takes minutes and most of the free memory. Paste the output into a bug
report.

exit codes: 0 if nothing failed, 1 if a route or a case failed, 2 for wrong usage.
"""

import argparse
import dataclasses
import json
import os
import platform
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import torch

import torch_tiled
from torch_tiled import _C, table
from torch_tiled.backends.gpu import verdicts
from torch_tiled.backends.gpu.route import all_routes
from torch_tiled.cli import cases, enable, probes, trials
from torch_tiled.common import native
from torch_tiled.common.units import format_bytes
from torch_tiled.overrides import guards
from torch_tiled.overrides.gate import build
from torch_tiled.overrides.gate.library import Gates
from torch_tiled.tiling import UNLIMITED, limits_for
from torch_tiled.tiling.devices import default_device, facts_for
from torch_tiled.tiling.limits import platform_of

Facts = dict[str, Any]

_VARIABLE_PREFIXES = ("TORCH_TILED_", "PYTORCH_MPS_", "PYTORCH_ENABLE_MPS_")
_NAME_WIDTH, _VALUE_WIDTH = 28, 68


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, at the end")
    parser.add_argument("--full", action="store_true", help="also run and time real-size cases")


def run(options: argparse.Namespace) -> int:
    def show(line: str) -> None:
        """At once, so that a report that is cut short still tells where."""
        if not options.json:
            print(line, flush=True)

    device = default_device()
    try:
        report: dict[str, Any] = _facts(device)
    except ValueError as error:  # A wrong TORCH_TILED_SIMD.
        print(error, file=sys.stderr)
        return 1
    for title, facts in report.items():
        show("\n".join([title, *(_fact_line(name, value) for name, value in facts.items()), ""]))

    checks = {"routes": _routes(device)} | ({"cases": _cases(device)} if options.full else {})
    for title, results in checks.items():
        show(title)
        report[title] = []
        for result in results:
            report[title].append(result)
            show(_result_line(result))
        show("")

    # A fault of stock torch is worth reporting, but is none of ours.
    ours = [each for title in checks for each in report[title] if each.get("backend") != "torch"]
    failures = sum(each["status"] == "failed" for each in ours)
    show(f"{failures} failed. Please report this output." if failures else "Nothing failed.")
    if options.json:
        print(json.dumps(report | {"failures": failures}, indent=2))
    return 1 if failures else 0


def _facts(device: torch.device) -> dict[str, Facts]:
    facts, limits = facts_for(device), limits_for(device)
    counts = {"max_elements": limits.max_elements, "max_inner": limits.max_inner}
    sections: dict[str, Facts] = {
        "versions": {
            "torch_tiled": torch_tiled.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "system": platform.platform(),
            "objective_c++": _C.mps.objcxx,
        },
        "cpu": {
            "simd_level": native.simd_level(),
            "simd_levels": native.simd_levels(),
            "threads": torch.get_num_threads(),
            "memory_bytes": facts_for(torch.device("cpu")).capacity,
        },
        "device": {
            "type": device.type,
            "patched": torch_tiled.is_patched(device),
            "enabled": enable.SWITCH.exists(),
            "capacity_bytes": facts.capacity,
            "max_buffer_bytes": facts.max_buffer_bytes,
        },
        "limits": {
            **{name: None if most == UNLIMITED else most for name, most in counts.items()},
            "max_tile_bytes": limits.max_bytes,
            "memory_budget_bytes": limits.budget,
            "backend": torch_tiled.config().backend,
            "faults_avoided": _faults_avoided(device),
        },
        "patch": _check_in_use(),
    }
    if device.type != "cpu":
        sections["device"]["name"] = facts.name
    if device.type == "mps":
        macos = ".".join(map(str, facts.macos)) if facts.macos else None
        sections["device"] |= {"macos": macos, "apple_gpu_family": facts.apple_gpu_family}
    variables = {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLE_PREFIXES)}
    return sections | {"environment": variables}


def _faults_avoided(device: torch.device) -> list[str]:
    faults = [fault for row in table.ROWS for fault in row.faults]
    names = {fault.name for fault in faults if fault.affects(platform_of(device))}
    return sorted(names - {table.faults.MAX_INNER.name})  # That one is a setting.


def _check_in_use() -> Facts:
    """What tells safe calls from unsafe ones. A build that failed before is tried again."""
    kernels, why = guards.kernels()
    if isinstance(kernels, Gates):
        return {"check": "native", "why": why}
    try:
        fresh_build = f"passed, and later processes will load {build.checked_library(retry=True)}"
    except build.Unavailable as reason:
        fresh_build = f"none, as {reason}"
    return {"check": "python", "why": why, "fresh_build": fresh_build}


def _routes(device: torch.device) -> Iterator[Facts]:
    cpu = torch.device("cpu")
    for name, where, backend in (("portable", device, "portable"), ("cpu", cpu, "auto")):
        found = cases.attempt(trials.SMALL_TRIAL, where, backend)
        yield {"name": name, "status": found.status, "reason": found.reason}
    gpu = torch.device("mps") if device.type == "cpu" else device
    for name, route in all_routes().items():
        if gpu.type in route.devices:
            yield {"name": f"{gpu.type} {name}", **dataclasses.asdict(verdicts.examine(route, gpu))}


def _cases(device: torch.device) -> Iterator[Facts]:
    chosen: list[Any] = [*trials.TRIALS, *(probes.PROBES if device.type == "mps" else ())]
    for case in chosen:
        is_probe = isinstance(case, probes.Probe)
        forecast = {"fault_expected": case.is_expected_to_fail(device)} if is_probe else {}
        for backend in case.backends:
            found = cases.attempt(case, device, backend)
            yield {"name": case.name, "backend": backend, **dataclasses.asdict(found), **forecast}
            if found.status == "skipped":
                break


def _fact_line(name: str, value: Any) -> str:
    if name.endswith("_bytes"):
        name, value = name.removesuffix("_bytes"), format_bytes(value)
    elif isinstance(value, (list, tuple)):
        lines = textwrap.wrap(", ".join(value), _VALUE_WIDTH, break_on_hyphens=False)
        value = f"\n  {'':{_NAME_WIDTH}} ".join(lines) or None
    elif isinstance(value, int):
        value = ("yes" if value else "no") if isinstance(value, bool) else f"{value:,}"
    return f"  {name:{_NAME_WIDTH}} {'-' if value is None else value}"


def _result_line(result: Facts) -> str:
    details = [result["backend"]] if "backend" in result and result["status"] != "skipped" else []
    if result.get("seconds") is not None:
        details.append(f"{result['seconds']:.3f} s")
    if result.get("tiles"):
        details.append(f"{result['route']} route, {result['tiles']:,} tiles")
    if result.get("backend") == "torch" and "fault_expected" in result:
        details.append(f"{'a' if result['fault_expected'] else 'no'} fault is expected")
    text = "; ".join([*details, result["reason"]])
    return f"  {result['name']:{_NAME_WIDTH}} {result['status']:12} {text}"
