// The block of a matrix product that stays in registers.
#pragma once

#include "cpu/kernel.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {

inline constexpr int kPatchRows = 6, kPatchVectors = kVectorRegisters / 8;
inline constexpr int kPatchColumns = kPatchVectors * kLanes;

using Patch = Floats[kPatchRows][kPatchVectors];

// Calls body(row, vector) with constants, which keeps an array that they index in registers.
template <int kRows = kPatchRows, int kVectors = kPatchVectors, typename Body>
TORCH_TILED_INLINE void for_each_vector(const Body& body) {
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) body(row, vector);
  }
}

// Adds the product of a strip of kPatchRows rows, whose strides are given, and a panel of `depth`
// rows of kPatchColumns. It takes the first kVectors of each of those.
template <int64_t kRowStride, int64_t kDepthStride = 1, int kVectors = kPatchVectors>
TORCH_TILED_INLINE void multiply_patch(const float* strip, const float* panel, int64_t depth,
                                       Patch& sums) {
  if (depth < 1) __builtin_unreachable();
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    for_each_vector<kPatchRows, kVectors>([&](int row, int vector) __attribute__((always_inline)) {
      const Floats factor = splat(strip[row * kRowStride + k * kDepthStride]);
      sums[row][vector] =
          fma(factor, load(panel + k * kPatchColumns + vector * kLanes), sums[row][vector]);
    });
  }
}

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
