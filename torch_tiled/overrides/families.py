"""Every override. A family declares its own with `registry.override`, once it is imported here."""

from torch_tiled.overrides import (  # noqa: F401
    attention,
    convolution,
    copies,
    distances,
    fake_quant,
    histograms,
    indexing,
    masking,
    normalization,
    products,
    quantiles,
    reductions,
    softmax,
    sums,
    topk,
    upsampling,
)
from torch_tiled.overrides.registry import OVERRIDES

__all__ = ["OVERRIDES"]
