"""A linear layer with a frozen NF4 weight, and the conversion of a model's layers to it."""

import dataclasses
import math
import sys
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_tiled.backends.shared.nf4_layout import LEVELS
from torch_tiled.ops import nf4 as ops
from torch_tiled.quant import nf4_format
from torch_tiled.quant.nf4 import NF4Tensor, nf4_linear, to_nf4, wrap
from torch_tiled.quant.nf4_sharding import Shard
from torch_tiled.quant.skipping import Skip, unskipped

Model = TypeVar("Model", bound=nn.Module)


def _is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and needless until then.
    return module is not None and isinstance(value, module.DTensor)


class NF4Linear(nn.Linear):
    """`nn.Linear` with a frozen NF4 weight, which is never dense as a whole.

    Gradients reach the input and the bias. `load_state_dict` takes dense checkpoints, NF4 ones and
    those of bitsandbytes' `Linear4bit`.
    """

    weight: Any  # An NF4Tensor, or under `fully_shard` a DTensor of them.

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
        nf4_format.check_dtype("NF4Linear", dtype)
        nf4_format.check_block_size("NF4Linear", block_size)
        if min(in_features, out_features) < 0:
            raise RuntimeError(
                f"NF4Linear: sizes cannot be negative, but got {in_features} and {out_features}."
            )
        self.in_features, self.out_features = in_features, out_features
        biases = torch.empty(out_features, dtype=dtype, device=device)
        packed = ops.zeros(out_features * in_features, block_size, double_quant, biases.device)
        weight = wrap(packed, (out_features, in_features), dtype)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_parameter("bias", nn.Parameter(biases) if bias else None)
        self.reset_parameters()

    @property
    def _local_weight(self) -> NF4Tensor:
        return self.weight._local_tensor if _is_sharded(self.weight) else self.weight

    def reset_parameters(self) -> None:
        """Draws codes at random, for weights in the range of `nn.Linear`'s."""
        bound, weight = 1 / math.sqrt(max(self.in_features, 1)), self._local_weight
        weight.codes.random_(len(LEVELS) ** 2)
        if weight.group_scales is None or weight.offset is None:
            weight.scales.fill_(bound)
        else:
            weight.group_scales.zero_()
            weight.offset.fill_(bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        return nf4_linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        weight = self._local_weight
        layout = f"block_size={weight.block_size}, double_quant={weight.double_quant}"
        return f"{super().extra_repr()}, {layout}"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight" and _is_sharded(value):
            self._tell_shard_its_mesh()

    def _tell_shard_its_mesh(self) -> None:
        """A DTensor hands `copy_` to its local tensor with no word of the other ranks."""
        weight, local = self.weight, self._local_weight
        mesh_dims = [dim for dim, each in enumerate(weight.placements) if each.is_shard(0)]
        if isinstance(local, NF4Tensor) and len(mesh_dims) == 1:
            shard = local._shard or Shard(tuple(weight.shape), local.double_quant)
            local._shard = dataclasses.replace(
                shard, mesh=weight.device_mesh, mesh_dim=mesh_dims[0]
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any
    ) -> None:
        key, assigns = f"{prefix}weight", metadata.get("assign_to_params_buffers", False)
        if key in state_dict and (extras := [k for k in state_dict if k.startswith(f"{key}.")]):
            quant_state = {name: state_dict.pop(name) for name in extras}
            state_dict[key] = NF4Tensor.from_bitsandbytes(state_dict[key], quant_state)
        source = state_dict.get(key)
        if isinstance(source, Tensor) and source.shape == self.weight.shape:
            if _is_sharded(self.weight) and not _is_sharded(source):
                state_dict[key] = source = _own_rows(source, self.weight)
            local = source._local_tensor if _is_sharded(source) else source  # type: ignore[attr-defined]
            if assigns and (_is_sharded(source) or not isinstance(source, NF4Tensor)):
                state_dict[key] = self._quantized(source, local)
        bias = state_dict.get(f"{prefix}bias")
        if _is_sharded(self.bias) and type(bias) is Tensor and bias.shape == self.bias.shape:
            state_dict[f"{prefix}bias"] = _own_rows(bias, self.bias)
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)

    @torch.no_grad()
    def _quantized(self, source: Tensor, local: Tensor) -> Tensor:
        """A weight like this layer's, in the dtype and on the device of the source."""
        weight = torch.empty_like(self._local_weight, dtype=local.dtype, device=local.device)
        weight.copy_(local)
        return _spread_like(weight, self.weight) if _is_sharded(source) else weight


def _spread_like(local: Tensor, like: Any) -> Tensor:
    """`DTensor.from_local`, which would also move a dense weight to the mesh's device at once."""
    meta = like._spec.tensor_meta._replace(dtype=local.dtype)
    return type(like)(local, like._spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)


def _own_rows(whole: Tensor, like: Any) -> Tensor:
    """A DTensor over this rank's part of a tensor that every rank has, with no copy."""
    for dim, placement in enumerate(like.placements):
        if placement.is_shard():
            length = -(-whole.shape[placement.dim] // like.device_mesh.size(dim))
            start = length * like.device_mesh.get_local_rank(dim)
            whole = whole[(*[slice(None)] * placement.dim, slice(start, start + length))]
    return _spread_like(whole.detach(), like)


def linears_to_nf4(
    model: Model,
    *,
    block_size: int = 64,
    double_quant: bool = False,
    device: torch.device | str | None = None,
    skip: Skip | Iterable[Skip] = (),
) -> Model:
    """Makes every `nn.Linear` of `model` an `NF4Linear`, in place, and returns the model.

    If one weight is refused, no layer changes. Subclasses of `nn.Linear` stay dense, and so does a
    weight that is tied to any layer that stays dense, such as an embedding.

    Args:
        device: Where the converted layers go, by default where they are.
        skip: What stays dense, with all inside it: modules, their types, or their names in
            `named_modules()`, which may hold wildcards such as "*.mlp".
    """
    modules = unskipped("linears_to_nf4", model, skip)
    layers = {name: module for name, module in modules.items() if type(module) is nn.Linear}
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(False))
    converted_owners = Counter(id(layer.weight) for layer in layers.values())

    weights: dict[int, nn.Parameter] = {}
    for name, layer in layers.items():
        key = id(layer.weight)
        if key not in weights and owners[key] == converted_owners[key]:
            try:
                weight = to_nf4(
                    layer.weight, block_size=block_size, double_quant=double_quant, device=device
                )
            except (TypeError, ValueError) as error:
                raise type(error)(f"linears_to_nf4: in layer {name!r}, {error}") from None
            weights[key] = nn.Parameter(weight, requires_grad=False)
    if not weights:
        warnings.warn(
            f"linears_to_nf4: nothing was converted, as this {type(model).__name__} has no plain "
            "nn.Linear that is neither skipped nor tied. Replace other layers by NF4Linear.",
            stacklevel=2,
        )

    for layer, key in [(layer, id(layer.weight)) for layer in layers.values()]:
        if key in weights:
            layer.__class__ = NF4Linear  # The same object, so its hooks and other owners follow.
            layer.weight = weights[key]
            if device is not None:
                layer.to(device)
    return model
