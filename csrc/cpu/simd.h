// Vectors of one SIMD level, over the vector extensions of GCC and Clang. Operators work lane by
// lane, with vectors or scalars; a comparison gives a mask (-1 or 0 a lane) for `mask ? a : b`.
// Each lane gets the same bits on every level, except from fma and sum_lanes.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "tensor_view.h"

#if defined(__x86_64__)
// GCC 12 warns about its own AVX-512 intrinsics (https://gcc.gnu.org/PR105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(TORCH_TILED_NEON)
#include <arm_neon.h>
#endif

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {

#if defined(TORCH_TILED_AVX512)
#define TORCH_TILED_X86(name) _mm512_##name
inline constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(TORCH_TILED_AVX2)
#define TORCH_TILED_X86(name) _mm256_##name
inline constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#elif defined(__x86_64__)
#define TORCH_TILED_X86(name) _mm_##name
inline constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#else
inline constexpr int kVectorBytes = 16, kVectorRegisters = 32;
#endif

template <typename T>
inline constexpr int kLanesOf = kVectorBytes / sizeof(T);
inline constexpr int kLanes = kLanesOf<float>;

template <typename T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
template <typename T, int kCount = kLanesOf<T>>
using Vector = typename VectorOf<T, kCount>::Type;

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Ints = Vector<int32_t>;
using UInts = Vector<uint32_t>;

// The type that arithmetic on T is done in.
template <typename T>
using Wide = std::conditional_t<std::is_class_v<T>, float, T>;

template <typename To, typename From>
inline To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

// Lane by lane, as static_cast does.
template <typename To, typename From>
inline To convert(From from) {
  return __builtin_convertvector(from, To);
}

template <typename T>
inline Vector<T> splat(T value) {
  return value - Vector<T>{};  // Adding zero instead would turn -0 into +0.
}

inline Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// ---- Arithmetic

// For scalars too. Both give `b` if either is NaN.
template <typename T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}
#if defined(TORCH_TILED_X86)
inline Floats min(Floats a, Floats b) { return TORCH_TILED_X86(min_ps)(a, b); }
inline Floats max(Floats a, Floats b) { return TORCH_TILED_X86(max_ps)(a, b); }
#endif

inline Floats abs(Floats x) { return bit_cast<Floats>(bit_cast<Ints>(x) & INT32_MAX); }
inline Doubles abs(Doubles x) {
  return bit_cast<Doubles>(bit_cast<Vector<int64_t>>(x) & INT64_MAX);
}

// a * b + c. It rounds once, but twice on the baseline.
#if defined(TORCH_TILED_AVX512) || defined(TORCH_TILED_AVX2)
inline Floats fma(Floats a, Floats b, Floats c) { return TORCH_TILED_X86(fmadd_ps)(a, b, c); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return TORCH_TILED_X86(fmadd_pd)(a, b, c); }
#elif defined(TORCH_TILED_NEON)
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
#else
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline Doubles fma(Doubles a, Doubles b, Doubles c) { return a * b + c; }
#endif

#if defined(TORCH_TILED_X86)
inline Floats sqrt(Floats x) { return TORCH_TILED_X86(sqrt_ps)(x); }
inline Doubles sqrt(Doubles x) { return TORCH_TILED_X86(sqrt_pd)(x); }
#elif defined(TORCH_TILED_NEON)
inline Floats sqrt(Floats x) { return vsqrtq_f32(x); }
inline Doubles sqrt(Doubles x) { return vsqrtq_f64(x); }
#else
inline Floats sqrt(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
inline Doubles sqrt(Doubles x) { return Doubles{__builtin_sqrt(x[0]), __builtin_sqrt(x[1])}; }
#endif

// To the nearest whole number, ties to even.
inline Floats round_even(Floats x) {
#if defined(TORCH_TILED_AVX512)
  return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(TORCH_TILED_AVX2)
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(TORCH_TILED_NEON)
  return vrndnq_f32(x);
#else
  const Ints whole = bit_cast<Ints>((abs(x) + 0x1p23f) - 0x1p23f);
  return abs(x) < 0x1p23f ? bit_cast<Floats>(whole | (bit_cast<Ints>(x) & INT32_MIN)) : x;
#endif
}

// ---- Across lanes

// Bit i is set where lane i of the mask is.
inline uint32_t mask_bits(Ints mask) {
#if defined(TORCH_TILED_AVX512)
  return _mm512_movepi32_mask(bit_cast<__m512i>(mask));
#elif defined(TORCH_TILED_X86)
  return TORCH_TILED_X86(movemask_ps)(bit_cast<Floats>(mask));
#elif defined(TORCH_TILED_NEON)
  return vaddvq_s32(mask & Ints{1, 2, 4, 8});
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}
inline constexpr uint32_t kAllLanes = (1u << kLanes) - 1;
inline bool any(Ints mask) { return mask_bits(mask) != 0; }
inline bool all(Ints mask) { return mask_bits(mask) == kAllLanes; }

// mask_bits(a <= b), without leaving the mask registers of AVX-512.
inline uint32_t bits_at_most(Floats a, Floats b) {
#if defined(TORCH_TILED_AVX512)
  return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
#else
  return mask_bits(a <= b);
#endif
}

template <typename V>
inline constexpr int kCountOf = sizeof(V) / sizeof(V{}[0]);

// Folds the lanes pairwise with combine(vector, vector).
template <typename V, typename Combine, int kStep = kCountOf<V> / 2>
inline auto reduce_lanes(V x, Combine combine) {
  if constexpr (kStep == 0) {
    return x[0];
  } else {
    const V partner = [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return __builtin_shufflevector(x, x, (kLane ^ kStep)...);
    }(std::make_integer_sequence<int, kCountOf<V>>{});
    return reduce_lanes<V, Combine, kStep / 2>(combine(x, partner), combine);
  }
}
template <typename V>
inline auto sum_lanes(V x) {
  return reduce_lanes(x, [](V a, V b) { return a + b; });
}
template <typename V>
inline auto min_lanes(V x) {
  return reduce_lanes(x, [](V a, V b) { return min(a, b); });
}
template <typename V>
inline auto max_lanes(V x) {
  return reduce_lanes(x, [](V a, V b) { return max(a, b); });
}

// Alternates the lanes of the first (kHalf = 0) or second halves of a and b.
template <int kHalf, typename V>
inline V interleave(V a, V b) {
  constexpr int kCount = kCountOf<V>;
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, (kHalf * kCount / 2 + kLane / 2 + kLane % 2 * kCount)...);
  }(std::make_integer_sequence<int, kCount>{});
}

// Transposes a square of as many vectors as each has lanes.
template <typename V, int kCount>
TORCH_TILED_INLINE void transpose(V (&rows)[kCount]) {
  static_assert(kCount == kCountOf<V>);
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    V mixed[kCount];
#pragma GCC unroll 8
    for (int row = 0; row < kCount / 2; ++row) {
      mixed[2 * row] = interleave<0>(rows[row], rows[row + kCount / 2]);
      mixed[2 * row + 1] = interleave<1>(rows[row], rows[row + kCount / 2]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < kCount; ++row) rows[row] = mixed[row];
  }
}

// ---- Memory. No alignment is needed. Half types widen to float, and round to nearest even.

template <typename V>
inline V load_bits(const void* source) {
  V x;
  __builtin_memcpy(&x, source, sizeof x);
  return x;
}
template <typename V>
inline void store_bits(void* target, V x) {
  __builtin_memcpy(target, &x, sizeof x);
}

template <typename T>
inline Vector<Wide<T>> load(const T* source) {
  return load_bits<Vector<T>>(source);
}
template <typename T>
inline void store(T* target, Vector<Wide<T>> x) {
  store_bits(target, x);
}

using Shorts = Vector<uint16_t, kLanes>;

inline UInts zero_extend(Shorts x) {
#if defined(TORCH_TILED_AVX512)  // GCC would convert each half on its own.
  return bit_cast<UInts>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(x)));
#elif defined(TORCH_TILED_AVX2)
  return bit_cast<UInts>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(x)));
#else
  return convert<UInts>(x);
#endif
}

inline UInts zero_extend(Vector<uint8_t, kLanes> x) {
#if defined(TORCH_TILED_AVX512)
  return bit_cast<UInts>(_mm512_cvtepu8_epi32(bit_cast<__m128i>(x)));
#else
  return zero_extend(convert<Shorts>(x));
#endif
}

inline Floats load(const BFloat16* source) {
  return bit_cast<Floats>(zero_extend(load_bits<Shorts>(source)) << 16);
}

inline void store(BFloat16* target, Floats x) {
  const UInts bits = bit_cast<UInts>(x);
  const UInts rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  store_bits(target, convert<Shorts>(x == x ? rounded : splat(0x7fc0u)));
}

inline Floats load(const Float16* source) {
#if defined(TORCH_TILED_AVX512)
  return _mm512_cvtph_ps(load_bits<__m256i>(source));
#elif defined(TORCH_TILED_AVX2)
  return _mm256_cvtph_ps(load_bits<__m128i>(source));
#elif defined(TORCH_TILED_NEON)
  return vcvt_f32_f16(load_bits<float16x4_t>(source));
#else
  const UInts bits = zero_extend(load_bits<Shorts>(source));
  const UInts magnitude = bits & 0x7fffu;
  const UInts subnormal = bit_cast<UInts>(convert<Floats>(bit_cast<Ints>(magnitude)) * 0x1p-24f);
  const UInts rebias = magnitude >= 0x7c00u ? splat(224u << 23) : splat(112u << 23);
  const UInts widened = magnitude < 0x400u ? subnormal : (magnitude << 13) + rebias;
  return bit_cast<Floats>(widened | (bits & 0x8000u) << 16);
#endif
}

inline void store(Float16* target, Floats x) {
#if defined(TORCH_TILED_AVX512) || defined(TORCH_TILED_AVX2)
  store_bits(target, TORCH_TILED_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(TORCH_TILED_NEON)
  store_bits(target, vcvt_f16_f32(x));
#else
  const Floats size = abs(x);
  const UInts bits = bit_cast<UInts>(size);
  // Floats just above one half are spaced as float16's subnormals are, so the addition rounds.
  const UInts subnormal = bit_cast<UInts>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
  const UInts normal = (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
  UInts half = size < 0x1p-14f ? subnormal : min(normal, splat(0x7c00u));
  half = x == x ? half : splat(0x7e00u);
  store_bits(target, convert<Shorts>(half | (bit_cast<UInts>(x) >> 16 & 0x8000u)));
#endif
}

#if defined(TORCH_TILED_AVX512)
// These touch only the first `bytes`, which are fewer than V has. A loop over lanes would become a
// call of memcpy, which drives the caller's vectors out of their registers.
inline uint64_t first_bits(int64_t count) { return (uint64_t{1} << max<int64_t>(count, 0)) - 1; }

template <typename V>
inline V load_first(const void* source, int64_t bytes) {
  const uint64_t mask = first_bits(bytes);
  if constexpr (sizeof(V) == 16) return bit_cast<V>(_mm_maskz_loadu_epi8(mask, source));
  if constexpr (sizeof(V) == 32) return bit_cast<V>(_mm256_maskz_loadu_epi8(mask, source));
  if constexpr (sizeof(V) == 64) return bit_cast<V>(_mm512_maskz_loadu_epi8(mask, source));
}

template <typename V>
inline void store_first(void* target, V x, int64_t bytes) {
  const uint64_t mask = first_bits(bytes);
  if constexpr (sizeof(V) == 16) _mm_mask_storeu_epi8(target, mask, bit_cast<__m128i>(x));
  if constexpr (sizeof(V) == 32) _mm256_mask_storeu_epi8(target, mask, bit_cast<__m256i>(x));
  if constexpr (sizeof(V) == 64) _mm512_mask_storeu_epi8(target, mask, bit_cast<__m512i>(x));
}
#endif

// The first `count` lanes, from elements `stride` apart; the rest are 0. A larger count is cut to
// the vector's, so a loop can pass what remains and needs no tail of its own.
template <typename T>
inline Vector<Wide<T>> load_some(const T* source, int64_t count, int64_t stride = 1) {
  constexpr int kCount = kLanesOf<Wide<T>>;
  if (__builtin_expect(stride == 1 && count >= kCount, true)) return load(source);
#if defined(TORCH_TILED_AVX512)
  if (stride == 1) {
    const auto bits =
        load_first<Vector<uint8_t, kCount * sizeof(T)>>(source, count * int64_t{sizeof(T)});
    return load(reinterpret_cast<const T*>(&bits));
  }
#elif defined(TORCH_TILED_AVX2)
  if constexpr (std::is_same_v<T, float>) {
    if (stride == 1 && count > 0) {
      return _mm256_maskload_ps(source, bit_cast<__m256i>(lane_numbers() < int32_t(count)));
    }
  }
#endif
  T lanes[kCount] = {};
  for (int lane = 0; lane < min<int64_t>(count, kCount); ++lane) {
    lanes[lane] = source[lane * stride];
  }
  return load(&lanes[0]);
}

template <typename T>
inline void store_some(T* target, Vector<Wide<T>> x, int64_t count, int64_t stride = 1) {
  constexpr int kCount = kLanesOf<Wide<T>>;
  if (__builtin_expect(stride == 1 && count >= kCount, true)) return store(target, x);
#if defined(TORCH_TILED_AVX512)
  if (stride == 1) {
    Vector<uint8_t, kCount * sizeof(T)> bits;
    store(reinterpret_cast<T*>(&bits), x);
    return store_first(target, bits, count * int64_t{sizeof(T)});
  }
#endif
  T lanes[kCount];
  store(&lanes[0], x);
  for (int lane = 0; lane < min<int64_t>(count, kCount); ++lane) {
    target[lane * stride] = lanes[lane];
  }
}

// One element.
template <typename T>
inline Wide<T> widen(T value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<float>(uint32_t{value.bits} << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    const Shorts lanes = {value.bits};
    return load(reinterpret_cast<const Float16*>(&lanes))[0];
  } else {
    return value;
  }
}

template <typename T>
inline T narrow(Wide<T> value) {
  T lanes[kLanesOf<Wide<T>>];
  store(&lanes[0], splat(value));
  return lanes[0];
}

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
