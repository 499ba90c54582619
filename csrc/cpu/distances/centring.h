// Products of points cancel where two lie much closer to each other than to the origin. So the
// points are centred first, and a pair that is still too close is left to their differences.
#pragma once

#include "cpu/matrix.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {

// Too close is a squared distance under this share of the pair's squared norms.
inline constexpr float kTrustedShare = 0.25f;

// Near enough to the mean of the points. It fills whole vectors.
inline void find_origin(const Matrix<float>& points, float* origin) {
  constexpr int64_t kSamples = 32;
  const int64_t count = min(points.rows, kSamples), step = points.rows / count;
  for (int64_t dim = 0; dim < points.columns; dim += kLanes) {
    Floats sum = {};
    for (int64_t sample = 0; sample < count; ++sample) sum += points.load(sample * step, dim);
    store(origin + dim, sum / static_cast<float>(count));
  }
}

// Calls put(dim, vector) along one point less the origin, and returns the squared norm of that.
template <typename Put>
TORCH_TILED_INLINE float centre(const Matrix<float>& points, int64_t row, const float* origin,
                                const Put& put) {
  constexpr int64_t kRowsAhead = 4;
  const int64_t later = min(row + kRowsAhead, points.rows - 1);
  Floats squares = {};
  for (int64_t dim = 0; dim < points.columns; dim += kLanes) {
    __builtin_prefetch(points.at(later, dim));
    const Floats moved = points.load(row, dim) - load(origin + dim);
    put(dim, moved);
    squares = fma(moved, moved, squares);
  }
  return sum_lanes(squares);
}

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
