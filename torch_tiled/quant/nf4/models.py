"""Converts a model's linear layers to NF4 and back. Each stays the same object, with its hooks."""

import importlib
import sys
import warnings
from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiled.quant.arguments import Model, Skip, unskipped
from torch_tiled.quant.nf4 import formats, sharding, skeleton
from torch_tiled.quant.nf4.layers import NF4Linear
from torch_tiled.quant.nf4.tensor import NF4Tensor, is_packed, to_nf4


def _class_named(module: str, name: str) -> Any:
    """None unless its library is loaded, and then no model has such a layer."""
    return getattr(sys.modules.get(module), name, None)


def is_conv1d(layer: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return type(layer) is _class_named("transformers.pytorch_utils", "Conv1D")


def _is_linear_4bit(layer: nn.Module) -> bool:
    return isinstance(layer, _class_named("bitsandbytes.nn", "Linear4bit") or ())


def is_convertible(layer: nn.Module) -> bool:
    """Any other subclass of `nn.Linear` has a `forward` of its own, which would be lost."""
    was_updated = type(layer) is NF4Linear and not is_packed(layer._local_weight)
    return type(layer) is nn.Linear or was_updated or is_conv1d(layer) or _is_linear_4bit(layer)


def become_nf4(layer: Any, weight: nn.Parameter) -> None:
    origin = type(layer) if is_conv1d(layer) else getattr(layer, "source_cls", nn.Linear)
    if not issubclass(origin, nn.Linear):
        layer._conv1d_class = origin
    vars(layer).pop("quant_state", None)  # That of a Linear4bit.
    layer.out_features, layer.in_features = weight.shape
    _change_class(layer, NF4Linear)
    layer.weight = weight


def _change_class(layer: Any, kind: type[nn.Module]) -> None:
    layer.__class__ = kind
    if "_old_forward" in vars(layer):  # What a hook of accelerate calls.
        layer._old_forward = MethodType(kind.forward, layer)


def linears_to_nf4(
    model: Model,
    *,
    block_size: int = 64,
    double_quant: bool = False,
    device: torch.device | str | None = None,
    skip: Skip | Iterable[Skip] = (),
) -> Model:
    """Makes every linear layer of `model` an `NF4Linear`, in place, and returns the model.

    It converts `nn.Linear`, transformers' `Conv1D`, and bitsandbytes' `Linear4bit`, which keeps
    its codes. A weight that is tied to any layer that stays dense, such as an embedding, stays
    dense too, and so do peft's adapters. If one weight is refused, no layer changes.

    Args:
        device: Where the converted layers go, by default where they are.
        skip: What stays dense, with all inside it: modules, their types, or their names in
            `named_modules()`, which may hold wildcards such as "*.mlp".
    """
    chosen = set(filter(is_convertible, unskipped("linears_to_nf4", model, skip).values()))
    chosen -= _adapter_layers(model)
    planned = []
    for places in skeleton.places_of_parameters(model):
        layers = [place.owner for place in places if place.name == "weight"]
        is_one_kind = len(set(map(is_conv1d, layers))) == 1
        if len(layers) == len(places) and chosen.issuperset(layers) and is_one_kind:
            try:
                weight = _quantized(layers[0], model, block_size, double_quant, device)
            except (TypeError, ValueError) as error:
                name = places[0].key.rpartition(".")[0]
                raise type(error)(f"linears_to_nf4: in layer {name!r}, {error}") from None
            planned.append((layers, nn.Parameter(weight, requires_grad=False)))
    if not planned:
        warnings.warn(
            f"linears_to_nf4: nothing was converted, as this {type(model).__name__} has no plain "
            "linear layer that is neither skipped nor tied. Replace other layers by NF4Linear.",
            stacklevel=2,
        )
        return model

    for layers, parameter in planned:
        for layer in layers:
            dtype = parameter.dtype if _is_linear_4bit(layer) else None  # It casts its bias.
            become_nf4(layer, parameter)
            layer.to(device=device, dtype=dtype)
    _orient(filter(_adapts_conv1d, model.modules()), fan_in_fan_out=False)
    skeleton.complete_after_loading(model)
    _tell_transformers(model)
    return model


def _adapter_layers(model: nn.Module) -> set[nn.Module]:
    """Those that peft trains."""
    return {
        layer
        for module in model.modules()
        for name, child in module.named_children()
        if name in getattr(type(module), "adapter_layer_names", ())
        for layer in child.modules()
    }


def _quantized(
    layer: Any, model: nn.Module, block_size: int, double_quant: bool, device: Any
) -> Tensor:
    weight = layer.weight
    if getattr(weight, "quant_state", None) is not None:
        packed = NF4Tensor.from_bitsandbytes(weight)
        # A Linear4bit takes input of any dtype, so only the model tells which it gets.
        dense = (each for each in model.parameters() if type(each) is nn.Parameter)
        return packed.to(device, next(dense, packed).dtype)
    if _is_linear_4bit(layer):
        weight = weight.detach().as_subclass(Tensor)
    values = weight.T if is_conv1d(layer) else weight
    return to_nf4(values, block_size=block_size, double_quant=double_quant, device=device)


def linears_to_dense(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Makes every NF4 weight of `model` dense, in place, and returns the model.

    Each `NF4Linear` becomes an `nn.Linear`, or the `Conv1D` that it was, and stays frozen. Adapters
    stay on top, so merging them afterwards loses nothing to NF4.

    Args:
        dtype: That of the new weights and their biases, by default the one that they stand for.
            No other layer is cast.
    """
    op = "linears_to_dense"
    modules = unskipped(op, model, ())
    formats.check_dtype(op, dtype or torch.float32)
    for name, module in modules.items():
        _check_can_be_dense(op, name, module)
    adapted = [module for module in modules.values() if _adapts_conv1d(module)]

    for places in skeleton.places_of_parameters(model):
        weight = places[0].tensor
        is_own = isinstance(places[0].owner, NF4Linear) and places[0].name == "weight"
        if is_own or isinstance(weight, NF4Tensor):
            values = weight.dequantize(dtype) if is_packed(weight) else weight.detach().to(dtype)
            if getattr(places[0].owner, "_conv1d_class", None):
                values = values.T.contiguous()
            parameter = nn.Parameter(values, requires_grad=False)
            for place in places:
                setattr(place.owner, place.name, parameter)
    for layer in modules.values():
        if isinstance(layer, NF4Linear):
            if layer._conv1d_class:
                vars(layer).update(nf=layer.out_features, nx=layer.in_features)
            _change_class(layer, vars(layer).pop("_conv1d_class", nn.Linear))
            layer.to(dtype=dtype)
    _orient(adapted, fan_in_fan_out=True)
    _tell_transformers(model)
    return model


def _adapts_conv1d(module: Any) -> bool:
    base = module.get_base_layer() if hasattr(type(module), "get_base_layer") else None
    return isinstance(base, NF4Linear) and base._conv1d_class is not None


def _orient(adapters: Iterable[nn.Module], *, fan_in_fan_out: bool) -> None:
    """Tells peft's layers which way the weight of a Conv1D now lies."""
    for part in (part for adapter in adapters for part in adapter.modules()):
        if hasattr(part, "fan_in_fan_out"):
            vars(part)["fan_in_fan_out"] = fan_in_fan_out


def _takes_conv1d(adapter: nn.Module) -> bool:
    """Some, such as OFT, have `fan_in_fan_out` and ignore it. Their code never names the class."""
    package = type(adapter).__module__.rpartition(".")[0]
    is_known = any(_class_named(f"{package}.{file}", "Conv1D") for file in ("layer", "model"))
    return is_known and hasattr(adapter, "fan_in_fan_out")


def _check_can_be_dense(op: str, name: str, module: nn.Module) -> None:
    if isinstance(module, NF4Linear) and sharding.is_dtensor(module.weight):
        raise ValueError(
            f"{op}: layer {name!r} is sharded. Load the full state dict into a model that is not."
        )
    if isinstance(module, NF4Linear) and type(module) is not NF4Linear:
        raise TypeError(
            f"{op}: layer {name!r} is a {type(module).__name__}, which has no dense counterpart. "
            "Build the dense model, and load this one's state dict into it."
        )
    if _adapts_conv1d(module) and not _takes_conv1d(module):
        raise TypeError(
            f"{op}: layer {name!r} was a Conv1D, and its adapter cannot take one. Use LoRA, or "
            "another adapter that peft allows on a dense Conv1D."
        )


def _tell_transformers(model: nn.Module) -> None:
    """So that `save_pretrained` writes what the layers now are."""
    # That module came with version 5, whose way of loading our quantizer builds on.
    if "transformers.core_model_loading" in sys.modules:
        importlib.import_module("torch_tiled.transformers.quantizer").match_layers(model)
