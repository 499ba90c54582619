"""Group, layer and batch norm, forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.portable import normalization as portable
from torch_tiled.ops import checks
from torch_tiled.ops.sums import cast
from torch_tiled.overrides import results
from torch_tiled.overrides.registry import override
from torch_tiled.tiling import allocate, limits_for, run


class _Form(NamedTuple):
    """How an op's tensors are viewed so that it normalizes the dimensions from `first` on."""

    first: int
    view_input: Callable[[Tensor], Tensor]
    view_parameter: Callable[[Tensor], Tensor]
    parameter_shape: Sequence[int]
    statistics_shape: Sequence[int]

    def view_all(self, input: Tensor, *statistics: Tensor) -> list[Tensor]:
        view = self.view_input(input)
        shape = *view.shape[: self.first], *[1] * (view.dim() - self.first)
        return [view, *(each.view(shape) for each in statistics)]

    def view_parameters(self, *parameters: Tensor | None) -> list[Tensor | None]:
        return [None if each is None else self.view_parameter(each) for each in parameters]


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


def _in_channels(input: Tensor) -> _Form:
    others, shape = (..., *[None] * (input.dim() - 1)), [input.shape[1]]
    return _Form(1, lambda x: x.transpose(0, 1), lambda p: p[others], shape, shape)


def _is_safe(*arguments: Any) -> bool:
    admits = limits_for(arguments[0].device).admits
    is_empty = not arguments[0].numel()
    return is_empty or all(admits(each) for each in arguments if isinstance(each, Tensor))


def _check(op: str, form: _Form, input: Tensor, **parameters: Tensor | None) -> None:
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


def _forward(
    op: str, form: _Form, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    _check(op, form, input, weight=weight, bias=bias)
    out = allocate(op, input.shape, input.dtype, input.device)
    dtype = (input if weight is None else weight).dtype
    statistics = [allocate(op, form.statistics_shape, dtype, input.device) for _ in range(2)]
    source, written = form.view_input(input), form.view_all(out, *statistics)
    run(
        op, portable.normalize(source, form.first, form.view_parameters(weight, bias), eps, written)
    )
    return out, *statistics


def _backward(
    op: str,
    form: _Form,
    saved: Sequence[Tensor],
    weight: Tensor | None,
    wanted: list[bool],
    **options: bool,
) -> tuple[Tensor | None, ...]:
    grad, input, mean, rstd = saved
    wide = accumulation_dtype(input.dtype)
    of_input = allocate(op, input.shape, input.dtype, input.device) if wanted[0] else None
    of_parameters = [
        allocate(op, form.parameter_shape, wide, input.device) if is_wanted else None
        for is_wanted in wanted[1:]
    ]
    views = [form.view_input(grad), *form.view_all(input, mean, rstd)]
    scale, *totals = form.view_parameters(weight, *of_parameters)
    written = None if of_input is None else form.view_input(of_input)
    run(op, portable.gradients(views, form.first, scale, [written, *totals], **options))
    dtype = (input if weight is None else weight).dtype
    return of_input, *(None if each is None else cast(each, dtype) for each in of_parameters)


@override("group_norm", "native_group_norm", is_safe=_is_safe, devices=["mps"])
def _group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any
) -> tuple[Tensor, ...]:
    *_, groups, eps = others
    return _forward("group_norm", _in_groups(input, groups), input, weight, bias, eps)


@override("group_norm", "native_group_norm_backward", is_safe=_is_safe, devices=["mps"])
def _group_norm_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    *saved, weight, _, _, _, groups, wanted = arguments
    return _backward("group_norm_backward", _in_groups(saved[1], groups), saved, weight, wanted)


@override("layer_norm", "native_layer_norm", is_safe=_is_safe, devices=["mps"])
def _layer_norm(
    input: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    return _forward("layer_norm", _in_layers(input, shape), input, weight, bias, eps)


@override("layer_norm", "native_layer_norm_backward", is_safe=_is_safe, devices=["mps"])
def _layer_norm_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    grad, input, shape, mean, rstd, weight, _, wanted = arguments
    saved = grad, input, mean, rstd
    return _backward("layer_norm_backward", _in_layers(input, shape), saved, weight, wanted)


def _batch_statistics(
    op: str, input: Tensor, running: Sequence[Tensor | None], is_training: bool
) -> list[Tensor]:
    """The mean and the variance that each channel is normalized by."""
    form, wide = _in_channels(input), accumulation_dtype(input.dtype)
    if is_training:
        moments = [allocate(op, form.statistics_shape, wide, input.device) for _ in range(2)]
        source, *written = form.view_all(input, *moments)
        run(op, portable.measure(source, form.first, written))
        return moments
    if any(each is None for each in running):
        raise RuntimeError(f"{op}: running_mean and running_var must be given in evaluation mode.")
    return [each.to(wide) for each in running if each is not None]


@override("batch_norm", "native_batch_norm", is_safe=_is_safe, devices=["mps"])
def _batch_norm(input: Tensor, *others: Any) -> tuple[Tensor, ...]:
    weight, bias, *running, is_training, momentum, eps = others
    op, form = "batch_norm", _in_channels(input)
    _check(op, form, input, weight=weight, bias=bias, mean=running[0], variance=running[1])
    mean, variance = _batch_statistics(op, input, running, is_training)
    rstd, out = (variance + eps).rsqrt(), results.in_format_of(op, input, input.shape)
    saved, parameters = form.view_all(input, mean, rstd), form.view_parameters(weight, bias)
    run(op, portable.rescale(saved, form.first, parameters, form.view_input(out)))
    if is_training:
        count = input.numel() // input.shape[1]
        for average, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
            if average is not None:
                average.copy_(average * (1 - momentum) + new * momentum)
    return out, mean.to(input.dtype, copy=True), rstd.to(input.dtype)


@override("batch_norm", "native_batch_norm_backward", is_safe=_is_safe, devices=["mps"])
def _batch_norm_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    # The saved statistics are measured again, since backends differ in what they save.
    grad, input, weight, *running, _, _, is_training, eps, wanted = arguments
    op, form = "batch_norm_backward", _in_channels(input)
    mean, variance = _batch_statistics(op, input, running, is_training)
    saved = grad, input, mean, (variance + eps).rsqrt()
    return _backward(op, form, saved, weight, wanted, are_statistics_constant=not is_training)
