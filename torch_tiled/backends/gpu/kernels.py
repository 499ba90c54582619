"""Compiles the kernels of csrc/gpu at first use, and launches them on torch's stream."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.gpu import cuda, metal
from torch_tiled.backends.gpu.launching import Argument, RouteError
from torch_tiled.common import tape
from torch_tiled.tiling import device_of

_PACKAGE = Path(__file__).parents[2]
_SHIPPED = _PACKAGE / "gpu_sources"
SOURCES = _SHIPPED if _SHIPPED.is_dir() else _PACKAGE.parent / "csrc" / "gpu"

# By the type of device. Each has ROUTE, PRELUDE, `obstacle`, `build` and `Kernel`.
PLATFORMS: dict[str, ModuleType] = {"mps": metal, "cuda": cuda}
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_TYPE_NAMES = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "bfloat",
    torch.uint8: "uchar",
    torch.int8: "int8_t",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long",
}
_LOCAL_INCLUDE = re.compile(r'#include "(.+)"')
_VECTOR_BYTES = 16

Macro = torch.dtype | int
Variant = tuple[Macro, ...]


class Family:
    """One file of kernels, and the values of its macros. Each variant is compiled on its own."""

    def __init__(self, name: str, **macros: Sequence[Macro]) -> None:
        self.name = name
        self._macros = macros

    def variants(self) -> Iterator[Variant]:
        return itertools.product(*self._macros.values())

    @tape.step
    def launch(self, kernel: str, variant: Variant, *arguments: Argument, groups: int) -> None:
        """Runs whole groups on the device of the first argument."""
        if groups:
            first = arguments[0]
            assert isinstance(first, Tensor)
            _kernel(self, kernel, variant, first.device)(arguments, groups)

    def source(self, variant: Variant, prelude: str) -> str:
        """The prelude, the macros, and then the file with its includes in place."""
        if variant not in self.variants():
            raise ValueError(f"{self.name}.metal declares no variant {variant}")
        macros = [
            f"#define {name} {_TYPE_NAMES[value] if isinstance(value, torch.dtype) else value}"
            for name, value in zip(self._macros, variant, strict=True)
        ]
        return "\n".join([*expand(prelude), *macros, *expand(f"{self.name}.metal"), ""])


def route_for(tensor: Tensor) -> str:
    """What `stats()` and `explain` call the kernels on this tensor's device."""
    return PLATFORMS[device_of(tensor).type].ROUTE


def byte_position(tensor: Tensor) -> int:
    """Where the tensor starts, as far as alignment goes. On MPS its data pointer is no address."""
    return tensor.data_ptr() if tensor.is_cuda else int(tensor.storage_offset()) * tensor.itemsize


def is_aligned(*tensors: Tensor | None) -> bool:
    """Whether vectors may start at every row of each tensor."""

    def is_fit(tensor: Tensor) -> bool:
        start = byte_position(tensor)
        *outer, (length, stride) = zip(tensor.shape, tensor.stride(), strict=True)
        steps = [step * tensor.itemsize for count, step in outer if count > 1]
        return (stride == 1 or length == 1) and not any(n % _VECTOR_BYTES for n in (start, *steps))

    return all(is_fit(tensor) for tensor in tensors if tensor is not None)


def expand(file: str, seen: set[str] | None = None) -> list[str]:
    """The lines of a file of csrc/gpu, with each of its includes in place once."""
    seen = set() if seen is None else seen
    if file in seen:
        return []
    seen.add(file)
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate((SOURCES / file).read_text("ascii").splitlines(), start=1):
        if included := _LOCAL_INCLUDE.match(line):
            lines += [*expand(included[1], seen), f'#line {number + 1} "{file}"']
        else:
            lines.append(line)
    return lines


@functools.cache
def _kernel(family: Family, name: str, variant: Variant, device: torch.device) -> Any:
    try:
        return PLATFORMS[device.type].Kernel(_library(family, variant, device), name, device)
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError, SyntaxError) as error:
        raise RouteError(f"{family.name}.metal did not build for {variant}: {error}") from error


@functools.cache
def _library(family: Family, variant: Variant, device: torch.device) -> object:
    platform = PLATFORMS[device.type]
    return platform.build(family.source(variant, platform.PRELUDE), device)
