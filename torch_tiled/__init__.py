"""PyTorch ops that are too big for the device, tiled under its limits and a memory budget.

Importing the package makes torch's own ops safe on MPS. The names in `__all__` are public;
every other name and submodule is internal.
"""

from typing import TYPE_CHECKING

from torch_tiled.common import extension as _extension

_extension.load()

# ruff: noqa: E402
from torch_tiled import quant
from torch_tiled.common import lazy as _lazy
from torch_tiled.common.version import VERSION as __version__  # noqa: F401
from torch_tiled.errors import ResultTooLargeError
from torch_tiled.overrides import switches as _switches
from torch_tiled.overrides.switches import deferred, is_patched, patch, unpatch
from torch_tiled.settings import config
from torch_tiled.tiling.statistics import stats

if TYPE_CHECKING:
    from torch_tiled.batching.chunks import map_chunks
    from torch_tiled.batching.decorator import auto_batch
    from torch_tiled.deferring.dispatch import Deferred
    from torch_tiled.explanation import explain
    from torch_tiled.ops.attention import attention
    from torch_tiled.ops.distances import cdist, iter_cdist
    from torch_tiled.ops.histograms import histc
    from torch_tiled.ops.neighbours import Index, knn, radius
    from torch_tiled.ops.products import addmm, baddbmm, bmm, iter_bmm, linear, matmul, mm
    from torch_tiled.ops.quantiles import nanquantile, quantile
    from torch_tiled.ops.softmax import softmax

__all__ = [
    "Deferred",
    "Index",
    "ResultTooLargeError",
    "addmm",
    "attention",
    "auto_batch",
    "baddbmm",
    "bmm",
    "cdist",
    "config",
    "deferred",
    "explain",
    "histc",
    "is_patched",
    "iter_bmm",
    "iter_cdist",
    "knn",
    "linear",
    "map_chunks",
    "matmul",
    "mm",
    "nanquantile",
    "patch",
    "quant",
    "quantile",
    "radius",
    "softmax",
    "stats",
    "unpatch",
]

_LAZY_NAMES = {
    "batching.chunks": "map_chunks",
    "batching.decorator": "auto_batch",
    "deferring.dispatch": "Deferred",
    "explanation": "explain",
    "ops.attention": "attention",
    "ops.distances": "cdist iter_cdist",
    "ops.histograms": "histc",
    "ops.neighbours": "Index knn radius",
    "ops.products": "addmm baddbmm bmm iter_bmm linear matmul mm",
    "ops.quantiles": "nanquantile quantile",
    "ops.softmax": "softmax",
}
if not TYPE_CHECKING:  # Or a type checker would take any misspelt name for a lazy one.
    __getattr__, __dir__ = _lazy.exports(globals(), _LAZY_NAMES)

_lazy.export_operators()
_switches.patch_from_environment()
