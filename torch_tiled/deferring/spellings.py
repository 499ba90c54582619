"""Which torch functions need no values of a deferred result, and which are views of it."""

from typing import Any

import torch
from torch import Tensor

from torch_tiled.deferring.rules import Call

_VIEW_NAMES = """H T _unsafe_view adjoint alias broadcast_to chunk contiguous data detach diagonal
    expand flatten getitem mH mT moveaxis movedim narrow permute ravel reshape select slice split
    split_with_sizes squeeze swapaxes swapdims t tensor_split transpose unbind unflatten unsqueeze
    view"""
_QUESTION_NAMES = """dim dim_order dir element_size get_device is_complex is_conj is_contiguous
    is_floating_point is_inference is_neg is_same_size is_signed len ndimension nelement numel
    result_type size storage_offset stride"""
_VIEWS, _ABOUT_SHAPE = frozenset(_VIEW_NAMES.split()), frozenset(_QUESTION_NAMES.split())
_PROPERTIES_WITH_VALUES = _VIEWS | {"real", "imag", "cuda_array_interface"}
_WITH_SHAPE_OF = {
    Tensor.expand_as: Tensor.expand,
    Tensor.reshape_as: Tensor.reshape,
    Tensor.view_as: Tensor.view,
}


def plain_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """The call, without the tensors that only lend it their shape, dtype or device."""
    call = Call(func, args, kwargs)
    if call.name.startswith("new_") and args:
        like = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
        return Call(func, (like, *args[1:]), kwargs)
    if len(args) > 1 and isinstance(model := args[1], Tensor):
        if func in _WITH_SHAPE_OF:
            return Call(_WITH_SHAPE_OF[func], (args[0], model.shape), kwargs)
        if func in (Tensor.to, Tensor.type_as):
            return Call(Tensor.to, (args[0], model.device, model.dtype, *args[2:]), kwargs)
    if func is Tensor.__getitem__ and not _may_stand_for_tuple(args[1]):
        key = args[1] if isinstance(args[1], tuple) else (args[1],)
        return Call(func, (args[0], tuple(map(_as_number, key))), kwargs)
    return call


def _may_stand_for_tuple(key: Any) -> bool:
    return isinstance(key, list) and not all(isinstance(each, int) for each in key)


def _as_number(index: Any) -> Any:
    is_number = isinstance(index, Tensor) and not index.dim() and index.dtype == torch.int64
    return index.item() if is_number else index


def asks_about_shape(call: Call) -> bool:
    if call.func.__name__ == "__get__":
        return call.name not in _PROPERTIES_WITH_VALUES
    is_bare = len(call.args) == 1 and not call.kwargs
    return call.name in _ABOUT_SHAPE or (call.name == "type" and is_bare)


def may_be_view(call: Call) -> bool:
    if call.name == "getitem":
        return isinstance(call.args[1], tuple) and all(map(_is_basic, call.args[1]))
    return call.name in _VIEWS and call.func.__name__ != "__set__" and bool(call.args)


def _is_basic(index: Any) -> bool:
    return not isinstance(index, bool) and not hasattr(index, "__len__")


def gradients_wanted(call: Call) -> Any:
    """The tensors whose own gradient the call asks for."""
    if call.func in (Tensor.retain_grad, Tensor.register_hook):
        return call.args[0]
    if call.func is torch.autograd.grad:
        return call.args[1]
    return call.kwargs.get("inputs") if call.name == "backward" else None
