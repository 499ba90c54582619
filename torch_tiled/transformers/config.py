"""`quant.NF4Config` as transformers stores it, in a checkpoint's config.json."""

from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_tiled.quant import nf4

METHOD = "torch_tiled_nf4"
FORMAT_VERSION = 1  # Of a whole checkpoint, which docs/nf4-format.md describes.

_FIELDS = ("block_size", "double_quant", "skip")


@register_quantization_config(METHOD)
class NF4Config(nf4.NF4Config, QuantizationConfigMixin):
    """What `quant.NF4Config(...)` makes. Transformers tells configs apart by the class's name."""

    quant_method: Any = METHOD

    def to_dict(self) -> dict[str, Any]:
        header = {"quant_method": METHOD, "format_version": FORMAT_VERSION}
        return header | {name: getattr(self, name) for name in _FIELDS} | {"skip": list(self.skip)}

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        version = config_dict.get("format_version", FORMAT_VERSION)
        if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
            raise ValueError(
                f"NF4Config: the checkpoint has format_version {version!r}, but this release reads "
                f"1 to {FORMAT_VERSION}. Upgrade torch_tiled."
            )
        if unknown := config_dict.keys() - {*_FIELDS, "quant_method", "format_version"}:
            raise ValueError(
                f"NF4Config: there is no option {', '.join(sorted(unknown))}. The options are "
                f"{', '.join(_FIELDS)}."
            )
        options = {name: config_dict[name] for name in _FIELDS if name in config_dict}
        return super().from_dict(options, return_unused_kwargs, **kwargs)

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NF4Config) and self.to_dict() == other.to_dict()
