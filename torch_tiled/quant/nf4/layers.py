"""A linear layer with a frozen NF4 weight."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiled import internals
from torch_tiled.backends.shared.nf4_layout import LEVELS, divide_up
from torch_tiled.ops import nf4 as ops
from torch_tiled.quant.nf4 import exchange, formats
from torch_tiled.quant.nf4.sharding import Shard, is_dtensor, misaligned
from torch_tiled.quant.nf4.tensor import NF4Tensor, is_packed, nf4_linear

# In a state dict, this entry tells which way a square weight of a former Conv1D lies.
TRANSPOSED = "_weight_is_transposed"


class NF4Linear(nn.Linear):
    """`nn.Linear` with a frozen NF4 weight, which is decoded a few megabytes at a time.

    Gradients reach the input and the bias. `load_state_dict` takes dense checkpoints, NF4 ones and
    those of bitsandbytes' `Linear4bit`. Once an update has made its weight dense, it acts as
    `nn.Linear` does.
    """

    __module__ = "torch_tiled.quant.nf4_layers"  # Its name in what users have pickled.

    weight: Any  # An NF4Tensor, or under `fully_shard` a DTensor of them.
    # If it was transformers' Conv1D, whose dense weight is transposed.
    _conv1d_class: type[nn.Module] | None = None
    _weight_is_transposed = None  # FSDP looks up each key of a state dict as an attribute.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        block_size: int = 64,
        double_quant: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        dtype = dtype or torch.get_default_dtype()
        formats.check_dtype("NF4Linear", dtype)
        formats.check_block_size("NF4Linear", block_size)
        if min(in_features, out_features) < 0:
            raise RuntimeError(
                f"NF4Linear: sizes cannot be negative, but got {in_features} and {out_features}."
            )
        self.in_features, self.out_features = in_features, out_features
        biases = torch.empty(out_features, dtype=dtype, device=device)
        packed = ops.zeros(out_features * in_features, block_size, double_quant, biases.device)
        weight = NF4Tensor(packed, (out_features, in_features), dtype)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_parameter("bias", nn.Parameter(biases) if bias else None)
        self.reset_parameters()

    @property
    def _local_weight(self) -> NF4Tensor:
        return internals.shard_of(self.weight) if is_dtensor(self.weight) else self.weight

    def reset_parameters(self) -> None:
        """Draws codes at random, for weights in the range of `nn.Linear`'s."""
        bound, weight = 1 / math.sqrt(max(self.in_features, 1)), self._local_weight
        if not is_packed(weight):
            return super().reset_parameters()
        weight.codes.random_(len(LEVELS) ** 2)
        if weight.group_scales is None or weight.offset is None:
            weight.scales.fill_(bound)
        else:
            weight.group_scales.zero_()
            weight.offset.fill_(bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        linear = nf4_linear if is_packed(self.weight) else nn.functional.linear
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        if not is_packed(weight := self._local_weight):
            return f"{super().extra_repr()}, dense"
        layout = f"block_size={weight.block_size}, double_quant={weight.double_quant}"
        return f"{super().extra_repr()}, {layout}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and is_dtensor(value):
            self._check_shard(value)
            _tell_shard_its_mesh(value)
        super().__setattr__(name, value)

    def _check_shard(self, weight: Any) -> None:
        whole = self._parameters.get("weight")
        if isinstance(whole, NF4Tensor) and not isinstance(internals.shard_of(weight), NF4Tensor):
            sides = zip(weight.device_mesh.shape, weight.placements, strict=True)
            ranks = math.prod(side for side, placement in sides if placement.is_shard())
            rows = divide_up(len(whole), ranks)
            raise misaligned(rows * whole.shape[1], whole.shape, whole.block_size)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        key = f"{prefix}weight"
        if self._conv1d_class and key in destination and not keep_vars:
            if _is_dense_matrix(destination[key]):
                destination[key] = destination[key].T
            elif self.in_features == self.out_features:  # A dense layer refuses the extra entry.
                destination[prefix + TRANSPOSED] = torch.tensor(True, device="cpu")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        key, assigns = f"{prefix}weight", metadata.get("assign_to_params_buffers", False)
        if f"{prefix}SCB" in state_dict:
            raise exchange.not_nf4(key, "8-bit")
        if key in state_dict and (extras := [k for k in state_dict if k.startswith(f"{key}.")]):
            quant_state = {name: state_dict.pop(name) for name in extras}
            state_dict[key] = NF4Tensor(
                *exchange.from_bitsandbytes(key, state_dict[key], quant_state)
            )
        source: Any = state_dict.get(key)
        is_marked = state_dict.pop(prefix + TRANSPOSED, None) is not None
        is_as_conv1d = _is_dense_matrix(source) and source.shape == self.weight.shape[::-1]
        if self._conv1d_class and is_as_conv1d and not is_marked:
            state_dict[key] = source = state_dict[key].T
        if isinstance(source, Tensor) and source.shape == self.weight.shape:
            if is_dtensor(self.weight) and not is_dtensor(source):
                state_dict[key] = source = _own_rows(source, self.weight)
            local = internals.shard_of(source) if is_dtensor(source) else source
            is_ready = is_packed(source) or not is_packed(self._local_weight)
            if assigns and not is_ready:
                state_dict[key] = self._quantized(source, local)
        bias = state_dict.get(f"{prefix}bias")
        if is_dtensor(self.bias) and type(bias) is Tensor and bias.shape == self.bias.shape:
            state_dict[f"{prefix}bias"] = _own_rows(bias, self.bias)
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)

    @torch.no_grad()
    def _quantized(self, source: Tensor, local: Tensor) -> Tensor:
        """A weight like this layer's, in the dtype and on the device of the source."""
        weight = torch.empty_like(self._local_weight, dtype=local.dtype, device=local.device)
        weight.copy_(local)
        return internals.spread_like(weight, self.weight) if is_dtensor(source) else weight


def _is_dense_matrix(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.dim() == 2


def _tell_shard_its_mesh(weight: Any) -> None:
    """A DTensor hands `copy_` to its local tensor with no word of the other ranks."""
    mesh_dims = [dim for dim, each in enumerate(weight.placements) if each.is_shard(0)]
    if isinstance(local := internals.shard_of(weight), NF4Tensor) and len(mesh_dims) == 1:
        shard = local._shard or Shard(tuple(weight.shape), local.double_quant)
        local._shard = dataclasses.replace(shard, mesh=weight.device_mesh, mesh_dim=mesh_dims[0])


def _own_rows(whole: Tensor, like: Any) -> Tensor:
    """A DTensor over this rank's part of a tensor that every rank has, with no copy."""
    for dim, placement in enumerate(like.placements):
        if placement.is_shard():
            length = divide_up(whole.shape[placement.dim], like.device_mesh.size(dim))
            start = length * like.device_mesh.get_local_rank(dim)
            whole = whole[(*[slice(None)] * placement.dim, slice(start, start + length))]
    return internals.spread_like(whole.detach(), like)
