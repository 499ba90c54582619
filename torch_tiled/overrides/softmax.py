"""The leaves of softmax and log_softmax, forward and backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_tiled.ops import checks, softmax
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import limits_for


def _is_safe(values: Tensor, dim: int, half_to_float: bool, out: Tensor | None = None) -> bool:
    limits = limits_for(values.device)
    return not limits.restricts_tensors or (
        limits.admits(values)
        and limits.holds(values.numel(), 4)  # A graph may widen half types.
        and (out is None or limits.admits(out))
    )


def _backward_is_safe(grad: Tensor, result: Tensor, dim: int, _: object, **out: Tensor) -> bool:
    is_safe = _is_safe(result, dim, False, *out.values()) and limits_for(grad.device).admits(grad)
    return is_safe or grad.shape != result.shape


def _declare(name: str, normalize: Callable[..., Tensor], gradient: Callable[..., Tensor]) -> None:
    @override(name, f"_{name}", f"_{name}.out", is_safe=_is_safe)
    def forward(values: Tensor, dim: int, half_to_float: bool, out: Tensor | None = None) -> Tensor:
        dtype = torch.float32 if half_to_float else values.dtype
        softmax.check_dtype(name, dtype)
        return normalize(name, values, checks.dimension(name, dim, values), dtype, out=out)

    leaf = f"_{name}_backward_data"

    @override(name, leaf, f"{leaf}.out", is_safe=_backward_is_safe)
    def backward(
        grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype, **out: Tensor
    ) -> Tensor:
        op, dim = f"{name}_backward", checks.dimension(name, dim, result)
        # The two ops have different names for `out`.
        return gradient(op, grad, result, dim, dtype, out=next(iter(out.values()), None))


_declare("softmax", softmax.normalize, softmax.differentiate)
_declare("log_softmax", softmax.normalize_log, softmax.differentiate_log)


def _cast_is_safe(values: Tensor, dim: int, dtype: torch.dtype | None = None) -> bool:
    """Given a dtype, as by autocast, torch first casts the whole input."""
    if dtype is None or dtype == values.dtype:
        return True
    limits = limits_for(values.device)
    return limits.admits(values) and limits.holds(values.numel(), dtype.itemsize)


def _override_casting(name: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    return override(
        name, f"{name}.int", is_safe=_cast_is_safe, devices=["mps"], differentiable=True
    )


_override_casting("softmax")(softmax.softmax)
_override_casting("log_softmax")(softmax.log_softmax)
