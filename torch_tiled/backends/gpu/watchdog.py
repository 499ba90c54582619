"""Notices a launch that macOS stopped for taking too long, and does its work again.

Up to 2.14, torch never reads a command buffer's status, so such a launch leaves garbage in silence.
The launches of a job with long tiles therefore count their finished groups. A short one does not,
and its call never waits.
"""

import threading
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_tiled.backends.gpu.launching import RouteError
from torch_tiled.common import tape
from torch_tiled.errors import FAILED_WORK
from torch_tiled.tiling import Bound, Job, fits, pacing, plan_job, run
from torch_tiled.tiling.planner import timed_points

_LONG_WORK = 2**35  # Multiply-adds: a fiftieth of a second on the slowest Apple GPU.
_MOST_TRIES, _SHRINKING = 4, 4


@dataclass
class _Count:
    launched: int = 0
    finished: Tensor | None = None  # Allocated by the first launch.


class _Watch(threading.local):
    count: _Count | None = None


_watch = _Watch()


def run_watched(op: str, job: Job) -> None:
    """As `run`, for a job that can be run again. Raises RouteError if smaller tiles do not help."""
    whole = timed_points(job, [axis.extent for axis in job.axes])
    is_long = job.device.type == "mps" and whole * job.cost >= _LONG_WORK
    if not is_long or _tile_points(op, job) * job.cost < _LONG_WORK:
        run(op, job)
        return
    tape.abandon()
    pacing.wait(job.device)  # A stop loses all that is queued, and only this job can be run again.
    for _ in range(_MOST_TRIES):
        if _runs_to_the_end(op, job):
            return
        timed = [axis for axis in job.axes if axis not in job.untimed]
        shorter = Bound("a launch", timed, max(_tile_points(op, job) // _SHRINKING, 1))
        job = replace(job, bounds=[*job.bounds, shorter])
        if not fits(job):
            break
    raise RouteError("macOS kept stopping its kernels, even in smaller tiles")


def counter_for(groups: int, device: torch.device) -> Tensor | None:
    """Where a launch of so many groups must count them, if it is watched."""
    if (count := _watch.count) is None:
        return None
    if count.finished is None:
        count.finished = torch.zeros(1, dtype=torch.int32, device=device)
    count.launched += groups
    return count.finished


def to_host(result: Tensor) -> Tensor:
    """For a job that acts on what its kernels found: it never sees a stopped launch's garbage."""
    copy = result.cpu()
    _check()
    return copy


def _tile_points(op: str, job: Job) -> int:
    return timed_points(job, plan_job(op, job).tile_shape)


def _runs_to_the_end(op: str, job: Job) -> bool:
    outer = _watch.count
    try:
        _watch.count = _Count()
        run(op, job)
        _check()
    except torch.AcceleratorError as error:
        if FAILED_WORK not in str(error):
            raise
        return False
    finally:
        _watch.count = outer
    return True


def _check() -> None:
    if (count := _watch.count) is not None and count.finished is not None:
        finished = int(count.finished.item())
        pacing.forget_queue(count.finished.device)
        if (finished - count.launched) % 2**32:
            raise torch.AcceleratorError(FAILED_WORK)  # As torch itself does from 2.15.
