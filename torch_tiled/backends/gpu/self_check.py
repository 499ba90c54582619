"""Compares a native route with the portable one in CPU float64, on the route's own cases.

A faulty route may abort or hang, so users' processes run this in a child (verdicts.py).
"""

from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_tiled import settings
from torch_tiled.backends.gpu.launching import RouteError
from torch_tiled.backends.gpu.route import Arguments, NativeRoute, all_routes
from torch_tiled.common.tensors import map_tensors, tensors_in
from torch_tiled.errors import is_too_big
from torch_tiled.tiling import fits, inside_op, run

PASSED = "torch_tiled self-check passed"
NO_ROOM = "torch_tiled self-check found no room on the GPU"

# Of a value's size plus the tensor's mean size, since a sum may cancel.
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def main(name: str, device: str) -> None:
    """What the child process runs."""
    torch.backends.cuda.matmul.fp32_precision = "ieee"  # Some containers make TF32 the default.
    try:
        check(all_routes()[name], torch.device(device))
    except RouteError as error:
        raise SystemExit(str(error)) from None
    except RuntimeError as error:
        # A second process may not fit beside the first, or the GPU may admit only one.
        is_full = is_too_big(error) or isinstance(error, torch.OutOfMemoryError)  # Late or not.
        if not is_full and "busy or unavailable" not in str(error):
            raise
        print(NO_ROOM)
    else:
        print(PASSED)


def check(route: NativeRoute, device: torch.device) -> None:
    """Raises RouteError unless every case is right, both whole and cut into tiles."""
    torch.manual_seed(0)
    cases = list(route.cases())
    if not cases:
        raise RouteError("it has no self-check cases")
    for number, case in enumerate(cases, start=1):
        with inside_op():
            expected = _copy(case, torch.device("cpu"), float64=route.float64)
            run(route.name, route.reference(*expected))
        largest = max(tensor.numel() for tensor in _tensors_of(case))
        for max_elements in (None, largest // 3 + 1):
            with settings.config(max_elements=max_elements), inside_op():
                actual = _copy(case, device, float64=False)
                if (job := route(*actual)) and fits(job):
                    run(route.name, job)
                    _compare(f"case {number}", _tensors_of(actual), _tensors_of(expected))
                elif max_elements is None:
                    raise RouteError("it declined one of its own self-check cases")


def _compare(where: str, actual: list[Tensor], expected: list[Tensor]) -> None:
    for position, (tensor, wanted) in enumerate(zip(actual, expected, strict=True)):
        found = _moved(tensor, torch.device("cpu"), tensor.dtype)
        if tensor.is_floating_point():
            tolerance = _TOLERANCES[tensor.dtype]
            found, wanted = found.double(), wanted.to(tensor.dtype).double()
            typical = wanted.nan_to_num(0, 0, 0).abs().mean().nan_to_num().item()
            right = torch.isclose(found, wanted, tolerance, tolerance * typical, equal_nan=True)
        else:
            right = found == wanted
        if not right.all():
            index = tuple((~right).nonzero()[0].tolist())
            raise RouteError(
                f"{where}: {tensor.dtype} tensor {position} has {found[index].item()} at "
                f"{list(index)}, where the CPU has {wanted[index].item()}"
            )


def _copy(case: Arguments, device: torch.device, *, float64: bool) -> Arguments:
    def move(tensor: Tensor) -> Tensor:
        widens = float64 and tensor.is_floating_point()
        return _moved(tensor, device, torch.float64 if widens else tensor.dtype)

    def copy(argument: Any) -> Any:
        fields = vars(argument) if is_dataclass(argument) else {}
        changes = {name: map_tensors(move, value) for name, value in fields.items()}
        return replace(argument, **changes) if fields else map_tensors(move, argument)

    return tuple(map(copy, case))


def _moved(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The same view, of a copy of the whole storage."""
    storage = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
    copy = storage.to(device, dtype, copy=True)
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _tensors_of(case: Arguments) -> list[Tensor]:
    return tensors_in([[*vars(each).values()] if is_dataclass(each) else each for each in case])
