"""How a family declares a route that runs GPU code of ours.

For example, with a kernel in csrc/gpu/doubling.metal:

    _KERNELS = Family("doubling", SCALAR=FLOAT_DTYPES)

    def _cases():  # Arguments on the CPU, outputs included. Small, awkward, and every variant.
        for dtype in FLOAT_DTYPES:
            x = torch.randn(70, 9).to(dtype)[3:].mT
            yield x, torch.empty(x.shape, dtype=dtype)

    @native_route("double", reference=portable.double, cases=_cases)
    def double(x, out):
        ...  # Its kernel calls _KERNELS.launch.
        return Job(route=route_name(device_of(x)), native=True, ...)

Pass the result to `Routes(gpu=...)`, which adds the self-check, the spot check and the watchdog.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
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
    name: str
    describe: Callable[..., Job | None]
    reference: Callable[..., Job]
    cases: Callable[[], Iterable[Arguments]]
    float64: bool
    obstacle: Callable[[torch.device], str | None]
    only_for_tiling: bool
    breaks_ties: bool
    devices: tuple[str, ...]

    def __call__(self, *arguments: Any) -> Job | None:
        return self.describe(*arguments)


_declared: dict[str, NativeRoute] = {}


def _obstacle_to_kernels(device: torch.device) -> str | None:
    return PLATFORMS[device.type].obstacle()


def native_route(
    name: str,
    *,
    reference: Callable[..., Job],
    cases: Callable[[], Iterable[Arguments]],
    float64: bool = True,
    obstacle: Callable[[torch.device], str | None] = _obstacle_to_kernels,
    only_for_tiling: bool = False,
    breaks_ties: bool = False,
    devices: tuple[str, ...] = GPUS,
) -> Callable[[Callable[..., Job | None]], NativeRoute]:
    """Declares a function that describes a native `Job`, or returns None where it cannot.

    Args:
        name: What warnings and `doctor` call the route.
        reference: The portable function with the same arguments.
        cases: Yields arguments for the self-check, which runs the route on a GPU copy of them and
            `reference` on a CPU copy, and then compares every tensor of the two. Tensors may sit
            in tuples, lists and dataclasses, and keep their strides and offsets.
        float64: Whether the CPU copy is in float64. False where float32 rounding is the definition.
        obstacle: Returns why this device cannot have the route, if so. It raises RouteError
            if that is a fault, which the user should hear of.
        only_for_tiling: Leaves a call to the portable route where that needs just one tile.
        breaks_ties: Its integers are choices among near-ties, so the spot check skips them.
        devices: The types of device that it serves.
    """

    def declare(describe: Callable[..., Job | None]) -> NativeRoute:
        route = NativeRoute(
            name,
            describe,
            reference,
            cases,
            float64,
            obstacle,
            only_for_tiling,
            breaks_ties,
            devices,
        )
        _declared[name] = route
        return route

    return declare


def all_routes() -> dict[str, NativeRoute]:
    """Every native route by name, including those of families that are not imported yet."""
    for folder in ("gpu", "mps"):
        package = importlib.import_module(f"torch_tiled.backends.{folder}")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    return dict(sorted(_declared.items()))
