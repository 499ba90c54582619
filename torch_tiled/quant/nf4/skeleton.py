"""Completes a model that was built on the meta device, once it has loaded a checkpoint.

`to_empty` and `assign=True` part tied weights, and no checkpoint holds a buffer that is not
persistent, such as a rotary embedding's table. Torch reports neither.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_tiled import internals
from torch_tiled.internals import pytree
from torch_tiled.quant.nf4.stand_in import ignores_old_values
from torch_tiled.quant.nf4.updates import Contents, Placeholder

aten = torch.ops.aten
_ALIASES = (aten.detach.default, aten.alias.default)
_COPIES = (aten._to_copy.default, aten.clone.default, aten.empty_like.default)


class Unset(Placeholder):
    """A buffer that has no values yet. It follows its model around, and refuses to be read."""

    _key: str

    @staticmethod
    def __new__(cls: type, like: Tensor, key: str, contents: Contents | None = None) -> Any:
        with torch.inference_mode(False):
            unset = internals.make_wrapper(cls, like.shape, dtype=like.dtype, device=like.device)
        unset._key, unset._contents = key, contents or Contents(like.numel())
        return unset

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<unset buffer {self._key}>"

    @classmethod
    def _run(cls, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        own = next(each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Unset))
        if func in _ALIASES:
            return Unset(own, own._key, own._contents)
        if func in _COPIES:
            layout = {name: kwargs.get(name) or getattr(own, name) for name in ("dtype", "device")}
            return Unset(torch.empty((), **layout).expand(own.shape), own._key)
        if own is args[0] and ignores_old_values(func):
            values = torch.empty(own.shape, dtype=own.dtype, device=own.device)
            own._contents.dense = func(values, *args[1:], **kwargs).view(-1)
            return own
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # Inference mode hands over composite ops, such as `to`.
        raise RuntimeError(
            f"linears_to_nf4: the buffer {own._key} was made on the meta device, and no checkpoint "
            "holds it, so it has no values. Assign a tensor to it, or copy_ one into it."
        )


class Place(NamedTuple):
    """Where a model keeps a tensor."""

    key: str
    owner: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.owner, self.name)


def places_of_parameters(model: nn.Module) -> list[list[Place]]:
    """For each parameter, every place that holds it."""
    places = defaultdict(list)
    for prefix, module in model.named_modules():
        for key, parameter in module.named_parameters(prefix, False, remove_duplicate=False):
            places[id(parameter)].append(Place(key, module, key.rpartition(".")[2]))
    return list(places.values())


def complete_after_loading(model: nn.Module) -> None:
    ties = [tie for tie in places_of_parameters(model) if len(tie) > 1 and tie[0].tensor.is_meta]
    buffers = []
    for place, values in _unsaved_buffers(model, "", None):
        if values is None:
            setattr(place.owner, place.name, Unset(place.tensor, place.key))
        else:
            buffers.append((place, values))
    if ties or buffers:
        completion = _Completion(ties, buffers)
        completion.handle = model.register_load_state_dict_post_hook(completion)


def _unsaved_buffers(
    module: nn.Module, prefix: str, initialize: Any
) -> list[tuple[Place, Tensor | None]]:
    """Each with its values, if a model of transformers that holds it can work them out."""
    if hasattr(module, "from_pretrained"):
        initialize = getattr(module, "_init_weights", initialize)
    own = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    names = [n for n in own if n in module._non_persistent_buffers_set and own[n].is_meta]
    values = _initial_values(module, names, initialize) if names and initialize else {}
    found = [(Place(prefix + name, module, name), values.get(name)) for name in names]
    for name, child in module.named_children():
        found += _unsaved_buffers(child, f"{prefix}{name}.", initialize)
    return found


def _initial_values(module: nn.Module, names: list[str], initialize: Any) -> dict[str, Tensor]:
    clone = copy.deepcopy(module)  # Its parameters get initialized too.
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        for name in names:
            setattr(clone, name, torch.empty_like(getattr(clone, name), device="cpu"))
        initialize(clone)
    return {
        name: getattr(clone, name) for name in names if internals.version_of(getattr(clone, name))
    }


class _Completion:
    handle: Any

    def __init__(self, ties: list[list[Place]], buffers: list[tuple[Place, Tensor]]) -> None:
        self._ties, self._buffers = ties, buffers

    def __call__(self, model: nn.Module, result: Any) -> None:
        for tie in self._ties:
            _tie_again(tie, result.missing_keys)
        devices = [parameter.device for parameter in model.parameters()]
        if torch.device("meta") in devices:  # The rest of a sharded checkpoint is yet to come.
            return
        self.handle.remove()
        for place, values in self._buffers:
            device = devices[0] if place.tensor.is_meta else place.tensor.device
            setattr(place.owner, place.name, values.to(device, place.tensor.dtype))


def _tie_again(tie: list[Place], missing_keys: list[str]) -> None:
    """A checkpoint may hold a tied weight under only one of its names."""

    def entries(place: Place) -> list[str]:  # The model may be part of the one that is loading.
        return [key for key in missing_keys if f".{key}".endswith(f".{place.key}")]

    if loaded := [place for place in tie if not entries(place)]:
        for place in tie:
            setattr(place.owner, place.name, loaded[0].tensor)
            for key in entries(place):
                missing_keys.remove(key)
