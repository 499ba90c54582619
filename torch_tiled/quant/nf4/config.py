"""What `from_pretrained` takes to load a model in NF4."""

import importlib
from collections.abc import Iterable
from typing import Any

from torch_tiled.quant.nf4 import formats


class NF4Config:
    """The `quantization_config` that makes transformers' `from_pretrained` load NF4 layers.

    Args:
        block_size, double_quant: As in `to_nf4`.
        skip: The modules that stay dense, beside the head and tied weights: their names in
            `named_modules()`, which may hold wildcards such as "*.mlp".
    """

    def __new__(cls, block_size: Any = 64, double_quant: Any = False, skip: Any = ()) -> Any:
        # Only making one needs transformers, whose registry takes subclasses of its own base.
        if cls is NF4Config:
            cls = importlib.import_module("torch_tiled.transformers").NF4Config
        return super().__new__(cls)

    def __init__(
        self, block_size: int = 64, double_quant: bool = False, skip: str | Iterable[str] = ()
    ) -> None:
        formats.check_block_size("NF4Config", block_size)
        if double_quant not in (False, True):
            raise TypeError(f"NF4Config: double_quant must be a bool, but got {double_quant!r}.")
        names = (skip,) if isinstance(skip, str) or not isinstance(skip, Iterable) else tuple(skip)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(
                "NF4Config: skip must hold names of modules, since it is saved with the model, "
                f"but got {names!r}."
            )
        self.block_size, self.double_quant, self.skip = block_size, bool(double_quant), names
