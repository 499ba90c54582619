// Metal's math and integer functions. As there, the arguments of one call must share a type.
#pragma once

namespace metal {

#define STAND_IN_UNARY(name, value)            \
  inline float name(float x) { return value; } \
  inline float4 name(float4 x) { return float4(name(x.x), name(x.y), name(x.z), name(x.w)); }
STAND_IN_UNARY(abs, __builtin_fabsf(x))
STAND_IN_UNARY(fabs, __builtin_fabsf(x))
STAND_IN_UNARY(ceil, __builtin_ceilf(x))
STAND_IN_UNARY(floor, __builtin_floorf(x))
STAND_IN_UNARY(rint, __builtin_rintf(x))
STAND_IN_UNARY(round, __builtin_roundf(x))
STAND_IN_UNARY(trunc, __builtin_truncf(x))
STAND_IN_UNARY(exp, __builtin_expf(x))
STAND_IN_UNARY(exp2, __builtin_exp2f(x))
STAND_IN_UNARY(log, __builtin_logf(x))
STAND_IN_UNARY(log2, __builtin_log2f(x))
STAND_IN_UNARY(sqrt, __builtin_sqrtf(x))
STAND_IN_UNARY(rsqrt, 1.0f / __builtin_sqrtf(x))
STAND_IN_UNARY(sign, x > 0 ? 1.0f : x < 0 ? -1.0f : x == 0 ? x : 0.0f)

#define STAND_IN_BINARY(name, value)                                               \
  inline float name(float x, float y) { return value; }                            \
  inline float4 name(float4 x, float4 y) {                                         \
    return float4(name(x.x, y.x), name(x.y, y.y), name(x.z, y.z), name(x.w, y.w)); \
  }
// Metal's min and max of floats drop a NaN, as fmin and fmax do.
STAND_IN_BINARY(min, __builtin_fminf(x, y))
STAND_IN_BINARY(max, __builtin_fmaxf(x, y))
STAND_IN_BINARY(fmin, __builtin_fminf(x, y))
STAND_IN_BINARY(fmax, __builtin_fmaxf(x, y))
STAND_IN_BINARY(copysign, __builtin_copysignf(x, y))
STAND_IN_BINARY(pow, __builtin_powf(x, y))
STAND_IN_BINARY(divide, x / y)

inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float4 fma(float4 x, float4 y, float4 z) {
  return float4(fma(x.x, y.x, z.x), fma(x.y, y.y, z.y), fma(x.z, y.z, z.z), fma(x.w, y.w, z.w));
}
inline float dot(float4 x, float4 y) { return x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w; }
inline float ldexp(float x, int exponent) { return __builtin_ldexpf(x, exponent); }
inline float clamp(float x, float low, float high) { return fmin(fmax(x, low), high); }
inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return fabs(x) == INFINITY; }
inline bool isfinite(float x) { return fabs(x) < INFINITY; }
inline bool signbit(float x) { return as_type<int>(x) < 0; }

#define STAND_IN_INTEGER(T)                        \
  inline T min(T x, T y) { return x < y ? x : y; } \
  inline T max(T x, T y) { return x > y ? x : y; } \
  inline T abs(T x) { return x < 0 ? -x : x; }     \
  inline T clamp(T x, T low, T high) { return min(max(x, low), high); }
STAND_IN_INTEGER(int)
STAND_IN_INTEGER(uint)
STAND_IN_INTEGER(long)
STAND_IN_INTEGER(ulong)

inline uint popcount(uint x) { return __builtin_popcount(x); }
inline uint clz(uint x) { return x ? __builtin_clz(x) : 32; }
inline uint ctz(uint x) { return x ? __builtin_ctz(x) : 32; }

template <typename T>
T select(T if_false, T if_true, bool condition) {
  return condition ? if_true : if_false;
}

namespace precise {
using metal::clamp, metal::fmax, metal::fmin, metal::max, metal::min;
using metal::divide, metal::exp, metal::exp2, metal::log, metal::log2;
using metal::pow, metal::rsqrt, metal::sqrt;
}  // namespace precise

}  // namespace metal
