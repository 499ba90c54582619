"""Recomputes a little of an oversize result on the CPU, since small cases prove no large offset."""

import torch
from torch import Tensor

from torch_tiled.tiling import Job, layout, limits_for
from torch_tiled.tiling.sampling import Sample, fetch, sample_reading, sample_results

_LARGE_OFFSET_BYTES = 2**31
# A fault at an offset gives unrelated values, so these leave rounding a wide berth.
_TOLERANCES = {torch.float16: 2**-7, torch.bfloat16: 2**-5}
_FLOAT32_TOLERANCE = 1e-3
_MOST_UNEQUAL_INTEGERS = 1 / 4  # Backends may round a value on an edge differently.


def is_oversize(job: Job) -> bool:
    most_elements = limits_for(job.device).max_elements
    for operand in job.operands:
        tensor = operand.tensor
        end = max(int(tensor.storage_offset()) + layout.span(tensor), tensor.numel())
        if end > most_elements or end * tensor.itemsize >= _LARGE_OFFSET_BYTES:
            return True
    return False


def first_mismatch(op: str, portable: Job, *, skips_integers: bool = False) -> Sample | None:
    """A sample of the job's outputs, already filled by another route, that looks wrong."""
    for sample in sample_results(op, portable):
        if (sample.result.is_floating_point() or not skips_integers) and not agrees(sample):
            return sample
    return None


def misreads_its_inputs(op: str, native: Job) -> bool:
    """The check for a job, such as a histogram, of which one row takes all the input."""
    return not all(
        _are_close(*sample) if sample.result.is_floating_point() else torch.equal(*sample)
        for sample in sample_reading(op, native)
    )


def agrees(sample: Sample) -> bool:
    """Reads the result as it is now."""
    found = fetch(sample.result)
    if found.is_floating_point():
        return _are_close(found, sample.expected)
    return int((found != sample.expected).sum()) <= found.numel() * _MOST_UNEQUAL_INTEGERS


def _are_close(found: Tensor, expected: Tensor) -> bool:
    tolerance = _TOLERANCES.get(found.dtype, _FLOAT32_TOLERANCE)
    found, expected = found.float(), expected.float()
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(found, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
