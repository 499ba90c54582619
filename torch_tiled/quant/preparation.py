"""Puts quantizers on a model's convolutions and linear layers. The model is never traced."""

import fnmatch
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, fx, nn
from torch.ao.nn import qat
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from torch_tiled.quant.quantizer import FakeQuantize

Model = TypeVar("Model", bound=nn.Module)
Skip = str | type | nn.Module

_OP = "prepare_qat"
# Torch's subclasses that pass their weight through `self.weight_fake_quant`.
_QAT_TYPES: dict[type, type] = {
    nn.Linear: qat.Linear,
    nn.Conv1d: qat.Conv1d,
    nn.Conv2d: qat.Conv2d,
    nn.Conv3d: qat.Conv3d,
}
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYER_TYPES: Any = (*_QAT_TYPES, *_TRANSPOSED)


def prepare_qat(
    model: Model,
    *,
    weight_bits: int = 8,
    activation_bits: int = 8,
    per_channel: bool = True,
    learnable: bool = True,
    method: str = "mse",
    percentile: float = 99.99,
    skip: Skip | Iterable[Skip] = (),
) -> Model:
    """Gives each convolution and linear layer a `FakeQuantize` for its weight and for its input.

    It changes `model` in place and returns it. Run `quant.calibrate` next.

    Args:
        per_channel: Whether each output channel of a weight has its own scale.
        learnable: Whether scales and zero points are parameters.
        method, percentile: How the range of an input is chosen, as in `HistogramObserver`.
        skip: What stays in float, with all inside it: modules, their types, or their names in
            `named_modules()`, which may hold wildcards such as "*.head".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"{_OP}: model must be an nn.Module, but got {type(model).__name__}.")

    # All that may fail comes before the first change to the model.
    planned = []
    for layer in _chosen_layers(model, skip):
        axis = int(isinstance(layer, _TRANSPOSED)) if per_channel else None
        of_weight = FakeQuantize(
            weight_bits, symmetric=True, axis=axis, learnable=learnable, method="minmax"
        )
        of_input = FakeQuantize(
            activation_bits, learnable=learnable, method=method, percentile=percentile
        )
        for quantizer in (of_weight, of_input):
            quantizer.to(layer.weight.device).train(layer.training)
        if not layer.weight.is_meta:
            _calibrate_on(of_weight, layer.weight)
        planned.append((layer, of_weight, of_input))

    # As generated code, the hook needs nothing but torch, and so can stay after `convert`.
    hook = fx.symbolic_trace(_quantize_input).forward
    for layer, of_weight, of_input in planned:
        _attach_to_weight(layer, of_weight)
        # MultiheadAttention reads this layer's weight, but never calls it.
        if not isinstance(layer, NonDynamicallyQuantizableLinear):
            layer.input_fake_quant = of_input
            layer.register_forward_pre_hook(hook, with_kwargs=True)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # Fake-quant ops take dense tensors only.
    return model


def _quantize_input(layer: Any, positional: Any, named: Any) -> tuple[Any, Any]:
    x = (positional + (named.pop("input", None),))[0]  # noqa: RUF005 (fx cannot unpack)
    return (layer.input_fake_quant(x),) + positional[1:], named  # noqa: RUF005


def _attach_to_weight(layer: nn.Module, quantizer: FakeQuantize) -> None:
    if type(layer) in _QAT_TYPES:
        layer.__class__ = _QAT_TYPES[type(layer)]
        layer.weight_fake_quant = quantizer
    else:  # Its forward may do anything with the weight.
        parametrize.register_parametrization(layer, "weight", quantizer, unsafe=True)


def _calibrate_on(quantizer: FakeQuantize, weight: Tensor) -> None:
    quantizer.start_calibration()
    quantizer(weight.detach())
    quantizer.finish_calibration()


def _chosen_layers(model: nn.Module, skip: Skip | Iterable[Skip]) -> list[Any]:
    skipped = _skipped(model, skip)
    layers = []
    for name, layer in model.named_modules():
        if not isinstance(layer, _LAYER_TYPES) or layer in skipped:
            continue
        if hasattr(layer, "weight_fake_quant") or hasattr(layer, "input_fake_quant"):
            raise ValueError(
                f"{_OP}: layer {name!r} has quantizers already. Prepare a model once, or skip it."
            )
        if isinstance(layer.weight, nn.UninitializedParameter):
            raise ValueError(f"{_OP}: lazy layer {name!r} has no weight yet. Run the model once.")
        layers.append(layer)
    if not layers:
        raise ValueError(
            f"{_OP}: this {type(model).__name__} has no convolution or linear layer that is not "
            "skipped. Place quant.FakeQuantize by hand in other layers."
        )
    return layers


def _skipped(model: nn.Module, skip: Skip | Iterable[Skip]) -> set[nn.Module]:
    entries = [skip] if isinstance(skip, Skip) or not isinstance(skip, Iterable) else skip
    named = list(model.named_modules(remove_duplicate=False))
    skipped: set[nn.Module] = set()
    for entry in entries:
        found = [module for name, module in named if _matches(entry, name, module)]
        if not found and not isinstance(entry, type):
            raise ValueError(
                f"{_OP}: skip has {entry!r}, which matches nothing in the model. Pass modules, "
                "their types, or names from model.named_modules()."
            )
        skipped.update(inner for module in found for inner in module.modules())
    return skipped


def _matches(entry: object, name: str, module: nn.Module) -> bool:
    if isinstance(entry, str):
        return name == entry or fnmatch.fnmatchcase(name, entry)
    return isinstance(module, entry) if isinstance(entry, type) else module is entry
