// To and from NF4, with the same bits as backends/portable/nf4.py.
#include "cpu/nf4_lookup.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {
namespace {

using namespace nf4;

constexpr int64_t kElementsPerTask = 1 << 16;  // A multiple of every block size.
constexpr float kSmallestDivisor = 0x1p-126f;
constexpr int kExponents = 256;

// Compared as integers, so that NaN wins over infinity, and infinity over every number.
template <typename T>
TORCH_TILED_INLINE float largest_magnitude(const T* values, int64_t count) {
  using Bits = std::conditional_t<sizeof(T) == 2, int16_t, int32_t>;
  constexpr int kCount = kLanesOf<Bits>;
  constexpr Bits kMagnitude = sizeof(T) == 2 ? INT16_MAX : INT32_MAX;
  Vector<Bits> lanes{};
  int64_t i = 0;
  for (; i + kCount <= count; i += kCount) {
    lanes = max<Vector<Bits>>(lanes, load_bits<Vector<Bits>>(values + i) & kMagnitude);
  }
  Bits largest = max_lanes(lanes);
  for (; i < count; ++i) largest = max<Bits>(largest, load_bits<Bits>(values + i) & kMagnitude);
  return widen(bit_cast<T>(largest));
}

// Adds the significand of each block's largest magnitude to the entry of `sums` for its exponent.
void nf4_sum_scales(const TensorView& values, int64_t block_size, const TensorView& sums) {
  block_shift(block_size);
  require(values.contiguous(), "nf4_sum_scales takes contiguous values");
  require_flat(sums, DType::kInt64, kExponents);
  visit_float(values.dtype, [&]<typename T>(T) {
    parallel_ranges(values.numel(), 4 * kElementsPerTask, [&](int64_t begin, int64_t end) {
      int64_t own[kExponents] = {};
      for (int64_t i = begin; i < end; i += block_size) {
        const auto bits =
            bit_cast<int32_t>(largest_magnitude(values.data<T>() + i, min(block_size, end - i)));
        own[bits >> 23] += (bits & 0x7fffff) | (bits >> 23 ? 0x800000 : 0);
      }
      for (int exponent = 0; exponent < kExponents; ++exponent) {
        if (!own[exponent]) continue;
        __atomic_fetch_add(sums.data<int64_t>() + exponent, own[exponent], __ATOMIC_RELAXED);
      }
    });
  });
}

template <int kCount>
struct Midpoints {
  explicit Midpoints(const float* levels) {
    for (int i = 0; i + 1 < kCount; ++i) values[i] = (levels[i] + levels[i + 1]) / 2;
  }
  float values[kCount] = {};
};

// Counts how many of the midpoints between the levels lie below each lane.
class NearestLevel {
 public:
  explicit NearestLevel(const float* levels) {
    const Midpoints<kLevels> midpoints(levels);
    for (int round = 0; round < kRounds; ++round) {
      const int step = kLevels / 2 >> round;
      for (int i = 0; i < kLevels; ++i) {
        pivots_[round][i] = midpoints.values[(i % (1 << round) * 2 + 1) * step - 1];
      }
    }
  }

  // Several vectors advance together, since each round waits for the one before it.
  template <int kCount>
  TORCH_TILED_INLINE void operator()(const Floats (&x)[kCount], Ints (&codes)[kCount]) const {
#pragma GCC unroll 4
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 8
      for (int n = 0; n < kCount; ++n) {
        if (round == 0) codes[n] = Ints{};
#if defined(TORCH_TILED_AVX512) || defined(TORCH_TILED_AVX2)
        codes[n] += codes[n] - (x[n] > pivot(round, codes[n]));
#else  // With no lookup of floats, it is faster to compare with them all.
#pragma GCC unroll 8
        for (int i = 0; i < 1 << round; ++i) codes[n] -= x[n] > pivots_[round][i];
#endif
      }
    }
  }

 private:
  static constexpr int kRounds = 4;

#if defined(TORCH_TILED_AVX512) || defined(TORCH_TILED_AVX2)
  TORCH_TILED_INLINE Floats pivot(int round, Ints code) const {
    const Floats pivots = load(pivots_[round]);
    if (round == 0) return pivots;
#if defined(TORCH_TILED_AVX512)
    return _mm512_permutexvar_ps(bit_cast<__m512i>(code), pivots);
#else
    const auto index = bit_cast<__m256i>(code);
    return round < 3 ? _mm256_permutevar_ps(pivots, index)
                     : _mm256_permutevar8x32_ps(pivots, index);
#endif
  }
#endif

  float pivots_[kRounds][kLevels];  // Those of each round of a bisection, repeated.
};

constexpr int kVectorsAtOnce = kSmallestBlock / kLanes;

// The 16 bytes of 32 codes.
TORCH_TILED_INLINE void store_pairs(uint8_t* bytes, const Ints (&codes)[kVectorsAtOnce]) {
#if defined(TORCH_TILED_AVX2)  // GCC would convert lane by lane.
  const auto pack = [&](int n) {
    return _mm256_packs_epi32(bit_cast<__m256i>(codes[n]), bit_cast<__m256i>(codes[n + 1]));
  };
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_packs_epi16(pack(0), pack(2)), _mm256_set1_epi16(0x0110));
  const __m128i low = _mm256_castsi256_si128(pairs), high = _mm256_extracti128_si256(pairs, 1);
  store_bits(bytes, _mm_packus_epi16(_mm_unpacklo_epi32(low, high), _mm_unpackhi_epi32(low, high)));
#else
#pragma GCC unroll 8
  for (int n = 0; n < kVectorsAtOnce; ++n) {
    const auto pairs = bit_cast<Vector<uint64_t>>(codes[n]);
    store_bits(bytes + n * kLanes / 2,
               convert<Vector<uint8_t, kLanes / 2>>(pairs << 4 | pairs >> 32));
  }
#endif
}

// Encodes 32 values, of which `normalized(i)` gives a vector from the i-th on.
template <typename Normalized>
TORCH_TILED_INLINE void encode_run(const NearestLevel& nearest_level, const Normalized& normalized,
                                   uint8_t* bytes) {
  Floats x[kVectorsAtOnce];
  Ints codes[kVectorsAtOnce];
#pragma GCC unroll 8
  for (int n = 0; n < kVectorsAtOnce; ++n) x[n] = normalized(n * kLanes);
  nearest_level(x, codes);
  store_pairs(bytes, codes);
}

template <typename T>
void encode_blocks(const T* values, int64_t count, int64_t block_size, const float* levels,
                   uint8_t* codes, float* scales) {
  const NearestLevel nearest_level(levels);
  const int64_t blocks = count / block_size;
  // Two loops, so that no block waits for its own reduction and division.
  for (int64_t block = 0; block < blocks; ++block) {
    scales[block] = largest_magnitude(values + block * block_size, block_size);
  }
  for (int64_t block = 0; block < blocks; ++block) {
    const float reciprocal = 1 / max(scales[block], kSmallestDivisor);
    for (int64_t i = block * block_size; i < (block + 1) * block_size; i += kSmallestBlock) {
      const auto normalized = [&](int at) { return load(values + i + at) * reciprocal; };
      encode_run(nearest_level, normalized, codes + (i >> 1));
    }
  }
  const int64_t done = blocks * block_size;
  if (done == count) return;
  // bitsandbytes divides a short last block, where it multiplies the others.
  scales[blocks] = largest_magnitude(values + done, count - done);
  const float divisor = max(scales[blocks], kSmallestDivisor);
  for (int64_t i = done; i < count; i += kSmallestBlock) {
    const auto normalized = [&](int at) {
      return i + at < count ? load_some(values + i + at, count - i - at) / divisor : Floats{};
    };
    uint8_t bytes[kSmallestBlock / 2];
    encode_run(nearest_level, normalized, bytes);
    __builtin_memcpy(codes + i / 2, bytes, min<int64_t>(sizeof bytes, divide_up(count - i, 2)));
  }
}

void nf4_encode(const TensorView& values, const TensorView& levels, int64_t block_size,
                const TensorView& codes, const TensorView& scales) {
  const int shift = block_shift(block_size);
  require(values.contiguous(), "nf4_encode takes contiguous values");
  require_flat(codes, DType::kUInt8, divide_up(values.numel(), 2));
  require_flat(scales, DType::kFloat32, divide_up(values.numel(), block_size));
  visit_float(values.dtype, [&]<typename T>(T) {
    parallel_ranges(values.numel(), kElementsPerTask, [&](int64_t begin, int64_t end) {
      encode_blocks(values.data<T>() + begin, end - begin, block_size, levels_of(levels),
                    codes.data<uint8_t>() + begin / 2, scales.data<float>() + (begin >> shift));
    });
  });
}

void nf4_encode_scales(const TensorView& scales, const TensorView& offset, const TensorView& levels,
                       const TensorView& scale_codes, const TensorView& group_scales) {
  const int64_t count = scales.numel();
  require_flat(scales, DType::kFloat32, count);
  require_flat(offset, DType::kFloat32, 1);
  require_flat(scale_codes, DType::kUInt8, count);
  require_flat(group_scales, DType::kFloat32, divide_up(count, kGroupSize));
  const Midpoints<kScaleLevels> midpoints(levels_of(levels) + kLevels);
  const auto encode_group = [&](int64_t start, int64_t length) {
    float centred[kGroupSize];
    for (int64_t i = 0; i < length; ++i) {
      centred[i] = scales.data<float>()[start + i] - *offset.data<float>();
    }
    const float largest = largest_magnitude(centred, length);
    const float reciprocal = 1 / max(largest, kSmallestDivisor);
    group_scales.data<float>()[start / kGroupSize] = largest;
    // All bisect together, so that no step waits for the one before it.
    int32_t codes[kGroupSize] = {};
    for (int step = kScaleLevels / 2; step > 0; step /= 2) {
      for (int64_t i = 0; i < length; ++i) {
        codes[i] += step & -(centred[i] * reciprocal > midpoints.values[codes[i] + step - 1]);
      }
    }
    for (int64_t i = 0; i < length; ++i) scale_codes.data<uint8_t>()[start + i] = uint8_t(codes[i]);
  };
  parallel_ranges(count, 16 * kGroupSize, [&](int64_t begin, int64_t end) {
    for (int64_t start = begin; start < end; start += kGroupSize) {
      encode_group(start, min<int64_t>(kGroupSize, end - start));
    }
  });
}

void nf4_decode(const TensorView& codes, const TensorView& scales, const TensorView& group_scales,
                const TensorView& offset, int64_t block_size, int64_t first,
                const TensorView& levels, const TensorView& out) {
  require(out.contiguous(), "nf4_decode fills a contiguous tensor");
  const Window weight(codes, scales, group_scales, offset, levels, block_size, first, out.numel());
  // Threads that fault in the same huge page would wait for each other.
  const int64_t share = round_up(divide_up(out.numel(), 2 * thread_count()), kElementsPerTask);
  visit_float(out.dtype, [&]<typename T>(T) {
    const BlockDecoder<T> decoder(weight.levels);
    parallel_ranges(out.numel(), max(share, kElementsPerTask), [&](int64_t begin, int64_t end) {
      decode_range(weight, decoder, first + begin, first + end, out.data<T>() + begin);
    });
  });
}

// Fills `out` from `column` on, of rows that are `inner` long.
void nf4_decode_panel(const TensorView& codes, const TensorView& scales,
                      const TensorView& group_scales, const TensorView& offset, int64_t block_size,
                      int64_t first, const TensorView& levels, int64_t inner, int64_t column,
                      const TensorView& out) {
  require(out.dims == 2 && out.contiguous(), "nf4_decode_panel fills a contiguous matrix");
  const int64_t rows = out.sizes[0], width = out.sizes[1];
  require(column >= 0 && width > 0 && column + width <= inner, "the panel lies outside the weight");
  const Window weight(codes, scales, group_scales, offset, levels, block_size, first, rows * inner);
  visit_float(out.dtype, [&]<typename T>(T) {
    const BlockDecoder<T> decoder(weight.levels);
    parallel_ranges(rows, divide_up(kElementsPerTask, width), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t start = first + row * inner + column;
        decode_range(weight, decoder, start, start + width, out.data<T>() + row * width);
      }
    });
  });
}

}  // namespace

TORCH_TILED_KERNEL(nf4_sum_scales);
TORCH_TILED_KERNEL(nf4_encode);
TORCH_TILED_KERNEL(nf4_encode_scales);
TORCH_TILED_KERNEL(nf4_decode);
TORCH_TILED_KERNEL(nf4_decode_panel);

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
