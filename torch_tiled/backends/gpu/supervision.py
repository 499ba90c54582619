"""Keeps a faulty native route from giving a wrong number."""

import torch

from torch_tiled.backends.gpu import spot_check, verdicts, watchdog
from torch_tiled.backends.gpu.launching import RouteError
from torch_tiled.backends.gpu.route import Arguments, NativeRoute
from torch_tiled.common import tape
from torch_tiled.tiling import Job, Output, devices, fits, plan_job, run
from torch_tiled.tiling.context import state
from torch_tiled.tiling.sampling import can_sample_results


def admit(route: NativeRoute, device: torch.device, arguments: Arguments) -> Job | None:
    """The route's job, if it takes the call and may be trusted with it."""
    if device.type not in route.devices or verdicts.is_ruled_out(route, device):
        return None
    portable = route.reference(*arguments) if route.only_for_tiling else None
    if portable and fits(portable) and plan_job("", portable).tile_count <= 1:
        return None
    job = route(*arguments)
    if job is None or not fits(job):
        return None
    if any(isinstance(each, Output) and each.is_also_input for each in job.operands):
        return None  # Such a job could not be run again after a fault.
    # Last, so that only a call that would take the route waits for its self-check.
    is_dry_run = state.dry_run_device is not None
    may_run = verdicts.is_expected_to_run if is_dry_run else verdicts.is_trusted
    return job if may_run(route, device) else None


def run_supervised(op: str, route: NativeRoute, job: Job, arguments: Arguments) -> None:
    """Runs an admitted job. After a fault, the portable route runs the call again."""
    if state.dry_run_device is not None:
        run(op, job)
        return
    try:
        watchdog.run_watched(op, job)
    except RouteError as error:
        verdicts.switch_off(route, job.device, str(error))
        run(op, route.reference(*arguments))
        return
    if not spot_check.is_oversize(job) or devices.is_capturing(job.device):
        return
    tape.abandon()
    portable = route.reference(*arguments)
    has_floats = any(isinstance(x, Output) and x.tensor.is_floating_point() for x in job.operands)
    if not can_sample_results(portable) or (route.breaks_ties and not has_floats):
        if spot_check.misreads_its_inputs(op, job):
            verdicts.switch_off(route, job.device, f"a large {op} misread the end of its input")
            run(op, portable)
    elif mismatch := spot_check.first_mismatch(op, portable, skips_integers=route.breaks_ties):
        run(op, portable)
        # If the portable route strays too, the data is ill-conditioned and no route to blame.
        if spot_check.agrees(mismatch):
            verdicts.switch_off(route, job.device, f"a large {op} did not match the CPU")
