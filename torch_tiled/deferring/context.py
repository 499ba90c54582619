"""`deferred()`: the context in which a large product or cdist gives a `Deferred`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tiled import internals
from torch_tiled.deferring import checkpoints, rules, unfolding
from torch_tiled.deferring.tensor import Deferred, handle, intercept_data_setter
from torch_tiled.tiling import limits_for
from torch_tiled.tiling.context import state


@contextmanager
def deferred() -> Iterator[None]:
    """Runs stock code without building the matrices that it only goes on to reduce.

    In this thread, a product or `cdist` whose result is over the memory budget, and larger than its
    inputs, returns a `Deferred`. `@deferred()` does the same for each call of a function.
    """
    intercept_data_setter()
    with _Deferring():
        yield


class _Deferring(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # Listing the reruns also makes each note the settings of now.
        self._outer_checkpoints = len([*checkpoints.reruns()])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or state.inside_op:
            return func(*args, **kwargs)
        leads_to_source = getattr(func, "__name__", "") in unfolding.LEADING_TO_PRODUCTS
        if not (leads_to_source or func in rules.SOURCES):
            return func(*args, **kwargs)
        call = rules.Call(func, args, kwargs)
        with internals.without_function_modes():
            budget = self._budget_if_large(call)
        if budget is None:
            return func(*args, **kwargs)
        if leads_to_source:
            with self:
                result = unfolding.unfold(call)
            return call.run() if result is NotImplemented else result
        result = handle(call, budget)
        if isinstance(result, Deferred):
            # Those that began before this context will enter it again by themselves.
            for rerun in [*checkpoints.reruns()][: -self._outer_checkpoints or None]:
                rerun.context = _Deferring
        return result

    def _budget_if_large(self, call: rules.Call) -> int | None:
        """None if the result is sure to be within it. No product outgrows the outer product."""
        tensors = [each for each in call.arguments() if isinstance(each, Tensor)]
        if len(tensors) < 2 or any(each.is_nested for each in tensors):
            return None
        budget = limits_for(tensors[0].device).budget
        *_, second, first = sorted(each.numel() for each in tensors)
        return budget if first * second * max(tensors[0].itemsize, 4) > budget else None
