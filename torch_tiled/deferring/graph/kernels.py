"""Functions of blocks that Inductor compiles. Whatever goes wrong, their ops run one by one."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.reducers import are_tied
from torch_tiled.errors import is_too_big
from torch_tiled.internals import compiler
from torch_tiled.tiling import inside_op

Function = Callable[..., Sequence[Tensor]]

_MOST_KERNELS = 64  # A program whose formulas change at every step would otherwise crawl.
_DEVICES = ("cpu", "cuda", "mps")

built: dict[Hashable, "Kernel"] = {}
_without_compiler: set[str] = set()


def has_compiler(device: str) -> bool:
    """True until a build has failed."""
    return device in _DEVICES and device not in _without_compiler


class Kernel:
    """One serves every size. If it `is_exact`, it must give the bits that its ops give."""

    def __init__(self, function: Function, device: str, *, is_exact: bool) -> None:
        self.plain, self._device, self._is_exact = function, device, is_exact
        self._compiled: Function | None = None
        self.is_wrong, self.calls = False, 0

    @property
    def works(self) -> bool:
        return not self.is_wrong and has_compiler(self._device)

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        if self.works:
            try:
                with inside_op(), compiler.with_unrelated_sizes():
                    if self._compiled is None:
                        self._compiled = compiler.compiled_on_call(self.plain, tensors, self._build)
                    found = self._compiled(*tensors)
                self.calls += 1
                return found
            except Exception as error:
                if is_too_big(error):
                    raise
                if not self.is_wrong:
                    _without_compiler.add(self._device)
        return self.plain(*tensors)

    def _build(self, graph: Any, inputs: Sequence[Any]) -> Function:
        """Dynamo calls it for each layout of the blocks. The first block is computed both ways."""
        compiled, is_checked = compiler.compile_exactly(graph, inputs), False

        def run(*arguments: Any) -> Sequence[Tensor]:
            nonlocal is_checked
            if is_checked:
                return compiled(*arguments)
            expected = []
            for each in graph(*arguments):
                expected.append(each.clone())
                each.zero_()  # A kernel that writes nothing would otherwise pass.
            found = compiled(*arguments)
            if not all(map(self._agree, found, expected)):
                self.is_wrong = True
                raise ArithmeticError("the compiled kernel differs from its ops")
            is_checked = True
            return found

        return run

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        if self._is_exact or not expected.is_floating_point():
            has_its_sign = (found.signbit() == expected.signbit()) | expected.isnan()
            return bool((are_tied(found, expected) & has_its_sign).all())
        share = torch.finfo(expected.dtype).eps ** 0.5
        scale = float(expected.abs().nan_to_num(0, 0).max())
        return torch.allclose(found, expected, share, share * scale, equal_nan=True)


def kernel_for(key: Hashable, function: Function, device: str, *, is_exact: bool) -> Kernel | None:
    """Equal keys must stand for equal functions."""
    key = key, device, is_exact
    if key not in built and len(built) < _MOST_KERNELS:
        built[key] = Kernel(function, device, is_exact=is_exact)
    return built[key] if key in built and built[key].works else None
