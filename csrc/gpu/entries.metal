// An entry is a neighbour as one long that sorts by key, and then by index.
#include "points.metal"

// A grade sorts as its key does. It is the key's bits with a ninth bit of exponent, so that keys
// past the range of float32 keep their order.
constant constexpr long kOverflowGrade = 255L << 23;
constant constexpr long kInfiniteGrade = 510L << 23;
constant constexpr long kNanGrade = 511L << 23;
constant constexpr long kIndices = 1L << 31;
constant constexpr long kEmptyEntry = 0x7fffffffffffffffL;

// Of key * 2^exponent, where the exponent is not negative.
inline long grade_of(float key, int exponent = 0) {
  if (is_nan(key)) return kNanGrade;
  long size = long(size_bits(key));
  if (!is_finite(key)) {
    size = kInfiniteGrade;
  } else if (exponent > 0) {
    size = fabs(key) < FLT_MIN ? 0 : size + (long(exponent) << 23);
  }
  return as_type<int>(key) < 0 ? -size : size;
}

inline long entry_of(long grade, long index) { return grade * kIndices + index; }

// NaN for an empty entry too.
inline float key_of(long entry) {
  const long grade = entry >> 31, size = grade < 0 ? -grade : grade;
  if (size >= kNanGrade) return NAN;
  return as_type<float>(uint(min(size, long(kOverflowGrade))) | (grade < 0 ? 0x80000000u : 0u));
}
