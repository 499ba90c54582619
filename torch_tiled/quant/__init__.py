"""Quantization in bounded memory. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_tiled.quant.calibration import calibrate
    from torch_tiled.quant.conversion import convert
    from torch_tiled.quant.fake_quant import fake_quantize
    from torch_tiled.quant.observer import HistogramObserver
    from torch_tiled.quant.packing import packed_activations
    from torch_tiled.quant.preparation import prepare_qat
    from torch_tiled.quant.quantizer import FakeQuantize

# The module of each name. No module may share a public name, which importing it would rebind.
_MODULES = {
    "FakeQuantize": "torch_tiled.quant.quantizer",
    "HistogramObserver": "torch_tiled.quant.observer",
    "calibrate": "torch_tiled.quant.calibration",
    "convert": "torch_tiled.quant.conversion",
    "fake_quantize": "torch_tiled.quant.fake_quant",
    "packed_activations": "torch_tiled.quant.packing",
    "prepare_qat": "torch_tiled.quant.preparation",
}

__all__ = [
    "FakeQuantize",
    "HistogramObserver",
    "calibrate",
    "convert",
    "fake_quantize",
    "packed_activations",
    "prepare_qat",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
