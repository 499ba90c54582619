// The exact key of a pair of rows, and bounds on it. Rows are float32, in quads padded with zeros.
#include "entries.metal"

// In the order of METRICS in backends/shared/neighbours.py. Cosine takes rows of length 1.
#define EUCLIDEAN 0
#define SQEUCLIDEAN 1
#define MANHATTAN 2
#define CHEBYSHEV 3
#define COSINE 4
#define INNER_PRODUCT 5
#define HAS_PRODUCT_FORM (METRIC != MANHATTAN && METRIC != CHEBYSHEV)

// What keys are made from: a sum of squares or of sizes, the largest size, or minus the product.
// It errs by under half of kRounding of `size`, the sum of the sizes of its terms.
struct Measure {
  float value, size;
};

constant constexpr float kRounding = 1.0f / (1 << 20);

template <int Metric>
inline Measure measure_quad(Four a, Four b, Scaling scaling) {
  float x[4], y[4];
  for (uint i = 0; i < 4; ++i) {
    x[i] = y[i] = fabs(scaled_difference(a.at[i], b.at[i], scaling));
    if (Metric != INNER_PRODUCT) continue;
    x[i] = -a.at[i] * scaling.before;
    y[i] = b.at[i] * scaling.before;
  }
  float value = fma(x[0], y[0], x[1] * y[1]) + fma(x[2], y[2], x[3] * y[3]);
  if (Metric == MANHATTAN) value = (x[0] + x[1]) + (x[2] + x[3]);
  if (Metric == CHEBYSHEV) value = larger(larger(x[0], x[1]), larger(x[2], x[3]));
  if (Metric != INNER_PRODUCT) return Measure{value, value};
  float size = 0.0f;
  for (uint i = 0; i < 4; ++i) size = fma(fabs(x[i]), fabs(y[i]), size);
  return Measure{value, size};
}

// The quads of a row, which may lie apart.
struct Row {
  device const Four* quads;
  uint stride;
};

// Over every `step`-th of `count` quads, from `first`.
template <int Metric>
inline Measure measure(Row a, Row b, uint count, uint first = 0, uint step = 1,
                       Scaling scaling = Scaling{1.0f, 1.0f}) {
  Sum sum = {};
  float size = 0.0f;
  for (uint i = first; i < count; i += step) {
    const Measure part =
        measure_quad<Metric>(a.quads[i * a.stride], b.quads[i * b.stride], scaling);
    size += part.size;
    if (Metric == CHEBYSHEV) {
      sum.total = larger(sum.total, part.value);
    } else {
      add(sum, part.value);
    }
  }
  return Measure{sum.total, Metric == INNER_PRODUCT ? size : sum.total};
}

// Bounds on a measure. They give up where a sum of a few could overflow.
inline float at_least(Measure m) {
  return m.size < 1e36f ? fma(-kRounding, m.size, m.value) : -INFINITY;
}
inline float at_most(Measure m) {
  return m.size < 1e36f ? fma(kRounding, m.size, m.value) : INFINITY;
}

inline float team_measure(Row a, Row b, uint quads, uint team, uint lane, Scaling scaling) {
  const float part = measure<METRIC>(a, b, quads, lane % team, team, scaling).value;
  return METRIC == CHEBYSHEV ? team_largest(part, team) : team_sum(part, team);
}

// For cosine: whether the row was all zeros.
inline bool was_zero(Row row, long dims) {
  return row.quads[dims / 4 * row.stride].at[dims % 4] == 1.0f;
}

// The grade of one pair for each team of lanes. Its bits depend on the two rows alone.
inline long exact_grade(Row query, Row point, long dims, uint quads, uint team, uint lane) {
  Scaling scaling = {1.0f, 1.0f};
  float total = team_measure(query, point, quads, team, lane, scaling);
  if (METRIC == COSINE) {
    if (is_nan(total)) return kNanGrade;
    const bool has_zero = was_zero(query, dims) || was_zero(point, dims);
    return grade_of(has_zero ? 1.0f : min(0.5f * total, 2.0f));
  }
  const bool has_squares = METRIC == EUCLIDEAN || METRIC == SQEUCLIDEAN;
  const bool is_out_of_range = has_squares ? !is_in_range(total) : !is_finite(total);
  if (lanes_where(is_out_of_range, lane) != 0) {
    if (is_out_of_range) scaling = scaling_for(total);
    total = team_measure(query, point, quads, team, lane, scaling);
  }
  const int shift = scaling.before != 1.0f ? kShift : 0;
  if (METRIC == EUCLIDEAN) {
    return grade_of(shift != 0 ? precise::sqrt(total) : unscaled_root(total, scaling), shift);
  }
  if (scaling.after != 1.0f) total = total * kDown * kDown;
  return grade_of(total, HAS_PRODUCT_FORM ? 2 * shift : shift);
}

// No pair of this query has a lower grade.
inline long least_grade(Row query, long dims, uint quads, uint lane) {
  float largest = 0.0f;
  for (uint quad = lane; quad < quads; quad += kSimdWidth) {
    const Four values = query.quads[quad];
    for (uint i = 0; i < 4; ++i) largest = larger(largest, values.at[i]);
  }
  largest = team_largest(largest, kSimdWidth);
  if (is_nan(largest)) return kNanGrade;
  if (METRIC == COSINE && was_zero(query, dims)) return grade_of(1.0f);
  return METRIC == INNER_PRODUCT && size_bits(largest) != 0 ? -kInfiniteGrade : 0;
}

// A pair whose measure is surely above this cannot beat the entry. The slack is for the rounding
// of the exact key, and for terms that underflow.
inline float limit_of(long entry) {
  const float key = key_of(entry);
  if (is_nan(key) || (METRIC == COSINE && key >= 2.0f)) return INFINITY;
  float limit = max(key, -FLT_MAX);
  if (METRIC == EUCLIDEAN) limit = key * key;
  if (METRIC == COSINE) limit = 2.0f * key;
  return fma(2.0f * kRounding, fabs(limit), limit) + 1e-30f;
}
