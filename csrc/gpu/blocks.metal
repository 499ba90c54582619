// How the kernels of distances share out a matrix of pairs. backends/gpu/differences.py has the
// same numbers.
#include "points.metal"

// A group takes a block of kBlock x kBlock pairs, and each of its threads kEach x kEach of them.
constant constexpr uint kSide = 16;
constant constexpr uint kEach = 4;
constant constexpr uint kBlock = kSide * kEach;

struct Pairs {
  long rows, columns, dims;
  Strides x1, x2, out;
  long is_aligned;  // The rows of `out` are.
};

struct Block {
  long batch, row, column;
};

inline Block block_of(uint group, long rows, long columns, uint width) {
  const uint across = uint(divide_up(columns, width)), down = uint(divide_up(rows, kBlock));
  return Block{long(group / across / down), long(group / across % down) * kBlock,
               long(group % across) * width};
}

// Where a thread's own pairs start.
inline Block corner_of(Block block, uint member) {
  return Block{block.batch, block.row + member / kSide * kEach,
               block.column + member % kSide * kEach};
}

inline void write_distances(device scalar_t* out, constant Pairs& pairs, Block corner,
                            thread const float* distances) {
  for (uint i = 0; i < kEach; ++i) {
    if (corner.row + i >= pairs.rows || corner.column >= pairs.columns) continue;
    Run<scalar_t, kEach> run;
    for (uint j = 0; j < kEach; ++j) run.at[j] = scalar_t(distances[i * kEach + j]);
    write_run(out + offset_of(pairs.out, corner.batch, corner.row + i, corner.column),
              pairs.columns - corner.column, pairs.is_aligned != 0, run, pairs.out.column);
  }
}

// The sum of one pair's squared differences, in every `step`-th dimension from `first`.
inline float squares_of(device const float* x1, device const float* x2, constant Pairs& pairs,
                        Block pair, Scaling scaling, uint first, uint step) {
  Sum sum = {};
  for (long dim = first; dim < pairs.dims; dim += step) {
    const float difference =
        scaled_difference(x1[offset_of(pairs.x1, pair.batch, pair.row, dim)],
                          x2[offset_of(pairs.x2, pair.batch, pair.column, dim)], scaling);
    add(sum, difference * difference);
  }
  return sum.total;
}

// The gradient of x1. `summed` consecutive batches are summed into each batch of `out`. The first
// step of a sum replaces what `out` held.
struct Gradient {
  long batches, rows, columns, dims, summed, is_first;
  Strides x1, x2, grad, lengths, out;
};

inline void add_to_gradient(device float* out, constant Gradient& sizes, long batch, long row,
                            long dim, float total) {
  const long offset = offset_of(sizes.out, batch, row, dim);
  out[offset] = sizes.is_first != 0 ? total : out[offset] + total;
}
