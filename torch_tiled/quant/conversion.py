"""Turns a trained model's quantizers into torch's own fake-quant ops."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_tiled import internals
from torch_tiled.quant.arguments import Model, check_model
from torch_tiled.quant.quantizer import FakeQuantize


def convert(model: Model) -> Model:
    """A copy of `model` in which each `FakeQuantize` is one stock op with a fixed grid.

    It gives the same values, `torch.export` takes it, and it needs nothing of this package.
    """
    check_model("convert", model)
    found = {name: each for name, each in model.named_modules() if isinstance(each, FakeQuantize)}
    if not found:
        raise ValueError(
            f"convert: this {type(model).__name__} has no quantizers. Run quant.prepare_qat first."
        )
    replacements: dict[int, Any] = {id(each): _stock(name, each) for name, each in found.items()}
    _allow_dynamic_shapes()
    return copy.deepcopy(model, memo=replacements)


@functools.cache  # Also keeps the library, and with it the kernels, alive.
def _allow_dynamic_shapes() -> torch.library.Library:
    """Torch's fake-quant ops have no meta kernel, so export would take fixed shapes only."""

    def values_and_mask(x: Tensor, *grid: object) -> tuple[Tensor, Tensor]:
        return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)

    library = torch.library.Library("aten", "IMPL")
    for name in (
        "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
        "fake_quantize_per_channel_affine_cachemask",
    ):
        if not internals.has_kernel(internals.find_op(name), "Meta"):
            library.impl(name, values_and_mask, "Meta")
    return library


def _stock(name: str, quantizer: FakeQuantize) -> nn.Module:
    if not quantizer.enabled:
        return nn.Identity()
    if not quantizer.is_calibrated:
        raise RuntimeError(
            f"convert: {name!r} is not calibrated. Run quant.calibrate(model, batches) on batches "
            "that reach it, or skip its layer in prepare_qat."
        )
    op = _StockOp(quantizer)
    if not op.scale.isfinite().all():
        raise RuntimeError(
            f"convert: {name!r} has a scale that is not finite, so training has diverged. Go back "
            "to a checkpoint, and lower the learning rate."
        )
    return fx.symbolic_trace(op).train(quantizer.training)  # The result's class is torch's.


class _StockOp(nn.Module):
    def __init__(self, quantizer: FakeQuantize) -> None:
        super().__init__()
        self.scale, self.zero_point = map(nn.Buffer, quantizer.calculate_qparams())
        self.axis, self.levels = quantizer.axis, (quantizer.quant_min, quantizer.quant_max)

    def forward(self, x: Tensor) -> Tensor:
        grid = self.scale, self.zero_point
        if self.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, *grid, *self.levels)
        axis = self.axis if self.axis >= 0 else x.dim() + self.axis
        return torch.fake_quantize_per_channel_affine(x, *grid, axis, *self.levels)
