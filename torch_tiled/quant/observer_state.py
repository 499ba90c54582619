"""The buffers of a HistogramObserver, which are also its stored format (docs/calibration.md)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_tiled.quant.histogram import Histogram

FORMAT_VERSION = 1  # Every earlier version must still load: tests/quant/stored/ has one of each.

# After the version come the fields of `Histogram`, in their order.
_DTYPES = {
    "format_version": torch.int64,
    "histogram": torch.int64,
    "bin_exponent": torch.int64,
    "first_bin": torch.int64,
    "min_val": torch.float32,
    "max_val": torch.float32,
}
KEYS = tuple(_DTYPES)


def as_tensors(histogram: Histogram) -> dict[str, Tensor]:
    grid = histogram.exponent, histogram.first, histogram.least, histogram.most
    pairs = zip(KEYS, (FORMAT_VERSION, histogram.counts, *grid), strict=True)
    return {key: torch.as_tensor(value, dtype=_DTYPES[key], device="cpu") for key, value in pairs}


def as_histogram(state: Mapping[str, Tensor]) -> Histogram:
    _, counts, *grid = (state[key] for key in KEYS)
    return Histogram(counts.cpu(), *(each.item() for each in grid))  # type: ignore[arg-type]


def obstacle_to_loading(state: Mapping[str, Any]) -> str | None:
    """Counts mean nothing without their grid, so a state is loaded whole or not at all."""
    version = state.get("format_version")
    if version is None:
        return (
            "the state has no format_version, so it is from another kind of observer. Load it into "
            "that kind, or calibrate again."
        )
    if _is_well_formed("format_version", version) and int(version) > FORMAT_VERSION:
        return (
            f"the state is in format {int(version)}, but this release reads up to format "
            f"{FORMAT_VERSION}. Upgrade torch_tiled."
        )
    if flaw := _flaw(state):
        return f"the state is damaged: {flaw}. Restore it unchanged, or calibrate again."
    return None


def _flaw(state: Mapping[str, Any]) -> str | None:
    for key, dtype in _DTYPES.items():
        if key not in state:
            return f"{key} is missing"
        if not _is_well_formed(key, state[key]):
            return f"{key} must be a {int(key == 'histogram')}-D tensor of {dtype}"
    if int(state["format_version"]) < 1:
        return f"there is no format {int(state['format_version'])}"
    return as_histogram(state).flaw()


def _is_well_formed(key: str, value: Any) -> bool:
    dims = int(key == "histogram")
    return isinstance(value, Tensor) and value.dtype == _DTYPES[key] and value.dim() == dims
