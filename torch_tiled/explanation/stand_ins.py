"""Lets a program run on meta tensors, and keeps what it owns from being changed."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torch_tiled import internals
from torch_tiled.common import history
from torch_tiled.internals import pytree
from torch_tiled.tiling import layout
from torch_tiled.tiling.context import flagged

META = torch.device("meta")
_READERS = Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__  # No mode sees these.
_DEEPEST_STATE = 3  # An optimizer's attributes, its `state`, and that of one parameter.


class NeedsValues(BaseException):
    """The program cannot go on without values. A user's `except Exception` misses this."""

    def __init__(self, op: str, shape: Sequence[int]) -> None:
        self.op, self.shape, self.line = op, tuple(shape), str(history.users_line())


def on_meta(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.is_meta:
        return value
    # A subclass that wraps others has no storage, nor has a sparse tensor.
    if hasattr(value, "__tensor_flatten__") or value.layout != torch.strided:
        return value.to(META)
    return layout.on_meta(value)


class StandIns(TorchFunctionMode):
    """Replaces the target device by "meta" in each call, and each parameter by a meta tensor."""

    def __init__(self, device: torch.device, has_values: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._kind, self._has_values = device.type, has_values
        self._stand_ins = WeakIdKeyDictionary()
        self.cleanup = contextlib.ExitStack()  # On exit it puts the real gradients back.

    def stand_in_for(self, tensor: Tensor) -> Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("explain: a lazy module has no shapes yet. Call it once first.")
        if tensor not in self._stand_ins:
            usable_anywhere = torch.inference_mode(False)
            with flagged("inside_op"), internals.without_function_modes(), usable_anywhere:
                stand_in = on_meta(tensor.detach()).detach().requires_grad_(tensor.requires_grad)
                if tensor.requires_grad and tensor.is_leaf:
                    # `autograd.Function.apply` bypasses modes, and so backward may reach it.
                    self.cleanup.callback(setattr, tensor, "grad", tensor.grad)
            self._stand_ins[tensor] = stand_in
        return self._stand_ins[tensor]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self._usable, (args, dict(kwargs or {})))
        reads = func in _READERS or (func is Tensor.__format__ and args[1])
        if reads and not self._has_values(args[0]):
            raise NeedsValues(func.__name__.strip("_"), args[0].shape)
        if func is Tensor.backward:
            with self:  # A checkpoint runs the program again in there.
                return internals.backward_under_function_modes(*args, **kwargs)
        if func in (Tensor.cpu, Tensor.cuda) and func.__name__ == self._kind:
            return args[0].to(META)
        if func is Tensor.to:
            args = pytree.tree_map(self._redirected, args)
        if "device" in kwargs:
            kwargs["device"] = self._redirected(kwargs["device"])
        return func(*args, **kwargs)

    def _usable(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            is_usable = type(tensor) is not torch.nn.Parameter
        else:
            # Torch 2.10's `checkpoint` does nothing unless an empty tensor keeps its `grad_fn`.
            is_usable = type(tensor) is Tensor and tensor.is_cpu
            is_usable = is_usable and not (tensor.requires_grad and tensor.numel())
        return tensor if is_usable else self.stand_in_for(tensor)

    def _redirected(self, value: Any) -> Any:
        is_device = isinstance(value, (str, torch.device))
        return META if is_device and torch.device(value).type == self._kind else value


@contextlib.contextmanager
def keeping_models_real() -> Iterator[None]:
    """Puts back the attributes of each module or optimizer that keeps a meta tensor from the block,
    as a cache or a new state. A function can reach any module, so `gc` must list them all."""
    kinds = torch.nn.Module, torch.optim.Optimizer
    owners = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    saved = [[(each, dict(each)) for each in _dicts_in(vars(owner))] for owner in owners]
    try:
        yield
    finally:
        for pairs in saved:
            changed = (v for now, old in pairs for k, v in now.items() if v is not old.get(k))
            if any(map(_is_meta, changed)):
                for now, old in pairs:
                    now.clear()
                    now.update(old)


def _dicts_in(value: Any, depth: int = _DEEPEST_STATE) -> Iterator[dict[Any, Any]]:
    if depth and isinstance(value, dict):
        yield value
        for each in list(value.values()):
            yield from _dicts_in(each, depth - 1)


def _is_meta(value: Any, depth: int = _DEEPEST_STATE) -> bool:
    if depth and isinstance(value, (dict, list, tuple)):
        parts = value.values() if isinstance(value, dict) else value
        return any(_is_meta(each, depth - 1) for each in parts)
    return isinstance(value, Tensor) and value.is_meta
