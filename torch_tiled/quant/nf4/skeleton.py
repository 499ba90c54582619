"""Completes a model that was built on the meta device, once it has loaded a checkpoint.

`to_empty` and `assign=True` part tied weights, and no checkpoint holds a buffer that is not
persistent, such as a rotary embedding's table. Torch reports neither.
"""

import copy
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_tiled import internals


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
    buffers = _unsaved_buffers(model, "", None)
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
    twin = copy.deepcopy(module)  # Its parameters get initialized too.
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        for name in names:
            setattr(twin, name, torch.empty_like(getattr(twin, name), device="cpu"))
        initialize(twin)
    return {
        name: getattr(twin, name) for name in names if internals.version_of(getattr(twin, name))
    }


class _Completion:
    handle: Any

    def __init__(self, ties: list[list[Place]], buffers: list[tuple[Place, Tensor | None]]) -> None:
        self._ties, self._buffers = ties, buffers

    def __call__(self, model: nn.Module, result: Any) -> None:
        for tie in self._ties:
            _tie_again(tie, result.missing_keys)
        devices = [parameter.device for parameter in model.parameters()]
        if torch.device("meta") in devices:  # The rest of a sharded checkpoint is yet to come.
            return
        self.handle.remove()
        for place, values in self._buffers:
            if values is not None:
                device = devices[0] if place.tensor.is_meta else place.tensor.device
                setattr(place.owner, place.name, values.to(device, place.tensor.dtype))
        if unset := [place.key for place, values in self._buffers if values is None]:
            warnings.warn(
                f"linears_to_nf4: no checkpoint holds the buffers {', '.join(unset)}, and they "
                "were made on the meta device, so loading gave them no values. Set them yourself.",
                stacklevel=4,
            )


def _tie_again(tie: list[Place], missing_keys: list[str]) -> None:
    """A checkpoint may hold a tied weight under only one of its names."""

    def entries(place: Place) -> list[str]:  # The model may be part of the one that is loading.
        return [key for key in missing_keys if f".{key}".endswith(f".{place.key}")]

    if loaded := [place for place in tie if not entries(place)]:
        for place in tie:
            setattr(place.owner, place.name, loaded[0].tensor)
            for key in entries(place):
                missing_keys.remove(key)
