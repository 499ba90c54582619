"""Questions about where a tensor's elements lie in its storage."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def span(tensor: Tensor) -> int:
    """Elements of storage from the tensor's first to its last."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def is_plain(tensor: Tensor) -> bool:
    """Contiguous from the start of its storage: the only kind that MPS wraps as it is."""
    return tensor.is_contiguous() and tensor.storage_offset() == 0


def is_dense(tensor: Tensor) -> bool:
    """Contiguous in some order of its dimensions."""
    return tensor.permute(storage_order(tensor)).is_contiguous()


def storage_behind(tensor: Tensor) -> int:
    """Elements from the tensor's first to the end of its storage."""
    storage = Tensor.untyped_storage(tensor)  # A `Deferred`'s own method would build it.
    return storage.nbytes() // tensor.itemsize - int(tensor.storage_offset())


def reach(tensor: Tensor) -> int:
    """How many elements MPS must index to use the tensor: for a view, all storage behind it."""
    return tensor.numel() if is_plain(tensor) else max(tensor.numel(), storage_behind(tensor))


def on_meta(tensor: Tensor) -> Tensor:
    """A meta tensor with the same view of an equally large storage."""
    count = storage_behind(tensor) + int(tensor.storage_offset())
    storage = torch.empty(count, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def is_expanded(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return 0 in strides and any(n > 1 and not s for n, s in zip(tensor.shape, strides, strict=True))


def unexpanded(tensor: Tensor) -> Tensor:
    """The view of `tensor` in which each expanded dimension has length 1 again."""
    return tensor[tuple(slice(0, 1) if step == 0 else slice(None) for step in tensor.stride())]


def distinct_bytes(tensor: Tensor) -> int:
    """Its bytes, with each expanded dimension counted once."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod([n if step else min(n, 1) for n, step in pairs]) * tensor.itemsize


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def coordinates(index: Tensor, dim: int) -> Tensor:
    """Where a `gather` along `dim` reads: on the host, with a row for each dimension."""
    ramps = [torch.arange(length, device="cpu") for length in index.shape]
    rows = [*torch.meshgrid(ramps, indexing="ij")]
    rows[dim] = index.cpu()
    return torch.stack(rows).flatten(1)


def storage_order(tensor: Tensor) -> list[int]:
    """The dimensions, from the longest stride to the shortest. Expanded ones come first."""
    strides = tensor.stride()
    return sorted(range(tensor.dim()), key=lambda dim: (strides[dim] != 0, -strides[dim]))


def can_merge(tensor: Tensor, dim: int) -> bool:
    """Whether dimensions `dim` and `dim + 1` can be viewed as one."""
    shape, strides = tensor.shape, tensor.stride()
    return 1 in (shape[dim], shape[dim + 1]) or strides[dim] == shape[dim + 1] * strides[dim + 1]


def coalesce(tensors: Sequence[Tensor], start: int = 0, stop: int | None = None) -> list[Tensor]:
    """Views of the tensors with as few dimensions in [start, stop) as all of them allow."""
    views = list(tensors)
    for dim in reversed(range(start, (views[0].dim() if stop is None else stop) - 1)):
        if all(can_merge(view, dim) for view in views):
            views = [view.flatten(dim, dim + 1) for view in views]
    return views


def in_any_order(tensor: Tensor) -> Tensor:
    """A view of the values for work that ignores their order: unexpanded, in few dimensions."""
    if tensor.numel() <= 1 or tensor.is_contiguous():
        return tensor.view(-1)
    values = unexpanded(tensor)
    return coalesce([values.permute(storage_order(values))])[0]


def are_in_other_buffers(first: Tensor, second: Tensor) -> bool:
    """An MPS pointer names a buffer and is no address, so only offsets in one buffer compare."""
    return first.is_mps and len({t.untyped_storage().data_ptr() for t in (first, second)}) > 1


def is_same_view(first: Tensor, second: Tensor) -> bool:
    """Whether both name the same elements in the same order."""
    return (
        first.device == second.device
        and not first.is_meta
        and first.data_ptr() == second.data_ptr()
        and not are_in_other_buffers(first, second)
        and first.shape == second.shape
        and all(
            n == 1 or one == other
            for n, one, other in zip(first.shape, first.stride(), second.stride(), strict=True)
        )
    )
