"""Layer, group and batch norms. Statistics are computed once, and the rest is pointwise."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.deferring.tensor import lift
from torch_tiled.tiling.call import Call


class _Form(NamedTuple):
    view: Callable[[Tensor], Tensor]  # In which statistics and parameters broadcast.
    dims: list[int]
    parameters: list[int]

    def parameter(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor.reshape(self.parameters)


def _form_of(call: Call) -> _Form:
    x = call["input"]
    ones = [1] * (x.dim() - 2)
    if "layer" in call.name:
        shape = call["normalized_shape"]
        if not shape or [*x.shape[-len(shape) :]] != shape:
            raise RuntimeError(
                f"{call.label}: an input of shape {[*x.shape]} does not end in {shape}."
            )
        return _Form(
            lambda t: t,
            [*range(x.dim() - len(shape), x.dim())],
            [1] * (x.dim() - len(shape)) + shape,
        )
    if "group" in call.name:
        groups = [call["group"], call["C"] // call["group"]]
        return _Form(
            lambda t: t.unflatten(1, groups), [*range(2, x.dim() + 1)], [1, *groups, *ones]
        )
    return _Form(lambda t: t, [0, *range(2, x.dim())], [1, x.shape[1], *ones])


def _is_measured(call: Call) -> bool:
    flags = (call[name] for name in ("training", "train", "update") if name in call.arguments)
    return next(flags, "no_training" not in call.name)


def normalize(call: Call) -> Any:
    x, form = call["input"], _form_of(call)
    sizes = call.get("normalized_shape") or x.shape[1:2]
    if any(
        each is not None and [*each.shape] != [*sizes] for each in (call["weight"], call["bias"])
    ):
        raise RuntimeError(f"{call.label}: the weight and the bias must have shape {[*sizes]}.")
    values = form.view(lift(x)).to(accumulation_dtype(x.dtype))
    weight, bias, *running = (
        form.parameter(call.get(name)) for name in ("weight", "bias", "running_mean", "running_var")
    )
    variance, mean = (
        torch.var_mean(values, form.dims, correction=0, keepdim=True)
        if _is_measured(call)
        else running[::-1]
    )
    rstd = (variance.to(values.dtype) + call["eps"]).rsqrt()
    found = values - mean
    if "layer" in call.name or weight is None:
        found = found * rstd if weight is None else found * rstd * weight
    else:
        found = found * (rstd * weight)
    found = (found if bias is None else found + bias).to(x.dtype).reshape(x.shape)
    saved = [each.to((x if weight is None else weight).dtype) for each in (mean, rstd)]
    if "group" in call.name:
        return found, *(each.view(call["N"], call["group"]) for each in saved)
    if "layer" in call.name:
        return found.contiguous(), *saved
    count = x.numel() // x.shape[1]
    for name, value in [
        ("running_mean", mean),
        ("running_var", variance * count / max(count - 1, 1)),
    ]:
        if _is_measured(call) and call.get(name) is not None:
            call[name].lerp_(value.view(-1).to(call[name].dtype), call["momentum"])
    saved = [each.reshape(-1)[: None if _is_measured(call) else 0].clone() for each in saved]
    return (found, *saved, x.new_empty(0, dtype=torch.uint8))[: len(call.signature.result_names)]


def gradients(call: Call) -> Any:
    x, form, wanted = call["input"], _form_of(call), call["output_mask"]
    wide, weight = accumulation_dtype(x.dtype), form.parameter(call["weight"])
    values, grad = (form.view(lift(each)).to(wide) for each in (x, call["grad_out"]))
    shape = [1 if dim in form.dims else n for dim, n in enumerate(values.shape)]
    if "batch" not in call.name:
        mean, rstd = (call[name].reshape(shape).to(wide) for name in ("mean", "rstd"))
    else:  # Backends differ in what they save.
        running = [form.parameter(call[name]) for name in ("running_var", "running_mean")]
        variance, mean = (
            torch.var_mean(values, form.dims, correction=0, keepdim=True)
            if _is_measured(call)
            else running
        )
        rstd = (variance.to(wide) + call["eps"]).rsqrt()
    normalized = (values - mean) * rstd
    # Sums over what no parameter runs along serve the input's gradient and the parameters' alike.
    shared = [dim for dim in form.dims if form.parameters[dim] == 1]
    sums = [each.sum(shared, True) if shared else each for each in (grad * normalized, grad)]
    of_input = None
    if wanted[0]:
        of_input, count = (
            grad if weight is None else grad * weight,
            math.prod(values.shape[d] for d in form.dims),
        )
        if _is_measured(call):
            along, level = (
                (e if weight is None else e * weight).sum(form.dims, True) / count for e in sums
            )
            of_input = of_input - level - normalized * along
        of_input = (of_input * rstd).to(x.dtype).reshape(x.shape)
    sizes = call.get("normalized_shape") or [-1]
    dtype = (x if weight is None else weight).dtype
    pairs = zip(sums, wanted[1:], strict=True)
    return of_input, *(
        each.sum_to_size(form.parameters).reshape(sizes).to(dtype) if used else None
        for each, used in pairs
    )
