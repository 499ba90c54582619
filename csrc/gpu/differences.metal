// Pairwise p-norm distances and their gradient, from differences, so that nothing cancels.
// Points are float32. SCALAR is the type of the large matrix: the distances, or their gradient.
#include "blocks.metal"

// In the order of NORMS in backends/gpu/differences.py.
#define NORM_COUNT 0
#define NORM_SUM 1
#define NORM_EUCLIDEAN 2
#define NORM_LARGEST 3
#define NORM_POWER 4

// A group walks the dimensions, or the columns, in chunks that its threads load together.
constant constexpr uint kChunk = kSide;
constant constexpr uint kPitch = kSide + 1;  // Odd, so that neighbouring threads use other banks.
constant constexpr uint kPairs = kEach * kEach;
constant constexpr uint kPlainTerms = 64;  // So many are summed without compensation.

// (size / whole)^exponent, which may be in range though the ratio is not.
inline float ratio_power(float size, float whole, float exponent) {
  const float ratio = precise::divide(size, whole);
  if (ratio >= FLT_MIN || exponent > 1.0f) return precise::pow(ratio, exponent);
  return precise::divide(precise::pow(size, exponent), precise::pow(whole, exponent));
}

inline float add_difference(float partial, float difference, float largest, float p) {
  const float size = fabs(difference);
  if (NORM == NORM_COUNT) return partial + (is_nan(size) ? size : float(size > 0.0f));
  if (NORM == NORM_SUM) return partial + size;
  if (NORM == NORM_EUCLIDEAN) return fma(size, size, partial);
  return size > 0.0f ? partial + ratio_power(size, largest, p) : partial;
}

// One coordinate of kEach neighbouring points, with zeros past either end.
inline Four read_coordinates(device const float* points, constant Strides& strides, long batch,
                             long first, long count, long dim, long dims) {
  if (dim >= dims || first >= count) return Four{};
  return read_run<kEach>(points + offset_of(strides, batch, first, dim), count - first, false,
                         strides.row);
}

inline void measure_block(device const float* x1, device const float* x2, device scalar_t* out,
                          constant Pairs& pairs, float p, threadgroup Four* left,
                          threadgroup Four* right, Block block, uint member) {
  const uint across = member % kSide, down = member / kSide;
  // Sweep 0 finds the largest difference. Sweep 1 sums, for NORM_POWER in ratios to that largest.
  const int first_sweep = NORM == NORM_LARGEST || NORM == NORM_POWER ? 0 : 1;
  const int last_sweep = NORM == NORM_LARGEST ? 0 : 1;
  float largest[kPairs] = {}, partial[kPairs] = {};
  Sum sums[kPairs] = {};
  for (int sweep = first_sweep; sweep <= last_sweep; ++sweep) {
    for (uint first_dim = 0; first_dim < uint(pairs.dims); first_dim += kChunk) {
      left[across * kPitch + down] =
          read_coordinates(x1, pairs.x1, block.batch, block.row + down * kEach, pairs.rows,
                           first_dim + across, pairs.dims);
      right[across * kPitch + down] =
          read_coordinates(x2, pairs.x2, block.batch, block.column + down * kEach, pairs.columns,
                           first_dim + across, pairs.dims);
      threadgroup_barrier(mem_flags::mem_threadgroup);

      const uint count = min(uint(pairs.dims) - first_dim, uint(kChunk));
      for (uint d = 0; d < count; ++d) {
        const Four a = left[d * kPitch + down], b = right[d * kPitch + across];
#pragma unroll
        for (uint pair = 0; pair < kPairs; ++pair) {
          const float difference = a.at[pair / kEach] - b.at[pair % kEach];
          if (sweep == 0) {
            largest[pair] = larger(largest[pair], difference);
          } else {
            partial[pair] = add_difference(partial[pair], difference, largest[pair], p);
          }
        }
      }
      if (sweep == 1 && (first_dim + kChunk) % kPlainTerms == 0) {
        for (uint pair = 0; pair < kPairs; ++pair) {
          add(sums[pair], partial[pair]);
          partial[pair] = 0.0f;
        }
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  float distances[kPairs];
  uint out_of_range = 0, overflowed = 0;  // One bit a pair.
#pragma unroll
  for (uint pair = 0; pair < kPairs; ++pair) {
    const float total = sums[pair].total + partial[pair];
    distances[pair] = first_sweep == 0 ? largest[pair] : total;
    if (NORM == NORM_POWER && is_finite(largest[pair]) && largest[pair] > 0.0f) {
      distances[pair] *= precise::pow(total, precise::divide(1.0f, p));
    } else if (NORM == NORM_EUCLIDEAN) {
      distances[pair] = precise::sqrt(total);
      out_of_range |= uint(!is_in_range(total)) << pair;
      overflowed |= uint(!is_finite(total)) << pair;
    }
  }
  const Block corner = corner_of(block, member);
  write_distances(out, pairs, corner, distances);

  for (; out_of_range != 0; out_of_range &= out_of_range - 1) {
    const uint own = ctz(out_of_range);
    const Block pair = {block.batch, corner.row + own / kEach, corner.column + own % kEach};
    if (pair.row >= pairs.rows || pair.column >= pairs.columns) continue;
    const Scaling scaling = scaling_for((overflowed >> own & 1) != 0 ? INFINITY : 0.0f);
    out[offset_of(pairs.out, pair.batch, pair.row, pair.column)] =
        scalar_t(unscaled_root(squares_of(x1, x2, pairs, pair, scaling, 0, 1), scaling));
  }
}

// The `groups` take turns at the blocks of `out`: all, or if `is_selective` those that are
// `wanted`.
struct Turns {
  long groups, blocks, is_selective;
};

KERNEL(distances, device const float* x1, device const float* x2, device scalar_t* out,
       device const uchar* wanted, VALUE(Turns) turns, VALUE(Pairs) pairs, VALUE(float) p) {
  SHARED Four left[kChunk * kPitch];
  SHARED Four right[kChunk * kPitch];
  // Each lane looks up one of the group's blocks.
  const long own = GROUP + LANE * turns.groups;
  const bool is_due = own < turns.blocks && (turns.is_selective == 0 || wanted[own] != 0);
  for (uint due = lanes_where(is_due, LANE); due != 0; due &= due - 1) {
    const Block block =
        block_of(GROUP + ctz(due) * uint(turns.groups), pairs.rows, pairs.columns, kBlock);
    measure_block(x1, x2, out, pairs, p, left, right, block, MEMBER);
  }
  FINISH_GROUP();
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
  return direction * ratio_power(fabs(difference), prepared, p - 1.0f);
}

// `parts` groups share the columns for each kBlock points by kSide dimensions, and each part has
// its own batch of `out`. A thread owns its sums, so there are no atomics and the bits repeat.
KERNEL(add_gradient, device const float* x1, device const float* x2, device const scalar_t* grad,
       device const float* lengths, device float* out, VALUE(Gradient) sizes, VALUE(long) parts,
       VALUE(float) p) {
  SHARED Four weights[kChunk * kPitch];
  SHARED Four prepared[kChunk * kPitch];
  SHARED float others[kChunk * kSide];
  const uint across = MEMBER % kSide, down = MEMBER / kSide;
  const Block block = block_of(GROUP / uint(parts), sizes.rows, sizes.dims, kSide);
  const long part = GROUP % uint(parts);
  const long first_row = block.row + down * kEach, dim = block.column + across;

  Sum sums[kEach] = {};
  for (long batch = block.batch * sizes.summed; batch < (block.batch + 1) * sizes.summed; ++batch) {
    const Four point =
        read_coordinates(x1, sizes.x1, batch, first_row, sizes.rows, dim, sizes.dims);
    for (long first_column = part * kChunk; first_column < sizes.columns;
         first_column += parts * kChunk) {
      const long other = first_column + down, column = first_column + across;
      const bool exists = other < sizes.columns && dim < sizes.dims;
      others[MEMBER] = exists ? x2[offset_of(sizes.x2, batch, other, dim)] : 0.0f;
      Four weight = {}, length = {};
      for (uint i = 0; i < kEach; ++i) {
        if (first_row + i >= sizes.rows || column >= sizes.columns) continue;
        weight.at[i] = float(grad[offset_of(sizes.grad, batch, first_row + i, column)]);
        if (NORM == NORM_SUM) continue;
        const float norm = lengths[offset_of(sizes.lengths, batch, first_row + i, column)];
        if (norm == 0.0f) weight.at[i] = 0.0f;  // Even an infinite one.
        length.at[i] = prepare_length(norm);
      }
      weights[across * kPitch + down] = weight;
      prepared[across * kPitch + down] = length;
      threadgroup_barrier(mem_flags::mem_threadgroup);

      float partial[kEach] = {};
      const uint count = uint(min(sizes.columns - first_column, long(kChunk)));
      for (uint j = 0; j < count; ++j) {
        const float coordinate = others[j * kSide + across];
        weight = weights[j * kPitch + down];
        length = prepared[j * kPitch + down];
#pragma unroll
        for (uint i = 0; i < kEach; ++i) {
          const float term = slope(point.at[i] - coordinate, length.at[i], p);
          partial[i] = fma(weight.at[i], term, partial[i]);
        }
      }
      for (uint i = 0; i < kEach; ++i) add(sums[i], partial[i]);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  for (uint i = 0; i < kEach; ++i) {
    if (first_row + i >= sizes.rows || dim >= sizes.dims) continue;
    add_to_gradient(out, sizes, block.batch * parts + part, first_row + i, dim, sums[i].total);
  }
  FINISH_GROUP();
}

// One thread for each element of `out`. `totals` is (batches of `out`, parts, rows, dims).
KERNEL(add_parts, device const float* totals, device float* out, VALUE(Gradient) sizes,
       VALUE(long) parts) {
  const long each = sizes.rows * sizes.dims, batch = THREAD / each, place = THREAD % each;
  if (batch * sizes.summed < sizes.batches) {
    Sum sum = {};
    for (long part = 0; part < parts; ++part)
      add(sum, totals[(batch * parts + part) * each + place]);
    add_to_gradient(out, sizes, batch, place / sizes.dims, place % sizes.dims, sum.total);
  }
  FINISH_GROUP();
}
