"""Puts quantizers on a model's convolutions and linear layers. The model is never traced."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from torch_tiled.ops.extremes import range_of
from torch_tiled.quant.arguments import Model, Skip, unskipped
from torch_tiled.quant.nf4 import NF4Tensor
from torch_tiled.quant.quantizer import FakeQuantize
from torch_tiled.quant.torch_ao import QAT_TYPES

_OP = "prepare_qat"
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYER_TYPES: Any = (*QAT_TYPES, *_TRANSPOSED)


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
    # All that may fail comes before the first change to the model.
    planned = []
    for name, layer in _chosen_layers(model, skip).items():
        axis = int(isinstance(layer, _TRANSPOSED)) if per_channel else None
        with torch.inference_mode(False):  # Or the model could never be trained.
            of_weight = FakeQuantize(
                weight_bits, symmetric=True, axis=axis, learnable=learnable, method="minmax"
            )
            of_input = FakeQuantize(
                activation_bits, learnable=learnable, method=method, percentile=percentile
            )
            for quantizer in (of_weight, of_input):
                quantizer.to(layer.weight.device).train(layer.training)
        if not layer.weight.is_meta:
            _calibrate_on(of_weight, layer.weight, name)
        planned.append((layer, of_weight, of_input))

    # As generated code, the hook needs nothing but torch, and so can stay after `convert`.
    hook = fx.symbolic_trace(_quantize_input).forward
    for layer, of_weight, of_input in planned:
        if type(layer) in QAT_TYPES:
            layer.__class__ = QAT_TYPES[type(layer)]
            layer.weight_fake_quant = of_weight
        else:  # Its forward may do anything with the weight.
            parametrize.register_parametrization(layer, "weight", of_weight, unsafe=True)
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


def _calibrate_on(quantizer: FakeQuantize, weight: Tensor, name: str) -> None:
    # The observer would take infinity for a mask, which a weight never is.
    if not all(map(math.isfinite, range_of(_OP, weight.detach()) or ())):
        raise RuntimeError(
            f"{_OP}: in the weight of layer {name!r}, there is NaN or infinity. Repair the "
            "checkpoint, or skip the layer."
        )
    quantizer.start_calibration()
    quantizer(weight.detach())
    quantizer.finish_calibration()


def _chosen_layers(model: nn.Module, skip: Skip | Iterable[Skip]) -> dict[str, Any]:
    modules = unskipped(_OP, model, skip)
    layers = {name: each for name, each in modules.items() if isinstance(each, _LAYER_TYPES)}
    for name, layer in layers.items():
        has_ours = any(isinstance(each, FakeQuantize) for each in layer.modules())
        if has_ours or hasattr(layer, "weight_fake_quant"):
            raise ValueError(
                f"{_OP}: layer {name!r} has quantizers already. Prepare a model once, or skip it."
            )
        if isinstance(layer.weight, nn.UninitializedParameter):
            raise ValueError(f"{_OP}: lazy layer {name!r} has no weight yet. Run the model once.")
        if isinstance(layer.weight, NF4Tensor):
            raise ValueError(
                f"{_OP}: layer {name!r} has a frozen NF4 weight. Pass skip=quant.NF4Linear."
            )
    if not layers:
        raise ValueError(
            f"{_OP}: this {type(model).__name__} has no convolution or linear layer that is not "
            "skipped. Place quant.FakeQuantize by hand in other layers."
        )
    return layers
