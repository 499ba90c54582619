"""The kernels of softmax and log_softmax, forward and backward."""

import torch
from torch import Tensor

from torch_tiled.ops import checks, softmax
from torch_tiled.tiling import inside_op
from torch_tiled.tiling.call import Call


def normalize(call: Call) -> Tensor:
    x, dim, half_to_float = call.inputs
    dtype, dim = torch.float32 if half_to_float else x.dtype, checks.dimension(call.label, dim, x)
    softmax.check_dtype(call.label, dtype)
    function = softmax.normalize_log if "log" in call.name else softmax.normalize
    with inside_op():
        return function(call.label, x, dim, dtype, out=call.get("out"))


def gradient(call: Call) -> Tensor:
    grad, result, dim, dtype = call.inputs
    if grad.shape != result.shape:
        raise RuntimeError(f"{call.label}: the gradient must have shape {list(result.shape)}.")
    out = next((call[name] for name in call.signature.outs), None)
    function = softmax.differentiate_log if "log" in call.name else softmax.differentiate
    dim = checks.dimension(call.label, dim, grad)
    with inside_op():
        return function(call.label, grad, result, dim, dtype, out=out)


def cast_and_normalize(call: Call) -> Tensor:
    """Given a dtype, as by autocast, torch would first cast the whole input."""
    return getattr(softmax, call.name)(*call.inputs)
