"""Quantization in bounded memory. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_tiled.quant.calibration import calibrate
    from torch_tiled.quant.observer import HistogramObserver

# The module of each name. No module may share a public name, which importing it would rebind.
_MODULES = {
    "HistogramObserver": "torch_tiled.quant.observer",
    "calibrate": "torch_tiled.quant.calibration",
}

__all__ = [
    "HistogramObserver",
    "calibrate",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
