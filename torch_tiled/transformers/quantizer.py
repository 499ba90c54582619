"""The hooks through which transformers loads, saves and dequantizes a model of NF4 layers."""

import copy
import functools
import sys
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from torch_tiled.quant.arguments import unskipped
from torch_tiled.quant.nf4 import NF4Linear, NF4Tensor, formats, linears_to_dense, models, state
from torch_tiled.quant.nf4.tensor import is_packed
from torch_tiled.transformers import loading
from torch_tiled.transformers.config import METHOD, NF4Config

_MOST_PROBLEMS_SHOWN = 5
# peft's prepare_model_for_kbit_training turns on checkpointing only for a model with a flag that
# it knows. Nothing else reads this one, whereas is_loaded_in_4bit makes them import bitsandbytes.
_PEFT_FLAG = "hqq_quantized"


@register_quantizer(METHOD)
class NF4Quantizer(HfQuantizer):
    quantization_config: NF4Config
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: NF4Config, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._layers: set[str] = set()  # The names of those that the config makes NF4.
        self._problems = loading.Problems()

    def is_serializable(self) -> bool:
        return True

    # ---- Loading

    def validate_environment(self, *_: Any, device_map: Any = None, **others: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "NF4Config: NF4 layers cannot be offloaded, but the device_map puts some of the "
                "model on the CPU or the disk. Pass one device, or raise max_memory."
            )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        formats.check_dtype("NF4Config", dtype)
        return dtype

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        loading.check_complete(checkpoint_files or [])
        skip = self.quantization_config.skip
        if self.pre_quantized:
            skip = _names_matching(skip, model)
        in_float32 = [*model._keep_in_fp32_modules, *model._keep_in_fp32_modules_strict]
        kept = self.get_modules_to_not_convert(model, None, in_float32)  # Tied, or the head.
        kept = [name.removesuffix(".bias") for name in kept]
        self._layers = {
            name
            for name, layer in unskipped("NF4Config", model, skip).items()
            if models.is_convertible(layer) and should_convert_module(name, kept)
        }

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        name, _dot, leaf = param_name.rpartition(".")
        return leaf == "weight" and name in self._layers and not self.pre_quantized

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if param_name.removesuffix(".weight") not in self._layers:
            return param.element_size()
        config = self.quantization_config
        return 0.5 + (1 if config.double_quant else 4) / config.block_size

    def get_quantize_ops(self) -> loading.Quantize:
        return loading.Quantize(self.quantization_config, self._layers, self._problems)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if not self.pre_quantized:
            return weight_conversions
        unpack = loading.Unpack(self._problems).as_converter()
        return [*_leaving_alone(self._layers, weight_conversions), unpack]

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> Any:
        if unpack := _unpack_of(converter):
            unpack.dtype = dtype
            return None
        return super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        problems = self._problems or self._missing_layers(model)
        if problems:
            shown, more = problems[:_MOST_PROBLEMS_SHOWN], len(problems) - _MOST_PROBLEMS_SHOWN
            lines = [f"from_pretrained: cannot load {model.name_or_path} in NF4.", *shown]
            raise ValueError("\n".join(lines + [f"And {more} more."] * (more > 0)))
        if not _nf4_weights(model):
            warnings.warn(
                f"NF4Config: nothing was converted, as this {type(model).__name__} has no plain "
                "linear layer that is neither skipped nor tied. It takes its dense size in memory.",
                stacklevel=2,
            )
        setattr(model, _PEFT_FLAG, True)
        _correct_footprint(model)
        return model

    def _missing_layers(self, model: Any) -> list[str]:
        """A head may be new, but a layer in a numbered block would be random by accident."""
        return [
            f"{name}.weight: it is missing. {formats.DAMAGED}"
            for name in sorted(self._layers)
            if self.pre_quantized
            and any(map(str.isdigit, name.split(".")[:-1]))
            and not getattr(model.get_submodule(name).weight, "_is_hf_initialized", False)
        ]

    # ---- Saving, and leaving NF4

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        # `save_pretrained` does not pass its `state_dict` on, but overwrites it with our answer.
        given = sys._getframe(1).f_locals.get("state_dict")
        plain = state.with_plain_tensors(model.state_dict() if given is None else given)
        if not _nf4_weights(model) and not any(key.endswith(".absmax") for key in plain):
            self.remove_quantization_config(model)  # A merge has made every weight dense.
            return plain, {}
        conversions = getattr(model, "_weight_conversions", None)
        if conversions is None:  # What `save_pretrained` takes for a model that was never loaded.
            standard = get_model_conversion_mapping(model, add_legacy=False)
            conversions = [each for each in standard if not isinstance(each, PrefixChange)]
        layers = [name for name, each in model.named_modules() if isinstance(each, NF4Linear)]
        model._weight_conversions = _leaving_alone({*layers, *_nf4_weights(model)}, conversions)
        model.config.quantization_config = self.quantization_config
        return plain, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return linears_to_dense(model, dtype)

    def remove_quantization_config(self, model: Any) -> None:
        super().remove_quantization_config(model)
        for name in (_PEFT_FLAG, "get_memory_footprint"):
            vars(model).pop(name, None)
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                vars(part.config).pop("_is_quantized", None)


def match_layers(root: nn.Module) -> None:
    """After a conversion by hand, gives our quantizer to just the models that have NF4 weights."""
    for model in root.modules():
        if not isinstance(model, PreTrainedModel):
            continue
        quantizer, weights = getattr(model, "hf_quantizer", None), _nf4_weights(model)
        if weights:
            first = next(iter(weights.values()))
            dense = [name for name, each in model.named_modules() if models.is_convertible(each)]
            config = NF4Config(first.block_size, first.double_quant, dense)
            vars(model)["hf_quantizer"] = NF4Quantizer(config)
            _correct_footprint(model)
            if vars(model).pop("is_loaded_in_4bit", False):  # It was bitsandbytes' until now.
                vars(model).update({"quantization_method": METHOD, _PEFT_FLAG: True})
                model.config.quantization_config = config
        elif isinstance(quantizer, NF4Quantizer):
            quantizer.remove_quantization_config(model)


def _correct_footprint(model: nn.Module) -> None:
    """Transformers' own method would count each NF4 weight as the dense one that it stands for."""
    # A shallow copy sees the same layers, and makes no cycle that would outlive `del model`.
    vars(model)["get_memory_footprint"] = functools.partial(_memory_footprint, copy.copy(model))


def _memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    tensors = [*model.parameters(), *(model.buffers() if return_buffers else ())]
    return sum(x.packed_bytes if is_packed(x) else x.nbytes for x in tensors)


def _nf4_weights(model: nn.Module) -> dict[str, NF4Tensor]:
    """By the name of the layer."""
    weights = ((name, each._parameters.get("weight")) for name, each in model.named_modules())
    return {name: weight for name, weight in weights if is_packed(weight)}


def _names_matching(patterns: Iterable[str], model: Any) -> tuple[str, ...]:
    """A stored config may name the modules of a model with another head, or with none."""
    prefix = f"{model.base_model_prefix}."
    return tuple(
        name
        for name, _ in model.named_modules()
        for spelling in (name, prefix + name, name.removeprefix(prefix))
        if any(fnmatchcase(spelling, pattern) for pattern in patterns)
    )


def _unpack_of(conversion: Any) -> loading.Unpack | None:
    operations = getattr(conversion, "operations", ())
    return next((each for each in operations if isinstance(each, loading.Unpack)), None)


def _leaving_alone(layers: Iterable[str], conversions: list[Any]) -> list[Any]:
    """Without those that cut, join or reorder these layers' weights, which codes cannot undergo.

    Such layers are stored as the model has them, and not as its original checkpoint did.
    """

    def makes_one(converter: WeightConverter) -> bool:
        targets, sources = converter._original_target_patterns, converter._original_source_patterns
        backwards = converter.copy(list(targets), list(sources), operations=converter.operations)
        return any(backwards.rename_source_key(f"{name}.weight")[1] for name in layers)

    return [
        each
        for each in conversions
        if not (isinstance(each, WeightConverter) and (_unpack_of(each) or makes_one(each)))
    ]
