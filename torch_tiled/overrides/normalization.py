"""Group norm and layer norm, forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.portable import normalization as portable
from torch_tiled.ops import checks
from torch_tiled.ops.sums import cast
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import allocate, limits_for, run


class _Form(NamedTuple):
    """How an op's tensors are viewed so that it normalizes the dimensions from `first` on."""

    first: int
    view_input: Callable[[Tensor], Tensor]
    view_parameter: Callable[[Tensor], Tensor]
    parameter_shape: Sequence[int]
    statistics_shape: Sequence[int]

    def view_statistics(self, statistics: Tensor, input: Tensor) -> Tensor:
        shape = self.view_input(input).shape
        return statistics.view(*shape[: self.first], *[1] * (len(shape) - self.first))


def _in_groups(input: Tensor, groups: int) -> _Form:
    spatial = (..., *[None] * (input.dim() - 2))
    return _Form(
        2,
        lambda tensor: tensor.unflatten(1, (groups, -1)),
        lambda parameter: parameter.unflatten(0, (1, groups, -1))[spatial],
        [input.shape[1]],
        [len(input), groups],
    )


def _in_layers(input: Tensor, shape: Sequence[int]) -> _Form:
    first = input.dim() - len(shape)
    if not shape or list(input.shape[first:]) != list(shape):
        raise RuntimeError(
            f"layer_norm: an input of shape {list(input.shape)} does not end in "
            f"normalized_shape={list(shape)}."
        )
    statistics_shape = [*input.shape[:first], *[1] * len(shape)]
    return _Form(first, lambda x: x, lambda p: p[(None,) * first], shape, statistics_shape)


def _is_safe(*arguments: Any) -> bool:
    admits = limits_for(arguments[0].device).admits
    is_empty = not arguments[0].numel()
    return is_empty or all(admits(each) for each in arguments if isinstance(each, Tensor))


def _forward(
    op: str, form: _Form, input: Tensor, parameters: dict[str, Tensor | None], eps: float
) -> tuple[Tensor, ...]:
    given = {name: tensor for name, tensor in parameters.items() if tensor is not None}
    checks.same_device(op, input=input, **given)
    if not input.is_floating_point():
        raise RuntimeError(f"{op}: the input must be floating point, but is {input.dtype}.")
    for name, tensor in given.items():
        if list(tensor.shape) != list(form.parameter_shape):
            raise RuntimeError(
                f"{op}: {name} must have shape {list(form.parameter_shape)}, but has "
                f"{list(tensor.shape)}."
            )
    weight, bias = (None if p is None else form.view_parameter(p) for p in parameters.values())
    dtype = next(iter(given.values()), input).dtype
    out = allocate(op, input.shape, input.dtype, input.device)
    mean, rstd = (allocate(op, form.statistics_shape, dtype, input.device) for _ in range(2))
    views = [form.view_input(out), *(form.view_statistics(each, input) for each in (mean, rstd))]
    run(op, portable.normalize(form.view_input(input), form.first, weight, bias, eps, views))
    return out, mean, rstd


def _backward(
    op: str, form: _Form, saved: Sequence[Tensor], weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    grad, input, mean, rstd = saved
    wide = accumulation_dtype(input.dtype)
    of_input = allocate(op, input.shape, input.dtype, input.device) if wanted[0] else None
    of_parameters = [
        allocate(op, form.parameter_shape, wide, input.device) if is_wanted else None
        for is_wanted in wanted[1:]
    ]
    views = [form.view_input(grad), form.view_input(input)]
    views += [form.view_statistics(each, input) for each in (mean, rstd)]
    scale, *totals = (
        None if p is None else form.view_parameter(p) for p in (weight, *of_parameters)
    )
    written = None if of_input is None else form.view_input(of_input)
    run(op, portable.gradients(views, form.first, scale, [written, *totals]))
    dtype = (input if weight is None else weight).dtype
    return of_input, *(None if each is None else cast(each, dtype) for each in of_parameters)


@override("group_norm", "native_group_norm", is_safe=_is_safe, devices=["mps"])
def _group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any
) -> tuple[Tensor, ...]:
    *_, groups, eps = others
    parameters = {"weight": weight, "bias": bias}
    return _forward("group_norm", _in_groups(input, groups), input, parameters, eps)


@override("group_norm", "native_group_norm_backward", is_safe=_is_safe, devices=["mps"])
def _group_norm_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    *saved, weight, _, _, _, groups, wanted = arguments
    return _backward("group_norm_backward", _in_groups(saved[1], groups), saved, weight, wanted)


@override("layer_norm", "native_layer_norm", is_safe=_is_safe, devices=["mps"])
def _layer_norm(
    input: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    parameters = {"weight": weight, "bias": bias}
    return _forward("layer_norm", _in_layers(input, shape), input, parameters, eps)


@override("layer_norm", "native_layer_norm_backward", is_safe=_is_safe, devices=["mps"])
def _layer_norm_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    grad, input, shape, mean, rstd, weight, _, wanted = arguments
    saved = grad, input, mean, rstd
    return _backward("layer_norm_backward", _in_layers(input, shape), saved, weight, wanted)
