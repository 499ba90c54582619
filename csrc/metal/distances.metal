// Pairwise p-norm distances and their gradient, from differences, so that nothing cancels.
// Points are float32. SCALAR is the type of the large matrix: the distances, or their gradient.
#include "points.metal"

#define NORM_COUNT 0
#define NORM_SUM 1
#define NORM_EUCLIDEAN 2
#define NORM_LARGEST 3
#define NORM_POWER 4
#ifndef NORM
#define NORM NORM_EUCLIDEAN
#endif

inline float add_difference(float partial, float difference, float largest, float p) {
  const float size = fabs(difference);
  if (NORM == NORM_COUNT) return partial + (is_nan(size) ? size : float(size > 0.0f));
  if (NORM == NORM_SUM) return partial + size;
  if (NORM == NORM_EUCLIDEAN) return fma(size, size, partial);
  return size > 0.0f ? partial + precise::pow(precise::divide(size, largest), p) : partial;
}

// One group for each kTile x kTile block of `out`, and kEach x kEach pairs for each thread.
kernel void distances(device const float* x1 [[buffer(0)]], constant long* x1_strides [[buffer(1)]],
                      device const float* x2 [[buffer(2)]], constant long* x2_strides [[buffer(3)]],
                      device scalar_t* out [[buffer(4)]], constant long* out_strides [[buffer(5)]],
                      constant long* sizes [[buffer(6)]], constant float& p [[buffer(7)]],
                      uint3 group [[threadgroup_position_in_grid]],
                      uint3 own [[thread_position_in_threadgroup]]) {
  threadgroup float left[kChunk * kPitch];
  threadgroup float right[kChunk * kPitch];
  const long rows = sizes[0], columns = sizes[1], dims = sizes[2], batch = long(group.z);
  const long first_row = long(group.y) * long(kTile), first_column = long(group.x) * long(kTile);

  // Sweep 0 finds the largest difference. Sweep 1 sums, for NORM_POWER in ratios to that largest.
  const int first_sweep = NORM == NORM_LARGEST || NORM == NORM_POWER ? 0 : 1;
  const int last_sweep = NORM == NORM_LARGEST ? 0 : 1;
  float largest[kEach * kEach] = {}, total[kEach * kEach] = {}, lost[kEach * kEach] = {};
  for (int sweep = first_sweep; sweep <= last_sweep; ++sweep) {
    for (long first_dim = 0; first_dim < dims; first_dim += long(kChunk)) {
      load_points(left, x1, x1_strides, batch, first_row, rows, first_dim, dims, own.xy);
      load_points(right, x2, x2_strides, batch, first_column, columns, first_dim, dims, own.xy);
      threadgroup_barrier(mem_flags::mem_threadgroup);

      float partial[kEach * kEach] = {};
      const uint count = uint(min(dims - first_dim, long(kChunk)));
      for (uint d = 0; d < count; ++d) {
        float a[kEach], b[kEach];
        for (uint i = 0; i < kEach; ++i) {
          a[i] = left[d * kPitch + i * kSide + own.y];
          b[i] = right[d * kPitch + i * kSide + own.x];
        }
        for (uint pair = 0; pair < kEach * kEach; ++pair) {
          const float difference = a[pair / kEach] - b[pair % kEach];
          if (sweep == 0) {
            largest[pair] = larger(largest[pair], difference);
          } else {
            partial[pair] = add_difference(partial[pair], difference, largest[pair], p);
          }
        }
      }
      for (uint pair = 0; pair < kEach * kEach; ++pair) {
        add_compensated(total[pair], lost[pair], partial[pair]);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  for (uint pair = 0; pair < kEach * kEach; ++pair) {
    const long row = first_row + long(pair / kEach * kSide + own.y);
    const long column = first_column + long(pair % kEach * kSide + own.x);
    if (row >= rows || column >= columns) continue;
    float result = first_sweep == 0 ? largest[pair] : total[pair];
    if (NORM == NORM_POWER && can_scale_by(result)) {
      result *= precise::pow(total[pair], precise::divide(1.0f, p));
    } else if (NORM == NORM_EUCLIDEAN && is_finite(result) && result > 1e-25f) {
      result = precise::sqrt(result);  // Squares that vanished are too small to matter to it.
    } else if (NORM == NORM_EUCLIDEAN) {
      result = rescaled_euclidean(x1 + at(x1_strides, batch, row, 0), x1_strides[2],
                                  x2 + at(x2_strides, batch, column, 0), x2_strides[2], dims);
    }
    out[at(out_strides, batch, row, column)] = scalar_t(result);
  }
}

// What `slope` needs of a distance. For p=2 it is applied twice, as 1 / norm might vanish.
inline float prepare_length(float norm) {
  if (NORM != NORM_EUCLIDEAN) return norm;
  return norm == 0.0f ? 0.0f : precise::rsqrt(norm);
}

// The derivative of a distance by one of its differences: 0 where that is 0.
inline float slope(float difference, float prepared, float p) {
  if (NORM == NORM_EUCLIDEAN) return (difference * prepared) * prepared;
  const float direction = float(difference > 0.0f) - float(difference < 0.0f);
  if (NORM == NORM_SUM) return direction;
  if (NORM == NORM_LARGEST) return fabs(difference) == prepared ? direction : 0.0f;
  if (difference == 0.0f) return 0.0f;
  return direction * precise::pow(precise::divide(fabs(difference), prepared), p - 1.0f);
}

// Adds the gradient of x1 to `out`. One group for each kTile points by kSide dimensions. Each
// thread owns its sums, so there are no atomics and the result repeats bit for bit.
// sizes[3] consecutive batches are summed into each batch of `out`. The first step of a sum sets
// sizes[4], and replaces what `out` held.
kernel void add_gradient(
    device const float* x1 [[buffer(0)]], constant long* x1_strides [[buffer(1)]],
    device const float* x2 [[buffer(2)]], constant long* x2_strides [[buffer(3)]],
    device const scalar_t* grad [[buffer(4)]], constant long* grad_strides [[buffer(5)]],
    device const float* lengths [[buffer(6)]], constant long* length_strides [[buffer(7)]],
    device float* out [[buffer(8)]], constant long* out_strides [[buffer(9)]],
    constant long* sizes [[buffer(10)]], constant float& p [[buffer(11)]],
    uint3 group [[threadgroup_position_in_grid]], uint3 own [[thread_position_in_threadgroup]]) {
  threadgroup float weights[kChunk * kPitch];
  threadgroup float prepared[kChunk * kPitch];
  threadgroup float others[kChunk * kSide];
  const long rows = sizes[0], columns = sizes[1], dims = sizes[2], summed = sizes[3];
  const long first_row = long(group.y) * long(kTile) + long(own.y);
  const long dim = long(group.x) * long(kSide) + long(own.x);

  float total[kEach] = {}, lost[kEach] = {};
  for (long batch = long(group.z) * summed; batch < long(group.z + 1) * summed; ++batch) {
    float point[kEach];
    for (uint i = 0; i < kEach; ++i) {
      const long row = first_row + long(i * kSide);
      point[i] = row < rows && dim < dims ? x1[at(x1_strides, batch, row, dim)] : 0.0f;
    }
    for (long first_column = 0; first_column < columns; first_column += long(kChunk)) {
      const long other = first_column + long(own.y), column = first_column + long(own.x);
      others[own.y * kSide + own.x] =
          other < columns && dim < dims ? x2[at(x2_strides, batch, other, dim)] : 0.0f;
      for (uint i = 0; i < kEach; ++i) {
        const long row = first_row + long(i * kSide);
        const bool exists = row < rows && column < columns;
        const uint slot = own.x * kPitch + i * kSide + own.y;
        weights[slot] = exists ? float(grad[at(grad_strides, batch, row, column)]) : 0.0f;
        prepared[slot] = exists && NORM != NORM_SUM
                             ? prepare_length(lengths[at(length_strides, batch, row, column)])
                             : 0.0f;
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);

      float partial[kEach] = {};
      const uint count = uint(min(columns - first_column, long(kChunk)));
      for (uint j = 0; j < count; ++j) {
        const float coordinate = others[j * kSide + own.x];
        for (uint i = 0; i < kEach; ++i) {
          const uint slot = j * kPitch + i * kSide + own.y;
          partial[i] += weights[slot] * slope(point[i] - coordinate, prepared[slot], p);
        }
      }
      for (uint i = 0; i < kEach; ++i) add_compensated(total[i], lost[i], partial[i]);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  for (uint i = 0; i < kEach; ++i) {
    const long row = first_row + long(i * kSide);
    if (row >= rows || dim >= dims) continue;
    const long offset = at(out_strides, long(group.z), row, dim);
    out[offset] = sizes[4] != 0 ? total[i] : out[offset] + total[i];
  }
}
