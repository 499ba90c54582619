"""topk. Its gradient is a scatter, which indexing.py covers."""

import torch
from torch import Tensor

from torch_tiled.backends.portable import topk as portable
from torch_tiled.ops import checks
from torch_tiled.overrides import results
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import layout, limits_for, run

_TILE_COLUMNS_PER_K = 32  # A tile's scratch is about that of sorting this many, for each of the k.


def _is_safe(tensor: Tensor, k: int, *options: int, **outs: Tensor) -> bool:
    limits = limits_for(tensor.device)
    if not (limits.admits(tensor) and all(map(limits.admits, outs.values()))):
        return False
    if not tensor.is_mps:
        return True
    # Where k is so large that tiles could not keep the budget either, torch may as well try.
    sortable = limits.budget // portable.sorting_bytes(tensor.dtype)
    return tensor.numel() <= sortable or k * _TILE_COLUMNS_PER_K > sortable


@override("topk", "topk", "topk.values", is_safe=_is_safe)
def _topk(
    tensor: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    values: Tensor | None = None,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    dim = checks.dimension("topk", dim, tensor)
    source = torch.atleast_1d(tensor)
    if not 0 <= k <= source.shape[dim]:
        raise RuntimeError(
            f"topk: selected index k out of range: k is {k}, but dim {dim} has "
            f"{source.shape[dim]} elements."
        )
    if tensor.is_complex() or tensor.dtype == torch.bool:
        raise RuntimeError(f"topk does not support {tensor.dtype}. Cast it to a real number type.")
    shape = [k if each == dim else n for each, n in enumerate(tensor.shape)]
    values = results.out_or_new("topk", values, shape, tensor.dtype, [tensor])
    indices = results.out_or_new("topk", indices, shape, torch.int64, [tensor])
    if values.numel():
        views = [torch.atleast_1d(each).movedim(dim, -1) for each in (tensor, values, indices)]
        source, best, where = layout.coalesce(views, stop=source.dim() - 1)
        run("topk", portable.topk(source, best, where, largest))
    return values, indices
