"""Chooses the backend that runs a call, and keeps a faulty GPU route from giving a wrong number."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiled import settings
from torch_tiled.backends.mps import spot_check, verdicts
from torch_tiled.backends.mps.route import NativeRoute, RouteError
from torch_tiled.tiling import Job, Output, fits, plan_job, run
from torch_tiled.tiling.context import state
from torch_tiled.tiling.sampling import can_sample_results


@dataclass(frozen=True, kw_only=True)
class Routes:
    """The backends of one kernel: functions with one signature that each describe a `Job`.

    A tuned backend returns None for a call that it cannot express. To declare one for `mps`, see
    mps/route.py.
    """

    portable: Callable[..., Job]
    fused: Callable[..., Job | None] | None = None  # A kernel that torch ships, on any device.
    cpu: Callable[..., Job | None] | None = None
    mps: NativeRoute | None = None

    def choose(self, device: torch.device, *arguments: Any) -> Job:
        """The job that `run` would start with."""
        return self._tuned(device, arguments) or self.portable(*arguments)

    def run(self, op: str, device: torch.device, *arguments: Any) -> None:
        job = self._tuned(device, arguments)
        if job is None:
            run(op, self.portable(*arguments))
        elif self.mps is not None and device.type == "mps" and state.rehearsal_device is None:
            self._run_guarded(op, self.mps, job, arguments)
        else:
            run(op, job)

    def _tuned(self, device: torch.device, arguments: tuple[Any, ...]) -> Job | None:
        if settings.current().backend != "auto":
            return None
        if device.type == "mps" and self.mps is not None:
            return self._native(self.mps, arguments)
        describe = self.cpu if device.type == "cpu" and self.cpu else self.fused
        job = describe(*arguments) if describe else None
        return job if job is not None and fits(job) else None

    def _native(self, route: NativeRoute, arguments: tuple[Any, ...]) -> Job | None:
        if verdicts.is_ruled_out(route):
            return None
        if route.only_for_tiling and _is_one_tile(self.portable(*arguments)):
            return None
        job = route(*arguments)
        if job is None or _reads_its_destination(job) or not fits(job):
            return None
        # Last, so that only a call that would take the route waits for its self-check.
        is_rehearsal = state.rehearsal_device is not None
        may_run = verdicts.is_expected_to_run if is_rehearsal else verdicts.is_trusted
        return job if may_run(route) else None

    def _run_guarded(
        self, op: str, route: NativeRoute, job: Job, arguments: tuple[Any, ...]
    ) -> None:
        try:
            run(op, job)
        except RouteError as error:
            verdicts.switch_off(route, str(error))
            run(op, self.portable(*arguments))
            return
        if not spot_check.is_oversize(job):
            return
        portable = self.portable(*arguments)
        if not can_sample_results(portable):
            if spot_check.misreads_its_inputs(op, job):
                verdicts.switch_off(route, f"a large {op} misread the end of its input")
                run(op, portable)
        elif mismatch := spot_check.first_mismatch(op, portable):
            run(op, portable)
            # If the portable route strays too, the data is ill-conditioned and no route to blame.
            if spot_check.agrees(mismatch):
                verdicts.switch_off(route, f"a large {op} did not match the CPU")


def _is_one_tile(job: Job) -> bool:
    return fits(job) and plan_job("", job).tile_count <= 1


def _reads_its_destination(job: Job) -> bool:
    """Such a job could not be run again after a fault."""
    return any(isinstance(each, Output) and each.is_also_input for each in job.operands)
