// What NVRTC predefines, for a compiler of the host. Threads are the Metal stand-in's fibers.
#pragma once

#include "../metal/include/scheduler.h"

#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define blockIdx (stand_in::Index{stand_in::position().threadgroup_position_in_grid[0]})
#define threadIdx (stand_in::Index{stand_in::position().thread_position_in_threadgroup[0]})
#define memcpy __builtin_memcpy
#define sqrtf __builtin_sqrtf
#define powf __builtin_powf

namespace stand_in {

struct Index {
  unsigned x;
};

// In place of the prelude's two lines of PTX.
inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

// As the driver does, it takes each argument by the size of the kernel's own parameter.
template <typename... Parameters>
void call(void (*kernel)(Parameters...), void* const* arguments) {
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<Parameters*>(*arguments++)...};
}

}  // namespace stand_in

inline void __syncthreads() { stand_in::meet_threadgroup(1); }
inline int __ffs(int x) { return __builtin_ffs(x); }

inline unsigned atomicAdd(unsigned* counter, unsigned amount) {
  return (*counter += amount) - amount;
}

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
  const stand_in::Lanes lanes = stand_in::meet_simdgroup(__builtin_bit_cast(unsigned, value), 1);
  return __builtin_bit_cast(T, lanes.values[lane]);
}

template <typename T>
T __shfl_xor_sync(unsigned all, T value, int mask) {
  return __shfl_sync(all, value, (threadIdx.x % stand_in::kSimdWidth) ^ mask);
}

inline unsigned __ballot_sync(unsigned, int condition) {
  const stand_in::Lanes lanes = stand_in::meet_simdgroup(condition != 0, 1);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < stand_in::kSimdWidth; ++lane) bits |= lanes.values[lane] << lane;
  return bits;
}

inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float fabs(float x) { return __builtin_fabsf(x); }
inline float floor(float x) { return __builtin_floorf(x); }
inline float rint(float x) { return __builtin_rintf(x); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float min(float x, float y) { return __builtin_fminf(x, y); }
inline float max(float x, float y) { return __builtin_fmaxf(x, y); }

template <typename T>
T min(T x, T y) {
  return x < y ? x : y;
}

template <typename T>
T max(T x, T y) {
  return x > y ? x : y;
}
