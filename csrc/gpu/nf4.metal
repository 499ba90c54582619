// To and from NF4, and its product with a few rows. docs/nf4-format.md defines the layout.
// `levels` holds the kLevels of the codes, and then the kScaleLevels of quantized scales.
#include "common.metal"

constant constexpr uint kLevels = 16;
constant constexpr uint kScaleLevels = 256;
constant constexpr uint kNestShift = 8;  // From a block to its group of blocks.
constant constexpr uint kNestSize = 1 << kNestShift;
constant constexpr uint kEach = 8;  // Values that a thread takes at once.
constant constexpr uint kSweep = kEach * kSimdWidth;
typedef Run<scalar_t, kEach> Values;

// How many of the midpoints between the sorted levels lie below x.
inline uint nearest_level(float x, threadgroup const float* midpoints, uint count) {
  uint code = 0;
  for (uint step = count / 2; step > 0; step /= 2) {
    if (x > midpoints[code + step - 1]) code += step;
  }
  return code;
}

inline void load_midpoints(threadgroup float* midpoints, device const float* levels, uint count,
                           uint member) {
  if (member + 1 < count) midpoints[member] = (levels[member] + levels[member + 1]) * 0.5f;
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// A SIMD group takes a span: one block, or as many blocks as make a sweep.
struct Blocks {
  long count, block_shift, is_aligned;
};

inline uint span_of(constant Blocks& blocks) { return max(1u << blocks.block_shift, uint(kSweep)); }

// The scale of the block in which the lane's values start, at `first`.
inline float block_scale(device const scalar_t* values, constant Blocks& blocks, long first) {
  float largest = 0.0f;
  for (long at = first; at < min(first + span_of(blocks), blocks.count); at += kSweep) {
    const Values run = read_run<kEach>(values + at, blocks.count - at, blocks.is_aligned != 0);
    for (uint i = 0; i < kEach; ++i) largest = larger(largest, float(run.at[i]));
  }
  return team_largest(largest, min((1u << blocks.block_shift) / kEach, uint(kSimdWidth)));
}

inline bool starts_a_block(constant Blocks& blocks, long at) {
  return at < blocks.count && (at & ((1L << blocks.block_shift) - 1)) == 0;
}

// So many spans a SIMD group hold at most 256 blocks a group, whose significands fit 32 bits.
constant constexpr uint kSummedSpans = 4;

// Adds the significand of each block's scale to the 64-bit sum for its exponent.
KERNEL(sum_scales, device const scalar_t* values, device atomic_uint* sums, VALUE(Blocks) blocks) {
  SHARED atomic_uint near_sums[kGroupSize];
  atomic_store_explicit(&near_sums[MEMBER], 0u, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = 0; i < kSummedSpans; ++i) {
    const long first = (SIMD_GROUP * kSummedSpans + i) * span_of(blocks) + LANE * kEach;
    const uint bits = as_type<uint>(block_scale(values, blocks, first)), exponent = bits >> 23;
    if (starts_a_block(blocks, first)) {
      const uint significand = (bits & 0x7fffff) | (exponent > 0 ? 0x800000 : 0);
      atomic_fetch_add_explicit(&near_sums[exponent], significand, memory_order_relaxed);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const uint sum = atomic_load_explicit(&near_sums[MEMBER], memory_order_relaxed);
  if (sum > 0) add_to_count(sums, MEMBER, sum);
  FINISH_GROUP();
}

KERNEL(encode, device const scalar_t* values, device const float* levels, device uchar* codes,
       device float* scales, VALUE(Blocks) blocks) {
  SHARED float midpoints[kLevels];
  load_midpoints(midpoints, levels, kLevels, MEMBER);
  const long first = SIMD_GROUP * span_of(blocks) + LANE * kEach;
  const float scale = block_scale(values, blocks, first);
  if (starts_a_block(blocks, first)) scales[first >> blocks.block_shift] = scale;

  // bitsandbytes divides a short last block, where it multiplies the others.
  const bool is_short = first >> blocks.block_shift == blocks.count >> blocks.block_shift;
  const float divisor = max(scale, FLT_MIN), reciprocal = precise::divide(1.0f, divisor);
  for (long at = first; at < min(first + span_of(blocks), blocks.count); at += kSweep) {
    const Values run = read_run<kEach>(values + at, blocks.count - at, blocks.is_aligned != 0);
    Run<uchar, kEach / 2> pairs = {};
#pragma unroll
    for (uint i = 0; i < kEach; ++i) {
      const float value = float(run.at[i]);
      const float x = is_short ? precise::divide(value, divisor) : value * reciprocal;
      pairs.at[i / 2] = uchar(pairs.at[i / 2] << 4 | nearest_level(x, midpoints, kLevels));
    }
    write_run(codes + at / 2, (blocks.count - at + 1) / 2, blocks.is_aligned != 0, pairs);
  }
  FINISH_GROUP();
}

// One SIMD group for each group of scales.
KERNEL(encode_scales, device const float* scales, device const float* offset,
       device const float* levels, device uchar* scale_codes, device float* group_scales,
       VALUE(long) count) {
  SHARED float midpoints[kScaleLevels];
  load_midpoints(midpoints, levels + kLevels, kScaleLevels, MEMBER);
  const long start = SIMD_GROUP * kNestSize, stop = min(start + long(kNestSize), long(count));
  float largest = 0.0f;
  for (long i = start + LANE; i < stop; i += kSimdWidth) {
    largest = larger(largest, scales[i] - offset[0]);
  }
  largest = team_largest(largest, kSimdWidth);
  if (LANE == 0 && start < stop) group_scales[SIMD_GROUP] = largest;

  const float reciprocal = precise::divide(1.0f, max(largest, FLT_MIN));
  for (long i = start + LANE; i < stop; i += kSimdWidth) {
    const float x = (scales[i] - offset[0]) * reciprocal;
    scale_codes[i] = uchar(nearest_level(x, midpoints, kScaleLevels));
  }
  FINISH_GROUP();
}

// A packed weight from element `first` on. `floats` holds a scale for each block or, if they are
// nested, for each group of blocks. `is_aligned` says that `codes` is, and starts with a whole run.
struct Layout {
  long first, block_shift, is_nested, is_aligned;
};

#define WEIGHT_PARAMETERS                                                                 \
  device const uchar *codes, device const float *floats, device const uchar *scale_codes, \
      device const float *offset, device const float *levels, VALUE(Layout) layout
#define SCALES_FROM(element) scales_from(element, floats, scale_codes, offset, levels, layout)

// The scales from some element on, so that a row can go on in 32 bits.
struct Scales {
  device const float* floats;
  device const uchar* codes;
  device const float* levels;
  float offset;
  uint lead;  // Elements of its block, and of its group, that lie before it.
  uint nest_lead;
  uint block_shift;
  bool is_nested;
};

inline Scales scales_from(long element, device const float* floats, device const uchar* codes,
                          device const float* offset, device const float* levels,
                          constant Layout& layout) {
  const uint shift = uint(layout.block_shift), nest_shift = shift + kNestShift;
  const long at = layout.first + element, blocks = (at >> shift) - (layout.first >> shift);
  const uint nest_lead = uint(at) & ((1u << nest_shift) - 1),
             lead = nest_lead & ((1u << shift) - 1);
  if (layout.is_nested == 0)
    return Scales{floats + blocks, codes, levels, 0.0f, lead, 0, shift, false};
  const long groups = (at >> nest_shift) - (layout.first >> nest_shift);
  return Scales{
      floats + groups, codes + blocks, levels + kLevels, offset[0], lead, nest_lead, shift, true};
}

inline float scale_at(Scales scales, uint element) {
  const uint block = (scales.lead + element) >> scales.block_shift;
  if (!scales.is_nested) return scales.floats[block];
  const uint group = (scales.nest_lead + element) >> (scales.block_shift + kNestShift);
  return scales.levels[scales.codes[block]] * scales.floats[group] + scales.offset;
}

inline void load_levels(threadgroup float* table, device const float* levels, uint member) {
  if (member < kLevels) table[member] = levels[member];
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// The i-th code of a word of four bytes, each with its earlier code in the high half.
inline uint code_in(uint word, uint i) { return word >> (4 * (i ^ 1)) & 15; }

KERNEL(decode, WEIGHT_PARAMETERS, device scalar_t* out, VALUE(long) count,
       VALUE(long) is_out_aligned) {
  SHARED float table[kLevels];
  load_levels(table, levels, MEMBER);
  const long first = THREAD * kEach;
  if (first < count) {
    const Scales scales = SCALES_FROM(first);
    Values run = {};
    if (layout.is_aligned != 0 && first + kEach <= count) {
      const uint word = reinterpret_cast<device const uint*>(codes)[THREAD];
      const float scale = scale_at(scales, 0);
      for (uint i = 0; i < kEach; ++i) run.at[i] = scalar_t(table[code_in(word, i)] * scale);
    } else {
#pragma unroll
      for (uint i = 0; i < kEach; ++i) {
        if (first + i >= count) continue;
        const long nibble = (layout.first & 1) + first + i;
        const uint code = code_in(codes[nibble / 2], uint(nibble & 1));
        run.at[i] = scalar_t(table[code] * scale_at(scales, i));
      }
    }
    write_run(out + first, count - first, is_out_aligned != 0, run);
  }
  FINISH_GROUP();
}

// out = x @ weight.T + bias
struct Product {
  long rows, features, inner, has_bias, is_x_aligned;
  long x_row, x_column, bias_stride, out_row, out_column;
};

// One SIMD group takes Rows of x and Features rows of the weight, and each lane Words of codes at a
// time. The inputs stay in registers for all the features. The weight's rows start on such words.
template <uint Rows, uint Features, uint Words>
inline void multiply(device const uchar* codes, device const float* floats,
                     device const uchar* scale_codes, device const float* offset,
                     device const float* levels, constant Layout& layout, device const scalar_t* x,
                     device const scalar_t* bias, device scalar_t* out, constant Product& sizes,
                     threadgroup const float* table, long simd_group, uint lane) {
  const long down = divide_up(sizes.rows, Rows);
  const long top = simd_group % down * Rows, first_feature = simd_group / down * Features;
  if (first_feature >= sizes.features) return;
  device const Run<uint, Words>* weights[Features];
  Scales scales[Features];
#pragma unroll
  for (uint f = 0; f < Features; ++f) {
    const long element = min(first_feature + f, sizes.features - 1) * sizes.inner;
    weights[f] = reinterpret_cast<device const Run<uint, Words>*>(codes + element / 2);
    scales[f] = SCALES_FROM(element);
  }

  float sums[Rows][Features] = {};
  for (uint step = lane; step < uint(sizes.inner) / (Words * kEach); step += kSimdWidth) {
    const uint column = step * Words * kEach;
    float inputs[Rows][Words * kEach];
#pragma unroll
    for (uint r = 0; r < Rows; ++r) {
      const long start = min(top + r, sizes.rows - 1) * sizes.x_row + column * sizes.x_column;
      const Run<scalar_t, Words * kEach> run = read_run<Words * kEach>(
          x + start, Words * kEach, sizes.is_x_aligned != 0, sizes.x_column);
      for (uint i = 0; i < Words * kEach; ++i) inputs[r][i] = float(run.at[i]);
    }
#pragma unroll
    for (uint f = 0; f < Features; ++f) {
      const Run<uint, Words> words = weights[f][step];
      float partial[Rows] = {};
#pragma unroll
      for (uint i = 0; i < Words * kEach; ++i) {
        const float level = table[code_in(words.at[i / kEach], i % kEach)];
        for (uint r = 0; r < Rows; ++r) partial[r] = fma(level, inputs[r][i], partial[r]);
      }
      const float scale = scale_at(scales[f], column);
      for (uint r = 0; r < Rows; ++r) sums[r][f] = fma(partial[r], scale, sums[r][f]);
    }
  }

#pragma unroll
  for (uint i = 0; i < Rows * Features; ++i) {
    const long row = top + i / Features, feature = first_feature + i % Features;
    const float total = simd_sum(sums[i / Features][i % Features]);
    if (lane != 0 || row >= sizes.rows || feature >= sizes.features) continue;
    const float added = sizes.has_bias != 0 ? float(bias[feature * sizes.bias_stride]) : 0.0f;
    out[row * sizes.out_row + feature * sizes.out_column] = scalar_t(total + added);
  }
}

// backends/gpu/nf4.py has the same shapes.
#define MULTIPLY_KERNEL(name, Rows, Features, Words)                                             \
  KERNEL(name, WEIGHT_PARAMETERS, device const scalar_t* x, device const scalar_t* bias,         \
         device scalar_t* out, VALUE(Product) sizes) {                                           \
    SHARED float table[kLevels];                                                                 \
    load_levels(table, levels, MEMBER);                                                          \
    multiply<Rows, Features, Words>(codes, floats, scale_codes, offset, levels, layout, x, bias, \
                                    out, sizes, table, SIMD_GROUP, LANE);                        \
    FINISH_GROUP();                                                                              \
  }
MULTIPLY_KERNEL(multiply_one_row, 1, 4, 2)
MULTIPLY_KERNEL(multiply_rows, 4, 2, 1)
