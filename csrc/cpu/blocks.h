// Reads a tensor of any strides as contiguous blocks, for kernels that take values one by one.
#pragma once

#include "cpu/kernel.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {

// Small enough that a block and what is derived from it stay in the first cache.
inline constexpr int64_t kBlockLength = 512;

// Calls body(block, count) for elements [begin, end) of `values`, in row-major order. A block may
// be read up to the next whole vector: past `count` it repeats its first value.
template <typename T, typename Body>
void for_each_block(const TensorView& values, int64_t begin, int64_t end, const Body& body) {
  constexpr int64_t kVector = kLanes;
  const int inner = values.dims - 1;
  const int64_t length = values.sizes[inner], stride = values.strides[inner];
  int64_t index[kMaxDims] = {}, row = 0;
  for (int64_t dim = inner, rest = begin; dim >= 0; rest /= values.sizes[dim--]) {
    index[dim] = rest % values.sizes[dim];
    if (dim != inner) row += index[dim] * values.strides[dim];
  }

  T gathered[kBlockLength];
  int64_t held = 0;
  for (int64_t left = end - begin; left > 0;) {
    const T* source = values.data<T>() + row + index[inner] * stride;
    int64_t count = min(min(left, length - index[inner]), kBlockLength);
    if (stride == 1 && held == 0 && count >= 4 * kVector) {
      count -= count % kVector;
      body(source, count);
    } else {
      count = min(count, kBlockLength - held);
      for (int64_t i = 0; i < count; ++i) gathered[held + i] = source[i * stride];
      held += count;
      const bool is_long_row = stride == 1 && length >= kBlockLength;
      if (held == kBlockLength || count == left || is_long_row) {
        for (int64_t i = held; i % kVector != 0; ++i) gathered[i] = gathered[0];
        body(static_cast<const T*>(gathered), held);
        held = 0;
      }
    }
    left -= count;
    if ((index[inner] += count) < length) continue;
    index[inner] = 0;
    for (int dim = inner - 1; dim >= 0; --dim) {
      row += values.strides[dim];
      if (++index[dim] < values.sizes[dim]) break;
      row -= values.sizes[dim] * values.strides[dim];
      index[dim] = 0;
    }
  }
}

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
