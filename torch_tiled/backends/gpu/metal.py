"""Builds and launches kernels on an Apple GPU, through torch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.gpu import watchdog
from torch_tiled.backends.gpu.launching import GROUP_SIZE, SIMD_WIDTH, Argument, RouteError

ROUTE, PRELUDE = "metal", "on_metal.h"


def obstacle() -> str | None:
    return None if internals.can_compile_metal() else "this torch cannot compile Metal"


def build(source: str, device: torch.device) -> Any:
    return torch.mps.compile_shader(source)


class Kernel:
    def __init__(self, library: Any, name: str, device: torch.device) -> None:
        self._function, self._device = getattr(library, name), device
        if (lanes := self._function.thread_execution_width) != SIMD_WIDTH:
            raise RouteError(f"SIMD groups have {lanes} lanes, not {SIMD_WIDTH}")
        # A kernel that needs many registers gets smaller groups, on M1 and M2.
        if (most := self._function.max_threads_per_threadgroup) < GROUP_SIZE:
            raise RouteError(f"this GPU allows {name} {most} threads a group, not {GROUP_SIZE}")

    def __call__(self, arguments: Sequence[Argument], groups: int) -> None:
        if (threads := groups * GROUP_SIZE) >= 2**32:  # Metal would truncate it silently.
            raise ValueError(f"a grid of {groups} groups is too large: bound the job's axes")
        counter = watchdog.counter_for(groups, self._device)
        bound = [_spare(self._device) if each is None else each for each in (*arguments, counter)]
        self._function(*bound, int(counter is not None), threads=threads, group_size=GROUP_SIZE)


@functools.cache
def _spare(device: torch.device) -> Tensor:
    """Metal wants every buffer bound, even one that goes unused."""
    return torch.empty(16, dtype=torch.uint8, device=device)
