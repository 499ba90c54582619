"""Shows a safety check the tensors that a call under `torch.func` will really work on."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as functorch

# Where a call meets `torch.func`, which takes a composite op apart before any device sees it.
DISPATCH_KEY = "FuncTorchDynamicLayerFrontMode"


def for_all_samples(is_safe: Callable[..., bool], device: str) -> Callable[..., bool]:
    """`is_safe` with each vmap as one more batch dimension. Other devices count as safe.

    Its parameter `dim`, if it has one, is counted from the end, where the batch cannot shift it.
    """
    names = list(inspect.signature(is_safe).parameters)

    def is_safe_when_transformed(*args: Any, **kwargs: Any) -> bool:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if tensors[0].device.type != device:
            return True
        levels, ranks = vmap_levels(), [tensor.dim() for tensor in tensors]

        def plain(name: str, value: Any) -> Any:
            if name == "dim" and value is not None and 0 <= value < ranks[0]:
                return value - ranks[0]
            return _unwrapped(value, levels, max(ranks)) if isinstance(value, Tensor) else value

        with torch._C._DisableFuncTorch():
            options = {name: plain(name, value) for name, value in kwargs.items()}
            return is_safe(*map(plain, names, args), **options)

    return is_safe_when_transformed


def vmap_levels() -> list[int]:
    """One for each vmap that the caller is in."""
    stack = functorch.get_interpreter_stack() or []
    return [each.level() for each in stack if each.key() == functorch.TransformType.Vmap]


def _unwrapped(tensor: Tensor, levels: list[int], rank: int) -> Tensor:
    """If it is mapped, it gets a leading dimension for each of `levels`, then `rank` more."""
    padding, requires_grad = rank - tensor.dim(), tensor.requires_grad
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
