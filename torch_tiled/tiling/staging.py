"""Moves tiles between a tensor and small buffers, by the few copies that are safe on MPS.

MPS presents an offset or strided view to a kernel as all the storage behind it, and may lose a
result written to one. A same-dtype copy is the exception: it is safe at any offset if both sides
are contiguous, or else if each spans little storage. Casts happen between small buffers only.
"""

import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from torch_tiled.common import native
from torch_tiled.tiling import layout
from torch_tiled.tiling.context import device_of
from torch_tiled.tiling.job import Input, Job, Operand, Output
from torch_tiled.tiling.limits import Limits, limits_for


def is_elsewhere(tensor: Tensor, job: Job) -> bool:
    device = device_of(tensor)
    if device == job.device:
        return False
    return device.type != job.device.type or (device.index or 0) != (job.device.index or 0)


def is_reachable(view: Tensor, operand: Operand, job: Job, limits: Limits) -> bool:
    """Whether the job's device may touch `view` with anything but a same-dtype copy."""
    if is_elsewhere(view, job):
        return False
    if job.native and view.dtype == operand.working_dtype:
        return True
    if not limits.needs_plain_views:
        return limits.admits(view)
    if isinstance(operand, Output):
        return layout.is_plain(view) and limits.admits(view)
    # Even a plain view counts by its storage, since the kernel may transpose it.
    reach = max(view.numel(), layout.storage_behind(view))
    return reach <= limits.max_elements and not layout.is_expanded(view)


def is_usable(view: Tensor, operand: Operand, job: Job, limits: Limits) -> bool:
    """Whether the kernel can work on `view` itself."""
    return (
        view.dtype == operand.working_dtype
        and (not operand.contiguous or view.is_contiguous())
        and not (isinstance(operand, Output) and operand.is_also_input)
        and not (job.native and (view.is_conj() or view.is_neg()))
        and is_reachable(view, operand, job, limits)
    )


def bytes_each(operand: Operand, job: Job, limits: Limits, *, whole: bool) -> int:
    """The most scratch that staging takes for each element of the operand's tile."""
    tensor, working = operand.tensor, operand.working_dtype
    usable = is_usable(tensor, operand, job, limits)
    reachable = usable or is_reachable(tensor, operand, job, limits)
    if not whole:
        if not (job.native and usable):
            # Slices are offset views. MPS may gather even those that it accepts.
            reachable &= not limits.needs_plain_views
            reachable &= layout.storage_behind(tensor) <= limits.max_elements
        usable &= reachable and not operand.contiguous
    if usable:
        return 0
    uncast_copy = tensor.itemsize if working != tensor.dtype and not reachable else 0
    # Between devices, torch packs a strided tile in a temporary of its own.
    packed_copy = tensor.itemsize if is_elsewhere(tensor, job) else 0
    return working.itemsize + uncast_copy + packed_copy


def copy(destination: Tensor, source: Tensor, limits: Limits) -> None:
    """Copies in pieces that each span little enough storage."""
    longest_span = min(limits.max_elements, limits.max_copy_span_bytes // source.itemsize)
    widest = max(destination, source, key=layout.span)
    excess = layout.span(widest) - longest_span
    if excess <= 0 or (destination.is_contiguous() and source.is_contiguous()):
        destination.copy_(source)
        return
    dim = max((d for d in range(widest.dim()) if widest.shape[d] > 1), key=widest.stride)
    piece = max(widest.shape[dim] - math.ceil(excess / widest.stride(dim)), 1)
    for start in range(0, widest.shape[dim], piece):
        length = min(piece, widest.shape[dim] - start)
        copy(destination.narrow(dim, start, length), source.narrow(dim, start, length), limits)


def copy_to(device: torch.device, view: Tensor, limits: Limits) -> Tensor:
    """A contiguous copy of a small view of a tensor of any size."""
    copy(result := torch.empty(view.shape, dtype=view.dtype, device=device), view, limits)
    return result


class Workspace:
    """What the tiles of one run share: their lengths, and flat buffers that they reuse."""

    def __init__(
        self, job: Job, limits: Limits, lengths: Sequence[int], after_step: Callable[..., None]
    ) -> None:
        self.job, self.limits, self.after_step = job, limits, after_step
        self.lengths = dict(zip(job.axes, lengths, strict=True))
        self.loaded: dict[Input, tuple[tuple[slice, ...], Tensor]] = {}
        self.is_overwriting_input = False
        self._flat: dict[Hashable, Tensor] = {}

    def lend(self, key: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A tensor that is dense and starts its storage."""
        count = math.prod(shape)
        if key not in self._flat or self._flat[key].numel() < count:
            self._flat.pop(key, None)
            self._flat[key] = torch.empty(count, dtype=dtype, device=self.job.device)
            native.advise_huge_pages(self._flat[key])
        return self._flat[key][:count].view(shape)

    def stage(self, view: Tensor, operand: Operand) -> "Stage | None":
        """None if the kernel can work on the view itself."""
        is_fit = is_usable(view, operand, self.job, self.limits)
        return None if is_fit else Stage(view, operand, self)

    def release(self) -> None:
        self.loaded.clear()
        self._flat.clear()


class Stage:
    """The stand-in for one view of an operand that the kernel cannot use as it is."""

    def __init__(self, view: Tensor, operand: Operand, workspace: Workspace) -> None:
        job, limits = workspace.job, workspace.limits
        # An input keeps its order in memory, so that a transposed one moves by plain copies.
        keeps_order = not operand.contiguous and not isinstance(operand, Output)
        order = layout.storage_order(view) if keeps_order else list(range(view.dim()))
        self._view = view.permute(order)
        self._limits = limits_for(view.device) if view.is_mps else limits  # Even for a CPU job.
        self._working = workspace.lend(operand, self._view.shape, operand.working_dtype)
        self._uncast: Tensor | None = None
        if view.dtype == torch.float64 and job.device.type == "mps":  # It has no such dtype.
            self._uncast = torch.empty_like(self._working, device=view.device)
        elif view.dtype != operand.working_dtype and not is_reachable(view, operand, job, limits):
            self._uncast = workspace.lend((operand, "uncast"), self._view.shape, view.dtype)
        self.tensor = self._working.permute(layout.inverse(order))

    def load(self) -> None:
        copy(self._working if self._uncast is None else self._uncast, self._view, self._limits)
        if self._uncast is not None:
            self._working.copy_(self._uncast)

    def store(self) -> None:
        source = self._working if self._uncast is None else self._uncast.copy_(self._working)
        copy(self._view, source, self._limits)
