"""The GPU kernels: their route, and every variant of every family."""

import sys

import torch

from torch_tiled.backends.gpu import kernels
from torch_tiled.backends.gpu.kernels import Family
from torch_tiled.backends.gpu.route import all_routes

ROUTE = "cuda" if torch.cuda.is_available() else "metal"  # Of our kernels on `native_gpu`.

all_routes()  # It imports the launchers.
_MODULES = [module for name, module in sorted(sys.modules.items()) if ".backends.gpu." in name]
FAMILIES = [each for module in _MODULES for each in vars(module).values() if type(each) is Family]
VARIANTS = [(family, variant) for family in FAMILIES for variant in family.variants()]


def name_of(value):
    """The id of a test's family or variant."""
    return value.name if isinstance(value, Family) else "-".join(map(str, value))


def forget_kernels():
    """Makes the next use compile again."""
    kernels._kernel.cache_clear()
    kernels._library.cache_clear()
