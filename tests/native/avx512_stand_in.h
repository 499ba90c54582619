// The AVX-512 intrinsics that the kernels use, for a CPU that has only AVX2. It is included before
// every source. An intrinsic that is missing here does not compile.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace avx512_stand_in {

// Most instructions do to each half of a vector what their AVX2 form does to a whole one.
template <typename Half>
struct Halves {
  Half low, high;
};

template <typename Half, typename Whole>
static inline Halves<Half> split(Whole whole) {
  return __builtin_bit_cast(Halves<Half>, whole);
}

template <typename Whole, typename Half>
static inline Whole join(Half low, Half high) {
  return __builtin_bit_cast(Whole, (Halves<Half>{low, high}));
}

template <typename Whole, typename Half, typename Operation, typename... Operands>
static inline Whole by_halves(Operation operation, Operands... operands) {
  return join<Whole>(operation(split<Half>(operands).low...),
                     operation(split<Half>(operands).high...));
}

static inline __mmask16 sign_bits(__m512 x) {
  const auto [low, high] = split<__m256>(x);
  return _mm256_movemask_ps(low) | _mm256_movemask_ps(high) << 8;
}

// Bytes outside the mask touch no memory.
static inline void copy_masked(void* target, uint64_t mask, const void* source, int count) {
  for (int i = 0; i < count; ++i) {
    if (mask >> i & 1) static_cast<char*>(target)[i] = static_cast<const char*>(source)[i];
  }
}

template <typename V>
static inline V maskz_loadu_epi8(uint64_t mask, const void* source) {
  V x = {};
  copy_masked(&x, mask, source, sizeof x);
  return x;
}

template <typename V>
static inline void mask_storeu_epi8(void* target, uint64_t mask, V x) {
  copy_masked(target, mask, &x, sizeof x);
}

static inline __m512i cvtepu8_epi32(__m128i x) {
  return join<__m512i>(_mm256_cvtepu8_epi32(x), _mm256_cvtepu8_epi32(_mm_srli_si128(x, 8)));
}

static inline __m512 permutexvar_ps(__m512i index, __m512 table) {
  __m512 found = {};
  for (int lane = 0; lane < 16; ++lane) found[lane] = table[__v16si(index)[lane] & 15];
  return found;
}

}  // namespace avx512_stand_in

// Joins `expression` of the low halves of the operands, named x, y and z, to that of the high ones.
#define BY_HALVES(Result, Half, expression, ...)                               \
  avx512_stand_in::by_halves<Result, Half>(                                    \
      [](Half x, [[maybe_unused]] Half y = {}, [[maybe_unused]] Half z = {}) { \
        return expression;                                                     \
      },                                                                       \
      __VA_ARGS__)

// Those with a constant operand are macros already.
#undef _mm512_cmp_ps_mask
#undef _mm512_cvtps_ph
#undef _mm512_roundscale_ps

#define _mm512_cmp_ps_mask(a, b, how) \
  avx512_stand_in::sign_bits(BY_HALVES(__m512, __m256, _mm256_cmp_ps(x, y, how), a, b))
#define _mm512_cvtepu16_epi32(a) BY_HALVES(__m512i, __m128i, _mm256_cvtepu16_epi32(x), a)
#define _mm512_cvtepu8_epi32 avx512_stand_in::cvtepu8_epi32
#define _mm512_cvtph_ps(a) BY_HALVES(__m512, __m128i, _mm256_cvtph_ps(x), a)
#define _mm512_cvtps_pd(a) BY_HALVES(__m512d, __m128, _mm256_cvtps_pd(x), a)
#define _mm512_cvtps_ph(a, how) BY_HALVES(__m256i, __m256, _mm256_cvtps_ph(x, how), a)
#define _mm512_fmadd_pd(...) BY_HALVES(__m512d, __m256d, _mm256_fmadd_pd(x, y, z), __VA_ARGS__)
#define _mm512_fmadd_ps(...) BY_HALVES(__m512, __m256, _mm256_fmadd_ps(x, y, z), __VA_ARGS__)
#define _mm512_madd_epi16(...) BY_HALVES(__m512i, __m256i, _mm256_madd_epi16(x, y), __VA_ARGS__)
#define _mm512_maddubs_epi16(...) \
  BY_HALVES(__m512i, __m256i, _mm256_maddubs_epi16(x, y), __VA_ARGS__)
#define _mm512_max_ps(...) BY_HALVES(__m512, __m256, _mm256_max_ps(x, y), __VA_ARGS__)
#define _mm512_min_ps(...) BY_HALVES(__m512, __m256, _mm256_min_ps(x, y), __VA_ARGS__)
#define _mm512_movepi32_mask(a) avx512_stand_in::sign_bits(__m512(a))
#define _mm512_permutexvar_ps avx512_stand_in::permutexvar_ps
#define _mm512_roundscale_ps(a, how) BY_HALVES(__m512, __m256, _mm256_round_ps(x, how), a)
#define _mm512_sqrt_pd(a) BY_HALVES(__m512d, __m256d, _mm256_sqrt_pd(x), a)
#define _mm512_sqrt_ps(a) BY_HALVES(__m512, __m256, _mm256_sqrt_ps(x), a)

#define _mm_mask_storeu_epi8 avx512_stand_in::mask_storeu_epi8<__m128i>
#define _mm_maskz_loadu_epi8 avx512_stand_in::maskz_loadu_epi8<__m128i>
#define _mm256_mask_storeu_epi8 avx512_stand_in::mask_storeu_epi8<__m256i>
#define _mm256_maskz_loadu_epi8 avx512_stand_in::maskz_loadu_epi8<__m256i>
#define _mm512_mask_storeu_epi8 avx512_stand_in::mask_storeu_epi8<__m512i>
#define _mm512_maskz_loadu_epi8 avx512_stand_in::maskz_loadu_epi8<__m512i>

// So the dispatcher offers the level wherever AVX2 runs.
#define __builtin_cpu_supports(feature) __builtin_cpu_supports("avx2")
