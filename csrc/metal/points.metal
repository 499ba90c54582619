// Tiles of points and accurate sums over them, for distances and neighbours.
#include "common.metal"

// A group of kSide x kSide threads takes kTile points of x1, and walks the rest in chunks.
// backends/mps/distances.py has the same numbers.
constant constexpr uint kSide = 16;
constant constexpr uint kEach = 4;
constant constexpr uint kTile = kSide * kEach;
constant constexpr uint kChunk = kSide;
constant constexpr uint kPitch = kTile + 1;  // Odd, so that a column of a tile spans all banks.

// The offset of an element, from its tensor's three strides.
inline long at(constant long* strides, long batch, long row, long column) {
  return batch * strides[0] + row * strides[1] + column * strides[2];
}

// Kahan's sum, so that a long row is as accurate as a short one.
inline void add_compensated(thread float& total, thread float& lost, float term) {
  const float corrected = term - lost;
  const float sum = total + corrected;
  lost = is_finite(sum) ? (sum - total) - corrected : 0.0f;
  total = sum;
}

// The larger of two sizes. Unlike max it keeps a NaN, whose bits are above infinity's.
inline float larger(float a, float b) {
  return as_type<float>(max(as_type<uint>(a) & 0x7fffffffu, as_type<uint>(b) & 0x7fffffffu));
}

inline bool can_scale_by(float largest) { return is_finite(largest) && largest > 0.0f; }

// The Euclidean distance of one pair whose squares overflow or vanish.
inline float rescaled_euclidean(device const float* a, long a_stride, device const float* b,
                                long b_stride, long dims) {
  float largest = 0.0f;
  for (long d = 0; d < dims; ++d) largest = larger(largest, a[d * a_stride] - b[d * b_stride]);
  if (!can_scale_by(largest)) return largest;
  float total = 0.0f, lost = 0.0f;
  for (long d = 0; d < dims; ++d) {
    const float ratio = precise::divide(a[d * a_stride] - b[d * b_stride], largest);
    add_compensated(total, lost, ratio * ratio);
  }
  return largest * precise::sqrt(total);
}

// Copies kTile points by kChunk dimensions, with zeros past either end.
inline void load_points(threadgroup float* tile, device const float* points, constant long* strides,
                        long batch, long first, long count, long first_dim, long dims, uint2 own) {
  const long dim = first_dim + long(own.x);
  for (uint i = own.y; i < kTile; i += kSide) {
    const long point = first + long(i);
    const bool exists = point < count && dim < dims;
    tile[own.x * kPitch + i] = exists ? points[at(strides, batch, point, dim)] : 0.0f;
  }
}
