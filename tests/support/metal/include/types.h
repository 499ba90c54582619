// Metal's scalar and vector types, and the conversions between them.
#pragma once

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t;

#ifdef __OPENCL_CPP_VERSION__
typedef _Float16 bfloat;  // Any two-byte type other than half will do for a check.
#else
typedef _Float16 half;

// As in Metal, it widens to float silently, and narrows only when told to.
struct bfloat {
  bfloat() = default;
  explicit bfloat(float value) {
    const uint wide = __builtin_bit_cast(uint, value);
    bits_ = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint(bits_) << 16); }

 private:
  ushort bits_;
};
#endif

namespace stand_in {

template <typename T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

// Clang's vectors have no constructors, so macros below send `float4(...)` here.
template <typename T, int N, typename... Parts>
Vector<T, N> construct(Parts... parts) {
  if constexpr (sizeof...(Parts) != 1) {
    static_assert(sizeof...(Parts) == N, "give a vector one value, or one for each lane");
    return Vector<T, N>{T(parts)...};
  } else if constexpr ((__is_arithmetic(Parts), ...)) {
    return (Vector<T, N>)(T(parts), ...);
  } else {
    return __builtin_convertvector((parts, ...), Vector<T, N>);
  }
}

}  // namespace stand_in

#define STAND_IN_VECTORS(T)            \
  typedef stand_in::Vector<T, 2> T##2; \
  typedef stand_in::Vector<T, 3> T##3; \
  typedef stand_in::Vector<T, 4> T##4;
STAND_IN_VECTORS(float)
STAND_IN_VECTORS(half)
STAND_IN_VECTORS(int)
STAND_IN_VECTORS(uint)
STAND_IN_VECTORS(ushort)
STAND_IN_VECTORS(uchar)

#define float2(...) stand_in::construct<float, 2>(__VA_ARGS__)
#define float3(...) stand_in::construct<float, 3>(__VA_ARGS__)
#define float4(...) stand_in::construct<float, 4>(__VA_ARGS__)
#define half2(...) stand_in::construct<half, 2>(__VA_ARGS__)
#define half4(...) stand_in::construct<half, 4>(__VA_ARGS__)
#define int2(...) stand_in::construct<int, 2>(__VA_ARGS__)
#define int4(...) stand_in::construct<int, 4>(__VA_ARGS__)
#define uint2(...) stand_in::construct<uint, 2>(__VA_ARGS__)
#define uint3(...) stand_in::construct<uint, 3>(__VA_ARGS__)
#define uint4(...) stand_in::construct<uint, 4>(__VA_ARGS__)
#define ushort4(...) stand_in::construct<ushort, 4>(__VA_ARGS__)
#define uchar4(...) stand_in::construct<uchar, 4>(__VA_ARGS__)

template <typename To, typename From>
To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define INT_MAX __INT_MAX__
#define INT_MIN (-__INT_MAX__ - 1)
#define UINT_MAX 0xffffffffu
#define LONG_MAX __LONG_MAX__
