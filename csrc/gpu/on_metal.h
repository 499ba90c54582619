// The prelude of every kernel on an Apple GPU. on_cuda.h is its twin, and common.metal says what
// the macros mean.
#include <metal_stdlib>
using namespace metal;

// Even in safe mode, Metal would fuse a multiply with an add, and so change bits. Kernels call fma.
#pragma METAL fp contract(off)

// Buffers are numbered in the order of the parameters. The last two are for the watchdog.
#define KERNEL(name, ...)                                                                       \
  kernel void name(__VA_ARGS__, device atomic_uint* finished_groups, constant long& is_watched, \
                   uint GROUP [[threadgroup_position_in_grid]],                                 \
                   uint MEMBER [[thread_position_in_threadgroup]])
#define VALUE(Type) constant Type&
#define SHARED threadgroup
#define FINISH_GROUP() count_finished_group(finished_groups, is_watched != 0, MEMBER)

// macOS may stop a long launch without a word to torch. See backends/gpu/watchdog.py.
inline void count_finished_group(device atomic_uint* finished, bool is_watched, uint member) {
  if (!is_watched) return;
  threadgroup_barrier(mem_flags::mem_device);
  if (member == 0) atomic_fetch_add_explicit(finished, 1u, memory_order_relaxed);
}

// One bit for each lane of the SIMD group that passes true.
inline uint lanes_where(bool condition, uint lane) { return simd_or(uint(condition) << lane); }
