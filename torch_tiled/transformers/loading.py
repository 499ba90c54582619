"""What happens to each linear layer's weight as `from_pretrained` reads it.

A layer becomes NF4 only when its weight arrives. So a new head is dense and can be trained, and in
a packed checkpoint the tensors themselves say which layers are NF4.
"""

import ctypes
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter

from torch_tiled.quant.nf4 import NF4Config, NF4Tensor, exchange, formats, models, to_nf4

_PARTS = ["absmax", "quant_map", "nested_absmax", "nested_quant_map"]
_PARTS += [exchange.HEADER + "nf4", exchange.HEADER + "fp4"]
# glibc keeps the pages of freed dense weights between the packed ones, which can double the peak.
_return_freed_pages = getattr(ctypes.CDLL(None), "malloc_trim", lambda margin: 0)


class Problems(list[str]):
    """Kept until loading ends: transformers would replace an error by one that names no tensor."""

    def __deepcopy__(self, memo: object) -> "Problems":
        return self  # It copies a conversion for each weight.

    def add(self, key: str, error: Exception, missing_keys: set[str]) -> None:
        message = str(error)
        self.append(message if message.startswith(key) else f"{key}: {message}")
        missing_keys.discard(key)  # Or it would be filled at random, to no purpose.


class Quantize(ConversionOps):
    """From a dense checkpoint. Each weight is on its layer's device already."""

    def __init__(self, config: NF4Config, layers: set[str], problems: Problems) -> None:
        self._layout = {"block_size": config.block_size, "double_quant": config.double_quant}
        self._layers, self._problems = layers, problems

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:
        _return_freed_pages(ctypes.c_size_t(0))
        results = {}
        for key, values in _tensors(input_dict).items():
            name = key.removesuffix(".weight")
            if name not in self._layers:  # It came out of one tensor with a layer that is.
                results[key] = values
                continue
            layer = context["model"].get_submodule(name)
            try:
                values = values.T if models.is_conv1d(layer) else values
                results[key] = _install(layer, to_nf4(values, **self._layout))  # type: ignore[arg-type]
            except (TypeError, ValueError) as error:
                self._problems.add(key, error, context["missing_keys"])
        return results


class Unpack(ConversionOps):
    """From a packed checkpoint. It sees every weight, and passes the dense ones on."""

    dtype: torch.dtype | None = None  # What the model wants. A cast would ruin codes and scales.

    def __init__(self, problems: Problems) -> None:
        self._problems = problems

    def as_converter(self) -> WeightConverter:
        return WeightConverter(["weight", *(f"weight.{part}" for part in _PARTS)], "weight", [self])

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:
        key, parts = context["full_layer_name"], _tensors(input_dict)
        data = parts.pop("weight", None)
        layer = context["model"].get_submodule(key.rpartition(".")[0])
        is_linear = isinstance(layer, nn.Linear) or models.is_conv1d(layer)
        if not parts and data is not None and (data.is_floating_point() or not is_linear):
            return {key: data.to(dtype=self.dtype) if data.is_floating_point() else data}
        try:
            if data is None:
                raise ValueError(f"it is missing, though its scales are there. {formats.DAMAGED}")
            if not is_linear:
                raise ValueError(f"it is NF4, but belongs to a {type(layer).__name__}.")
            packed, shape, dtype = exchange.from_bitsandbytes(key, data, parts)
            return {key: _install(layer, NF4Tensor(packed, shape, self.dtype or dtype))}
        except ValueError as error:
            self._problems.add(key, error, context["missing_keys"])
            return {}


def _tensors(collected: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: each[0] if isinstance(each, list) else each for key, each in collected.items()}


def _install(layer: Any, weight: Tensor) -> nn.Parameter:
    shape = layer.weight.shape[::-1] if models.is_conv1d(layer) else layer.weight.shape
    if weight.shape != shape:
        raise ValueError(
            f"it has shape {list(weight.shape)} in the checkpoint, but {list(shape)} in the model. "
            "Use the config that it was saved with."
        )
    parameter = nn.Parameter(weight, requires_grad=False)
    if models.is_convertible(layer):  # A subclass keeps its own `forward`, over the NF4 weight.
        models.become_nf4(layer, parameter)
    return parameter


def check_complete(files: Iterable[str]) -> None:
    """Of a file that ends early, safetensors names neither the file nor a tensor."""
    for path in (Path(file) for file in files if str(file).endswith(".safetensors")):
        if lost := _first_lost(path):
            raise ValueError(
                f"from_pretrained: {path} is truncated, and ends before the end of {lost}. "
                "Download or copy it again."
            )


def _first_lost(path: Path) -> str | None:
    """The file is the length of a JSON header, that header, and the tensors that it lists."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        data_bytes = path.stat().st_size - 8 - length
        if data_bytes < 0:
            return "its header"
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    ends = [(each["data_offsets"][1], key) for key, each in entries.items()]
    return next((key for end, key in sorted(ends) if end > data_bytes), None)
