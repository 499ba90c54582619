"""A pointwise function becomes one more step, which calls that same function on each block."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_tiled.deferring.recipe import Recipe, Step, broadcast_shape, node_of
from torch_tiled.deferring.rules import trials
from torch_tiled.deferring.rules.calls import Call, Written
from torch_tiled.tiling import layout


def apply(call: Call, trial: trials.Trial) -> Any:
    operands, result = call.operands(), trial.result
    recipes = [each for each in operands.values() if isinstance(each, Recipe)]
    if not (recipes and isinstance(result, Tensor)):
        return NotImplemented
    if result.requires_grad and result.is_leaf:  # Its `grad` must have a place.
        return NotImplemented
    if not trial.ops:  # Such as `float` of a float. One that ends in "_" sets something.
        same = [operands[key] for key, each in trial.call.operands().items() if each is result]
        return same[0] if same and not call.name.endswith("_") else NotImplemented
    shape = broadcast_shape(call.name, [each.shape for each in operands.values()])
    device = recipes[0].device
    if result.shape != trials.tiny_shape(shape) or result.device != device or 0 in shape:
        return NotImplemented
    if any(each.device != device and each.shape for each in operands.values()):
        return NotImplemented
    targets = [operands[key] for key in trial.written]
    if not all(isinstance(each, Recipe) and each.shape == shape for each in targets):
        return NotImplemented

    nodes = [node_of(each, device) for each in operands.values()]
    step = Step(_on_blocks(call, trial.written, device), nodes, result.requires_grad)
    order = tuple(layout.storage_order(result))
    recipe = replace(recipes[0], root=step, shape=shape, order=order, dtype=result.dtype)
    return Written(targets[0], recipe) if targets else recipe


def _on_blocks(call: Call, written: list[int | str], device: torch.device) -> Any:
    keys = list(call.operands())
    blank = call.replacing((Tensor, Recipe), lambda _: None)
    autocast: Any = nullcontext
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        autocast = partial(torch.autocast, device.type, dtype, cache_enabled=False)

    def compute(*blocks: Tensor) -> Tensor:
        # Losses and in-place ops want their operands in full, but numbers must stay numbers.
        full = iter(torch.broadcast_tensors(*(each for each in blocks if each.dim())))
        given = {key: next(full) if x.dim() else x for key, x in zip(keys, blocks, strict=True)}
        for key in written:
            given[key] = given[key].clone(memory_format=torch.contiguous_format)
        args = [given.get(place, each) for place, each in enumerate(blank.args)]
        kwargs = {name: given.get(name, each) for name, each in blank.kwargs.items()}
        with autocast():
            return blank.func(*args, **kwargs)

    return compute
