// Turns queries and points into what the filters read.
//
// With x = query - a and y = point - b for any centres a and b, every metric that has a product
// form measures  term(query) + term(point) - f x.y,  as follows:
//
//                  term(query)            term(point)      f
//   Euclidean      |x|^2 - 2 x.(b - a)    |point - a|^2    2
//   inner product  -query.b               -a.y             1
//   cosine         1 more than that, on rows of length 1
//
// Terms are rounded down by their own error. Only x.y is left to the filter, whose error then goes
// with |x| |y|: how far the two sets spread, wherever they lie.
//
// Each x is divided by a scale and perhaps rounded to bytes, to X = x / scale - dx. Then
//
//   x.y / (both scales)  <=  X.Y + |dx| |Y + dy| + |X| |dy|
//
// by Cauchy and Schwarz. `margin` is the last two terms, from the lengths that packing measures.
#pragma once

#include "cpu/neighbours/metrics.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL::neighbours {

#if defined(TORCH_TILED_AVX512) || defined(TORCH_TILED_AVX2)
#define TORCH_TILED_BYTE_PRODUCTS
#endif

// In the order of _Filter in backends/cpu/neighbours.py, which chooses.
enum class Filter {
  kNone,         // Row by row, for too few queries to pay for packing.
  kDifferences,  // The measure itself, in floats.
  kProducts,     // Products of floats, in registers.
  kBlas,         // The same, by the platform's BLAS.
  kBytes,        // Products of bytes, of which a cycle does four times as many.
  kBoxes,        // Differences, within the leaves that boxes.h cannot rule out.
};

constexpr bool uses_differences(Filter filter) {
  return filter == Filter::kDifferences || filter == Filter::kBoxes;
}

// A patch of pairs stays in registers. A group of queries stays in L2 while points stream past.
inline constexpr int kPatchRows = 6, kPatchVectors = kVectorRegisters / 8;
inline constexpr int kPatchColumns = kPatchVectors * kLanes;
inline constexpr int kGroupRows = 16 * kPatchRows, kBlasColumns = 128;

// Byte products are summed in 16 bits, wrapping, which is right if the true sum fits. A word holds
// four bytes, and feeds two sums. A run of words gives each sum 64 products, whose factors have a
// length of at most 176.5 before rounding and 180.5 after: their product is under 2^15.
inline constexpr int64_t kRunWords = 32;
inline constexpr float kLongestRun = 176.5f;
// Points are stored unsigned, as up to 255. The instruction saturates each sum of two products, so
// two neighbouring bytes of a query may have sizes that add up to 128, after rounding.
inline constexpr float kLargestByte = 126.9f;

inline int64_t words_per_row(Filter filter, int64_t dims) {
  const int64_t words = divide_up(dims, 4);
  return filter == Filter::kBytes ? words + divide_up(words, kRunWords) : dims;
}

enum class Side { kQueries, kPoints };

// How many rows are interleaved, word by word.
inline int64_t interleaving(Filter filter, Side side) {
  return filter == Filter::kBlas ? 1 : side == Side::kQueries ? kPatchRows : kPatchColumns;
}

struct Lengths {
  float scaled = 0;   // |x / scale|
  float rounded = 0;  // |dx|
};

inline float margin(Lengths query, Lengths point, int64_t dims) {
  const float error = rounding_error(dims);
  const float rounding =
      query.rounded * point.scaled + (query.scaled + query.rounded) * point.rounded;
  return rounding * (1 + 2 * error) + error * query.scaled * point.scaled;
}

struct Packed {
  char* bytes;  // Words: floats, or four bytes each.
  float* terms;
  float* scales;
  Lengths* lengths;

  Packed(Scratch& scratch, int64_t rows, int64_t dims)
      : bytes(scratch.take<char>(4 * rows * max<int64_t>(dims, 2))),
        terms(scratch.take<float>(rows)),
        scales(scratch.take<float>(rows)),
        lengths(scratch.take<Lengths>(rows)) {}
};

inline float sum_of_squares(const float* row, int64_t dims) {
  Floats sum = {};
  for (int64_t dim = 0; dim < dims; dim += kLanes) {
    const Floats x = load_some(row + dim, dims - dim);
    sum = fma(x, x, sum);
  }
  return sum_lanes(sum);
}

// What the metric multiplies the row by: NaN if floats cannot tell.
inline float normalizer(Metric metric, const float* row, int64_t dims) {
  if (metric != Metric::kCosine) return 1;
  const float squares = sum_of_squares(row, dims);
  return squares > kTiny && squares < kHuge ? 1 / __builtin_sqrtf(squares) : __builtin_nanf("");
}

// Any centre is correct. The median of three samples' means is good, even beside an outlier.
inline void find_centre(Metric metric, Rows rows, float* centre) {
  constexpr int64_t kSamples = 3, kMostRows = 32;
  const int64_t each = min(divide_up(rows.count, kSamples), kMostRows);
  const float* sampled[kSamples * kMostRows];
  float weights[kSamples * kMostRows];
  for (int64_t i = 0; i < kSamples * each; ++i) {
    sampled[i] = rows[i * rows.count / (kSamples * each)];
    const float weight = normalizer(metric, sampled[i], rows.dims) / static_cast<float>(each);
    weights[i] = weight == weight ? weight : 0;
  }
  for (int64_t dim = 0; dim < rows.dims; dim += kLanes) {
    Floats means[kSamples] = {};
    for (int64_t i = 0; i < kSamples * each; ++i) {
      const Floats values = weights[i] * load_some(sampled[i] + dim, rows.dims - dim);
      means[i % kSamples] += abs(values) < kHuge ? values : Floats{};
    }
    store(centre + dim, max(min(means[0], means[1]), min(max(means[0], means[1]), means[2])));
  }
}

class Packer {
 public:
  Filter filter;
  Metric metric;
  int64_t dims;
  const float *a, *b;  // The centres of the queries and of the points, padded with zeros.

  // A null `row` pads a patch. `room` holds one row, in whole vectors.
  void pack(Side side, const float* row, const Packed& packed, int64_t slot, float* room) const {
    const int64_t width = interleaving(filter, side), words = words_per_row(filter, dims);
    const Target target{packed.bytes + 4 * ((slot - slot % width) * words + slot % width), width};
    float term = row ? -kTiny : kInfinity, scale = 0;
    Lengths lengths;
    if (row && uses_differences(filter)) {
      target.fill(row, dims, 1);
    } else if (row && centre(side, row, room, term)) {
      scale = filter == Filter::kBytes ? to_bytes(side, room, target, lengths)
                                       : to_floats(room, target, lengths);
      if (side == Side::kQueries && is_euclidean(metric)) scale *= 2;
    } else {
      const float zero = 0;
      target.fill(&zero, words, 0);
    }
    packed.terms[slot] = term;
    packed.scales[slot] = scale;
    packed.lengths[slot] = lengths;
  }

 private:
  static constexpr float kLeastScale = 1e-15f;  // Squares that underflow are nothing beside its.

  struct Target {
    char* start;
    int64_t pitch;

    void put(int64_t word, uint32_t bits) const { store_bits(start + 4 * word * pitch, bits); }
    void fill(const float* source, int64_t count, int64_t stride) const {
      for (int64_t word = 0; word < count; ++word)
        put(word, load_bits<uint32_t>(source + word * stride));
    }
  };

  // Leaves x or y in `room`. A row that floats cannot bound gets a term that lets all its pairs by.
  bool centre(Side side, const float* row, float* room, float& term) const {
    const bool is_query = side == Side::kQueries, is_distance = is_euclidean(metric);
    const float factor = normalizer(metric, row, dims);
    Floats squares = {}, linear = {}, sizes = {}, spread = {};
    for (int64_t dim = 0; dim < dims; dim += kLanes) {
      const Floats values = factor * load_some(row + dim, dims - dim);
      const Floats here_a = load(a + dim), here_b = load(b + dim);
      const Floats from_a = values - here_a, centred = is_query ? from_a : values - here_b;
      store(room + dim, centred);
      spread = fma(centred, centred, spread);
      if (is_distance) squares = fma(from_a, from_a, squares);
      if (is_distance && !is_query) continue;
      const Floats part = is_distance ? 2 * from_a * (here_b - here_a)
                          : is_query  ? values * here_b
                                      : centred * here_a;
      linear += part;
      sizes += abs(part);
    }
    const float size = sum_lanes(squares + sizes), error = rounding_error(dims);
    const bool is_bounded = size < kHuge && sum_lanes(spread) < kHuge;
    term = is_bounded ? sum_lanes(squares - linear) - (error * size + kTiny) : -kInfinity;
    if (is_query && metric == Metric::kCosine) term += 1 - 2 * error;
    return is_bounded;
  }

  float to_floats(float* room, Target target, Lengths& lengths) const {
    const float scale = max(__builtin_sqrtf(sum_of_squares(room, dims)), kLeastScale);
    for (int64_t dim = 0; dim < dims; dim += kLanes)
      store(room + dim, load(room + dim) * (1 / scale));
    target.fill(room, dims, 1);
    lengths.scaled = 1;
    return scale;
  }

  // Lanes i and i ^ kFlip change places.
  template <int kFlip, typename V>
  static V flipped(V x) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return __builtin_shufflevector(x, x, (kLane ^ kFlip)...);
    }(std::make_integer_sequence<int, kLanes>{});
  }

  // Each lane gets the sum of all lanes that feed the same 16-bit sum.
  template <typename V>
  static V sum_by_half_word(V x) {
    x += flipped<1>(x);
    if constexpr (kLanes > 4) x += flipped<4>(x);
    if constexpr (kLanes > 8) x += flipped<8>(x);
    return x;
  }

  float byte_scale(Side side, const float* room) const {
    Floats largest = {}, longest = {};
    for (int64_t start = 0; start < dims; start += 4 * kRunWords) {
      Floats squares = {};
      for (int64_t dim = start; dim < min(dims, start + 4 * kRunWords); dim += kLanes) {
        const Floats sizes = abs(load(room + dim));
        squares = fma(sizes, sizes, squares);
        largest = max(largest, side == Side::kQueries ? sizes + flipped<1>(sizes) : sizes);
      }
      longest = max(longest, sum_by_half_word(squares));
    }
    const Floats scales = max(largest * (1 / kLargestByte), sqrt(longest) * (1 / kLongestRun));
    return max(max_lanes(scales), kLeastScale);
  }

  // After a query's words come the starting values of each run, which undo the points' offset.
  float to_bytes(Side side, const float* room, Target target, Lengths& lengths) const {
    const float scale = byte_scale(side, room), inverse = 1 / scale;
    const int64_t words = divide_up(dims, 4);
    const int32_t offset = side == Side::kPoints ? 128 : 0;
    Floats squares = {}, errors = {};
    for (int64_t start = 0; start < dims; start += 4 * kRunWords) {
      Ints sums = {};
      for (int64_t dim = start; dim < min(dims, start + 4 * kRunWords); dim += kLanes) {
        const Floats scaled = load(room + dim) * inverse, whole = round_even(scaled);
        squares = fma(scaled, scaled, squares);
        errors = fma(scaled - whole, scaled - whole, errors);
        sums += convert<Ints>(whole);
        UInts bytes = bit_cast<UInts>((convert<Ints>(whole) + offset) & 255);
        bytes |= flipped<1>(bytes) << 8;
        bytes |= flipped<2>(bytes) << 16;
#pragma GCC unroll 4
        for (int word = 0; word < kLanes / 4; ++word) {
          if (dim / 4 + word < words) target.put(dim / 4 + word, bytes[4 * word]);
        }
      }
      const UInts starts = bit_cast<UInts>(sum_by_half_word(sums) * -128);
      target.put(words + start / (4 * kRunWords), (starts[0] & 0xffff) | starts[2] << 16);
    }
    lengths = {__builtin_sqrtf(sum_lanes(squares)), __builtin_sqrtf(sum_lanes(errors))};
    return scale;
  }
};

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL::neighbours
