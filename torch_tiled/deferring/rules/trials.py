"""Torch's own kernel, run on a few elements, checks a call and gives its dtypes and layout."""

from typing import Any

import torch
from torch import Tensor

from torch_tiled.tiling import inside_op, layout
from torch_tiled.tiling.call import Call, map_tensors, tensors_in


def _miniature(tensor: Tensor) -> Tensor:
    order = layout.storage_order(tensor)
    lengths = [
        min(n, 2 if step else 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    stored = torch.ones([lengths[dim] for dim in order], dtype=tensor.dtype, device="cpu")
    return stored.permute(layout.inverse(order)).expand([min(n, 2) for n in tensor.shape])


def trial(call: Call, **changes: Any) -> list[Tensor]:
    """Unlike a meta kernel it imports nothing, and raises what the real call would."""
    with inside_op():
        given = {name: map_tensors(_miniature, call[name]) for name, _ in call.signature.inputs}
        return tensors_in(call.functional(**given | changes))


def dry_results(call: Call) -> list[Tensor]:
    """For ops whose shapes take more than a broadcast to work out."""

    def outline(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    return tensors_in(call.without_data(outline).functional())


def order_of(like: Tensor) -> list[int] | None:
    return None if like.is_contiguous() else layout.storage_order(like)
