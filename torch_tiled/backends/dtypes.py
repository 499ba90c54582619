"""The dtypes that kernels work in."""

import torch

HALF_TYPES = (torch.float16, torch.bfloat16)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    if dtype in HALF_TYPES:
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype
