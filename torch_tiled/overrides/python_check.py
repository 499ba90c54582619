"""Puts Python kernels in front of torch's, where the native gate cannot be had."""

import contextlib
import warnings
from typing import Any

import torch

from torch_tiled import internals
from torch_tiled.errors import MPS_REFUSALS
from torch_tiled.internals import hide_from_dynamo
from torch_tiled.overrides.gate.library import Judge, SetFormulas
from torch_tiled.tiling import Limits
from torch_tiled.tiling.call import with_numbers_as_tensors


class PythonKernels:
    """Has the methods of `Gates`, but evaluates no formula: `judge` sees every call."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")

    def prepare(self, overload: str, device: str, key: str, judge: Judge) -> SetFormulas:
        op, stock = internals.find_op(overload), None
        with contextlib.suppress(RuntimeError):
            stock = torch.library.get_kernel(f"aten::{overload}", key).call_boxed
        is_on = is_registered = raises_oom = False

        def guarded_kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            if is_on and (compute := judge(*args, **kwargs)):
                return compute()
            if stock is None:
                raise NotImplementedError(f"The operator 'aten::{overload}' has no {key} kernel.")
            try:
                return stock(keyset, *with_numbers_as_tensors(op, args), **kwargs)
            except RuntimeError as error:
                if raises_oom and str(error).startswith(MPS_REFUSALS):
                    raise torch.OutOfMemoryError(*error.args) from None
                raise

        def set_formulas(conditions: list[str], sees_refusals: bool = False) -> None:
            nonlocal is_on, is_registered, raises_oom
            is_on, raises_oom = bool(conditions), sees_refusals
            if not is_registered:
                is_registered = True
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered")
                    self._library.impl(
                        op, guarded_kernel, key, with_keyset=True, allow_override=True
                    )

        hide_from_dynamo(guarded_kernel)
        return set_formulas

    def set_limits(self, device: str, limits: Limits) -> None:
        """Nothing to do, since `judge` reads the limits itself."""
