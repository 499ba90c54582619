"""Ops that search or count, so that the values decide what goes where."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_tiled.errors import NoTileFits
from torch_tiled.ops import checks
from torch_tiled.overrides.rules import indexing
from torch_tiled.overrides.rules.moves import copy
from torch_tiled.tiling import Axis, Limits, Tile
from torch_tiled.tiling.call import WIDEST, Call
from torch_tiled.tiling.nest import Nest, loops, new, start_of

_EXACT_IN_FLOAT32 = 2**24


def nonzero(call: Call) -> Tensor:
    x = call["self"]
    result = new((int(x.count_nonzero()), x.dim()), x, torch.int64)
    nest = Nest(call.device, axes := loops(x.shape))
    source, done = nest.read(x), 0
    nest.allocates(source, 2, torch.int64, times=x.dim())

    def kernel(tile: Tile) -> None:
        """The first axes are split first, so tiles come in the order of their elements."""
        nonlocal done
        found = tile.read(source).nonzero()
        found += torch.tensor([start_of(tile, axis) for axis in axes]).to(found.device)
        result[done : done + len(found)].copy_(found)
        done += len(found)

    if result.numel():
        nest.run(kernel, passes=10)
    return result


def _places(call: Call) -> tuple[Tensor, tuple[Tensor, ...]]:
    """`self` as the mask broadcasts it, and the coordinates at which the mask is true."""
    if call["mask"].dtype != torch.bool:
        raise RuntimeError(f"{call.label}: the mask must be bool, but is {call['mask'].dtype}.")
    x, mask = torch.atleast_1d(torch.broadcast_tensors(call["self"], call["mask"]))
    return x, mask.nonzero().unbind(1)


def masked_select(call: Call) -> Tensor:
    x, places = _places(call)
    return x[places]


def masked_scatter(call: Call) -> Tensor:
    checks.expands_to(call.label, "mask", call["mask"], call["self"].shape)
    (x, places), source = _places(call), call["source"]
    if source.numel() < len(places[0]):
        raise RuntimeError(f"{call.label}: source has fewer elements than the mask selects.")
    x.index_put_(places, source.reshape(-1)[: len(places[0])])
    return call["self"]


def _as_tensor(value: Any, like: Tensor) -> Tensor:
    """A number that the common dtype cannot hold wraps around, as in torch."""
    if isinstance(value, Tensor):
        return value
    exact = torch.tensor(value, dtype=WIDEST[type(value)], device="cpu")
    return exact.to(torch.result_type(like, value)).to(like.device)


def search(call: Call) -> Tensor:
    """A value's place in a sorted sequence is the sum of its places in the sequence's parts."""
    sequence = call["sorted_sequence" if call.name == "searchsorted" else "boundaries"]
    values = _as_tensor(call["self"], sequence)
    result = new(values.shape, sequence, torch.int32 if call["out_int32"] else torch.int64)
    if sequence.dim() > 1 and sequence.shape[:-1] != values.shape[:-1]:
        raise RuntimeError(
            f"{call.label}: a sequence of shape {list(sequence.shape)} must be 1-D, or match the "
            f"values' {list(values.shape)} in all but the last dimension."
        )
    if call.name == "bucketize":
        checks.ndim(call.label, 1, boundaries=sequence)
    if call.get("side") not in (None, "right", "right" if call["right"] else "left"):
        raise RuntimeError(f"{call.label}: side must be 'left' or 'right', and agree with right.")
    if call.get("sorter") is not None:
        if call["sorter"].shape != sequence.shape:
            raise RuntimeError(f"{call.label}: sorter must have shape {list(sequence.shape)}.")
        sequence = sequence.gather(-1, call["sorter"])
    if not sequence.numel() or not result.numel():
        return result.zero_()
    axes, along = loops(torch.atleast_1d(values).shape), Axis("sequence", sequence.shape[-1])
    nest, dtype = Nest(call.device, [*axes, along]), torch.result_type(sequence, values)
    sought = nest.read(torch.atleast_1d(values), dtype, axes)
    parts = nest.read(sequence, dtype, [*axes[:-1], along])
    output = nest.write(torch.atleast_1d(result), axes=axes)
    nest.allocates(output, 2, torch.int64)
    nest.allocates(parts)
    right = call["right"] or call.get("side") == "right"

    def kernel(tile: Tile) -> None:
        total = tile.write(output).zero_()
        for step in tile.steps():
            pair = step.read(parts).contiguous(), step.read(sought).contiguous()
            total += torch.searchsorted(*pair, right=right)

    nest.run(kernel, walked=[along], passes=30, untimed=[along])
    return result


def isin(call: Call) -> Tensor:
    (elements, tested), invert = call.inputs[:2], call["invert"]
    if not isinstance(tested, Tensor):
        return copy(new(elements.shape, elements, torch.bool), (elements == tested) != invert)
    if not isinstance(elements, Tensor):
        sought = _as_tensor(elements, tested)
        is_held = sought.is_floating_point() or sought.item() == elements
        return ((tested == sought).any() & is_held) != invert
    result, tested = new(elements.shape, elements, torch.bool), tested.reshape(-1)
    if tested.numel() > 1:  # Sorted, each element needs one comparison and not all.
        tested = tested.to(torch.result_type(elements, tested))
        tested = tested[tested == tested].sort().values
    if not tested.numel():
        return result.fill_(invert)
    places = torch.searchsorted(tested, elements).clamp_(max=len(tested) - 1)
    return copy(result, (tested[places] == elements) != invert)


def is_too_long(arguments: Mapping[str, Any], limits: Limits) -> bool:
    """Whether bincount or repeat_interleave passes the limit. Stock reads the values too."""
    if "repeats" in arguments:
        return int(arguments["repeats"].sum()) > limits.max_elements
    longest = int(arguments["self"].max()) + 1 if arguments["self"].numel() else 0
    return max(longest, arguments["minlength"]) > limits.max_elements


def bincount(call: Call) -> Tensor:
    x, weights, least = call.inputs
    checks.ndim(call.label, 1, input=x)
    if x.is_floating_point() or least < 0 or (x.numel() and int(x.min()) < 0):
        raise RuntimeError("bincount: the input and minlength must be non-negative integers.")
    if weights is None:
        weights = x.new_ones((), dtype=torch.int64).expand(x.shape)
    elif weights.shape != x.shape:
        raise RuntimeError("bincount: weights must be 1-D, and as long as the input.")
    dtype = weights.dtype if weights.is_floating_point() else torch.int64  # Or the sums would wrap.
    if call["weights"] is not None and dtype != torch.float32 and not x.is_mps:
        dtype = torch.float64  # As torch does where it has that type.
    counts = new([max(int(x.max()) + 1 if x.numel() else 0, least)], x, dtype).zero_()
    indexing.combine(counts, 0, x, weights)
    return counts


def repeat_interleave(call: Call) -> Tensor:
    repeats, length = call.inputs
    checks.ndim(call.label, 1, repeats=repeats)
    total = int(repeats.sum())
    if (repeats.numel() and int(repeats.min()) < 0) or length not in (None, total):
        raise RuntimeError("repeat_interleave: repeats must not be negative, and sum to the size.")
    places = torch.arange(total, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)


def has_large_integers(arguments: Mapping[str, Any], limits: Limits) -> bool:
    x = arguments["self"]
    return bool(x.numel()) and max(int(x.max()), -int(x.min())) > _EXACT_IN_FLOAT32


def invert_unique(call: Call) -> tuple[Tensor, ...]:
    if call.name not in ("_unique", "_unique2"):
        raise NoTileFits("torch rounds large integers to find the inverse")
    values, _, *counts = call.stock(sorted=True, return_inverse=False)
    return values, torch.searchsorted(values, call["self"].contiguous()), *counts
