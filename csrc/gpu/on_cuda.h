// The prelude of every kernel on an NVIDIA GPU: the part of Metal that the kernels use. It includes
// no header, so NVRTC needs no toolkit. common.metal says what the macros mean.
#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(256) name(__VA_ARGS__)
#define VALUE(Type) const Type
#define SHARED __shared__
#define GROUP blockIdx.x
#define MEMBER threadIdx.x
#define FINISH_GROUP()  // The driver reports a launch that it had to stop.

// Pointers need no address space.
#define device
#define thread
#define threadgroup
#define constant const

// A call would put a kernel's arguments and arrays in memory.
#define inline inline __attribute__((always_inline))

typedef signed char int8_t;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef uint atomic_uint;

#define FLT_MIN 1.17549435e-38f
#define FLT_MAX 3.40282347e+38f
#define INFINITY as_type<float>(0x7f800000u)
#define NAN as_type<float>(0x7fc00000u)

template <typename To, typename From>
inline To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

struct half {
  half() = default;
  inline explicit half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  inline operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  ushort bits;
};

struct bfloat {
  bfloat() = default;
  inline explicit bfloat(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else  // GPUs before Ampere have no such instruction.
    const uint wide = as_type<uint>(x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  inline operator float() const { return as_type<float>(uint(bits) << 16); }
  ushort bits;
};

// NVRTC divides and takes roots to the nearest float, unless it is told otherwise.
namespace precise {
inline float divide(float a, float b) { return a / b; }
inline float sqrt(float x) { return sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline float pow(float x, float exponent) { return powf(x, exponent); }
}  // namespace precise

inline uint ctz(uint x) { return __ffs(x) - 1; }

enum class mem_flags { mem_threadgroup, mem_device };
inline mem_flags operator|(mem_flags a, mem_flags) { return a; }
inline void threadgroup_barrier(mem_flags) { __syncthreads(); }  // It orders both kinds of memory.

enum memory_order { memory_order_relaxed };
inline uint atomic_load_explicit(uint* counter, memory_order) { return *counter; }
inline void atomic_store_explicit(uint* counter, uint value, memory_order) { *counter = value; }
inline uint atomic_fetch_add_explicit(uint* counter, uint amount, memory_order) {
  return atomicAdd(counter, amount);
}

inline uint lanes_where(bool condition, uint) { return __ballot_sync(~0u, condition); }

template <typename T>
inline T simd_shuffle(T value, ushort lane) {
  return __shfl_sync(~0u, value, lane);
}

template <typename T>
inline T simd_shuffle_xor(T value, ushort mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

template <typename T>
inline T simd_sum(T value) {
  for (ushort mask = 16; mask > 0; mask /= 2) value += simd_shuffle_xor(value, mask);
  return value;
}

inline uint simd_min(uint value) {
  for (ushort mask = 16; mask > 0; mask /= 2) value = min(value, simd_shuffle_xor(value, mask));
  return value;
}
