"""Drives the compiled gate, which refers a call to Python if one of its formulas holds.

It does so through the op's twin: a Python op with the same arguments, which returns whether it has
computed the call, and then the results.
"""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_tiled import internals
from torch_tiled.common.locks import fork_safe_lock
from torch_tiled.internals import hide_from_dynamo
from torch_tiled.overrides import formulas
from torch_tiled.table.entries import EVERY_DEVICE
from torch_tiled.tiling import Limits

# Given an op's arguments, it returns a function that computes the call, or None for torch's kernel.
Judge = Callable[..., Callable[[], Any] | None]
# Takes the formulas and `Watch.sees_refusals`. With no formula, every call goes straight to torch.
SetFormulas = Callable[..., None]
_SCHEMA_WORDS = {"List[Tensor]": "Tensor[]", "number": "Scalar"}  # For types, as they print.


class Gates:
    """Puts C++ kernels in front of torch's. A process has at most one of these."""

    def __init__(self, binary: Path) -> None:
        self._native = ctypes.CDLL(str(binary))
        self._native.make_gate.restype = self._native.set_formula.restype = ctypes.c_char_p
        self._judges: list[tuple[str, Judge] | None] = []
        self._lock = fork_safe_lock()
        self._twins = torch.library.Library("torch_tiled_gate", "DEF")
        self._define("define_twin(int number) -> ()", self._define_twin)

    def prepare(self, overload: str, device: str, key: str, judge: Judge) -> SetFormulas:
        """Notes the kernel that is at `key` now. The first formulas put the gate in front of it."""
        name, _, variant = overload.partition(".")
        gate, number = ctypes.c_void_p(), ctypes.c_int64(len(self._judges))
        self._judges.append((overload, judge))
        texts = [text.encode() for text in (f"aten::{name}", variant, key)]
        place = EVERY_DEVICE.index(device)
        _raise(self._native.make_gate(*texts, place, number, ctypes.byref(gate)))

        def set_formulas(conditions: list[str], sees_refusals: bool = False) -> None:
            program = formulas.for_gate(conditions) if conditions else ""
            _raise(self._native.set_formula(gate, program.encode(), int(sees_refusals)))

        return set_formulas

    def set_limits(self, device: str, limits: Limits) -> None:
        for index, name in enumerate(formulas.LIMITS):
            value = ctypes.c_double(getattr(limits, name))
            self._native.set_limit(EVERY_DEVICE.index(device), index, value)

    def _define(self, schema: str, kernel: Callable[..., Any]) -> None:
        hide_from_dynamo(kernel)
        self._twins.impl(self._twins.define(schema), kernel, "CPU")

    def _define_twin(self, number: int) -> None:
        """The gate asks for this when a formula first holds. Defining all would slow the import."""
        with self._lock:
            if (entry := self._judges[number]) is None:
                return
            overload, judge = entry
            schema = internals.schema_of(internals.find_op(overload))
            count = len(schema.returns)

            def twin(*args: Any, **kwargs: Any) -> Any:
                if (compute := judge(*args, **kwargs)) is None:
                    return (False, *[None] * count) if count else False
                results = compute()
                return (True, *([results] if count == 1 else results)) if count else True

            parameters = str(schema).partition("(")[2].rpartition(") ->")[0]
            types = [_SCHEMA_WORDS.get(str(each.type), str(each.type)) for each in schema.returns]
            returns = ", ".join(["bool", *(f"{each}?" for each in types)])
            self._define(f"twin_{number}({parameters}) -> ({returns})", twin)
            self._judges[number] = None


def _raise(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(error.decode(errors="replace"))


def check(binary: str) -> None:
    """What the child process runs: each way through a gate, on the CPU."""
    gates, seen = Gates(Path(binary)), []

    def judge(x: torch.Tensor, other: Any) -> Callable[[], Any] | None:
        seen.append(len(x))
        return {3: None, 4: lambda: -x, 5: lambda: 1 // 0}[len(x)]

    gates.set_limits("cpu", Limits(max_elements=2, max_bytes=2, budget=2))
    gates.prepare("mul.Tensor", "cpu", "CPU", judge)(["reach(operands) > max_elements"])
    halves = [torch.ones(count, dtype=torch.float16) for count in range(6)]
    results = [(x * 0.5).tolist() for x in halves[2:5]]
    try:
        halves[5] * 2
    except ZeroDivisionError:
        results.append([])
    if results != [[0.5] * 2, [0.5] * 3, [-1.0] * 4, []] or seen != [3, 4, 5]:
        raise RuntimeError(f"the gate gave {results}, and referred {seen}")
