"""The ops that DTensor and DistributedDataParallel need. Each moves only packed data.

They go by name, since they exist only once torch.distributed has loaded them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.nf4_layout import Packed
from torch_tiled.quant.nf4 import sharding
from torch_tiled.quant.nf4.tensor import NF4Tensor, handles, packed_of, standalone


@handles("c10d.broadcast_.default")
def _broadcast(tensors: list[NF4Tensor], *others: Any) -> Any:
    """Every rank must pass an NF4Tensor of the same layout."""
    if len(tensors) != 1 or tensors[0]._shares_scales:
        return NotImplemented
    for part in packed_of(tensors[0]).tensors():
        _, work = torch.ops.c10d.broadcast_([part], *others)
        torch.distributed.Work.unbox(work).wait()
    return tensors, work


@handles("aten.constant_pad_nd.default")
def _pad_rows(weight: NF4Tensor, padding: Sequence[int], value: float = 0) -> Any:
    if weight._shard is None or len(padding) != 2 * weight.dim() or any(padding[:-1]) or value:
        return NotImplemented
    shape = [len(weight) + padding[-1], *weight.shape[1:]]
    packed = sharding.extended(packed_of(weight), math.prod(shape))
    return NF4Tensor(packed, shape, weight.dtype, False, weight._shard)


@handles("_c10d_functional.all_gather_into_tensor.default")
def _all_gather(shard: NF4Tensor, ranks: int, group: Any) -> NF4Tensor:
    def gather(tensor: Tensor) -> Tensor:
        collectives = torch.ops._c10d_functional
        return collectives.wait_tensor(collectives.all_gather_into_tensor(tensor, ranks, group))

    shape = (len(shard) * ranks, *shard.shape[1:])
    if ranks > 1 and shard.numel() % shard.block_size:
        raise sharding.misaligned(shard.numel(), shape, shard.block_size)
    whole = standalone(shard).map(gather)
    if whole.offset is None:
        return NF4Tensor(whole, shape, shard.dtype)
    if shard.numel() % whole.group_elements == 0 and len(set(whole.offset.tolist())) == 1:
        return NF4Tensor(whole._replace(offset=whole.offset[:1]), shape, shard.dtype)
    scales = sharding.joined_scales(whole.tensors(), ranks)
    return NF4Tensor(Packed(whole.codes, scales, None, None, whole.block_size), shape, shard.dtype)


@handles("_c10d_functional.wait_tensor.default", "_c10d_functional._wrap_tensor_autograd.default")
def _wait(gathered: NF4Tensor) -> NF4Tensor:
    return gathered
