"""Lets a module follow its model to another device, but not to another dtype."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class KeepsDtypes(nn.Module):
    """`model.half()` must not round a range or a scale."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(keeping_dtype, recurse)
