"""Walks a job's tiles: paces the device, shows progress, and shrinks tiles when memory runs out.

Ctrl-C needs no code here: the planner keeps each tile short, and Python checks between them.
"""

from collections.abc import Iterator
from typing import Any

from torch_tiled.common import tape
from torch_tiled.errors import is_too_big
from torch_tiled.tiling import devices, pacing, statistics
from torch_tiled.tiling.context import inside_op, state
from torch_tiled.tiling.job import PASS, Accumulator, Job, Output, axes_of
from torch_tiled.tiling.ledger import Ledger
from torch_tiled.tiling.limits import limits_for
from torch_tiled.tiling.planner import Plan, plan_job, require_tiling, shrink_tiling, timed_points
from torch_tiled.tiling.progress import Progress
from torch_tiled.tiling.staging import Workspace
from torch_tiled.tiling.tile import Box, Tile, split, volume

_MOST_HALVINGS_FOR_A_BATCH = 3
_count = tape.step(statistics.record)


class Planned(BaseException):
    """Carries the plan out of an op that `explain` called."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan


def run(op: str, job: Job) -> int:
    """Does the job, and returns how many tiles that took."""
    if _is_only_planned(op, job):
        return 0
    execution = _Execution(op, job)
    with inside_op():
        for _ in execution.results():
            pass
    return execution.tiles_run


def stream(op: str, job: Job) -> Iterator[Any]:
    """Plans now, then yields what the kernel returns for each tile, in the caller's grad mode."""
    return iter(()) if _is_only_planned(op, job) else _Execution(op, job).results()


def _is_only_planned(op: str, job: Job) -> bool:
    if state.dry_run_device is not None and not job.preparatory:
        raise Planned(plan_job(op, job))
    return state.dry_run_device is not None


def _zeroing(accumulator: Accumulator, job: Job) -> Job:
    axes = axes_of("dim", accumulator.tensor.shape)
    zeros = Output(accumulator.tensor, axes)

    def kernel(tile: Tile) -> None:
        tile.write(zeros).zero_()

    return Job(job.route, job.device, axes, kernel, [zeros], cost=PASS, preparatory=True)


class _Execution:
    def __init__(self, op: str, job: Job) -> None:
        self._op = op
        self._job = job
        self._limits = limits_for(job.device)
        self._tiling = require_tiling(op, job, self._limits)
        if state.ledger is not None:
            self._fit_into(state.ledger)
        if self._was_cut():
            tape.abandon()  # Its planning is a small part of its time.
        self._outer_axes = [axis for axis in job.axes if axis not in job.reduced]
        self._accumulators = [each for each in job.operands if isinstance(each, Accumulator)]
        self._everything = {axis: (0, axis.extent) for axis in job.axes}
        self._progress = Progress(op, job.passes * volume(self._everything))
        self.tiles_run = 0

    def results(self) -> Iterator[Any]:
        job = self._job
        workspace = Workspace(job, self._limits, self._tiling.lengths, self._after_step)
        try:
            pending = [self._begin(workspace)]
            while pending:
                box = next(pending[-1], None)
                if box is None:
                    pending.pop()
                    continue
                if any(box[a][1] - box[a][0] > workspace.lengths[a] for a in self._outer_axes):
                    pending.append(split(box, self._outer_axes, workspace.lengths))
                    continue
                try:
                    result = [self._run_tile(workspace, box)]
                except Exception as error:
                    if not is_too_big(error) or not self._shrink(workspace):
                        raise
                else:
                    yield result.pop()  # Popped, so that only the caller keeps it alive.
                    continue
                # Only here are the failed tile's tensors free: the traceback held them.
                workspace.release()
                devices.release_cache(job.device)
                if self._accumulators:
                    pending = [self._begin(workspace)]  # They hold part of the failed tile.
                else:
                    pending.append(iter([box]))
        finally:
            workspace.release()
            self._progress.close()
            if not job.preparatory:
                _count(self._op, job.route, self.tiles_run, self._was_cut())

    def _fit_into(self, ledger: Ledger) -> None:
        """Takes smaller tiles to leave room for the batch, but not so small that they crawl."""
        job = self._job
        room = ledger.room(job.device, self._tiling.scratch_bytes)
        for _ in range(_MOST_HALVINGS_FOR_A_BATCH):
            if self._tiling.scratch_bytes > room:
                self._tiling = shrink_tiling(job, self._limits, self._tiling) or self._tiling
        ledger.require(self._op, job.device, self._tiling.scratch_bytes)

    def _begin(self, workspace: Workspace) -> Iterator[Box]:
        for accumulator in self._accumulators:
            run(self._op, _zeroing(accumulator, self._job))
        self._progress.reset()
        return split(self._everything, self._outer_axes, workspace.lengths)

    def _run_tile(self, workspace: Workspace, box: Box) -> Any:
        tiles_before = self.tiles_run
        tile = Tile(workspace, box)
        result = self._job.kernel(tile)
        tile.finish()
        if self.tiles_run == tiles_before:
            self._after_step(box)
        self._progress.complete(self._job.passes * volume(box))
        return result

    def _after_step(self, box: Box) -> None:
        self.tiles_run += 1
        job = self._job
        if job.device.type != "cpu":
            work = job.cost * timed_points(job, [box[axis][1] - box[axis][0] for axis in job.axes])
            pacing.add_to_queue(job.device, self._limits, work, self._tiling.scratch_bytes)
        self._progress.step(volume(box))

    def _was_cut(self) -> bool:
        pairs = zip(self._job.axes, self._tiling.lengths, strict=True)
        return any(length < axis.extent for axis, length in pairs)

    def _shrink(self, workspace: Workspace) -> bool:
        tape.abandon()
        if workspace.is_overwriting_input:
            return False
        smaller = shrink_tiling(self._job, self._limits, self._tiling)
        if smaller is not None:
            self._tiling = smaller
            workspace.lengths = dict(zip(self._job.axes, smaller.lengths, strict=True))
        return smaller is not None
