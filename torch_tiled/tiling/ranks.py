"""The collectives of ops that run on a `torch.distributed` group."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")
Group = Any  # A ProcessGroup, which builds of torch without distributed support lack.


def gather_objects(value: Value, group: Group) -> list[Value]:
    """Every rank's `value`, in the order of the ranks."""
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, value, group=group)
    return gathered


def gather_tensors(tensor: Tensor, group: Group) -> list[Tensor]:
    """Every rank's `tensor`, which must all have one shape and dtype."""
    # No backend communicates from MPS memory.
    sent = (tensor.cpu() if tensor.is_mps else tensor).contiguous()
    gathered = [torch.empty_like(sent) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, sent, group=group)
    return [each.to(tensor.device) for each in gathered]


def sum_tensors(tensor: Tensor, group: Group) -> Tensor:
    """Replaces each rank's `tensor`, which must not be on MPS, by the sum of them all."""
    dist.all_reduce(tensor, group=group)
    return tensor


@contextmanager
def failing_together(group: Group | None) -> Iterator[None]:
    """If the block raises on any rank it raises on all, so that none waits in a collective."""
    if group is None:
        yield
        return
    try:
        yield
    except Exception as error:
        gather_objects((type(error), str(error)), group)
        raise
    failures: list[Any] = gather_objects(None, group)
    for rank, failure in enumerate(failures):
        if failure is not None:
            kind, message = failure
            raise kind(f"rank {rank}: {message}")
