"""The registry of a kernel's backends, by device."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_tiled import settings
from torch_tiled.backends.gpu import supervision
from torch_tiled.backends.gpu.route import GPUS, NativeRoute
from torch_tiled.tiling import Job, fits, run
from torch_tiled.tiling.context import state

Backend = Callable[..., Job | None]


class TunedRoutes:
    """Backends by device type, as in `cpu=f, mps=g`. `gpu=` names one for both MPS and CUDA.

    They are functions with one signature that each describe a `Job`, or return None for a call
    that they cannot express. One that launches GPU code of ours is declared as in gpu/route.py.
    """

    def __init__(self, *, gpu: Backend | None = None, **by_device: Backend) -> None:
        self._backends = (dict.fromkeys(GPUS, gpu) if gpu else {}) | by_device

    def tuned(self, device: torch.device, *arguments: Any) -> Job | None:
        """The job of the device's backend, if that takes the call."""
        backend = self._backends.get(device.type)
        if backend is None or (state.settings or settings.current()).backend != "auto":
            return None
        if isinstance(backend, NativeRoute):
            return supervision.admit(backend, device, arguments)
        job = backend(*arguments)
        return job if job is not None and fits(job) else None


class Routes(TunedRoutes):
    """Adds the portable backend, which takes every call. It may yield several jobs."""

    def __init__(self, *, portable: Callable[..., Job | Iterable[Job]], **tuned: Backend) -> None:
        super().__init__(**tuned)
        self.portable = portable

    def run(self, op: str, device: torch.device, *arguments: Any) -> None:
        job = self.tuned(device, *arguments)
        if job is None:
            self.run_portable(op, *arguments)
        elif isinstance(backend := self._backends[device.type], NativeRoute):
            supervision.run_supervised(op, backend, job, arguments)
        else:
            run(op, job)

    def run_portable(self, op: str, *arguments: Any) -> None:
        described = self.portable(*arguments)
        for job in [described] if isinstance(described, Job) else described:
            run(op, job)
