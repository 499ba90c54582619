"""Tries a call on tiny tensors, to learn its dtype, its layout and its aten ops from torch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiled import internals, table
from torch_tiled.deferring.recipe import Recipe, recording
from torch_tiled.deferring.rules.calls import Call
from torch_tiled.table import rows
from torch_tiled.tiling import layout

# They make no element depend on another, but have neither torch's tag nor a row that says so.
_ALSO_POINTWISE = """_to_copy binary_cross_entropy_with_logits clone copy empty_like full_like
    ones_like scalar_tensor soft_margin_loss zeros_like"""


class Op(NamedTuple):
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Trial(NamedTuple):
    call: Call  # On the tiny tensors.
    result: Any
    ops: list[Op]
    written: list[int | str]  # The arguments that it changed.


def is_pointwise(op: Any) -> bool:
    """A loss may be: its result's shape tells."""
    name = internals.name_of(op)
    row = table.row_of(name)
    if torch.Tag.nondeterministic_seeded in op.tags:
        return False
    is_listed = row.rules == "losses.pointwise" or any(row is each for each in rows.POINTWISE)
    is_listed |= table.base_name(name) in _ALSO_POINTWISE.split()
    return is_listed or torch.Tag.pointwise in op.tags


def result_of(call: Call) -> Any:
    """None if torch refuses the call, which it should then do with the real arguments."""
    try:
        with recording(torch.is_grad_enabled()):
            return call.replacing((Tensor, Recipe), _stand_in).run()
    except (RuntimeError, ValueError, IndexError):
        return None


def of_known_ops(call: Call, is_reduction: Callable[[Any], bool]) -> Trial | None:
    """None as soon as the call comes to an op that is neither pointwise nor such a reduction."""
    if not _is_about_values(call):
        return None
    watcher = _Watcher(is_reduction)
    with recording(torch.is_grad_enabled()):
        tiny = call.replacing((Tensor, Recipe), _stand_in)
        versions = {key: internals.version_of(each) for key, each in tiny.operands().items()}
        try:
            with watcher:
                result = tiny.run()
        except (_UnknownOpError, AssertionError, RuntimeError, ValueError, IndexError, TypeError):
            return None
    written = [k for k, x in tiny.operands().items() if internals.version_of(x) != versions[k]]
    return Trial(tiny, result, watcher.ops, written)


def _is_about_values(call: Call) -> bool:
    """The others act on a tensor itself, or on autograd, and would do so in a trial too."""
    is_torchs = (getattr(call.func, "__module__", None) or "torch").partition(".")[0] == "torch"
    is_about_autograd = call.name in ("backward", "grad", "register_hook", "deepcopy")
    return is_torchs and not is_about_autograd and call.func.__name__ != "__set__"


class _UnknownOpError(Exception):
    pass


class _Watcher(internals.DispatchWatcher):
    def __init__(self, is_reduction: Callable[[Any], bool]) -> None:
        super().__init__()
        self._is_reduction = is_reduction
        self.ops: list[Op] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = internals.name_of(func)
        if name == "detach" or (name == "lift_fresh" and not args[0].dim()):
            return func(*args)  # Autograd saves a result, or Python makes a number a tensor.
        if not (is_pointwise(func) or self._is_reduction(func)):
            raise _UnknownOpError
        self.ops.append(Op(func, args, kwargs or {}, func(*args, **(kwargs or {}))))
        return self.ops[-1].result


def tiny_shape(shape: Any) -> tuple[int, ...]:
    return tuple(min(length, 2) for length in shape)


def _stand_in(x: Tensor | Recipe) -> Tensor:
    order = x.order if isinstance(x, Recipe) else _order_in_results(x)
    ones = torch.empty_permuted(tiny_shape(x.shape), order, dtype=x.dtype, device=x.device).fill_(1)
    return ones.requires_grad_(x.requires_grad).clone()


def _order_in_results(tensor: Tensor) -> list[int]:
    return list(range(tensor.dim())) if layout.is_expanded(tensor) else layout.storage_order(tensor)
