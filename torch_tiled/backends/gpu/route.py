"""How a family declares a route that runs GPU code of ours.

For example, with a kernel in csrc/gpu/doubling.metal:

    _KERNELS = Family("doubling", SCALAR=FLOAT_DTYPES)

    def _cases():  # Arguments on the CPU, outputs included. Small, awkward, and every variant.
        for dtype in FLOAT_DTYPES:
            x = torch.randn(70, 9).to(dtype)[3:].mT
            yield x, torch.empty(x.shape, dtype=dtype)

    @native_route("double", portable.double, _cases)
    def double(x, out):
        nest = Nest(device_of(x), axes_of("dim", x.shape), route_for(x))
        ...  # Its kernel calls _KERNELS.launch.
        return nest.job(kernel)

Pass the result to `Routes(gpu=...)`, which adds the self-check, the spot check and the watchdog.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiled.backends.gpu.kernels import PLATFORMS
from torch_tiled.tiling import Job

Arguments = tuple[Any, ...]

GPUS = tuple(PLATFORMS)


class RouteWarning(RuntimeWarning):
    """A native route was switched off. Results are still right, but may come more slowly."""


@dataclass(frozen=True, eq=False)
class NativeRoute:
    name: str  # What warnings and `doctor` call it.
    describe: Callable[..., Job | None]  # It returns None for a call that it cannot express.
    reference: Callable[..., Job]  # The portable function with the same arguments.
    # Arguments for the self-check, which runs the route on a GPU copy of them and `reference` on a
    # CPU copy, and then compares every tensor of the two. Tensors may sit in tuples, in lists and
    # in the fields of a dataclass argument, and keep their strides and offsets.
    cases: Callable[[], Iterable[Arguments]]
    float64: bool = True  # For the CPU copy. False where float32 rounding is the definition.
    # Why a device cannot have the route, if so. It raises RouteError if that is a fault, which the
    # user should hear of.
    obstacle: Callable[[torch.device], str | None] = lambda gpu: PLATFORMS[gpu.type].obstacle()
    only_for_tiling: bool = False  # It leaves a call to the portable route if that takes one tile.
    breaks_ties: bool = False  # Its integers choose among near-ties, so the spot check skips them.
    devices: Sequence[str] = GPUS  # The types that it serves.

    def __call__(self, *arguments: Any) -> Job | None:
        return self.describe(*arguments)


_declared: dict[str, NativeRoute] = {}


def native_route(name: str, *fields: Any, **options: Any) -> Callable[..., NativeRoute]:
    """Declares a function that describes a native `Job`, with the other fields of its route."""

    def declare(describe: Callable[..., Job | None]) -> NativeRoute:
        route = _declared[name] = NativeRoute(name, describe, *fields, **options)
        return route

    return declare


def all_routes() -> dict[str, NativeRoute]:
    """Every native route by name, including those of families that are not imported yet."""
    for folder in ("gpu", "mps"):
        package = importlib.import_module(f"torch_tiled.backends.{folder}")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    return dict(sorted(_declared.items()))
