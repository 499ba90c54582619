"""Opens the checkpoints that bitsandbytes wrote. Only their config differs from ours."""

import os
from typing import Any

from transformers import AutoConfig

from torch_tiled.quant.nf4.exchange import not_nf4
from torch_tiled.transformers.config import NF4Config

# The arguments that say where a checkpoint is. Both its config and its weights need them.
_LOCATION = ["cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"]
_LOCATION += ["token", "trust_remote_code"]


def from_bitsandbytes(model_class: Any, name: str | os.PathLike[str], **kwargs: Any) -> Any:
    """`model_class.from_pretrained(name, **kwargs)`, for an NF4 checkpoint of bitsandbytes.

    The layers are `NF4Linear`s with the same codes and scales. It does not need bitsandbytes.
    """
    location = {key: kwargs[key] for key in _LOCATION if key in kwargs}
    for_model = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
    config, unused = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **kwargs)
    # A model of several parts may have it with its language model.
    theirs = vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    theirs = getattr(config, "quantization_config", None) or theirs or {}
    config.quantization_config = _translated(f"from_bitsandbytes: {name}", theirs).to_dict()
    return model_class.from_pretrained(name, config=config, **(unused | location | for_model))


def _translated(op: str, theirs: dict[str, Any]) -> NF4Config:
    if theirs.get("load_in_8bit"):
        raise not_nf4(op, "8-bit")
    if not theirs.get("load_in_4bit"):
        raise ValueError(
            f"{op} is not a checkpoint of bitsandbytes: its quant_method is "
            f"{theirs.get('quant_method')!r}. Open it with from_pretrained."
        )
    if (kind := theirs.get("bnb_4bit_quant_type", "fp4")) != "nf4":
        raise not_nf4(op, kind.upper())
    names = theirs.get("llm_int8_skip_modules") or []  # Whole names, or their ends.
    return NF4Config(
        double_quant=theirs.get("bnb_4bit_use_double_quant", False),
        skip=[pattern for name in names for pattern in (name, f"*.{name}")],
    )
