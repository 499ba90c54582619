"""The stand-in runs right kernels exactly, and catches each fault that we plant."""

import pytest
import torch

from tests.support.metal import KernelFault, MetalSourceError, compile_shader
from tests.support.toolchain import ToolError
from torch_tiled.backends.gpu import kernels, metal

pytestmark = pytest.mark.toolchain

MIRROR = """
kernel void mirror(device const scalar_t* x, device scalar_t* out,
                   constant long* strides, constant float& scale,
                   uint at [[thread_position_in_grid]],
                   uint own [[thread_position_in_threadgroup]]) {
  threadgroup float tile[64];
  tile[own] = float(x[at * strides[0]]);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  threadgroup float* last = tile + 63;
  out[at * strides[1]] = scalar_t(scale * *(last - own));
}
"""

COOPERATE = """
kernel void cooperate(device const float4* x, device float* sums,
                      device atomic_uint* count, device uint* places,
                      uint2 at [[thread_position_in_grid]],
                      uint2 size [[threads_per_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]]) {
  const float own = dot(abs(x[at.x]), float4(1.0));
  const float total = simd_sum(own);
  sums[at.x] = total - simd_shuffle_xor(own, 1);
  places[at.x] = simd_prefix_exclusive_sum(1u) + 100 * size.x;
  if (lane == 0 && is_finite(total)) atomic_fetch_add_explicit(count, 1u, memory_order_relaxed);
}
"""


def library(text, dtype=torch.float32):
    common = kernels.Family("common", SCALAR=[dtype]).source((dtype,), metal.PRELUDE)
    return compile_shader(common + text, device="cpu")


def run_mirror(text=MIRROR, x=None, out=None, scale=3.0):
    x = torch.arange(128.0) if x is None else x
    out = torch.empty_like(x) if out is None else out
    strides = (*x.stride(), *out.stride())
    library(text, x.dtype).mirror(x, out, strides, scale, threads=128, group_size=64)
    return out


def mirrored(x):
    return 3 * x.view(2, 64).flip(1).flatten()


@pytest.mark.parametrize("dtype", kernels.FLOAT_DTYPES)
def test_barriers_strides_and_rounding(dtype):
    x = torch.randn(300).to(dtype)[5:261:2]
    out = torch.zeros(400, dtype=dtype)
    run_mirror(x=x, out=out[1:385:3])
    assert torch.equal(out[1:385:3], mirrored(x))
    assert out.count_nonzero() == 128


def test_simd_functions_atomics_and_a_short_last_group():
    x = torch.randint(-9, 9, (96, 4)).float()
    sums, places = torch.empty(96), torch.empty(96, dtype=torch.int32)
    count = torch.zeros(1, dtype=torch.int32)
    library(COOPERATE).cooperate(x, sums, count, places, threads=(96, 1), group_size=(64, 1))
    own = x.abs().sum(1).view(3, 16, 2)
    assert torch.equal(sums, (own.sum((1, 2), keepdim=True) - own.flip(2)).flatten())
    assert places.tolist() == [i % 32 + (6400 if i < 64 else 3200) for i in range(96)]
    assert count == 3


def test_a_missing_barrier_gives_a_wrong_answer():
    out = run_mirror(MIRROR.replace("threadgroup_barrier(mem_flags::mem_threadgroup);", ""))
    assert out.isnan().any()


@pytest.mark.parametrize(
    ("right", "wrong", "error", "message"),
    [
        ("x[at * strides[0]]", "x[at + 1]", KernelFault, "heap-buffer-overflow"),
        ("tile[own] =", "tile[own + 1] =", KernelFault, "out of bounds"),
        ("tile[64]", "tile[64], more[8192]", KernelFault, "32 KiB"),
        ("  threadgroup_barrier", "if (own) threadgroup_barrier", KernelFault, "divergent"),
        ("at * strides[0]", "int(at) * 0x7fffffff * 0", KernelFault, "integer overflow"),
        ("constant long* strides", "constant int* strides", KernelFault, "bound to int64"),
        ("device const scalar_t* x", "constant scalar_t* x", KernelFault, "misread"),
        ("threadgroup float* last", "device float* last", ToolError, "__global"),
        ("threadgroup float* last", "float* last", MetalSourceError, "address space"),
        ("float(x[", "double(x[", MetalSourceError, "no such type"),
        ("last", "fragment", MetalSourceError, "reserves"),
        ("kernel void", "float step(float x) {} kernel void", MetalSourceError, "has this name"),
        ("& scale", "& scale [[buffer(2)]]", MetalSourceError, "number none"),
        ("tile[own] =", "if (own) simd_sum(own); tile[own] =", KernelFault, "every lane"),
        ("position_in_grid", "position_in_gird", MetalSourceError, "unknown attribute"),
        ("uint own", "uint2 own", MetalSourceError, "same number of axes"),
        ("tile[64];", "tile[64];  // \N{MULTIPLICATION SIGN}", MetalSourceError, "ASCII"),
    ],
)
def test_planted_fault(right, wrong, error, message):
    assert right in MIRROR
    with pytest.raises(error, match=message):
        run_mirror(MIRROR.replace(right, wrong))


@pytest.mark.parametrize(("pragma", "expected"), [("off", 0.0), ("fast", 2.0**-24)])
def test_the_prelude_keeps_a_product_and_a_sum_apart(pragma, expected):
    """Metal fuses them unless the pragma is there, and so does the stand-in."""
    # No load lies between the two, where the sanitizer's check would keep them apart.
    text = "kernel void fuse(device float* x) { float z = x[1], y = x[0] * x[0]; x[0] = y - z; }"
    source = "\n".join([*kernels.expand(metal.PRELUDE), text])
    x = torch.tensor([1 + 2.0**-12, 1 + 2.0**-11])
    source = source.replace("contract(off)", f"contract({pragma})")
    compile_shader(source, device="cpu").fuse(x, threads=1)
    assert x[0] == expected


def test_a_struct_of_another_size_is_a_fault():
    text = "struct Two { long a, b; }; kernel void add(device long* x, constant Two& two) {}"
    with pytest.raises(KernelFault, match="has 16 bytes"):
        library(text).add(torch.zeros(1, dtype=torch.int64), (1, 2, 3), threads=1)


def test_an_int_for_a_float_is_a_fault():
    with pytest.raises(KernelFault, match="bound to int64"):
        run_mirror(scale=3)


def test_a_write_between_the_elements_of_a_view_is_a_fault():
    with pytest.raises(KernelFault, match="between the elements"):
        run_mirror(MIRROR.replace("at * strides[1]", "at"), out=torch.zeros(256)[::2])


def test_a_misaligned_vector_is_a_fault():
    x, sums, words = torch.zeros(129)[1:], torch.empty(32), torch.zeros(32, dtype=torch.int32)
    with pytest.raises(KernelFault, match="misaligned"):
        library(COOPERATE).cooperate(x, sums, words, words, threads=(32, 1), group_size=(32, 1))
