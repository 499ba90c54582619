"""Small tensors on the host, such as counters and schedules, steer a program. They stay real."""

from typing import Any

import torch
from torch import Tensor

from torch_tiled.common.tensors import tensors_in
from torch_tiled.tiling.call import Call

_MOST_ELEMENTS = 2**16


class HostValues:
    def __init__(self, max_elements: int) -> None:
        self._most = min(max_elements, _MOST_ELEMENTS)
        # Torch keeps one Python object for each storage, which hashes by identity.
        self._made_here: set[torch.UntypedStorage] = set()
        self._outdated: set[torch.UntypedStorage] = set()  # A write to them was skipped.

    def are_small(self, tensors: Any) -> bool:
        return all(each.numel() <= self._most for each in tensors_in(tensors))

    def knows(self, tensor: Tensor) -> bool:
        """Whether it has the values that it would have in a real run."""
        is_real = tensor.is_cpu and tensor.layout == torch.strided
        return is_real and tensor.untyped_storage() not in self._outdated

    def may_compute(self, call: Call) -> bool:
        """Nothing that the program owned before the dry run may be written."""
        return (
            (call.get("device") or torch.device("cpu")).type == "cpu"
            and call.get("generator") is None
            and all(map(self.knows, call.tensors))
            and self.are_small(call.tensors)
            and self._made_here.issuperset(_written(call))
        )

    def note_computed(self, call: Call, results: Any) -> None:
        given = [] if call.name == "lift_fresh" else call.tensors
        self._made_here |= storages_of(results) - storages_of(given)

    def note_skipped(self, call: Call) -> None:
        self._outdated |= _written(call)


def storages_of(value: Any) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in tensors_in(value) if each.layout == torch.strided}


def _written(call: Call) -> set[torch.UntypedStorage]:
    return storages_of([call[name] for name in call.signature.written])
