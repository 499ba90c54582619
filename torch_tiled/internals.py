"""Torch's version and its private interfaces, in one place, since any release may change them."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

Version = tuple[int, ...]
Schema = torch.FunctionSchema

# A nightly counts as the release that it leads to.
TORCH_VERSION: Version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

# Where a call meets `torch.func`, which takes a composite op apart before any device sees it.
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"


def find_op(overload: str) -> OpOverload:
    """The aten op with a name such as "bmm" or "bmm.out"."""
    name, _, variant = overload.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")


def name_of(op: OpOverload) -> str:
    """The inverse of `find_op`."""
    return op.name().removeprefix("aten::")


def schema_of(op: OpOverload) -> Schema:
    return op._schema


def overloads_with_kernel(key: str) -> list[str]:
    """The aten ops that have a kernel of their own at a dispatch key."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def is_view(overload: str) -> bool:
    aliases = [each.alias_info for each in schema_of(find_op(overload)).returns]
    return any(alias and not alias.is_write for alias in aliases)


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Torch's own way to compute an op from simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def is_faking_tensors() -> bool:
    """Whether this thread's tensors are a tracer's stand-ins."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def without_function_modes() -> Any:
    """A context in which no `__torch_function__` sees the calls."""
    return torch._C.DisableTorchFunction()
