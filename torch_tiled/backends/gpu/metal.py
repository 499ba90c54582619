"""Compiles the kernels of csrc/metal at first use, and launches them on torch's stream."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import torch

from torch_tiled.backends.gpu.route import RouteError

_PACKAGE = Path(__file__).parents[2]
_SHIPPED = _PACKAGE / "metal"
SOURCES = _SHIPPED if _SHIPPED.is_dir() else _PACKAGE.parent / "csrc" / "metal"

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SIMD_WIDTH = 32

_METAL_TYPES = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "bfloat",
    torch.bool: "bool",
    torch.uint8: "uchar",
    torch.int8: "char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long",
}
_LOCAL_INCLUDE = re.compile(r'#include "(.+)"')

Macro = torch.dtype | int | str
Argument = torch.Tensor | int | float | tuple[int, ...] | list[int] | list[float]


class Kernel:
    """One variant of a Metal kernel.

    Arguments go to `[[buffer(0)]]`, `[[buffer(1)]]` and so on, as torch binds them:

        tensor           device T*, at its storage offset; pass its sizes and strides yourself
        int, bool        constant long&
        float            constant float&  (an int will not do: pass float(x))
        tuple or list    constant long* or constant float*, after its first element
    """

    def __init__(self, function: Any) -> None:
        if function.thread_execution_width != SIMD_WIDTH:
            raise RouteError(f"SIMD groups have {function.thread_execution_width} lanes, not 32")
        self._function = function

    def __call__(
        self, *args: Argument, groups: int | tuple[int, ...], group_size: int | tuple[int, ...]
    ) -> None:
        """Runs whole threadgroups, so barriers are safe and the kernel checks its own bounds."""
        counts = (groups,) if isinstance(groups, int) else groups
        sizes = (group_size,) if isinstance(group_size, int) else group_size
        threads = [count * size for count, size in zip(counts, sizes, strict=True)]
        if max(threads) >= 2**32:  # Metal would truncate it silently.
            raise ValueError(f"a grid of {threads} threads is too large: bound the job's axes")
        # A kernel that needs many registers gets smaller groups, on M1 and M2.
        if math.prod(sizes) > (most := self._function.max_threads_per_threadgroup):
            raise RouteError(f"this GPU allows the kernel {most} threads a group, not {sizes}")
        if min(threads) > 0:
            self._function(*args, threads=threads, group_size=sizes)


@functools.cache
def kernel(family: str, name: str, **macros: Macro) -> Kernel:
    """The kernel `name` of `family`.metal, as in `kernel("distances", "f", SCALAR=x.dtype)`."""
    try:
        function = getattr(_library(family, **macros), name)
    except (OSError, RuntimeError, SyntaxError) as error:
        raise RouteError(f"{family}.metal did not compile with {macros}: {error}") from error
    return Kernel(function)


def groups_for(count: int, per_group: int) -> int:
    """How many threadgroups cover `count` items."""
    return -(-count // per_group)


def source(family: str, **macros: Macro) -> str:
    """The text that Metal compiles: the macros, then the file with its includes in place."""
    # Apple's header comes first, out of the macros' reach.
    lines = ["#include <metal_stdlib>"]
    for name, value in macros.items():
        text = _METAL_TYPES[value] if isinstance(value, torch.dtype) else value
        lines.append(f"#define {name} {int(text) if isinstance(text, bool) else text}")
    return "\n".join([*lines, *_expand(f"{family}.metal", set()), ""])


def forget_kernels() -> None:
    """Makes the next use compile again."""
    kernel.cache_clear()
    _library.cache_clear()


@functools.cache
def _library(family: str, **macros: Macro) -> Any:
    return torch.mps.compile_shader(source(family, **macros))


def _expand(file: str, seen: set[str]) -> list[str]:
    if file in seen:
        return []
    seen.add(file)
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate((SOURCES / file).read_text("ascii").splitlines(), start=1):
        if included := _LOCAL_INCLUDE.match(line):
            lines += [*_expand(included[1], seen), f'#line {number + 1} "{file}"']
        else:
            lines.append(line)
    return lines
