"""Quantiles from plain torch ops."""

from functools import partial

import torch
from torch import Tensor

from torch_tiled.backends.portable.histograms import MOST_SCATTERED
from torch_tiled.backends.portable.topk import sorting_bytes
from torch_tiled.backends.shared import quantiles as shared
from torch_tiled.backends.shared.keys import key_dtype, keys_of
from torch_tiled.backends.shared.quantile_selection import Kernels, Selector
from torch_tiled.tiling import SORT


class PortableKernels(Kernels):
    route = "portable"
    longest_short_row = 2**14
    largest_table = 2**18
    most_values = MOST_SCATTERED

    def declare_needs(self, selector: Selector) -> None:
        dtype = key_dtype(selector.source.tensor.dtype)
        # The most is held during a sort: its keys, a mask, its two results and its temporaries.
        bytes_each = 2 * dtype.itemsize + 1 + torch.int64.itemsize + sorting_bytes(dtype)
        selector.temporary(selector.of_values, torch.int64, copies=-(-bytes_each // 8))
        # A sort, and a search and a scatter that are each as slow.
        selector.details.update(cost=3 * SORT, fixed_scratch_bytes=64)

    def count_nans(self, values: Tensor) -> Tensor:
        return values.isnan().sum(1, keepdim=True)

    def select(self, values: Tensor, ordinals: Tensor) -> tuple[Tensor, Tensor]:
        rising = keys_of(values).sort(dim=1).values
        keys = rising.gather(1, ordinals.contiguous().to(values.device))
        firsts = torch.searchsorted(rising, keys)
        return keys.to(ordinals.device), ordinals - firsts.to(ordinals.device)

    def count_first_digits(self, values: Tensor, bits: int, counts: Tensor) -> None:
        digits = (keys_of(values) >> 8 * values.itemsize - bits).add_(2 ** (bits - 1))
        slots = digits.masked_fill_(values.isnan(), 2**bits).long()
        _add_counts(counts, slots, torch.ones_like(slots, dtype=torch.int32))

    def count_digits(
        self, values: Tensor, prefixes: Tensor, shift: int, bits: int, counts: Tensor
    ) -> None:
        digits = keys_of(values) >> shift
        targets, is_wanted = _match(digits >> bits, prefixes.to(values.device))
        slots = targets.mul_(2**bits).add_(digits.bitwise_and_(2**bits - 1))
        _add_counts(counts, slots, is_wanted.int())

    def locate(self, values: Tensor, keys: Tensor, occurrences: Tensor) -> Tensor:
        targets, is_wanted = _match(keys_of(values), keys.to(values.device))
        counts = torch.zeros_like(occurrences)
        _add_counts(counts, targets, is_wanted.int())
        firsts = torch.searchsorted(keys, keys)
        seen = counts.gather(1, firsts)
        is_here = (occurrences >= 0) & (occurrences < seen)
        places = (counts.cumsum(1) - counts).gather(1, firsts).add_(occurrences).mul_(is_here)
        occurrences -= seen
        if not is_here.any():
            return places.fill_(-1)
        # Brings each wanted key's occurrences together, in order, ahead of all other values.
        targets = targets.int().masked_fill_(~is_wanted, keys.shape[1])
        order = targets.sort(dim=1, stable=True).indices
        return order.gather(1, places.to(order.device)).to(keys.device).masked_fill_(~is_here, -1)


def _match(found: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The first of `wanted` that each number equals, and whether there is one."""
    targets = torch.searchsorted(wanted, found).clamp_(max=wanted.shape[1] - 1)
    return targets, wanted.gather(1, targets) == found


def _add_counts(counts: Tensor, slots: Tensor, amounts: Tensor) -> None:
    counts += amounts.new_zeros(counts.shape).scatter_add_(1, slots, amounts).to(counts.device)


pick = partial(shared.pick, PortableKernels())
spread = partial(shared.spread, PortableKernels())
