"""Quantization in bounded memory. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

import torch

from torch_tiled.common import lazy as _lazy

if TYPE_CHECKING:  # `as` tells a type checker that the name is exported.
    from torch_tiled.quant.calibration import calibrate as calibrate
    from torch_tiled.quant.conversion import convert as convert
    from torch_tiled.quant.fake_quant import fake_quantize as fake_quantize
    from torch_tiled.quant.nf4 import NF4Config as NF4Config
    from torch_tiled.quant.nf4 import NF4Linear as NF4Linear
    from torch_tiled.quant.nf4 import NF4Tensor as NF4Tensor
    from torch_tiled.quant.nf4 import dequantize as dequantize
    from torch_tiled.quant.nf4 import linears_to_dense as linears_to_dense
    from torch_tiled.quant.nf4 import linears_to_nf4 as linears_to_nf4
    from torch_tiled.quant.nf4 import nf4_linear as nf4_linear
    from torch_tiled.quant.nf4 import packed_state_dict as packed_state_dict
    from torch_tiled.quant.nf4 import to_nf4 as to_nf4
    from torch_tiled.quant.observer import HistogramObserver as HistogramObserver
    from torch_tiled.quant.packing import packed_activations as packed_activations
    from torch_tiled.quant.preparation import prepare_qat as prepare_qat
    from torch_tiled.quant.quantizer import FakeQuantize as FakeQuantize

_LAZY_NAMES = {
    "calibration": "calibrate",
    "conversion": "convert",
    "fake_quant": "fake_quantize",
    "nf4": """NF4Config NF4Linear NF4Tensor dequantize linears_to_dense linears_to_nf4 nf4_linear
        packed_state_dict to_nf4""",
    "observer": "HistogramObserver",
    "packing": "packed_activations",
    "preparation": "prepare_qat",
    "quantizer": "FakeQuantize",
}
if not TYPE_CHECKING:
    __all__ = sorted(name for names in _LAZY_NAMES.values() for name in names.split())
    __getattr__, __dir__ = _lazy.exports(globals(), _LAZY_NAMES)


def _load_nf4(stored: dict[str, Any]) -> torch.Tensor:
    """Saved files name this function, so it can never move."""
    return importlib.import_module(f"{__name__}.nf4.tensor").load(stored)


torch.serialization.add_safe_globals([_load_nf4])
