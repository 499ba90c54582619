"""Small answers about all the elements: where they are, how they spread, which has a rank."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared import keys
from torch_tiled.deferring.graph import boxes, passes, views
from torch_tiled.deferring.graph.node import Node, cell_volume
from torch_tiled.deferring.graph.picks import Nonzeros
from torch_tiled.deferring.rules import slices
from torch_tiled.deferring.rules.reductions import unmerged
from torch_tiled.deferring.rules.trials import trial
from torch_tiled.deferring.tensor import is_large, node_of, result
from torch_tiled.deferring.thresholds import thread
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.results import require_room

_ROUNDINGS: dict[str, Any] = {"lower": math.floor, "higher": math.ceil, "nearest": round}


def equal(call: Call) -> bool:
    first, second, *tolerances = call.inputs
    if call.name == "allclose":
        return bool(first.isclose(second, *tolerances).all())
    return first.shape == second.shape and bool(first.eq(second).all())


def _flat_indices(mask: Tensor, box: boxes.Box, node: Node) -> Tensor:
    """Of the true elements of a block."""
    places, strides = mask.nonzero(), views.contiguous_strides(node.shape)
    terms = ((places[:, dim] + box[dim][0]) * stride for dim, stride in enumerate(strides))
    return sum(terms, places.new_zeros(len(places)))


def _unflattened(x: Tensor) -> Node:
    """Its elements in the same order, in the shape that gives the best blocks."""
    return unmerged(node_of(x), [*range(x.dim())])[0]


def _collected(call: Call, most_bytes: float) -> Tensor | None:
    """The indices of the true elements, unless they take more than this."""
    x, whole, parts, count = call["self"], _unflattened(call["self"]), [], 0
    for box, (block,) in passes.over(whole, copies=4):
        parts.append(_flat_indices(block, box, whole))
        count += len(parts[-1])
        if 8 * count * x.dim() > most_bytes:
            return None
        require_room(call.label, [count, x.dim()], torch.int64, x.device)
    return torch.stack(views.unravelled(torch.cat(parts).sort().values, x.shape), 1)


def nonzero(call: Call) -> Any:
    """Many indices stay deferred, with a count for each row. A few are collected from blocks."""
    # The size of the result is known only after counting, and the count itself must start nothing.
    x, least, thread.start_above = call["self"], thread.start_above, None
    most = thread.terms.threshold
    may_stay = x.dim() > 1 and x.numel() * x.dim() * 8 > most >= 8 * x.shape[:-1].numel()
    if is_large(x) and (found := _collected(call, most if may_stay else math.inf)) is not None:
        return found
    if not may_stay:
        return NotImplemented
    node = Nonzeros(node_of(x), x.count_nonzero(-1).cpu().reshape(-1).cumsum(0))
    thread.start_above = least
    return result(node) if node.nbytes > most or least is not None else NotImplemented


def masked_select(call: Call) -> Tensor:
    trial(call)
    x, mask = torch.broadcast_tensors(*call.inputs)
    return torch.ops.aten.index(x, [mask])


def histc(call: Call) -> Any:
    x, bins, low, high = call.inputs
    if low == high:
        low, high = (each.item() for each in x.aminmax())
        low, high = (low - 1, high + 1) if low == high else (low, high)
    total = torch.zeros(bins, dtype=torch.int64, device=x.device)
    for _, (block,) in passes.over(_unflattened(x)):
        values = block.to(torch.promote_types(x.dtype, torch.float32)).reshape(-1)
        for part in values.split(2**24):  # A float counts no further.
            total += part.histc(bins, low, high).long()
    return total.to(x.dtype)


def _digits(node: Node, box: boxes.Box, block: Tensor, bits: int) -> Iterator[Tensor]:
    """The digits of each element's key and then of its flat index, which order it among equals."""
    wide = torch.float32 if node.dtype.is_floating_point else torch.int32
    key = keys.keys_of(block.to(wide if node.dtype.itemsize < 4 else node.dtype))
    top, most = 8 * key.itemsize - bits, 2**bits - 1
    yield (key >> top) + 2 ** (bits - 1)
    yield from ((key >> shift) & most for shift in range(top - bits, -1, -bits))
    flat = _flat_indices(torch.ones_like(block, dtype=torch.bool), box, node).view(block.shape)
    yield from ((flat >> shift) & most for shift in range(64 - bits, -1, -bits))


def _with_rank(x: Tensor, rank: int) -> Tensor:
    """The flat index of the element that a stable sort puts there. Each pass fixes one digit."""
    node, prefix, count = _unflattened(x), list[int](), x.numel()
    bits = 16 if cell_volume(torch.int64, x.device) >= 2**14 else 8  # So that the counts fit.

    def candidates() -> Iterator[tuple[boxes.Box, Tensor, Tensor, Iterator[Tensor]]]:
        """Each block, a mask of its elements that start with `prefix`, and their other digits."""
        for box, (block,) in passes.over(node, copies=6):
            digits, mask = _digits(node, box, block, bits), torch.ones_like(block, dtype=torch.bool)
            for digit in prefix:
                mask &= next(digits) == digit
            yield box, block, mask, digits

    while count > cell_volume(x.dtype, x.device):
        counts = torch.zeros(2**bits, dtype=torch.int64, device=x.device)
        for _, _, mask, digits in candidates():
            chosen = next(digits)[mask] if prefix else next(digits).reshape(-1)
            found = chosen.bincount()
            counts[: len(found)] += found
        ends = counts.cpu().cumsum(0)
        prefix.append(int(torch.searchsorted(ends, rank, right=True)))
        count = int(counts[prefix[-1]])
        rank -= int(ends[prefix[-1]]) - count
    parts = [(_flat_indices(mask, box, node), block[mask]) for box, block, mask, _ in candidates()]
    flat, values = (torch.cat(each) for each in zip(*parts, strict=True))
    flat, order = flat.sort()
    return flat[values[order].sort(stable=True).indices[rank]]


def ranked(call: Call) -> Any:
    """`kthvalue`, `median` and `nanmedian`."""
    x, dim = call["self"], call.get("dim")
    likes = trial(call, k=1)
    if not 1 <= call.get("k", 1) <= (x.numel() if dim is None else x.shape[dim]):
        raise RuntimeError(f"kthvalue: selected number k out of range for dimension {dim}.")
    if dim is not None and x.shape[dim] < x.numel():
        return slices.along_dim(call)
    rank = call.get("k", 0) - 1
    if rank < 0:
        count = x.numel() - (int(x.isnan().sum()) if x.is_floating_point() else 0)
        takes_nan = not count or (count < x.numel() and call.name == "median")
        rank = count if takes_nan else (count - 1) // 2
    flat = _with_rank(x, rank).view(likes[0].shape)
    value = torch.ops.aten.index(x, views.unravelled(flat.view(1), x.shape)).view(flat.shape)
    return value if dim is None else (value, flat)


def quantile(call: Call) -> Callable[[], Tensor] | None:
    """Of all the elements, from two ranks for each. Along a dimension torch's own sort serves."""
    x, dim = call["self"], call["dim"]
    if call.signature.outs or (dim is not None and x.shape[dim] < x.numel()):
        return None

    def compute() -> Tensor:
        q = call["q"]
        shares = q if isinstance(q, Tensor) else torch.tensor(q, dtype=torch.float64, device="cpu")
        like = call.stock(self=torch.zeros([1] * x.dim(), dtype=x.dtype, device=x.device))
        flat, count = x.reshape(-1), x.numel() - int(x.isnan().sum())
        found = []
        for share in shares.reshape(-1):
            place = float(share) * (count - 1)
            if not count or (count < x.numel() and call.name == "quantile"):
                place = x.numel() - 1
            rounded = _ROUNDINGS.get(call["interpolation"])
            ranks = {rounded(place)} if rounded else {math.floor(place), math.ceil(place)}
            ends = [flat.kthvalue(rank + 1).values for rank in sorted(ranks)]
            weight = 0.5 if call["interpolation"] == "midpoint" else place % 1
            if share.requires_grad and call["interpolation"] == "linear":
                weight = weight + (share - share.detach()) * (count - 1)
            found.append(ends[0].lerp(ends[-1], weight) if len(ends) > 1 else ends[0])
        return torch.stack(found).view(like.shape) if found else like

    return compute
