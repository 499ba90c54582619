"""NF4 on the kernels of csrc/cpu/nf4.cpp and nf4_linear.cpp."""

import functools

import torch
from torch import Tensor

from torch_tiled import native
from torch_tiled.backends.nf4_jobs import Codec, Product, fused_job, survey_job
from torch_tiled.backends.nf4_layout import Packed, levels_on
from torch_tiled.tiling import Job, fits

_CPU = torch.device("cpu")
_MOST_FUSED_ROWS = 16  # Beyond these, dequantizing once for a GEMM is faster.
_FUSED_COST = 4


def _survey_tile(values: Tensor, block_size: int, sums: Tensor) -> None:
    native.run("nf4_survey", values, block_size, sums)


def _encode_tile(values: Tensor, block_size: int, codes: Tensor, scales: Tensor) -> None:
    native.run("nf4_encode", values, levels_on(_CPU), block_size, codes, scales)


def _encode_scales_tile(scales: Tensor, offset: Tensor, codes: Tensor, groups: Tensor) -> None:
    native.run("nf4_encode_scales", scales, offset, levels_on(_CPU), codes, groups)


def _decode_tile(packed: Packed, out: Tensor) -> None:
    native.run("nf4_decode", *packed, levels_on(_CPU), out)


def _decode_panel(packed: Packed, inner: int, column: int, out: Tensor) -> None:
    native.run("nf4_decode_panel", *packed, levels_on(_CPU), inner, column, out)


CODEC = Codec(
    route="cpu",
    native=True,
    encode_tile=_encode_tile,
    encode_scales_tile=_encode_scales_tile,
    decode_tile=_decode_tile,
    decode_panel=_decode_panel,
)
survey = functools.partial(survey_job, CODEC, _survey_tile)


def multiply(product: Product) -> Job:
    job = _fused(product)
    return job if job is not None and fits(job) else CODEC.multiply(product)


def _fused(product: Product) -> Job | None:
    if product.is_reversed or product.x.dim() != 2:
        return None
    (rows, inner), block_size = product.x.shape, product.weight.block_size
    if rows > _MOST_FUSED_ROWS or inner % block_size:
        return None
    workers = torch.get_num_threads()
    scratch_bytes = native.run("nf4_linear_scratch_bytes", rows, inner, block_size, workers)

    def multiply_tile(weight: Packed, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
        scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=_CPU)
        native.run("nf4_linear", *weight, levels_on(_CPU), x, bias, out, scratch, workers)

    return fused_job(
        "cpu, fused", product, multiply_tile, cost=_FUSED_COST, fixed_scratch_bytes=scratch_bytes
    )
