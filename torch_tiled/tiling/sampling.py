"""Runs small windows of a job, to check a result that was computed some other way."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.tiling import staging
from torch_tiled.tiling.executor import run
from torch_tiled.tiling.job import Axis, Job, Output
from torch_tiled.tiling.limits import limits_for
from torch_tiled.tiling.tile import Box

_CPU = torch.device("cpu")
_WINDOW_ROWS, _WINDOW_COLUMNS = 2, 64
_END_LENGTH = 4096
_WINDOW_PLACES = (1.0, 0.6, 0.0)  # How far along each axis: the end, past the middle, the start.
# A window is skipped if it takes over about a second of one CPU thread and is also more than this
# share of its job, as a histogram's is: checking it would undo the gain of the GPU.
_QUICK_WINDOW_WORK, _MOST_WINDOW_SHARE = 2**35, 1 / 1024


class Sample(NamedTuple):
    result: Tensor  # A view of one of the job's outputs.
    expected: Tensor  # On the CPU.


def sample_results(op: str, job: Job) -> Iterator[Sample]:
    """A few rows of each output, its last included. The outputs themselves are not written."""
    for axes, outputs in _outputs_by_axes(job).items():
        for window in _windows(job, axes):
            results = [output.tensor[output.index(window)] for output in outputs]
            with _narrowed(job, window):
                run(op, replace(job, device=_CPU, preparatory=True))
                expected = [output.tensor for output in outputs]
            yield from map(Sample, results, expected)


def can_sample_results(job: Job) -> bool:
    return all(_windows(job, axes) for axes in _outputs_by_axes(job))


def sample_reading(op: str, job: Job) -> Iterator[Sample]:
    """What the job makes of the very end of its inputs: read in place, and read from a copy.

    The two differ if the job cannot reach that far. The outputs themselves are not written.
    """
    # A tile that the planner might have cut, since kernels may rely on its order.
    axes = job.axes[: 1 + max(map(job.axes.index, job.reduced), default=len(job.axes))]
    lengths = _lengths(axes, 1, _END_LENGTH)
    window = {axis: (axis.extent - length, axis.extent) for axis, length in lengths.items()}
    outputs = [each for each in job.operands if isinstance(each, Output)]
    results = []
    for copies_inputs in (False, True):
        with _narrowed(job, window, copies_inputs=copies_inputs):
            run(op, replace(job, preparatory=True))
            results.append([output.tensor for output in outputs])
    return map(Sample, *results)


def fetch(view: Tensor) -> Tensor:
    """A CPU copy of a small view of a tensor of any size."""
    return staging.copy_to(_CPU, view, limits_for(view.device))


def _outputs_by_axes(job: Job) -> dict[tuple[Axis, ...], list[Output]]:
    by_axes: dict[tuple[Axis, ...], list[Output]] = {}
    for output in job.operands:
        if isinstance(output, Output) and output.tensor.numel():
            axes = tuple(axis for axis in output.cuts if axis and axis not in job.reduced)
            by_axes.setdefault(axes, []).append(output)
    return by_axes


def _windows(job: Job, axes: tuple[Axis, ...]) -> list[Box]:
    lengths = _lengths(axes, _WINDOW_ROWS, _WINDOW_COLUMNS)
    work = math.prod([lengths.get(axis, axis.extent) for axis in job.axes]) * job.cost
    share = math.prod([length / axis.extent for axis, length in lengths.items()])
    if work > _QUICK_WINDOW_WORK and share > _MOST_WINDOW_SHARE:
        return []
    windows: list[Box] = []
    for place in _WINDOW_PLACES:
        starts = {axis: int((axis.extent - length) * place) for axis, length in lengths.items()}
        window = {axis: (starts[axis], starts[axis] + lengths[axis]) for axis in axes}
        windows += [] if window in windows else [window]
    return windows


def _lengths(axes: Sequence[Axis], leading: int, last: int) -> dict[Axis, int]:
    wishes = zip(axes, [*[leading] * len(axes), last][1:], strict=True)
    return {axis: min(max(wish, axis.least), axis.extent) for axis, wish in wishes}


@contextmanager
def _narrowed(job: Job, window: Box, *, copies_inputs: bool = False) -> Iterator[None]:
    """Changes the job's axes and operands in place, because its kernel holds those very objects."""
    with ExitStack() as restore:

        def change(target: object, name: str, value: object) -> None:
            restore.callback(setattr, target, name, getattr(target, name))
            setattr(target, name, value)

        for operand in job.operands:
            part = operand.tensor[operand.index(window)]
            if isinstance(operand, Output):
                part = torch.empty(part.shape, dtype=part.dtype, device=_CPU)
            elif copies_inputs and any(axis in window for axis in operand.cuts):
                part = fetch(part)
            change(operand, "tensor", part)
        for axis, (start, stop) in window.items():
            change(axis, "origin", start)
            change(axis, "extent", stop - start)
        yield
