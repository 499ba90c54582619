"""The dtypes that kernels work in."""

import torch

from torch_tiled.common import tape

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (torch.float32, torch.float64, *HALF_TYPES)
INTEGER_TYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    if dtype in HALF_TYPES:
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype


@tape.step  # It reads a switch.
def factor_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """For a product in the accumulation dtype, which only CUDA can give of half types."""
    if device.type != "cuda" or dtype not in HALF_TYPES:
        return accumulation_dtype(dtype)
    is_old = torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0)
    sums_in_half = torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.float32 if (sums_in_half if dtype == torch.float16 else is_old) else dtype


def has_fast_gemm(device: torch.device, half: torch.dtype) -> bool:
    """Whether torch multiplies matrices of a half type at least as fast as float32 ones."""
    if device.type != "cpu":
        return True
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return half == torch.bfloat16 and has_instructions and bool(torch.backends.mkldnn.enabled)
