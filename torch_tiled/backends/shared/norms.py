"""The views, checks and formulas of layer, group and batch norms, for the patch and deferral."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.tiling.call import Call

Tensors = Sequence[Tensor | None]


class Norm(ABC):
    """A call of a norm or of its gradient. A subclass does the work that is as large as the input.

    Seen in `shape`, the input broadcasts against its statistics and its parameters.
    """

    def __init__(self, call: Call) -> None:
        self.call, x = call, call["input"]
        self.shape, self.wide = [*x.shape], accumulation_dtype(x.dtype)
        self.is_layer = "normalized_shape" in call.arguments
        self.parameter_sizes = [*call.get("normalized_shape", x.shape[1:2])]
        if self.is_layer:
            sizes, first = self.parameter_sizes, x.dim() - len(self.parameter_sizes)
            if not sizes or self.shape[first:] != sizes:
                raise RuntimeError(
                    f"{call.label}: an input of shape {self.shape} does not end in {sizes}."
                )
            self.dims = of_parameters = [*range(first, x.dim())]
        elif "group" in call.arguments:
            self.shape[1:2] = call["group"], call["C"] // call["group"]
            self.dims, of_parameters = [*range(2, x.dim() + 1)], [1, 2]
        else:
            self.dims, of_parameters = [0, *range(2, x.dim())], [1]
        self.x, self.count = x.view(self.shape), math.prod(self.shape[dim] for dim in self.dims)
        self.statistic_shape = [1 if d in self.dims else n for d, n in enumerate(self.shape)]
        self.parameter_shape = [n if d in of_parameters else 1 for d, n in enumerate(self.shape)]
        self.weight, self.bias = self._parameter("weight"), self._parameter("bias")
        self.parameter_dtype = (x if self.weight is None else self.weight).dtype
        flags = (call[name] for name in ("training", "train", "update") if name in call.arguments)
        self.uses_running_statistics = not next(flags, "no_training" not in call.name)

    @abstractmethod
    def moments(self) -> Sequence[Tensor]:
        """The mean and the biased variance along `dims`."""

    @abstractmethod
    def apply(self, compute: Callable[..., Tensor], inputs: Tensors, copies: int) -> Tensor:
        """A pointwise result like the call's input. `compute` gets half types in float32."""

    @abstractmethod
    def sums(
        self, inputs: Tensors, weight: Tensor | None, shape: list[int], dtype: torch.dtype
    ) -> list[Tensor]:
        """Each of `gradient_terms(*inputs)`, times `weight`, and summed down to `shape`."""

    def _parameter(self, name: str) -> Tensor | None:
        if (tensor := self.call.get(name)) is not None and [*tensor.shape] != self.parameter_sizes:
            raise RuntimeError(
                f"{self.call.label}: {name} must have shape {self.parameter_sizes}, but has "
                f"{[*tensor.shape]}."
            )
        return None if tensor is None else tensor.reshape(self.parameter_shape)

    def _statistics(self) -> Sequence[Tensor]:
        """The mean and the variance to normalize by."""
        label, running = self.call.label, [*map(self._parameter, ["running_mean", "running_var"])]
        if not self.x.is_floating_point():
            raise RuntimeError(f"{label}: the input must be floating point, but is {self.x.dtype}.")
        if not self.uses_running_statistics:
            return self.moments()
        if running[0] is None or running[1] is None:
            raise RuntimeError(f"{label}: evaluation needs running_mean and running_var.")
        return running[0].to(self.wide), running[1].to(self.wide)

    def scale_and_shift(self, x: Tensor, mean: Tensor | None, rstd: Tensor, *affine: Any) -> Tensor:
        weight, bias = affine
        if weight is not None and not self.is_layer:  # Their product is small, and saves a pass.
            rstd, weight = rstd * weight, None
        x = x * rstd if mean is None else (x - mean).mul_(rstd)
        x = x if weight is None else x.mul_(weight)
        return x if bias is None else x.add_(bias)

    def forward(self) -> Tensors:
        call, (mean, variance) = self.call, self._statistics()
        is_batch = "momentum" in call.arguments  # Only that needs the variance again.
        rstd = (variance.clone() if is_batch else variance).add_(call["eps"]).rsqrt_()
        out = self.apply(self.scale_and_shift, [self.x, mean, rstd, self.weight, self.bias], 2)
        stays_wide = self.x.is_cuda and "group" not in call.arguments  # As its kernels save them.
        saved = [each if stays_wide else each.to(self.parameter_dtype) for each in (mean, rstd)]
        if not is_batch:
            return out, *(each if self.is_layer else each.view(self.shape[:2]) for each in saved)
        unbiased = variance * self.count / (self.count - 1)
        for average, new in (call.get("running_mean"), mean), (call.get("running_var"), unbiased):
            if average is not None and not self.uses_running_statistics:
                average.copy_(average * (1 - call["momentum"]) + new.view(-1) * call["momentum"])
        is_unsaved = self.uses_running_statistics and not self.x.is_cuda
        saved = [each.new_empty(0) if is_unsaved else each.view(-1).clone() for each in saved]
        reserve = self.x.new_empty(0, dtype=torch.uint8)  # Some forms return it, for cuDNN.
        return (out, *saved, reserve)[: len(call.signature.result_names)]

    def _input_gradient(self, grad: Tensor, x: Tensor, *others: Tensor) -> Tensor:
        mean, rstd, weight, *sums = others
        grad = grad if weight is None else grad * weight
        if not sums:
            return grad * rstd
        through_variance = (x - mean).mul_(rstd * sums[0] / -self.count)
        return through_variance.add_(grad).sub_(sums[1] / self.count).mul_(rstd)

    def gradients(self) -> Tensors:
        call, (wants_input, *wants_parameters) = self.call, self.call["output_mask"]
        if "rstd" in call.arguments:
            mean, rstd = (call[name].reshape(self.statistic_shape) for name in ("mean", "rstd"))
        else:  # A batch norm is measured again, since backends differ in what they save.
            mean, variance = self._statistics()
            rstd = (variance + call["eps"]).rsqrt_()
        inputs = [call["grad_out"].view(self.shape), self.x, mean, rstd]
        found: list[Tensor | None] = [None] * 3
        if wants_input:
            sums = []  # Running statistics do not depend on the input.
            if not self.uses_running_statistics:
                sums = self.sums(inputs, self.weight, self.statistic_shape, self.wide)
            found[0] = self.apply(self._input_gradient, [*inputs, self.weight, *sums], 4)
        if any(wants_parameters):
            sums = self.sums(inputs, None, self.parameter_shape, self.parameter_dtype)
            pairs = zip(sums, wants_parameters, strict=True)
            found[1:] = [each.view(self.parameter_sizes) if used else None for each, used in pairs]
        return tuple(found)


def gradient_terms(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor) -> list[Tensor]:
    """Each element's share in the gradients of the weight and of the bias."""
    return [(x - mean).mul_(rstd).mul_(grad), grad]
