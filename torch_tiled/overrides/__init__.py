"""The patch: stock torch ops that hand their unsafe calls to the tiled ones.

Each family declares its overrides with `registry.override`, and importing it here enlists them.
"""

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
from torch_tiled.overrides.switches import is_patched, patch, patch_from_environment, unpatch

__all__ = ["is_patched", "patch", "patch_from_environment", "unpatch"]
