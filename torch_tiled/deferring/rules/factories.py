"""Constant and random results."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.deferring.graph import boxes
from torch_tiled.deferring.graph.node import constant
from torch_tiled.deferring.graph.slices import Drawn
from torch_tiled.deferring.rules.trials import order_of, trial
from torch_tiled.deferring.tensor import is_large, node_of, result, result_like
from torch_tiled.ops import checks
from torch_tiled.tiling import layout
from torch_tiled.tiling.call import Call


def _device_of(call: Call) -> torch.device:
    """With its index, which autograd's engine needs."""
    return torch.empty(0, device=call.get("device") or call.device).device


def _small_result(call: Call, **sizes: Any) -> Tensor | None:
    """It shows the dtype and the layout. None if the result is of a kind that is never deferred."""
    if call.get("layout") not in (None, torch.strided) or call.get("pin_memory"):
        return None
    if call.signature.destinations or _device_of(call).type == "meta":
        return None
    return trial(call, **sizes, device="cpu", generator=None)[0]


def filled(call: Call) -> Any:
    shape = call["size"] if "size" in call.arguments else call["self"].shape
    like = _small_result(call, size=[min(n, 2) for n in shape], stride=[0] * len(shape))
    if like is None:
        return NotImplemented
    device = _device_of(call)
    if "stride" in call.arguments:
        like = torch.empty_strided(shape, call["stride"], dtype=like.dtype, device="meta")
        if not layout.is_dense(like):
            return torch.empty_strided(shape, like.stride(), dtype=like.dtype, device=device)
    value = call.get("fill_value", int("ones" in call.name))
    found = result_like(constant(shape, value, like.dtype, device), call.tensors, order_of(like))
    if is_large(found):
        found._storage.is_blank = not any(map(is_large, call.tensors))  # type: ignore[attr-defined]
    return found


def eye(call: Call) -> Any:
    rows, columns = call["n"], call.get("m", call["n"])
    if (like := _small_result(call, n=min(rows, 2), m=min(columns, 2))) is None:
        return NotImplemented
    found = result(constant([rows, columns], 0, like.dtype, _device_of(call)))
    found.diagonal().fill_(1)
    return found


def draw(call: Call, uncut: Sequence[int] = ()) -> Any:
    """Torch's own kernel draws each cell of a grid. A cell spans the dimensions in `uncut`."""
    if not (tensors := call.inputs_that_are_tensors):
        return NotImplemented
    (like,), bare = trial(call, generator=torch.Generator()), call.without_tensors()
    shape = reduce(partial(checks.broadcast, call.label), [[*t.shape] for t in tensors.values()])
    is_in_place = call.signature.is_in_place
    if is_in_place or "p" in call.arguments:  # Then `self` gives only the shape.
        del tensors["self"]
    for name, each in tensors.items():  # Now, as a block may be computed much later, or never.
        if call.name == "bernoulli" and not ((each >= 0) & (each <= 1)).all():
            raise RuntimeError("bernoulli: every probability must be in the range [0, 1].")
        if name == "std" and not (each >= 0).all():
            raise RuntimeError("normal: every standard deviation must be 0 or more.")
    names, invoke = [*tensors], bare.stock if is_in_place else bare.functional

    def fill(block: Tensor, generator: torch.Generator, *blocks: Tensor) -> Tensor:
        given = {"self": block} | dict(zip(names, blocks, strict=True))
        return invoke(**given, generator=generator)

    seed = int(torch.randint(2**31 - 1, (), generator=call["generator"], device=call.device))
    blank = constant(shape, 0, like.dtype, call.device)
    node = Drawn(fill, seed, blank, *map(node_of, tensors.values()))
    if uncut:
        node.cell = boxes.sides_for(shape, torch.Size(node.cell).numel(), uncut)
    return result_like(node, call.tensors, order_of(like))


def draw_like(call: Call) -> Any:
    if (blank := filled(call)) is NotImplemented:
        return blank
    fill = blank.uniform_ if call.name == "rand_like" else blank.normal_
    return fill(generator=call.get("generator"))


def dropout(call: Call) -> Any:
    x, p, is_training = call.inputs
    kept = 1 if is_training is False else 1 - p
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(kept)
    return internals.find_op("mul.Tensor")(x * mask, 1 / kept if kept else 0), mask
