// What native code knows of a tensor. torch_tiled/common/native.py fills it in.
#pragma once

#include <cstdint>

// For functions that several SIMD levels include outside their own namespaces. They leave no copy
// behind, so the linker cannot hand baseline code one that was compiled for AVX-512.
#define TORCH_TILED_INLINE inline __attribute__((always_inline))

namespace torch_tiled {

// In the order of native.py's _DTYPES.
enum class DType : int32_t {
  kFloat32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kInt8,
  kUInt8,
  kInt16,
  kInt32,
  kInt64,
  kBool,
};

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

inline constexpr int kMaxDims = 8;

// Strides count elements, and may be 0. Python's None arrives as a view whose `dims` is -1.
struct TensorView {
  void* pointer;
  DType dtype;
  int32_t dims;
  int64_t sizes[kMaxDims];
  int64_t strides[kMaxDims];

  TORCH_TILED_INLINE bool defined() const { return dims >= 0; }

  template <typename T>
  TORCH_TILED_INLINE T* data() const {
    return static_cast<T*>(pointer);
  }

  TORCH_TILED_INLINE int64_t numel() const {
    int64_t count = defined();
    for (int dim = 0; dim < dims; ++dim) count *= sizes[dim];
    return count;
  }

  TORCH_TILED_INLINE bool contiguous() const {
    int64_t expected = 1;
    for (int dim = dims; dim-- > 0; expected *= sizes[dim]) {
      if (sizes[dim] != 1 && strides[dim] != expected) return numel() == 0;
    }
    return true;
  }
};

}  // namespace torch_tiled
