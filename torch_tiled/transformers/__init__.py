"""NF4 as a quantizer of transformers 5. Importing this module registers it."""

try:
    from transformers.utils.versions import require_version

    require_version("transformers>=5.21")  # An older one would misread a packed checkpoint.
except ImportError as error:
    raise ImportError(
        "NF4Config needs transformers 5.21 or later: pip install -U transformers"
    ) from error

from torch_tiled.transformers.config import NF4Config
from torch_tiled.transformers.published import from_bitsandbytes
from torch_tiled.transformers.quantizer import NF4Quantizer  # noqa: F401 (it registers itself)

__all__ = ["NF4Config", "from_bitsandbytes"]
