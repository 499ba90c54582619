"""Saved models name `NF4Linear` by this module, so it can never go."""

from torch_tiled.quant.nf4 import NF4Linear

__all__ = ["NF4Linear"]
