"""The one table of what is unsafe on MPS, in which versions, and what to do about it.

It is plain data, which the patch, the limits, `explain`, `deferred` and the docs all read.
"""

import re
from functools import cache

from torch_tiled.table.entries import Fault, Platform, Row
from torch_tiled.table.rows import ROWS, UNKNOWN

__all__ = ["ROWS", "UNKNOWN", "Fault", "Platform", "Row"]

_DECORATIONS = re.compile(r"^_*(native_)?|(_forward|_backward|_backward_data|_helper|_*)$")
_ROWS_BY_OP = {op: row for row in ROWS for op in row.ops.split()}
# The overloads that are named in full, and so are guarded whether or not a device has a kernel.
NAMED_OVERLOADS = {op.removesuffix(".default"): r for op, r in _ROWS_BY_OP.items() if "." in op}


def base_name(overload: str) -> str:
    """The name that the functional, in-place and `out=` forms of an op share."""
    name = overload.partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def row_of(overload: str) -> Row:
    """The row of an aten op such as "bmm", "pow_.Tensor" or "bmm.out"."""
    return NAMED_OVERLOADS.get(overload) or _ROWS_BY_OP.get(base_name(overload), UNKNOWN)


def plain_name(overload: str) -> str:
    """As users write it, with the mark of a gradient."""
    name = _DECORATIONS.sub("", base_name(overload))
    name = name.replace("unique2", "unique").replace("local_scalar_dense", "item")
    return name + "_backward" * ("_backward" in overload)


def names_of(overload: str, row: Row) -> list[str]:
    """What `patch(ops=...)` may call the op. `stats()` uses the first."""
    return [*row.names.split(), _DECORATIONS.sub("", base_name(overload))]


def label_of(overload: str, row: Row) -> str:
    """The op's name in the patch's messages and in `stats()`."""
    if row is UNKNOWN:
        return base_name(overload)
    return names_of(overload, row)[0] + "_backward" * ("_backward" in overload)


@cache
def all_names() -> list[str]:
    names = {name for op, row in _ROWS_BY_OP.items() for name in names_of(op, row)}
    return sorted(names | {UNKNOWN.names})
