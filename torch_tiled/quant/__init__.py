"""Quantization in bounded memory. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch_tiled.quant.calibration import calibrate
    from torch_tiled.quant.conversion import convert
    from torch_tiled.quant.fake_quant import fake_quantize
    from torch_tiled.quant.nf4 import NF4Tensor, dequantize, nf4_linear, to_nf4
    from torch_tiled.quant.nf4_layers import NF4Linear, linears_to_nf4
    from torch_tiled.quant.observer import HistogramObserver
    from torch_tiled.quant.packing import packed_activations
    from torch_tiled.quant.preparation import prepare_qat
    from torch_tiled.quant.quantizer import FakeQuantize

# The module of each name. No module may share a public name, which importing it would rebind.
_MODULES = {
    "FakeQuantize": "torch_tiled.quant.quantizer",
    "HistogramObserver": "torch_tiled.quant.observer",
    "NF4Linear": "torch_tiled.quant.nf4_layers",
    "NF4Tensor": "torch_tiled.quant.nf4",
    "calibrate": "torch_tiled.quant.calibration",
    "convert": "torch_tiled.quant.conversion",
    "dequantize": "torch_tiled.quant.nf4",
    "fake_quantize": "torch_tiled.quant.fake_quant",
    "linears_to_nf4": "torch_tiled.quant.nf4_layers",
    "nf4_linear": "torch_tiled.quant.nf4",
    "packed_activations": "torch_tiled.quant.packing",
    "prepare_qat": "torch_tiled.quant.preparation",
    "to_nf4": "torch_tiled.quant.nf4",
}

__all__ = [
    "FakeQuantize",
    "HistogramObserver",
    "NF4Linear",
    "NF4Tensor",
    "calibrate",
    "convert",
    "dequantize",
    "fake_quantize",
    "linears_to_nf4",
    "nf4_linear",
    "packed_activations",
    "prepare_qat",
    "to_nf4",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _load_nf4(stored: dict[str, Any]) -> torch.Tensor:
    """Saved files name this function, so it can never move."""
    from torch_tiled.quant import nf4

    return nf4.load(stored)


torch.serialization.add_safe_globals([_load_nf4])
