"""Shows a safety check the tensors that a call under `torch.func` will really work on."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_tiled import internals
from torch_tiled.internals import functorch


def for_all_samples(judge: Callable[..., Any], arguments: dict[str, Any], device: str) -> Any:
    """`judge(arguments)` with each vmap as one more batch dimension, or None on another device."""
    tensors = [each for each in arguments.values() if isinstance(each, Tensor)]
    if tensors[0].device.type != device:
        return None
    levels, ndims = vmap_levels(), [tensor.dim() for tensor in tensors]

    def plain(name: str, value: Any) -> Any:
        if name == "dim" and value is not None and 0 <= value < ndims[0]:
            return value - ndims[0]  # From the end, where the batch cannot shift it.
        return _unwrapped(value, levels, max(ndims)) if isinstance(value, Tensor) else value

    with internals.without_functorch():
        return judge({name: plain(name, value) for name, value in arguments.items()})


def vmap_levels() -> list[int]:
    """One for each vmap that the caller is in."""
    stack = functorch.get_interpreter_stack() or []
    return [each.level() for each in stack if each.key() == functorch.TransformType.Vmap]


def _unwrapped(tensor: Tensor, levels: list[int], ndim: int) -> Tensor:
    """The plain tensor. A vmapped one gets a dimension for each of `levels`, then `ndim` more."""
    padding, requires_grad = ndim - tensor.dim(), tensor.requires_grad
    places = list(range(len(levels), len(levels) + tensor.dim()))
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            level = levels.index(functorch.maybe_get_level(tensor))
            places.insert(functorch.maybe_get_bdim(tensor), level)
        tensor = functorch.get_unwrapped(tensor)
        requires_grad |= tensor.requires_grad
    leading = [slice(None) if level in places else None for level in range(len(levels))]
    if any(leading):
        order = sorted(range(len(places)), key=places.__getitem__)
        tensor = tensor.permute(order)[(*leading, *[None] * padding)]
    tensor = tensor.detach()
    tensor.requires_grad = requires_grad  # A transform refuses requires_grad_().
    return tensor
