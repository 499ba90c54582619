"""Which meta tensors of a dry run would be deferred, by table/deferral.py.

This mirrors deferring/dispatch.py, which a dry run cannot use because its rules compute values.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.common.tensors import tensors_in
from torch_tiled.deferring import thresholds
from torch_tiled.deferring.dispatch import operand_bytes
from torch_tiled.overrides.switches import is_patched
from torch_tiled.table.deferral import deferral_of, start_of
from torch_tiled.tiling import UNLIMITED, layout
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.devices import facts_for


class DeferredStorage(NamedTuple):
    shape: tuple[int, ...]
    nbytes: int
    threshold: int
    is_from_factory: bool = False  # Such as `zeros`, for a cache or a table.


class Deferrals:
    def __init__(self, device: torch.device) -> None:
        self._device, self._largest = device, facts_for(device).max_buffer_bytes - 1
        self._deferred: dict[torch.UntypedStorage, DeferredStorage] = {}
        self._thresholds: set[int] = set()  # Of the forward pass. Its backward pass keeps them.

    def _find(self, tensor: Tensor) -> DeferredStorage | None:
        is_dense = tensor.is_meta and tensor.layout == torch.strided
        return self._deferred.get(tensor.untyped_storage()) if is_dense else None

    def large(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors that are deferred, and too large to be read at once."""
        pairs = [(each, base) for each in tensors if (base := self._find(each))]
        return [each for each, base in pairs if each.nbytes > min(base.threshold, base.nbytes - 1)]

    def threshold_for(self, call: Call) -> int:
        """The bytes that a result of plain operands must pass to be deferred."""
        if call.signature.destinations or not start_of(_overload_of(call)):
            return UNLIMITED
        patched = self._device.type == "mps" or is_patched(self._device)
        terms = thresholds.in_force(self._device, is_patched=patched)
        forward = self._thresholds if internals.running_autograd_node() else ()
        return min([min(terms.threshold, self._largest) if terms else UNLIMITED, *forward])

    def starts(self, call: Call, result: Tensor, threshold: int) -> bool:
        """Defers the result of plain operands if it outgrows them and the threshold."""
        if result.nbytes <= max(threshold, operand_bytes(call)):
            return False
        self._thresholds.add(threshold)
        self._defer(result, threshold, _rule_of(call) == "factories.filled")
        return True

    def continues(self, call: Call, results: Any) -> None:
        """Defers the large results of a rule, and those with the shape of a large operand."""
        large = self.large(call.tensors)
        threshold = min(each.threshold for each in map(self._find, large) if each)
        for result in () if call.signature.destinations or _is_view(call) else tensors_in(results):
            if result.nbytes > threshold or any(result.shape == each.shape for each in large):
                self._defer(result, threshold)

    def _defer(self, tensor: Tensor, threshold: int, is_from_factory: bool = False) -> None:
        deferred = DeferredStorage(tuple(tensor.shape), tensor.nbytes, threshold, is_from_factory)
        self._deferred[tensor.untyped_storage()] = deferred

    def needed_whole(self, call: Call) -> tuple[list[Tensor], str]:
        """The deferred operands that the call would have to build in memory, and why."""
        first = call.tensors[:1]
        if first and (target := self._find(*first)) and target.nbytes <= self._largest:
            if internals.accumulating_leaf() is not None and call.name in ("detach", "clone"):
                return first, "it is a leaf's gradient"
            if target.is_from_factory and call.signature.is_in_place and self._stores_data(call):
                return first, "it is used as storage"
        large = self.large(call.tensors)
        return [] if not large or _works_in_blocks(call) else large, "it has no rule"

    def _stores_data(self, call: Call) -> bool:
        target, *others = call.tensors
        data = [each for each in others[-1:] if layout.distinct_bytes(each) > each.itemsize]
        is_copy = _rule_of(call) in ("pointwise.copy", "indexing.write")
        is_stored = any(is_copy or each.nbytes >= target.nbytes for each in data)
        is_drawn = torch.Tag.nondeterministic_seeded in call.op.tags
        return (is_stored or is_drawn) and not self.large(others)

    def build(self, tensor: Tensor) -> DeferredStorage | None:
        """Marks the tensor as built. Returns None unless it was deferred until now."""
        return self._find(tensor) and self._deferred.pop(tensor.untyped_storage())


def _works_in_blocks(call: Call) -> bool:
    """A rule that works on whole slices is of no use if there is only one."""
    rule, x, dims = _rule_of(call), call.tensors[0], call.get("dim", -1)
    if rule == "slices.matrices":
        return x.dim() > 2
    if rule == "slices.along_dim":
        return math.prod(x.shape[d] for d in (dims if type(dims) is list else [dims])) < x.numel()
    return bool(rule) or torch.Tag.pointwise in call.op.tags or _is_view(call)


def _is_view(call: Call) -> bool:
    return call.op.is_view or torch.Tag.inplace_view in call.op.tags or call.name == "_unsafe_view"


def _overload_of(call: Call) -> str:
    return call.op.name().partition("::")[2] if call.op.namespace in ("aten", "torch_tiled") else ""


def _rule_of(call: Call) -> str:
    return next(iter(deferral_of(_overload_of(call))), "")
