"""What one tile may ask of a device: its own limits, overridden by the user's settings."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torch_tiled import internals, settings
from torch_tiled.table import Platform, faults
from torch_tiled.tiling.context import state
from torch_tiled.tiling.devices import facts_for
from torch_tiled.tiling.job import UNLIMITED
from torch_tiled.tiling.layout import reach

_BUDGET_SHARE = 8  # The default budget is an eighth of the device's capacity.

_SAFE_INNER = 16384  # Well clear of the fault of long inner dimensions.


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
    defer_above: int = UNLIMITED  # The bytes of the largest result that is built at once.

    @property
    def defers(self) -> bool:
        return self.defer_above != UNLIMITED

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
        if self.has_long_inner_fault and inner >= faults.FAULTY_INNER:
            longest = _SAFE_INNER if min(rows, columns) >= faults.FAULTY_WIDTH else longest
        if self.has_complex_inner_fault and dtype.is_complex:
            longest = min(longest, faults.SAFE_COMPLEX_INNER)
        return longest


def limits_for(device: torch.device, chosen: settings.Settings | None = None) -> Limits:
    chosen = chosen or state.settings or settings.current()
    limits = chosen.cache.get(device)
    if limits is None:
        limits = chosen.cache[device] = _derive(device, chosen)
    return limits


def _derive(device: torch.device, chosen: settings.Settings) -> Limits:
    facts = facts_for(device)
    budget = min(chosen.memory_budget or facts.capacity // _BUDGET_SHARE, UNLIMITED)
    max_inner = min(chosen.max_inner or UNLIMITED, UNLIMITED)
    defer_above = chosen.defer_above or min(facts.capacity // 2, facts.max_buffer_bytes - 1)
    defer_above = UNLIMITED if defer_above == "never" else min(defer_above, UNLIMITED)
    is_mps = device.type == "mps"
    max_elements = min(chosen.max_elements or (2**31 - 1 if is_mps else UNLIMITED), UNLIMITED)
    plain = Limits(max_elements, facts.max_buffer_bytes, budget, max_inner, defer_above=defer_above)
    if not is_mps:
        return plain
    platform = platform_of(device)
    return replace(
        plain,
        max_bytes=min(2**32 - 1, facts.max_buffer_bytes),
        max_copy_span_bytes=2**31 - 1,  # pytorch#182052
        needs_plain_views=True,
        has_long_inner_fault=faults.LONG_INNER.affects(platform) and chosen.max_inner is None,
        has_complex_inner_fault=faults.COMPLEX_INNER.affects(platform),
    )


def platform_of(device: torch.device) -> Platform:
    facts = facts_for(device)
    return Platform(internals.TORCH_VERSION, device.type, facts.macos, facts.apple_gpu_family)
