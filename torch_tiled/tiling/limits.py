"""What one tile may ask of a device: its own limits, overridden by the user's settings."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torch_tiled import settings
from torch_tiled.tiling.context import state
from torch_tiled.tiling.devices import facts_for
from torch_tiled.tiling.job import UNLIMITED
from torch_tiled.tiling.layout import reach

_BUDGET_SHARE = 8  # The default budget is an eighth of the device's capacity.

# M1 and M2 read past the operands of a product this deep and this wide (pytorch#195163).
_FAULTY_INNER, _FAULTY_WIDTH, _SAFE_INNER = 32767, 16, 16384
_FIRST_FAMILY_WITH_SAFE_INNER = 9
_SAFE_COMPLEX_INNER = 2048  # pytorch#167727: mm has a workaround, bmm has none.


@dataclass(frozen=True)
class Limits:
    max_elements: int  # In or behind any tensor handed to a torch kernel.
    max_bytes: int  # In any tensor that a torch kernel allocates.
    budget: int
    max_inner: int = UNLIMITED
    max_copy_span_bytes: int = UNLIMITED  # Of a strided copy.
    needs_plain_views: bool = False  # Tiles must be contiguous and start their storage.
    has_long_inner_fault: bool = False
    has_complex_inner_fault: bool = False
    has_expanded_operand_fault: bool = False
    has_strided_out_fault: bool = False

    @cached_property
    def safe_inner(self) -> int:
        """An inner dimension up to this suits a product of any shape and dtype."""
        return min(self.max_inner, _SAFE_COMPLEX_INNER)

    @cached_property
    def safe_count(self) -> int:
        """A torch kernel may allocate this many elements of any dtype."""
        return min(self.max_elements, self.max_bytes // torch.complex128.itemsize)

    @cached_property
    def restricts_tensors(self) -> bool:
        """Whether any tensor that exists could be unfit for a torch kernel."""
        return self.max_elements != UNLIMITED or self.needs_plain_views

    def admits(self, tensor: Tensor) -> bool:
        """Whether a torch kernel may be handed this tensor."""
        return self.max_elements == UNLIMITED or reach(tensor) <= self.max_elements

    def holds(self, count: int, itemsize: int) -> bool:
        """Whether a torch kernel may allocate a tensor of this size."""
        return count <= self.max_elements and count * itemsize <= self.max_bytes

    def longest_inner(self, rows: int, inner: int, columns: int, dtype: torch.dtype) -> int:
        """The most of the inner dimension that one product of this shape may take."""
        longest = self.max_inner
        if self.has_long_inner_fault and inner >= _FAULTY_INNER:
            longest = _SAFE_INNER if min(rows, columns) >= _FAULTY_WIDTH else longest
        if self.has_complex_inner_fault and dtype.is_complex:
            longest = min(longest, _SAFE_COMPLEX_INNER)
        return longest


def limits_for(device: torch.device) -> Limits:
    chosen = state.settings or settings.current()
    limits = chosen.cache.get(device)
    if limits is None:
        limits = chosen.cache[device] = _derive(device, chosen)
    return limits


def _derive(device: torch.device, chosen: settings.Settings) -> Limits:
    facts = facts_for(device)
    budget = min(chosen.memory_budget or facts.capacity // _BUDGET_SHARE, UNLIMITED)
    max_inner = min(chosen.max_inner or UNLIMITED, UNLIMITED)
    if device.type != "mps":
        max_elements = min(chosen.max_elements or UNLIMITED, UNLIMITED)
        return Limits(max_elements, facts.max_buffer_bytes, budget, max_inner)
    macos = (*(facts.macos or (0,)), 0, 0)[:3]
    is_old_gpu = (facts.apple_gpu_family or 0) < _FIRST_FAMILY_WITH_SAFE_INNER
    return Limits(
        max_elements=min(chosen.max_elements or 2**31 - 1, UNLIMITED),
        max_bytes=min(2**32 - 1, facts.max_buffer_bytes),
        budget=budget,
        max_inner=max_inner,
        max_copy_span_bytes=2**31 - 1,  # pytorch#182052
        needs_plain_views=True,
        has_long_inner_fault=is_old_gpu and chosen.max_inner is None,
        has_complex_inner_fault=True,
        has_expanded_operand_fault=macos < (26, 4) or macos == (27, 0, 0),  # pytorch#180201
        has_strided_out_fault=macos < (26,),  # pytorch#193385
    )
