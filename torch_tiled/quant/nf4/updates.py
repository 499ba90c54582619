"""Tells a write that changes a weight's own values from one that loads new values.

A fine-tune moves most values by far less than the step between two NF4 levels, so quantizing the
sum again loses most of it. That deserves a warning, and loading a checkpoint does not.
"""

import weakref

import torch
from torch import Tensor

from torch_tiled.backends.shared.nf4_layout import Packed
from torch_tiled.ops import nf4 as ops
from torch_tiled.quant.notices import warn_once

_OP = "copy_"
_SAMPLE = 4096  # Values, which is a whole number of blocks of any size.
# In standard deviations of the correlation of unrelated values. A few values always correlate.
_LEAST_EVIDENCE, _MOST_CORRELATION_NEEDED = 5, 0.9
_LEAST_ROUNDING_ERROR = 0.05  # Quantizing moves values by about 0.09 of their norm.

# The codes that something has read. No source can come from the others, which need no look.
_read: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def note_read(packed: Packed) -> None:
    if not torch.compiler.is_compiling() and type(packed.codes) is Tensor:
        _read.add(packed.codes.untyped_storage())


def warn() -> None:
    warn_once(
        "NF4Tensor: an update to a weight's values is being quantized again, which rounds away "
        "most of a small change such as a merged adapter. To keep it, call "
        "quant.linears_to_dense(model), or model.dequantize() in transformers, before the merge."
    )


def changes(weight: ops.Quantized, source: Tensor) -> bool:
    """Whether `source` differs from the weight's values. Warns if it is an update of them."""
    if weight.packed.codes.untyped_storage() not in _read:
        return True
    count = min(weight.length, _SAMPLE)
    old, new = (ops.first_values(_OP, each, count, weight.dtype) for each in (weight, source))
    if torch.equal(old, new) and ops.are_equal(_OP, weight, source):
        return False
    if _are_related(old.double(), new.double()) and not _is_original(new, old, weight.packed):
        warn()
    return True


def _are_related(old: Tensor, new: Tensor) -> bool:
    old, new = old - old.mean(), new - new.mean()
    needed = min(_LEAST_EVIDENCE / len(old) ** 0.5, _MOST_CORRELATION_NEEDED)
    return bool(old @ new > needed * old.norm() * new.norm())


def _is_original(new: Tensor, old: Tensor, packed: Packed) -> bool:
    """Whether these are the values that the weight was made from, as in loading a file twice."""
    if (new.double() - old.double()).norm() < _LEAST_ROUNDING_ERROR * old.double().norm():
        return False
    again = ops.quantize(_OP, new, new.dtype, packed.block_size, False, new.device)
    return torch.equal(again.codes, packed.window(0, len(new)).codes.cpu())
