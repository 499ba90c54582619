"""Layer, group and batch norms. Statistics are computed once, and the rest is pointwise."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.shared.norms import Norm, Tensors, gradient_terms
from torch_tiled.deferring.tensor import lift
from torch_tiled.tiling.call import Call


class _InBlocks(Norm):
    _terms: Sequence[Tensor] = ()

    def _widened(self, *tensors: Tensor | None) -> list[Any]:
        """Those of the input's shape become deferred, so that what is made of them is too."""
        lifted = (lift(t) if t is not None and t.shape == self.x.shape else t for t in tensors)
        return [None if each is None else each.to(self.wide) for each in lifted]

    def moments(self) -> Sequence[Tensor]:
        return torch.var_mean(self._widened(self.x)[0], self.dims, correction=0, keepdim=True)[::-1]

    def apply(self, compute: Callable[..., Tensor], inputs: Tensors, copies: int) -> Tensor:
        out = compute(*self._widened(*inputs)).to(self.x.dtype).reshape(self.call["input"].shape)
        return out.contiguous() if self.is_layer else out

    def sums(
        self, inputs: Tensors, weight: Tensor | None, shape: list[int], dtype: torch.dtype
    ) -> list[Tensor]:
        if not self._terms:  # One pass sums the dimensions that statistics and parameters all lack.
            both = [*map(max, self.statistic_shape, self.parameter_shape)]
            self._terms = [t.sum_to_size(both) for t in gradient_terms(*self._widened(*inputs))]
        weighted = (each if weight is None else each * weight for each in self._terms)
        return [each.sum_to_size(shape).to(dtype) for each in weighted]


def normalize(call: Call) -> Tensors:
    return _InBlocks(call).forward()


def gradients(call: Call) -> Tensors:
    return _InBlocks(call).gradients()
