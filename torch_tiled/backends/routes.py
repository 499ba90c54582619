"""Chooses the backend that runs a call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiled import settings
from torch_tiled.tiling import Job, fits, run


@dataclass(frozen=True, kw_only=True)
class Routes:
    """The backends of one kernel: functions with one signature that each describe a `Job`.

    A tuned backend returns None for a call that it cannot express.
    """

    portable: Callable[..., Job]
    cpu: Callable[..., Job | None] | None = None
    mps: Callable[..., Job | None] | None = None

    def choose(self, device: torch.device, *arguments: Any) -> Job:
        tuned = {"cpu": self.cpu, "mps": self.mps}.get(device.type)
        if tuned is not None and settings.current().backend == "auto":
            job = tuned(*arguments)
            if job is not None and fits(job):
                return job
        return self.portable(*arguments)

    def run(self, op: str, device: torch.device, *arguments: Any) -> None:
        run(op, self.choose(device, *arguments))
