"""Tells from an op's row why a call is unsafe, if it is."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from torch_tiled.errors import is_late, is_too_big
from torch_tiled.overrides import formulas
from torch_tiled.table import Fault, Platform, Row
from torch_tiled.tiling import Limits

# Sends a device's first call to Python: until then the native check has no limits, and reads 0.
FIRST_CALL = Fault("first call", "max_elements == 0", "none is needed")


def hazards_of(row: Row, platform: Platform) -> list[Fault]:
    """Each way in which a call can be unsafe: by its size, or by one of the row's faults."""
    faults = [fault for fault in row.faults if fault.affects(platform)]
    if (launch := row.launch(platform)) == "safe":
        return faults
    measure, most = "span", "max_elements"
    if launch == "graph":
        measure, most = "reach", f"min(max_elements, max_bytes / ({row.itemsize}))"
    return [
        Fault("large operand", f"{measure}(operands) > max_elements", row.evidence),
        Fault("large result", f"({row.result}) > {most}", row.evidence),
        *faults,
    ]


def first_hazard(
    hazards: Sequence[Fault], arguments: Mapping[str, Any], limits: Limits
) -> Fault | None:
    """The first hazard that applies to a call. Hazards without a `cure` are tested first."""
    for hazard in sorted(hazards, key=lambda each: bool(each.cure)):
        try:
            if formulas.for_python(hazard.when)(arguments, limits) and (
                not hazard.confirm or function_named(hazard.confirm)(arguments, limits)
            ):
                return hazard
        except (IndexError, RuntimeError, ValueError, ZeroDivisionError) as error:
            if is_late(error) or is_too_big(error):  # `confirm` may compute on the device.
                raise
            return None  # Malformed, not dense, or traced with sizes that depend on data.
    return None


@cache
def function_named(name: str) -> Callable[..., Any]:
    """The function of `rules/` with a name such as "moves.cat". Its module loads only now."""
    module, _, function = name.partition(".")
    return getattr(importlib.import_module(f"torch_tiled.overrides.rules.{module}"), function)
