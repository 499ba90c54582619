"""Print the plan of one call, for any device, without running it.

For one of torch's other ops, such as topk or conv2d, it lists the oversize ops in the call.
Arguments follow the op's Python signature, by position or as NAME=VALUE. A tensor is its shape:

  32x20064x128      contiguous, in --dtype
  32x20064x128.mT   its transposed view, of shape 32x128x20064
  4096x4096:bool    in a dtype of its own, which may be nf4
  1000x             one-dimensional (the x is needed only where a number would also do)

examples:
  python -m torch_tiled explain bmm 32x20064x128 32x128x20064 --device mps
  python -m torch_tiled explain cdist 21475x64 200000x64 p=1 --memory-budget 256MB
  python -m torch_tiled explain conv2d 1x3x30000x30000 1x3x3x3 padding=1 --device mps

exit codes: 0 with a plan, 1 if the op refuses the call, 2 for wrong usage.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tiled import config, explanation, quant
from torch_tiled.common.units import format_bytes
from torch_tiled.explanation import names
from torch_tiled.explanation.rows import Explanation
from torch_tiled.table.entries import EVERY_DEVICE
from torch_tiled.tiling.devices import default_device, facts_for, is_present

_TENSOR = re.compile(r"(?P<shape>\d+(?:x\d+)*x?)(?P<transposed>\.m?T)?(?::(?P<dtype>\w+))?")
_SETTINGS = {
    "memory_budget": "most scratch memory, such as 512MB",
    "max_elements": "most elements in or behind any one tensor",
    "max_inner": "longest inner dimension of one product",
    "backend": "auto or portable",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ops = ", ".join(names.known_ops())
    parser.add_argument("op", metavar="OP", help=f"{ops}, or another op of torch")
    parser.add_argument("arguments", nargs="+", metavar="ARGUMENT", help="a shape or a value")
    meaning = "need not be present (default: this machine's GPU, or else its CPU)"
    parser.add_argument("--device", choices=EVERY_DEVICE, help=meaning)
    parser.add_argument("--dtype", default="float32", help="of the tensors (default: float32)")
    for name, meaning in _SETTINGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="VALUE", help=meaning)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(options: argparse.Namespace) -> int:
    ours, device = names.our_op(options.op), options.device or default_device().type
    try:
        op = ours or names.torchs_op(options.op)
        args, kwargs = _parse_call(ours, options.arguments, _dtype(options.dtype))
        given = {name: getattr(options, name) for name in _SETTINGS}
        settings = config(**{name: text for name, text in given.items() if text is not None})
    except (RuntimeError, TypeError, ValueError) as error:
        raise argparse.ArgumentError(None, str(error)) from None
    with settings:
        try:
            found = explanation.explain(op, *args, device=device, **kwargs)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            print(error, file=sys.stderr)
            return 1
    if isinstance(found, Explanation):  # No line of a program made the call.
        found = Explanation(dataclasses.replace(step, line="") for step in found)
    if options.json:
        print(json.dumps(found, default=dataclasses.asdict, indent=2))
        return 0
    print(found)
    if not is_present(device):
        capacity = format_bytes(facts_for(torch.device(device)).capacity)
        print(f"This machine has no {device} device. The plan assumes one with {capacity}.")
    return 0


def _parse_call(
    ours: Callable[..., Any] | None, texts: Sequence[str], dtype: torch.dtype
) -> tuple[list[Any], dict[str, Any]]:
    named = dict(text.split("=", 1) for text in texts if "=" in text)
    if "device" in named:
        raise ValueError("give the device as --device")
    positional = [text for text in texts if "=" not in text]
    # Torch's functions do not tell their signatures.
    kinds = _annotations(ours, positional, named) if ours else {}
    order = [*kinds] or [f"argument {number + 1}" for number in range(len(positional))]

    def parse(name: str, text: str) -> Any:
        allowed = set(typing.get_args(kinds.get(name)) or [kinds.get(name)]) - {type(None)}
        return _parse_value(name, text, dtype, must_be_tensor=allowed == {Tensor})

    args = [parse(name, text) for name, text in zip(order, positional, strict=False)]
    return args, {name: parse(name, text) for name, text in named.items()}


def _annotations(op: Callable[..., Any], args: list[str], kwargs: dict[str, str]) -> dict[str, Any]:
    """Of the parameters that are given, in their order."""
    signature = inspect.signature(op)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        parameters = ", ".join(signature.parameters)
        raise ValueError(f"{error}; {op.__name__} takes {parameters}") from None
    return {name: signature.parameters[name].annotation for name in given}


def _parse_value(name: str, text: str, dtype: torch.dtype, *, must_be_tensor: bool) -> Any:
    tensor = _TENSOR.fullmatch(text)
    if tensor and (must_be_tensor or not text.isdigit()):
        return _parse_tensor(name, tensor, dtype)
    if must_be_tensor and text != "None":
        raise ValueError(f"{name} must be a shape such as 32x128x64, but got {text!r}")
    if name.endswith("dtype") and text != "None":
        return _dtype(text)
    try:
        return ast.literal_eval({"inf": "1e999", "true": "True", "false": "False"}.get(text, text))
    except (SyntaxError, ValueError):
        return text


def _parse_tensor(name: str, text: re.Match[str], dtype: torch.dtype) -> Tensor:
    shape = [int(length) for length in text["shape"].rstrip("x").split("x")]
    is_nf4 = text["dtype"] == "nf4"
    dtype = _dtype(text["dtype"]) if text["dtype"] and not is_nf4 else dtype
    try:
        values = torch.empty(shape, dtype=dtype, device="meta")
    except (RuntimeError, TypeError):
        raise ValueError(f"{name}: no tensor can be as large as {text[0]}") from None
    values = values.mT if text["transposed"] and values.dim() > 1 else values
    return quant.to_nf4(values) if is_nf4 else values


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"there is no dtype {name!r}; use one such as float32 or bfloat16")
    return dtype
