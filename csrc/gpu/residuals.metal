// Prepares rows for the matrix product that filters a search.
//
// One centre cannot serve clusters that lie far apart, so each row is split into the nearest of
// kCentres centres and a residual: q = cq + rq, p = cp + rp. For the measure m of metrics.metal,
//
//   m(q, p) = m(q, cp) - m(cq, cp) + m(cq, p) - kProductFactor * (rq . rp).
//
// The first three terms come from two small tables in float32. Only the last needs the product,
// whose error then goes with the lengths of the residuals, each of which has its own scale.
#include "metrics.metal"

constant constexpr uint kCentres = kSimdWidth;
constant constexpr float kProductFactor = METRIC == INNER_PRODUCT ? 1.0f : 2.0f;
// Of a scaled residual. Products stay within half's range, and its subnormals do not matter.
constant constexpr float kResidualLength = 128.0f;

// Of the `count` rows of each batch, the first `taken` are split.
struct Splitting {
  long batches, count, taken, quads, is_query;
};

// In its last bits, a residual's scale says which centre the row has, and if it is a copy of that.
inline float scale_with(float length, uint centre, bool is_copy) {
  const uint tag = centre + uint(is_copy) * kCentres;
  return as_type<float>(as_type<uint>(length) / (2 * kCentres) * (2 * kCentres) + tag);
}

inline uint centre_of(float scale) { return as_type<uint>(scale) % kCentres; }
inline bool is_a_copy(float scale) { return (as_type<uint>(scale) & kCentres) != 0; }

// One SIMD group for each quad. `centres` is (batches, quads, kCentres): the median, the origin,
// and the first points, which are a fair sample since their order is scattered.
KERNEL(choose_centres, device const Four* points, device Four* centres, VALUE(Splitting) sizes) {
  if (SIMD_GROUP < sizes.batches * sizes.quads) {
    const long row = SIMD_GROUP / sizes.quads * sizes.count + LANE;
    Four values = points[row * sizes.quads + SIMD_GROUP % sizes.quads];
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      const float middle = simd_median(values.at[i], LANE);
      if (LANE < 2) values.at[i] = LANE == 0 ? middle : 0.0f;
    }
    centres[SIMD_GROUP * kCentres + LANE] = values;
  }
  FINISH_GROUP();
}

// One SIMD group for each row, and a lane for each centre. `tables` is (batches, kCentres, taken):
// at most m(c, p) for a point, and at most m(q, c) - m(cq, c) for a query.
KERNEL(split_rows, device const Four* rows, device const Four* centres, device half* residuals,
       device float* scales, device float* tables, VALUE(Splitting) sizes) {
  if (SIMD_GROUP < sizes.batches * sizes.taken) {
    const long batch = SIMD_GROUP / sizes.taken, position = SIMD_GROUP % sizes.taken;
    const uint quads = uint(sizes.quads);
    const Row row = {rows + (batch * sizes.count + position) * quads, 1};
    const Row centre = {centres + batch * quads * kCentres + LANE, kCentres};
    const Measure to_centre = measure<METRIC>(row, centre, quads);
    const float gap =
        METRIC == INNER_PRODUCT ? measure<SQEUCLIDEAN>(row, centre, quads).value : to_centre.value;
    const uint own = simd_min(size_bits(gap) / kCentres * kCentres + LANE) % kCentres;
    const Row own_centre = {centres + batch * quads * kCentres + own, kCentres};

    // A row that is far from every centre, or holds a NaN, is never filtered out.
    const float squared = simd_shuffle(gap, ushort(own));
    const bool is_tame = squared < 1e36f;
    const float length = is_tame ? max(1.001f * precise::sqrt(squared), 1e-15f) : 1.0f;
    float bound = is_tame ? at_least(to_centre) : -INFINITY;
    if (sizes.is_query != 0) bound -= at_most(measure<METRIC>(own_centre, centre, quads));
    tables[(batch * kCentres + LANE) * sizes.taken + position] = bound;

    const float factor = precise::divide(kResidualLength, length);
    bool differs = !is_tame;
    for (uint quad = LANE; quad < quads; quad += kSimdWidth) {
      const Four values = row.quads[quad], origin = own_centre.quads[quad * kCentres];
      Run<half, 4> run;
      for (uint i = 0; i < 4; ++i) {
        run.at[i] = half(is_tame ? (values.at[i] - origin.at[i]) * factor : 0.0f);
        differs = differs || values.at[i] != origin.at[i];
      }
      write_run(residuals + (SIMD_GROUP * quads + quad) * 4, 4, true, run);
    }
    const float scale = scale_with(length, own, lanes_where(differs, LANE) == 0);
    if (LANE == 0) scales[SIMD_GROUP] = scale;
  }
  FINISH_GROUP();
}
