"""Turns a job and a device's limits into a plan. The arithmetic is in csrc/plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torch_tiled import _C
from torch_tiled.common.units import format_bytes
from torch_tiled.errors import NoTileFits
from torch_tiled.tiling import staging
from torch_tiled.tiling.job import UNLIMITED, Axis, Job
from torch_tiled.tiling.limits import Limits, limits_for

# Multiply-adds in about a third of a second, on one CPU thread or on a modest GPU.
_TILE_WORK = {"cpu": 2**33, "mps": 2**39, "cuda": 2**42}


@dataclass(frozen=True)
class Plan:
    """How a call is cut into tiles, and why."""

    op: str
    device: str
    route: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    tile_shape: tuple[int, ...]
    tile_count: int
    scratch_bytes: int
    why: str

    def __str__(self) -> str:
        def lengths(shape: Sequence[int]) -> str:
            return " x ".join(f"{n} {axis}" for axis, n in zip(self.axes, shape, strict=True))

        return (
            f"{self.op} on {self.device}, {self.route} route\n"
            f"  work     {lengths(self.shape)}\n"
            f"  tile     {lengths(self.tile_shape)}\n"
            f"  tiles    {self.tile_count:,}\n"
            f"  scratch  {format_bytes(self.scratch_bytes)}\n"
            f"  why      {self.why}"
        )


class Tiling(NamedTuple):
    lengths: list[int]
    scratch_bytes: int


class _Footprint(NamedTuple):
    """As in csrc/plan/planner.h."""

    axes: list[int]
    factor: int
    max_count: int
    scratch_bytes_each: int


_Shape = Sequence[Axis | int]


def _tensors(job: Job, limits: Limits, *, whole: bool) -> list[tuple[_Shape, int, int]]:
    """For each of the job's tensors: its shape, its most elements, and the scratch of each."""

    def most(itemsize: int, bytes_each: int) -> int:
        # Only what is allocated has a limit in bytes; a tensor used in place may be larger.
        return min(limits.max_elements, limits.max_bytes // itemsize if bytes_each else UNLIMITED)

    found: list[tuple[_Shape, int, int]] = []
    for operand in job.operands:
        tensor = operand.tensor
        shape = [*operand.tile_shape, min(operand.entries_per_point, tensor.numel() or 1)]
        itemsize = max(tensor.itemsize, operand.working_dtype.itemsize)
        bytes_each = staging.bytes_each(operand, job, limits, whole=whole)
        found.append((shape, most(itemsize, bytes_each), bytes_each))
    for temporary in job.temporaries:
        itemsize = temporary.dtype.itemsize
        bytes_each = itemsize * temporary.copies
        found.append((temporary.shape, most(itemsize, bytes_each), bytes_each))
    return found


def _footprints(job: Job, limits: Limits) -> list[_Footprint]:
    """Of the job's tensors and bounds, when it is cut."""
    position = {axis: index for index, axis in enumerate(job.axes)}
    bounds = [(bound.axes, bound.most, 0) for bound in job.bounds]
    footprints = [_Footprint([], 1, 1, job.fixed_scratch_bytes)]
    for shape, most, bytes_each in (*_tensors(job, limits, whole=False), *bounds):
        axes = [position[length] for length in shape if isinstance(length, Axis)]
        factor = math.prod([length for length in shape if not isinstance(length, Axis)])
        footprints.append(_Footprint(axes, min(factor, UNLIMITED), most, bytes_each))
    return footprints


def _whole_size(shape: _Shape) -> int:
    return math.prod([length.extent if isinstance(length, Axis) else length for length in shape])


def timed_points(job: Job, lengths: Sequence[int]) -> int:
    """The volume of a tile, along the axes that take time."""
    pairs = zip(job.axes, lengths, strict=True)
    return math.prod([length for axis, length in pairs if axis not in job.untimed])


def tile_work(device: torch.device) -> int:
    """The multiply-adds that take the device a fraction of a second."""
    work = _TILE_WORK.get(kind := device.type, _TILE_WORK["mps"])
    return work * torch.get_num_threads() if kind == "cpu" else work


def _most_points(job: Job) -> int:
    """The volume of a tile that runs for so long."""
    smallest_tile = timed_points(job, [min(axis.least, axis.extent) for axis in job.axes])
    return min(max(tile_work(job.device) // job.cost, smallest_tile, 1), UNLIMITED)


def usual_scratch(device: torch.device) -> int:
    """Larger tiles gain nothing, so the rest of the budget is left to the program."""
    return (32 if device.type == "cpu" else 256) * 2**20


def _as_one_tile(job: Job, limits: Limits) -> Tiling | str:
    """Or else what stands in the way. Most calls need no more planning than this."""
    scratch = job.fixed_scratch_bytes
    for shape, most, bytes_each in _tensors(job, limits, whole=True):
        if (count := _whole_size(shape)) > most:
            return f"a tensor of {count:,} elements is over the limit of {most:,}"
        scratch += count * bytes_each
    for bound in job.bounds:
        if (count := _whole_size(bound.axes)) > bound.most:
            return f"{bound.name} of {count:,} is over the limit of {bound.most:,}"
    if scratch > limits.budget:
        needed, budget = format_bytes(scratch), format_bytes(limits.budget)
        return f"{needed} of scratch is over the {budget} budget"
    extents = [axis.extent for axis in job.axes]
    points = timed_points(job, extents)
    if points * job.cost > tile_work(job.device) and points > _most_points(job):
        return "one tile would run too long to be interrupted"
    if any(axis.extent > axis.most and axis.extent > axis.least for axis in job.axes):
        return "the kernel takes smaller tiles"
    preferred = job.preferred_scratch_bytes or usual_scratch(job.device)
    if job.device.type == "cpu" and scratch > preferred:
        return "smaller tiles are as fast, in less memory"
    return Tiling([n or 1 for n in extents], scratch)


def _cut(job: Job, limits: Limits, budget: int, most_points: int) -> Tiling | None:
    axes = [(a.extent, a.least, a.efficient, a.most, a.granule) for a in job.axes]
    footprints = _footprints(job, limits)
    timed = [index for index, axis in enumerate(job.axes) if axis not in job.untimed]
    footprints.append(_Footprint(timed, 1, most_points, 0))
    found = _C.choose_tiling(axes, footprints, budget)
    return found and Tiling(*found)


def choose_tiling(job: Job, limits: Limits) -> Tiling | None:
    """None if not even the smallest tile keeps the limits."""
    if job.planned is not None and job.planned[0] is limits:
        return job.planned[1]
    if isinstance(whole := _as_one_tile(job, limits), Tiling):
        return whole
    wanted, points = job.preferred_scratch_bytes or usual_scratch(job.device), _most_points(job)
    preferred = min(wanted + job.fixed_scratch_bytes, limits.budget)
    return _cut(job, limits, preferred, points) or _cut(job, limits, limits.budget, points)


def require_tiling(op: str, job: Job, limits: Limits) -> Tiling:
    if tiling := choose_tiling(job, limits):
        return tiling
    smallest = [max(min(axis.least, axis.extent), 1) for axis in job.axes]
    footprints = _footprints(job, limits)
    needed = _C.scratch_bytes(smallest, footprints)
    if needed > limits.budget:
        raise NoTileFits(
            f"{op}: the smallest tile needs {needed:,} bytes of scratch, but memory_budget is "
            f"{limits.budget:,}. Raise it with torch_tiled.config(memory_budget=...)."
        )
    elements = max(each.factor * math.prod(smallest[a] for a in each.axes) for each in footprints)
    raise NoTileFits(
        f"{op}: the smallest tile has {elements:,} elements, which is over the device's limits "
        f"(max_elements is {limits.max_elements:,}). Use a smaller input, or raise the limits "
        "with torch_tiled.config."
    )


def shrink_tiling(job: Job, limits: Limits, tiling: Tiling) -> Tiling | None:
    """A tiling with about half the scratch and volume, or None if there is no smaller one."""
    points = max(timed_points(job, tiling.lengths) // 2, 1)
    budget = (tiling.scratch_bytes + job.fixed_scratch_bytes) // 2
    smaller = _cut(job, limits, budget, points) or _cut(job, limits, limits.budget, points)

    def size(each: Tiling) -> tuple[int, int]:
        return timed_points(job, each.lengths), each.scratch_bytes

    # Not merely another: along untimed axes the two cuts could take turns for ever.
    return smaller if smaller and size(smaller) < size(tiling) else None


def fits(job: Job) -> bool:
    """Whether the job has a plan. A backend asks before it settles for a slower form.

    A job that has one keeps it for its run, and so must not change any more.
    """
    limits = limits_for(job.device)
    tiling = choose_tiling(job, limits)
    job.planned = tiling and (limits, tiling)
    return tiling is not None


def plan_job(op: str, job: Job) -> Plan:
    limits = limits_for(job.device)
    tiling = require_tiling(op, job, limits)
    shape = tuple(axis.extent for axis in job.axes)
    whole = _as_one_tile(job, limits)
    return Plan(
        op=op,
        device=job.device.type,
        route=job.route,
        axes=tuple(axis.name for axis in job.axes),
        shape=shape,
        tile_shape=tuple(tiling.lengths),
        tile_count=math.prod(-(-n // t) for n, t in zip(shape, tiling.lengths, strict=True)),
        scratch_bytes=tiling.scratch_bytes,
        why=whole if isinstance(whole, str) else "it fits one tile",
    )
