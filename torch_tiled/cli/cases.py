"""Times and checks a call for `doctor`, in a process of its own."""

import json
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

import torch_tiled
from torch_tiled.backends.gpu.route import RouteWarning
from torch_tiled.common import isolation
from torch_tiled.common.units import format_bytes
from torch_tiled.tiling import devices

_PATIENCE_SECONDS = 900.0
_USABLE_SHARE = 3 / 4  # Of free memory. The rest is for scratch and for other programs.
_CHUNK, _SHIFT = 2**24, 64
_CHILD_PROGRAM = """from torch_tiled.cli import cases, probes, trials
cases.main([trials.SMALL_TRIAL, *trials.TRIALS, *probes.PROBES], *{})"""


class Case:
    """A call on random tensors: a `Trial` or a `Probe`."""

    name: str
    shapes: Sequence[Sequence[int]]
    dtype: torch.dtype
    reference = "the CPU"  # What the result is compared with.
    repeats_under_seconds = 0.0
    sizes: Callable[..., list[int]]  # Of the tensors that it holds at once, in elements.
    prepare: Callable[..., tuple[Any, dict[str, Any]]]  # The call and the settings for a backend.
    samples: Callable[..., Iterator[tuple[Tensor, Tensor]]]  # Parts of the result, and their truth.
    tolerance: Callable[..., float]  # As a share of the largest value in a sample.


@dataclass(frozen=True)
class Measurement:
    status: Literal["passed", "failed", "skipped"]
    reason: str
    route: str | None = None
    tiles: int | None = None
    seconds: float | None = None


def attempt(case: Case, device: torch.device, backend: str) -> Measurement:
    """`measure` in a child, so that an abort or a hang is one more result."""
    sizes = [size * case.dtype.itemsize for size in case.sizes()]
    if sum(sizes) > devices.free_bytes(device) * _USABLE_SHARE:
        return Measurement("skipped", f"its tensors need {format_bytes(sum(sizes))}")
    if max(sizes) >= devices.facts_for(device).max_buffer_bytes:
        return Measurement("skipped", f"it needs one buffer of {format_bytes(max(sizes))}")
    program = _CHILD_PROGRAM.format((case.name, case.shapes, str(device), backend))
    environment = {**os.environ, "TORCH_TILED_DEVICES": "none"}  # So that stock torch is stock.
    outcome = isolation.run(program, seconds=_PATIENCE_SECONDS, environment=environment)
    if outcome.failure:
        return Measurement("failed", f"its process {outcome.failure}")
    return Measurement(**json.loads(outcome.output.splitlines()[-1]))


def main(cases: Sequence[Any], name: str, shapes: Any, device: str, backend: str) -> None:
    """What the child process runs."""
    (case,) = (replace(each, shapes=shapes) for each in cases if each.name == name)
    print(json.dumps(asdict(measure(case, torch.device(device), backend))))


def measure(case: Case, device: torch.device, backend: str) -> Measurement:
    """`backend` is one of the case's own, of which "torch" means the stock ops."""
    call, settings = case.prepare(device, backend)
    torch.manual_seed(0)
    inputs = [random_tensor(shape, case.dtype, device) for shape in case.shapes]
    try:
        with torch_tiled.config(**settings), warnings.catch_warnings(record=True) as caught:
            result, seconds = _timed(call, inputs)
            if seconds < case.repeats_under_seconds:
                del result
                result, seconds = _timed(call, inputs)
    except RuntimeError as refusal:
        return Measurement("failed", " ".join(str(refusal).split()))
    stats = torch_tiled.stats().values()
    route = ", ".join(sorted({each.route for each in stats})) or "torch"
    errors = [(x - true).abs().max() / true.abs().max() for x, true in case.samples(inputs, result)]
    error = torch.stack(errors).max().item()  # Torch's max keeps a NaN.
    faults = [str(each.message) for each in caught if issubclass(each.category, RouteWarning)]
    is_right = error <= case.tolerance(result) and not faults
    reason = faults[0] if faults else f"{error:.1e} from {case.reference}"
    tiles = sum(each.tiles for each in stats)
    return Measurement("passed" if is_right else "failed", reason, route, tiles, seconds)


def random_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Filled by plain copies, which are safe at any size. No two chunks are alike."""
    flat = torch.empty(math.prod(shape), dtype=dtype, device=device)
    chunks = flat.split(_CHUNK)
    pool = torch.randn(len(chunks[0]) + _SHIFT * len(chunks)).to(dtype)
    for number, chunk in enumerate(chunks):
        chunk.copy_(pool[number * _SHIFT :][: len(chunk)])
    return flat.view(shape)


def _timed(call: Callable[..., Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, float]:
    torch_tiled.stats(reset=True)
    devices.synchronize(inputs[0].device)
    start = time.perf_counter()
    result = call(*inputs)
    devices.synchronize(inputs[0].device)
    return result, time.perf_counter() - start
