"""Decides whether the simulated device refuses a call."""

import functools
import re
from typing import Any

import torch

from .calls import Call, on_device, tensors_in
from .errors import violate
from .families import launch_of
from .faults import FAULTS
from .launches import TOO_LARGE

__all__ = ["TOO_LARGE", "base_name", "check_call"]

COPIES = {"copy", "_copy_from", "_copy_from_and_resize"}
TAKE_HOST_INDICES = {"index", "_index_put_impl"}


def base_name(overload: str) -> str:
    """The name that all forms of an op share: "add" for "add_.Tensor"."""
    return re.sub(r"(?<!_)_$", "", overload.partition(".")[0])


def check_call(
    op: str, overload: str, values: list[Any], is_small: bool, results: list[Any] | None
) -> None:
    """Raise if a Mac would fail. `results` is None until the kernel has run."""
    name, schema, names, written = _signature(op, overload)
    call = Call(name, schema, dict(zip(names, values, strict=True)), [])
    call.results = on_device([call[each] for each in written] if results is None else results)
    if not is_small:
        if name not in COPIES:
            _check_devices(call)
        launch_of(name)(call)
    if results is None:
        for check in FAULTS.get(name, ()):
            check(call)


@functools.cache
def _signature(op: str, overload: str) -> tuple[str, torch.FunctionSchema, list[str], list[str]]:
    schema = torch._C._get_schema(f"aten::{op}", overload)
    names = [argument.name for argument in schema.arguments]
    written = [
        each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    return base_name(op), schema, names, written


def _check_devices(call: Call) -> None:
    for tensor in tensors_in(call.arguments.values()):
        is_index = call.op in TAKE_HOST_INDICES and not tensor.is_floating_point()
        if not tensor.is_mps and tensor.dim() > 0 and not is_index:
            violate(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"mps:0 and {tensor.device}! (in {call.op})"
            )
