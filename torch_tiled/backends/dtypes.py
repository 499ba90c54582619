"""The dtypes that kernels work in."""

import torch

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT_TYPES = (torch.float32, torch.float64, *HALF_TYPES)
INTEGER_TYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    if dtype in HALF_TYPES:
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype


def factor_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """For a product in the accumulation dtype. Only CUDA gives that of half types, on its tensor
    cores, which are many times as fast."""
    return dtype if device.type == "cuda" and dtype in HALF_TYPES else accumulation_dtype(dtype)


def has_fast_gemm(device: torch.device, half: torch.dtype) -> bool:
    """Whether torch multiplies matrices of a half type at least as fast as float32 ones."""
    if device.type != "cpu":
        return True
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return half == torch.bfloat16 and has_instructions and bool(torch.backends.mkldnn.enabled)
