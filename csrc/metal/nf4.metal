// To and from NF4, and its product with a few rows. docs/nf4-format.md defines the layout.
#include "common.metal"

constant constexpr uint kLevels = 16;
constant constexpr uint kScaleLevels = 256;
constant constexpr uint kGroupShift = 8;  // From a block to its group.
constant constexpr uint kGroupSize = 256;
constant constexpr uint kCodesPerThread = 8;
constant constexpr uint kMostRows = 4;

// How many of the midpoints between the sorted levels lie below x.
inline uint nearest_level(float x, device const float* levels, uint count) {
  uint code = 0;
  for (uint step = count / 2; step > 0; step /= 2) {
    if (x > (levels[code + step - 1] + levels[code + step]) * 0.5f) code += step;
  }
  return code;
}

// One SIMD group for each block.
kernel void encode(device const scalar_t* values [[buffer(0)]],
                   device const float* levels [[buffer(1)]], device uchar* codes [[buffer(2)]],
                   device float* scales [[buffer(3)]], constant long& count [[buffer(4)]],
                   constant long& block_size [[buffer(5)]],
                   uint position [[thread_position_in_grid]],
                   uint lane [[thread_index_in_simdgroup]]) {
  const long block = position / kSimdWidth, start = block * block_size;
  if (start >= count) return;
  const uint length = uint(min(block_size, count - start));
  values += start;
  codes += start / 2;

  float largest = 0.0f;
  for (uint i = lane; i < length; i += kSimdWidth) largest = max(largest, abs(float(values[i])));
  largest = simd_max(largest);
  if (lane == 0) scales[block] = largest;

  const float divisor = max(largest, FLT_MIN), reciprocal = precise::divide(1.0f, divisor);
  for (uint i = 2 * lane; i < length; i += 2 * kSimdWidth) {
    uint pair = 0;
    for (uint at = i; at < i + 2; ++at) {
      const float value = at < length ? float(values[at]) : 0.0f;
      // bitsandbytes divides a short last block, where it multiplies the others.
      const float x = length < block_size ? precise::divide(value, divisor) : value * reciprocal;
      pair = pair << 4 | nearest_level(x, levels, kLevels);
    }
    codes[i / 2] = uchar(pair);
  }
}

// One SIMD group for each group of scales.
kernel void encode_scales(
    device const float* scales [[buffer(0)]], device const float* offset [[buffer(1)]],
    device const float* levels [[buffer(2)]], device uchar* scale_codes [[buffer(3)]],
    device float* group_scales [[buffer(4)]], constant long& count [[buffer(5)]],
    uint position [[thread_position_in_grid]], uint lane [[thread_index_in_simdgroup]]) {
  const long group = position / kSimdWidth, start = group * kGroupSize;
  if (start >= count) return;
  const long stop = min(start + long(kGroupSize), count);

  float largest = 0.0f;
  for (long i = start + lane; i < stop; i += kSimdWidth) {
    largest = max(largest, abs(scales[i] - offset[0]));
  }
  largest = simd_max(largest);
  if (lane == 0) group_scales[group] = largest;

  const float reciprocal = precise::divide(1.0f, max(largest, FLT_MIN));
  for (long i = start + lane; i < stop; i += kSimdWidth) {
    const float x = (scales[i] - offset[0]) * reciprocal;
    scale_codes[i] = uchar(nearest_level(x, levels + kLevels, kScaleLevels));
  }
}

// The scales of a weight from element `first` on. `floats` holds one for each block, or, if they
// are nested, one for each group.
struct Scales {
  device const float* floats;
  device const uchar* codes;
  device const float* offset;
  device const float* levels;
  long first;
  long block_shift;
  bool is_nested;
};

inline float scale_of(Scales scales, long element) {
  const long block = (scales.first + element) >> scales.block_shift;
  const long first_block = scales.first >> scales.block_shift;
  if (!scales.is_nested) return scales.floats[block - first_block];
  const float level = scales.levels[kLevels + scales.codes[block - first_block]];
  const float scaled = level * scales.floats[(block >> kGroupShift) - (first_block >> kGroupShift)];
  return scaled + scales.offset[0];
}

// One thread for each byte of codes.
kernel void decode(device const uchar* codes [[buffer(0)]],
                   device const float* scale_floats [[buffer(1)]],
                   device const uchar* scale_codes [[buffer(2)]],
                   device const float* offset [[buffer(3)]],
                   device const float* levels [[buffer(4)]], constant long& first [[buffer(5)]],
                   constant long& block_shift [[buffer(6)]], constant long& is_nested [[buffer(7)]],
                   device scalar_t* out [[buffer(8)]], constant long& count [[buffer(9)]],
                   uint position [[thread_position_in_grid]]) {
  const long element = 2 * long(position) - first % 2;
  if (element >= count) return;
  const Scales scales = {scale_floats, scale_codes, offset,        levels,
                         first,        block_shift, is_nested != 0};
  const float scale = scale_of(scales, element);
  const uint pair = codes[position];
  if (element >= 0) out[element] = scalar_t(levels[pair >> 4] * scale);
  if (element + 1 < count) out[element + 1] = scalar_t(levels[pair & 15] * scale);
}

// out = x @ weight.T + bias. One SIMD group for each row of the weight and kMostRows rows of x.
// `first` and the length of a row are multiples of kCodesPerThread.
kernel void multiply(
    device const uchar* codes [[buffer(0)]], device const float* scale_floats [[buffer(1)]],
    device const uchar* scale_codes [[buffer(2)]], device const float* offset [[buffer(3)]],
    device const float* levels [[buffer(4)]], constant long& first [[buffer(5)]],
    constant long& block_shift [[buffer(6)]], constant long& is_nested [[buffer(7)]],
    device const scalar_t* x [[buffer(8)]], device const scalar_t* bias [[buffer(9)]],
    device scalar_t* out [[buffer(10)]], constant long& has_bias [[buffer(11)]],
    constant long* sizes [[buffer(12)]],    // Rows, features, inner.
    constant long* strides [[buffer(13)]],  // Two of x, one of bias, two of out.
    uint2 position [[thread_position_in_grid]], uint lane [[thread_index_in_simdgroup]]) {
  const long feature = position.x / kSimdWidth, top = position.y * kMostRows, inner = sizes[2];
  if (feature >= sizes[1]) return;
  const uint height = uint(min(long(kMostRows), sizes[0] - top));
  const Scales scales = {scale_floats, scale_codes, offset,        levels,
                         first,        block_shift, is_nested != 0};

  float sums[kMostRows] = {0.0f, 0.0f, 0.0f, 0.0f};
  for (long column = lane * kCodesPerThread; column < inner;
       column += kSimdWidth * kCodesPerThread) {
    const long element = feature * inner + column;
    float weights[kCodesPerThread];
    for (uint i = 0; i < kCodesPerThread; i += 2) {
      const uint pair = codes[(element + i) / 2];
      weights[i] = levels[pair >> 4];
      weights[i + 1] = levels[pair & 15];
    }
    const float scale = scale_of(scales, element);
    for (uint row = 0; row < kMostRows; ++row) {
      if (row >= height) break;
      device const scalar_t* inputs = x + (top + row) * strides[0] + column * strides[1];
      float sum = 0.0f;
      for (uint i = 0; i < kCodesPerThread; ++i) {
        sum = fma(weights[i], float(inputs[i * strides[1]]), sum);
      }
      sums[row] = fma(sum, scale, sums[row]);
    }
  }

  const float added = has_bias ? float(bias[feature * strides[2]]) : 0.0f;
  for (uint row = 0; row < kMostRows; ++row) {
    const float total = simd_sum(sums[row]) + added;
    if (lane == 0 && row < height) {
      out[(top + row) * strides[3] + feature * strides[4]] = scalar_t(total);
    }
  }
}
