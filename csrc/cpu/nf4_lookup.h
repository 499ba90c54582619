// From 4-bit codes to their values, by the fastest lookup that each SIMD level has.
#pragma once

#include "cpu/nf4.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL::nf4 {

inline constexpr int kCodesPerLane = 8;
inline constexpr int kChunk = kCodesPerLane * kLanes;  // The codes in one vector of bytes.

// Each level defines these two:
//
// Lookup<T>::each(words, visit) calls visit(i, levels) for the eight vectors of levels in a chunk,
// at least as precise as T. They come in the order that is cheapest: lane `lane` of vector i is
// element Lookup<T>::element(i, lane), which is in the same 16 bytes of codes as that lane.
//
// BlockDecoder<T>(levels).decode(codes, scale, count, out) writes a multiple of 32 values in order.

#if defined(TORCH_TILED_AVX2) || defined(TORCH_TILED_NEON)

// These look up bytes much faster than floats, so the table is cut into planes: the lowest byte of
// every entry, the next byte, and so on. Their shuffles stay within parts of 16 bytes.

using Bytes = Vector<uint8_t>;
using Part = Vector<uint8_t, 16>;

// The vector whose lane i is lane kSource(i) of `a` and `b` joined.
template <int kCount, auto kSource, typename V>
TORCH_TILED_INLINE auto pick(V a, V b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, kSource(kLane)...);
  }(std::make_integer_sequence<int, kCount>{});
}

TORCH_TILED_INLINE Bytes in_every_part(Part part) {
#if defined(TORCH_TILED_AVX2)
  return bit_cast<Bytes>(_mm256_broadcastsi128_si256(bit_cast<__m128i>(part)));
#else
  return part;
#endif
}

TORCH_TILED_INLINE Bytes look_up(Bytes plane, Bytes index) {
#if defined(TORCH_TILED_AVX2)
  return bit_cast<Bytes>(_mm256_shuffle_epi8(bit_cast<__m256i>(plane), bit_cast<__m256i>(index)));
#else
  return bit_cast<Bytes>(vqtbl1q_u8(bit_cast<uint8x16_t>(plane), bit_cast<uint8x16_t>(index)));
#endif
}

template <int kHalf, int kEach, int kCount>
constexpr int zipped_lane(int lane) {
  return lane / kEach * kEach + kHalf * kEach / 2 + lane % kEach / 2 + lane % 2 * kCount;
}

// Alternates the Units of the first (kHalf = 0) or second half of each part of a and b.
template <typename Unit, int kHalf>
TORCH_TILED_INLINE Bytes zip(Bytes a, Bytes b) {
  constexpr int kCount = kLanesOf<Unit>;
  return bit_cast<Bytes>(pick<kCount, zipped_lane<kHalf, 16 / sizeof(Unit), kCount>>(
      bit_cast<Vector<Unit>>(a), bit_cast<Vector<Unit>>(b)));
}

template <int kFirst>
constexpr int every_other(int lane) {
  return 2 * lane + kFirst;
}

// Sixteen values of two bytes.
class ShortPlanes {
 public:
  explicit ShortPlanes(const void* values) {
    const auto first = load_bits<Part>(values);
    const auto second = load_bits<Part>(static_cast<const Part*>(values) + 1);
    low_ = in_every_part(pick<16, every_other<0>>(first, second));
    high_ = in_every_part(pick<16, every_other<1>>(first, second));
  }

  // Those for the first or second half of each part of `index`.
  template <int kHalf>
  TORCH_TILED_INLINE Bytes at(Bytes index) const {
    return zip<uint8_t, kHalf>(look_up(low_, index), look_up(high_, index));
  }

 private:
  Bytes low_, high_;
};

class FloatPlanes {
 public:
  explicit FloatPlanes(const float* values) : low_(halves(values, 0)), high_(halves(values, 16)) {}

  // Calls visit(first + i, values) for quarter i of each part of `index`.
  template <typename Visit>
  TORCH_TILED_INLINE void each(Bytes index, int first, const Visit& visit) const {
    const auto visit_two = [&](int i, Bytes low, Bytes high) __attribute__((always_inline)) {
      visit(i, bit_cast<Floats>(zip<uint16_t, 0>(low, high)));
      visit(i + 1, bit_cast<Floats>(zip<uint16_t, 1>(low, high)));
    };
    visit_two(first, low_.at<0>(index), high_.at<0>(index));
    visit_two(first + 2, low_.at<1>(index), high_.at<1>(index));
  }

 private:
  static ShortPlanes halves(const float* values, int shift) {
    uint16_t bits[kLevels];
    for (int i = 0; i < kLevels; ++i) bits[i] = uint16_t(bit_cast<uint32_t>(values[i]) >> shift);
    return ShortPlanes(bits);
  }

  ShortPlanes low_, high_;
};

// The levels times `scale`, rounded to T.
template <typename T>
TORCH_TILED_INLINE ShortPlanes scaled_planes(const float* levels, float scale) {
  T values[kLevels];
#pragma GCC unroll 4
  for (int i = 0; i < kLevels; i += kLanes) store(values + i, load(levels + i) * scale);
  return ShortPlanes(values);
}

template <int kNibble>
TORCH_TILED_INLINE Bytes nibbles(UInts words) {
  return bit_cast<Bytes>(words >> (kNibble ? 0 : 4) & 0x0f0f0f0fu);
}

template <typename T>
class Lookup {
 public:
  explicit Lookup(const float* levels) : planes_(levels) {}

  static constexpr int element(int i, int lane) {
    return 2 * (lane / 4 * 16 + i % 4 * 4 + lane % 4) + i / 4;
  }

  template <typename Visit>
  TORCH_TILED_INLINE void each(UInts words, const Visit& visit) const {
    planes_.each(nibbles<0>(words), 0, visit);
    planes_.each(nibbles<1>(words), 4, visit);
  }

 private:
  FloatPlanes planes_;
};

// Half the work, with the levels rounded to bfloat16 in place of the weights.
template <>
class Lookup<BFloat16> {
 public:
  explicit Lookup(const float* levels) : planes_(scaled_planes<BFloat16>(levels, 1)) {}

  static constexpr int element(int i, int lane) {
    return 2 * (lane / 4 * 16 + i % 4 / 2 * 8 + lane % 4 * 2 + i % 2) + i / 4;
  }

  template <typename Visit>
  TORCH_TILED_INLINE void each(UInts words, const Visit& visit) const {
    const auto visit_two = [&](int i, Bytes pairs) __attribute__((always_inline)) {
      visit(i, bit_cast<Floats>(bit_cast<UInts>(pairs) << 16));
      visit(i + 1, bit_cast<Floats>(bit_cast<UInts>(pairs) & 0xffff0000u));
    };
    visit_two(0, planes_.at<0>(nibbles<0>(words)));
    visit_two(2, planes_.at<1>(nibbles<0>(words)));
    visit_two(4, planes_.at<0>(nibbles<1>(words)));
    visit_two(6, planes_.at<1>(nibbles<1>(words)));
  }

 private:
  ShortPlanes planes_;
};

template <typename T>
class BlockDecoder {
 public:
  explicit BlockDecoder(const float* levels) : levels_(levels), floats_(levels) {
    constexpr int kEach = 16 / sizeof(T);  // Of the values in a part.
    for (int i = 0; i < kVectorBytes; ++i) {
      order_[i] = uint8_t((i % 16 / kEach * kLanesOf<T> + i / 16 * kEach + i % kEach) / 2);
    }
  }

  TORCH_TILED_INLINE void decode(const uint8_t* codes, float scale, int64_t count, T* out) const {
    if constexpr (std::is_same_v<T, float>) {
      for (int64_t i = 0; i < count; i += kVectorBytes) {
        floats_.each(index(codes + i / 2), 0,
                     [&](int n, Floats levels) { store(out + i + n * kLanes, levels * scale); });
      }
    } else {  // Sixteen roundings serve the whole block.
      const ShortPlanes values = scaled_planes<T>(levels_, scale);
      for (int64_t i = 0; i < count; i += kVectorBytes) {
        store_bits(out + i, values.at<0>(index(codes + i / 2)));
        store_bits(out + i + kLanesOf<T>, values.at<1>(index(codes + i / 2)));
      }
    }
  }

 private:
  // A code in each byte, placed so that the planes give the values in order.
  TORCH_TILED_INLINE Bytes index(const uint8_t* codes) const {
    Part packed{};
    __builtin_memcpy(&packed, codes, kVectorBytes / 2);
    const auto doubled = bit_cast<Vector<uint16_t>>(look_up(in_every_part(packed), order_));
    return bit_cast<Bytes>((doubled >> 4 & 0x000f) | (doubled & 0x0f00));
  }

  const float* levels_;
  FloatPlanes floats_;
  Bytes order_;
};

#else

// Sixteen floats, looked up by the low four bits of each lane.
class Table {
 public:
  explicit Table(const void* values) { __builtin_memcpy(values_, values, sizeof values_); }

  TORCH_TILED_INLINE Floats operator[](UInts index) const {
#if defined(TORCH_TILED_AVX512)
    return _mm512_permutexvar_ps(bit_cast<__m512i>(index), values_[0]);
#else
    const auto at = [&](int lane) {
      return load_bits<float>(reinterpret_cast<const char*>(values_) + (index[lane] & 15u) * 4);
    };
    return Floats{at(0), at(1), at(2), at(3)};
#endif
  }

 private:
  Floats values_[kLevels / kLanes];
};

// Where the code of an element lies in a little-endian word of eight: the first nibble is high.
template <typename Index>
constexpr Index nibble_shift(Index element) {
  return ((element & 7) ^ 1) * 4;
}

template <typename T>
class Lookup {
 public:
  explicit Lookup(const float* levels) : table_(levels) {}

  static constexpr int element(int i, int lane) { return lane * kCodesPerLane + i; }

  template <typename Visit>
  TORCH_TILED_INLINE void each(UInts words, const Visit& visit) const {
#pragma GCC unroll 8
    for (int i = 0; i < kCodesPerLane; ++i) visit(i, table_[words >> nibble_shift(i)]);
  }

 private:
  Table table_;
};

template <typename T>
class BlockDecoder {
 public:
  explicit BlockDecoder(const float* levels) : table_(levels) {}

  TORCH_TILED_INLINE void decode(const uint8_t* codes, float scale, int64_t count, T* out) const {
#if defined(TORCH_TILED_AVX512)
    if constexpr (sizeof(T) == 2) {  // Sixteen roundings serve the block, and a byte fills a lane.
      T values[kLevels];
      store(values, load_bits<Floats>(&table_) * scale);
      const UInts low = zero_extend(load_bits<Shorts>(values)), high = low << 16;
      const Table first(&low), second(&high);
      for (int64_t i = 0; i < count; i += 2 * kLanes) {
        const UInts bytes = zero_extend(load_bits<Vector<uint8_t, kLanes>>(codes + i / 2));
        store_bits(out + i, bit_cast<UInts>(first[bytes >> 4]) | bit_cast<UInts>(second[bytes]));
      }
      return;
    }
#endif
    for (int64_t i = 0; i < count; i += kLanes) {
      store(out + i, table_[index(codes + i / 2)] * scale);
    }
  }

 private:
  // One code in the low bits of each lane.
  static TORCH_TILED_INLINE UInts index(const uint8_t* codes) {
    UInts words =
        splat<uint32_t>(load_bits<std::conditional_t<kLanes == 4, uint16_t, uint32_t>>(codes));
    if constexpr (kLanes == 16) {
      words = lane_numbers() < 8 ? words : splat(load_bits<uint32_t>(codes + 4));
    }
    return words >> bit_cast<UInts>(nibble_shift(lane_numbers()));
  }

  Table table_;
};

#endif

// Writes the values of elements [at, end).
template <typename T>
void decode_range(const Window weight, const BlockDecoder<T> decoder, int64_t at, int64_t end,
                  T* out) {
  const auto decode_one = [&] {
    const int code = *weight.codes_at(at) >> (at % 2 ? 0 : 4) & 15;
    *out++ = narrow<T>(weight.levels[code] * weight.scale_of(at >> weight.shift));
    ++at;
  };
  while (at < end && at % kSmallestBlock) decode_one();
  const uint8_t* codes = weight.codes_at(at);
  for (const int64_t stop = end - end % kSmallestBlock; at < stop;) {
    const int64_t block = at >> weight.shift, count = min((block + 1) << weight.shift, stop) - at;
    decoder.decode(codes, weight.scale_of(block), count, out);
    at += count, out += count, codes += count >> 1;
  }
  while (at < end) decode_one();
}

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL::nf4
