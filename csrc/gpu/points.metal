// Accurate sums over points, for distances and neighbours.
#include "common.metal"

typedef Run<float, 4> Four;

struct Strides {
  long batch, row, column;
};

inline long offset_of(constant Strides& strides, long batch, long row, long column) {
  return batch * strides.batch + row * strides.row + column * strides.column;
}

// Kahan's sum, so that a long row is as accurate as a short one.
struct Sum {
  float total, lost;
};

inline void add(thread Sum& sum, float term) {
  const float corrected = term - sum.lost;
  const float total = sum.total + corrected;
  sum.lost = is_finite(total) ? (total - sum.total) - corrected : 0.0f;
  sum.total = total;
}

// A sum of squares that overflowed or vanished is taken again, with its terms moved by 2^80.
constant constexpr int kShift = 80;
constant constexpr float kUp = 1.2089258196146292e24f;
constant constexpr float kDown = 8.271806125530277e-25f;

// Squares that vanished are too small to matter to such a sum.
inline bool is_in_range(float squares) { return is_finite(squares) && squares > 1e-25f; }

// Large values shrink before they are subtracted, and small differences grow after.
struct Scaling {
  float before, after;
};

inline Scaling scaling_for(float squares) {
  if (!is_finite(squares)) return Scaling{kDown, 1.0f};
  return Scaling{1.0f, is_in_range(squares) ? 1.0f : kUp};
}

inline float scaled_difference(float a, float b, Scaling scaling) {
  return (a * scaling.before - b * scaling.before) * scaling.after;
}

inline float unscaled_root(float squares, Scaling scaling) {
  const float factor = scaling.before != 1.0f ? kUp : scaling.after != 1.0f ? kDown : 1.0f;
  return precise::sqrt(squares) * factor;
}

// The middle one of the lanes' values, in which NaN and infinity count as 0. Points are measured
// from such a centre, since a few wild ones cannot move it.
inline float simd_median(float value, uint lane) {
  value = is_finite(value) ? value : 0.0f;
  uint below = 0;
  for (uint source = 0; source < kSimdWidth; ++source) {
    const float other = simd_shuffle(value, ushort(source));
    below += uint(other < value || (other == value && source < lane));
  }
  return simd_sum(below == kSimdWidth / 2 ? value : 0.0f);
}
