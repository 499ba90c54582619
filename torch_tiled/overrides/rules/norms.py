"""Layer, group, batch and RMS norms, of which even one group may be too large for a tile."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_tiled.backends.shared.norms import Norm, Tensors, gradient_terms
from torch_tiled.backends.shared.reducers import Reducer, State, moments
from torch_tiled.overrides.rules.shared import apply, fold
from torch_tiled.tiling.call import Call
from torch_tiled.tiling.nest import new


class _InTiles(Norm):
    def moments(self) -> list[Tensor]:
        found = [new(self.statistic_shape, self.x, self.wide) for _ in range(2)]
        fold(moments(self.dims, lambda count, *both: both), [self.x], self.dims, found)
        return found

    def apply(self, compute: Callable[..., Tensor], inputs: Tensors, copies: int) -> Tensor:
        out = self.call.allocate(self.call["input"])
        apply(compute, inputs, out.view(self.shape), copies)
        return out

    def sums(
        self, inputs: Tensors, weight: Tensor | None, shape: list[int], dtype: torch.dtype
    ) -> list[Tensor]:
        dims = [dim for dim, length in enumerate(shape) if length != self.shape[dim]]

        def part(_: object, weight: Tensor | None, grad: Tensor, *others: Tensor) -> State:
            terms = gradient_terms(grad if weight is None else grad * weight, *others)
            return tuple(each.sum(dims, keepdim=True) if dims else each.clone() for each in terms)

        found = [new(shape, self.x, dtype) for _ in range(2)]
        fold(Reducer(part, copies=3), [weight, *inputs], dims, found)
        return found


def normalize(call: Call) -> Tensors:
    return _InTiles(call).forward()


def gradients(call: Call) -> Tensors:
    return _InTiles(call).gradients()


def rms_norm(call: Call) -> Tensors:
    x, norm = call["input"], _InTiles(call)
    out, rstd = new(x.shape, x), new(norm.statistic_shape, x, norm.wide)
    eps = torch.finfo(norm.wide).eps if call["eps"] is None else call["eps"]
    reducer = Reducer(
        lambda _, x: (x.square().sum(norm.dims, keepdim=True),),
        finish=lambda total: ((total / norm.count + eps).rsqrt(),),
        copies=1,
    )
    fold(reducer, [x], norm.dims, [rstd])
    apply(norm.scale_and_shift, [x, None, rstd, norm.weight, None], out)
    return out, rstd
