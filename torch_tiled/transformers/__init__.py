"""NF4 as a quantizer of transformers 5. Importing this module registers it."""

try:
    import transformers.core_model_loading  # noqa: F401
except ImportError as error:
    raise ImportError(
        "NF4Config and torch_tiled.transformers need transformers 5: pip install -U transformers"
    ) from error

from torch_tiled.transformers.config import NF4Config
from torch_tiled.transformers.published import from_bitsandbytes
from torch_tiled.transformers.quantizer import NF4Quantizer  # noqa: F401 (it registers itself)

__all__ = ["NF4Config", "from_bitsandbytes"]
