// What goes before and after the vendor's matrix product, for Euclidean distances and their
// gradient. backends/gpu/euclidean.py explains the method. SCALAR is as in differences.metal.
#include "blocks.metal"

// `slices` is how many products share the dimensions, and `width` how many each takes.
struct Points {
  long batches, count, dims, slices, width;
  Strides strides;
};

// One SIMD group for each coordinate of each batch's centre, from a sample of the points.
KERNEL(find_centre, device const float* points, device float* centre, VALUE(Points) sizes) {
  if (SIMD_GROUP < sizes.batches * sizes.dims) {
    const long batch = SIMD_GROUP / sizes.dims, row = LANE * sizes.count / kSimdWidth;
    const float value = points[offset_of(sizes.strides, batch, row, SIMD_GROUP % sizes.dims)];
    const float middle = simd_median(value, LANE);
    if (LANE == 0) centre[SIMD_GROUP] = middle;
  }
  FINISH_GROUP();
}

// One SIMD group for each point. `centred` is (batches, slices, count, width). A point whose
// products could overflow becomes zeros with an infinite norm, so that it spoils no other.
KERNEL(centre_points, device const float* points, device const float* centre, device float* centred,
       device float* squared_norms, VALUE(Points) sizes) {
  if (SIMD_GROUP < sizes.batches * sizes.count) {
    const long batch = SIMD_GROUP / sizes.count, row = SIMD_GROUP % sizes.count;
    device const float* point = points + offset_of(sizes.strides, batch, row, 0);
    device const float* origin = centre + batch * sizes.dims;
    Sum sum = {};
    for (long dim = LANE; dim < sizes.dims; dim += kSimdWidth) {
      const float value = point[dim * sizes.strides.column] - origin[dim];
      add(sum, value * value);
    }
    const float norm = simd_sum(sum.total);
    const bool is_tame = is_finite(norm * 16.0f);
    if (LANE == 0) squared_norms[SIMD_GROUP] = is_tame ? norm : INFINITY;
    for (long slice = 0; slice < sizes.slices; ++slice) {
      const long start = ((batch * sizes.slices + slice) * sizes.count + row) * sizes.width;
      for (long i = LANE; i < sizes.width; i += kSimdWidth) {
        const long dim = slice * sizes.width + i;
        const bool exists = is_tame && dim < sizes.dims;
        centred[start + i] = exists ? point[dim * sizes.strides.column] - origin[dim] : 0.0f;
      }
    }
  }
  FINISH_GROUP();
}

// Whether a squared distance is a large enough share of its squared norms, and far from underflow.
inline bool is_trusted(float squared, float norms, float share) {
  return is_finite(norms) && fma(-share, norms, squared) > 1e-24f;
}

// With more close pairs than this, a block is quicker to compute whole, from differences.
constant constexpr uint kMostClose = 256;

// One group for each block of `out`. `products` is (batches, slices, rows, columns). A crowded
// block is only marked as such.
KERNEL(finish_distances, device const float* x1, device const float* x2, device scalar_t* out,
       device const float* products, device const float* norms1, device const float* norms2,
       device uchar* is_crowded, VALUE(Pairs) pairs, VALUE(long) slices, VALUE(float) share) {
  SHARED atomic_uint close_count[1];
  SHARED ushort close_pairs[kMostClose];
  if (MEMBER == 0) atomic_store_explicit(close_count, 0u, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const Block block = block_of(GROUP, pairs.rows, pairs.columns, kBlock);
  const Block corner = corner_of(block, MEMBER);
  const long remaining = pairs.columns - corner.column;
  const bool is_aligned = pairs.columns % kEach == 0;
  float distances[kEach * kEach] = {};
  uint close = 0;  // One bit a pair.
  if (remaining > 0) {
    const long first = block.batch * pairs.columns + corner.column;
    const Four right = read_run<kEach>(norms2 + first, remaining, is_aligned);
    Four dots[kEach] = {};
    for (long slice = block.batch * slices; slice < (block.batch + 1) * slices; ++slice) {
#pragma unroll
      for (uint i = 0; i < kEach; ++i) {
        const long row = slice * pairs.rows + min(corner.row + i, pairs.rows - 1);
        const Four part =
            read_run<kEach>(products + row * pairs.columns + corner.column, remaining, is_aligned);
        for (uint j = 0; j < kEach; ++j) dots[i].at[j] += part.at[j];
      }
    }
#pragma unroll
    for (uint i = 0; i < kEach; ++i) {
      if (corner.row + i >= pairs.rows) continue;
      const float left = norms1[block.batch * pairs.rows + corner.row + i];
      for (uint j = 0; j < kEach; ++j) {
        const float norms = left + right.at[j], squared = fma(-2.0f, dots[i].at[j], norms);
        distances[i * kEach + j] = precise::sqrt(squared);
        close |= uint(long(j) < remaining && !is_trusted(squared, norms, share)) << (i * kEach + j);
      }
    }
  }
  write_distances(out, pairs, corner, distances);

  for (; close != 0; close &= close - 1) {
    const uint slot = atomic_fetch_add_explicit(close_count, 1u, memory_order_relaxed);
    if (slot >= kMostClose) break;
    close_pairs[slot] = ushort(MEMBER * kEach * kEach + ctz(close));
  }
  threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);

  const uint count = atomic_load_explicit(close_count, memory_order_relaxed);
  if (MEMBER == 0) is_crowded[GROUP] = uchar(count > kMostClose);
  for (uint slot = MEMBER / kSimdWidth; slot < count && count <= kMostClose; slot += kSimdGroups) {
    const uint number = close_pairs[slot];
    Block pair = corner_of(block, number / (kEach * kEach));
    pair.row += number / kEach % kEach;
    pair.column += number % kEach;
    Scaling scaling = {1.0f, 1.0f};
    float squares = simd_sum(squares_of(x1, x2, pairs, pair, scaling, LANE, kSimdWidth));
    if (!is_in_range(squares)) {
      scaling = scaling_for(squares);
      squares = simd_sum(squares_of(x1, x2, pairs, pair, scaling, LANE, kSimdWidth));
    }
    const long offset = offset_of(pairs.out, pair.batch, pair.row, pair.column);
    if (LANE == 0) out[offset] = scalar_t(unscaled_root(squares, scaling));
  }
  FINISH_GROUP();
}

// Of kSimdWidth neighbouring pairs in a row: the sum of their weights, and a bit for each close
// one.
struct alignas(8) Strip {
  float weight;
  uint close;
};

// The weights of the gradient, in `slices` matrices that share the columns. They are transposed if
// the distances are, so that both run along memory.
struct Weighing {
  long slices, is_transposed;
};

constant constexpr uint kLinesAtOnce = 4;

// One SIMD group for each square of kSimdWidth pairs a side. A weight is grad / distance, or 0 for
// a close pair.
KERNEL(weigh_pairs, device const scalar_t* grad, device const float* lengths,
       device const float* norms1, device const float* norms2, device float* weights,
       device Strip* strips, VALUE(Gradient) sizes, VALUE(Weighing) layout, VALUE(float) share) {
  const bool is_transposed = layout.is_transposed != 0;
  // A line is what lies along memory: a row, or else a column. Each lane has a place on all lines.
  const long places = is_transposed ? sizes.rows : sizes.columns;
  const long lines = is_transposed ? sizes.columns : sizes.rows;
  const long across = divide_up(places, kSimdWidth), down = divide_up(lines, kSimdWidth);
  const long batch = SIMD_GROUP / across / down;
  if (batch < sizes.batches) {
    const long first_line = SIMD_GROUP / across % down * kSimdWidth;
    const long first_place = SIMD_GROUP % across * kSimdWidth;
    const bool has_place = first_place + LANE < places;
    const long place = min(first_place + LANE, places - 1);
    const long row = is_transposed ? place : first_line,
               column = is_transposed ? first_line : place;
    const uint line_count = uint(min(lines - first_line, long(kSimdWidth)));

    const float own_norm = (is_transposed ? norms1 : norms2)[batch * places + place];
    device const float* line_norms = (is_transposed ? norms2 : norms1) + batch * lines + first_line;
    grad += offset_of(sizes.grad, batch, row, column);
    lengths += offset_of(sizes.lengths, batch, row, column);
    const long grad_step = is_transposed ? sizes.grad.column : sizes.grad.row;
    const long length_step = is_transposed ? sizes.lengths.column : sizes.lengths.row;
    const long width = sizes.columns / layout.slices, step = is_transposed ? sizes.rows : width;
    const long slice = batch * layout.slices + column / width;
    weights += slice * sizes.rows * width +
               (is_transposed ? column % width * step + row : row * step + column % width);

    Strip strip = {};
    for (uint first = 0; first < line_count; first += kLinesAtOnce) {
      float g[kLinesAtOnce], length[kLinesAtOnce];
      for (uint i = 0; i < kLinesAtOnce; ++i) {
        const long line = min(first + i, line_count - 1);
        g[i] = float(grad[line * grad_step]);
        length[i] = lengths[line * length_step];
      }
#pragma unroll
      for (uint i = 0; i < kLinesAtOnce; ++i) {
        const uint line = first + i;
        if (line >= line_count) continue;
        const float ratio = precise::divide(g[i], length[i]);
        const bool is_sound =
            is_trusted(length[i] * length[i], own_norm + line_norms[line], share) &&
            is_finite(ratio * 1e8f) && (fabs(ratio) > 1e-30f || g[i] == 0.0f);
        const float weight = has_place && is_sound ? ratio : 0.0f;
        const bool is_close = has_place && !is_sound && size_bits(length[i]) != 0;
        if (has_place) weights[line * step] = weight;
        if (is_transposed) {
          strip.weight += weight;
          strip.close |= uint(is_close) << line;
        } else {
          const Strip of_line = {simd_sum(weight), lanes_where(is_close, LANE)};
          if (LANE == line) strip = of_line;
        }
      }
    }
    const long own_row = (is_transposed ? first_place : first_line) + LANE;
    const long number = (is_transposed ? first_line : first_place) / kSimdWidth;
    if (own_row < sizes.rows) {
      strips[(batch * sizes.rows + own_row) * divide_up(sizes.columns, kSimdWidth) + number] =
          strip;
    }
  }
  FINISH_GROUP();
}

constant constexpr uint kDimsOfALane = 4;

// One SIMD group for each row of `out` and kDimsOfALane dimensions a lane. `centred` is x1, and
// `products` is (batches, slices, rows, dims): the weights times the centred x2. Close pairs are
// added one by one, in order, so the result repeats bit for bit.
KERNEL(finish_gradient, device const float* x1, device const float* x2, device const scalar_t* grad,
       device const float* lengths, device float* out, device const float* centred,
       device const float* products, device const Strip* strips, VALUE(Gradient) sizes,
       VALUE(long) slices) {
  const long chunks = divide_up(sizes.dims, kDimsOfALane * kSimdWidth);
  const long own_batch = SIMD_GROUP / chunks / sizes.rows, row = SIMD_GROUP / chunks % sizes.rows;
  const long first_dim = SIMD_GROUP % chunks * kDimsOfALane * kSimdWidth + LANE;
  const long strip_count = divide_up(sizes.columns, kSimdWidth);
  const long stop = min((own_batch + 1) * sizes.summed, sizes.batches);

  Sum sums[kDimsOfALane] = {};
  for (long batch = own_batch * sizes.summed; batch < stop; ++batch) {
    long dims[kDimsOfALane];
    float point[kDimsOfALane];
    for (uint i = 0; i < kDimsOfALane; ++i) {
      dims[i] = min(first_dim + i * kSimdWidth, sizes.dims - 1);
      point[i] = x1[offset_of(sizes.x1, batch, row, dims[i])];
    }
    Sum weight = {};
    for (long first = 0; first < strip_count; first += kSimdWidth) {
      Strip strip = {};
      if (first + LANE < strip_count) {
        strip = strips[(batch * sizes.rows + row) * strip_count + first + LANE];
      }
      add(weight, strip.weight);
      for (uint lanes = lanes_where(strip.close != 0, LANE); lanes != 0; lanes &= lanes - 1) {
        const uint source = ctz(lanes);
        for (uint bits = simd_shuffle(strip.close, ushort(source)); bits != 0; bits &= bits - 1) {
          // The strips of a launch that was stopped may hold any bits.
          const long column = min((first + source) * kSimdWidth + ctz(bits), sizes.columns - 1);
          const float g = float(grad[offset_of(sizes.grad, batch, row, column)]);
          // Applied twice, as 1 / distance might vanish.
          const float root = precise::rsqrt(lengths[offset_of(sizes.lengths, batch, row, column)]);
          for (uint i = 0; i < kDimsOfALane; ++i) {
            const float difference = point[i] - x2[offset_of(sizes.x2, batch, column, dims[i])];
            add(sums[i], g * ((difference * root) * root));
          }
        }
      }
    }
    const float total_weight = simd_sum(weight.total);
#pragma unroll
    for (uint i = 0; i < kDimsOfALane; ++i) {
      add(sums[i], centred[(batch * sizes.rows + row) * sizes.dims + dims[i]] * total_weight);
      for (long slice = batch * slices; slice < (batch + 1) * slices; ++slice) {
        add(sums[i], -products[(slice * sizes.rows + row) * sizes.dims + dims[i]]);
      }
    }
  }

  for (uint i = 0; i < kDimsOfALane; ++i) {
    const long dim = first_dim + i * kSimdWidth;
    if (own_batch * sizes.summed >= sizes.batches || dim >= sizes.dims) continue;
    add_to_gradient(out, sizes, own_batch, row, dim, sums[i].total);
  }
  FINISH_GROUP();
}
