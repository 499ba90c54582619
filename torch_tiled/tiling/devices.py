"""Facts about each device, and the few calls that differ between devices."""

import platform
from dataclasses import dataclass
from functools import cache

import torch

from torch_tiled import _C, internals
from torch_tiled.tiling import host

# For planning an MPS call on a machine without one: the smallest Apple silicon Mac, 8 GB.
_SMALLEST_WORKING_SET = 16 * 2**30 // 3
_marks: dict[torch.device, torch.cuda.Event] = {}  # The end of each queue at its last wait.


@dataclass(frozen=True)
class DeviceFacts:
    capacity: int  # RAM, the container's limit, or the GPU's recommended working set.
    max_buffer_bytes: int
    macos: tuple[int, ...] | None = None  # None if unknown: every known fault is then assumed.
    apple_gpu_family: int | None = None  # 7 is M1, 8 is M2, 9 is M3 and M4.
    name: str | None = None  # Of a GPU.


def is_present(kind: str) -> bool:
    """Whether this machine has a device of this kind: "mps", "cuda" or "cpu"."""
    if kind == "cuda":
        return torch.cuda.is_available()
    return kind == "cpu" or torch.backends.mps.is_available()


def may_be_present(kind: str) -> bool:
    """As `is_present`, but without starting Metal."""
    return torch.backends.mps.is_built() if kind == "mps" else is_present(kind)


def default_device() -> torch.device:
    """This machine's GPU, or else its CPU."""
    return torch.device(next(filter(is_present, ("mps", "cuda", "cpu"))))


@cache
def facts_for(device: torch.device) -> DeviceFacts:
    """Read once, so that routes do not drift as memory fills."""
    if device.type == "mps":
        return _mps_facts()
    if device.type == "cuda" and torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(device)
        return DeviceFacts(gpu.total_memory, gpu.total_memory, name=gpu.name)
    capacity = host.capacity_bytes()
    return DeviceFacts(capacity, max_buffer_bytes=capacity)


def _mps_facts() -> DeviceFacts:
    present = torch.backends.mps.is_available()
    if present and _C.mps.objcxx == "built" and (gpu := _C.mps.device_facts()):
        macos = _version(gpu.macos)
        family = gpu.apple_family or None
        return DeviceFacts(gpu.working_set_bytes, gpu.max_buffer_bytes, macos, family, gpu.name)
    working_set = torch.mps.recommended_max_memory() if present else _SMALLEST_WORKING_SET
    name = torch.backends.mps.get_name() if present else None
    # Reported Macs give one buffer two thirds to three quarters of the working set.
    buffer = (present and internals.largest_mps_buffer()) or working_set * 3 // 4
    return DeviceFacts(working_set, buffer, _version(platform.mac_ver()[0]), name=name)


def _version(text: str) -> tuple[int, ...] | None:
    return tuple(int(part) for part in text.split(".")) if text else None


def free_bytes(device: torch.device) -> int:
    """What a new allocation could have now, counting torch's cache. MPS grants more, and swaps."""
    if device.type == "mps":
        return max(facts_for(device).capacity - torch.mps.current_allocated_memory(), 0)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return host.free_bytes()


def is_capturing(device: torch.device) -> bool:
    """Whether work is being recorded in a CUDA graph, where nothing may wait or be read."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device, *, may_lag: bool = False) -> None:
    """If it `may_lag`, CUDA waits only for the work before the last such call, and stays busy."""
    try:
        if device.type == "mps":
            torch.mps.synchronize()
        elif device.type == "cuda" and not is_capturing(device):
            mark = torch.cuda.current_stream(device).record_event()
            earlier, _marks[device] = _marks.get(device, mark), mark
            (earlier if may_lag else mark).synchronize()
    except RuntimeError as error:
        vars(error)["is_late"] = True  # For `errors.is_late`, whatever its words.
        raise


def release_cache(device: torch.device) -> None:
    """Returns freed memory to the system. On MPS only a wait releases graph scratch."""
    synchronize(device)
    if device.type == "mps":
        torch.mps.empty_cache()
    elif device.type == "cuda":
        torch.cuda.empty_cache()
