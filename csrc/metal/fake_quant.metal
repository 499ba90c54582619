// Fake quantization and its gradients, on contiguous tensors of shape [outer, channels, inner]
// with fewer than 2^31 elements. The arithmetic is that of csrc/cpu/fake_quant.cpp.
#include "common.metal"

struct Grid {
  float scale, reciprocal, zero_point, lowest, highest;
};

inline Grid grid_of(uint channel, device const float* scales, device const float* zero_points,
                    float lowest, float highest) {
  const float zero_point = min(max(rint(zero_points[channel]), lowest), highest);
  return Grid{scales[channel], precise::divide(1.0f, scales[channel]), zero_point, lowest, highest};
}

inline uint channel_of(uint at, constant long* shape) {
  return shape[1] == 1 ? 0u : at / uint(shape[2]) % uint(shape[1]);
}

inline bool is_past_the_end(uint at, constant long* shape) {
  return long(at) >= shape[0] * shape[1] * shape[2];
}

// Torch multiplies by the reciprocal, and dividing would round some near ties the other way.
inline float level_of(float x, Grid grid) { return rint(x * grid.reciprocal) + grid.zero_point; }
inline float value_of(float level, Grid grid) { return (level - grid.zero_point) * grid.scale; }

inline float clamped(float level, Grid grid) {
  return is_nan(level) ? level : min(max(level, grid.lowest), grid.highest);
}

inline bool is_inside(float level, Grid grid) {
  return !is_nan(level) && level >= grid.lowest && level <= grid.highest;
}

// A buffer whose flag is 0 is never touched. The flags: mask, codes, enabled.
kernel void quantize(device const scalar_t* x [[buffer(0)]], constant long* shape [[buffer(1)]],
                     device const float* scales [[buffer(2)]],
                     device const float* zero_points [[buffer(3)]],
                     constant float& lowest [[buffer(4)]], constant float& highest [[buffer(5)]],
                     constant long& nan_code [[buffer(6)]], device scalar_t* values [[buffer(7)]],
                     device uchar* mask [[buffer(8)]], device uchar* codes [[buffer(9)]],
                     device const float* enabled [[buffer(10)]],
                     constant long* flags [[buffer(11)]], uint at [[thread_position_in_grid]]) {
  if (is_past_the_end(at, shape)) return;
  const Grid grid = grid_of(channel_of(at, shape), scales, zero_points, lowest, highest);
  const bool is_off = flags[2] != 0 && enabled[0] == 0.0f;
  const float level = level_of(float(x[at]), grid);
  values[at] = scalar_t(is_off ? float(x[at]) : value_of(clamped(level, grid), grid));
  if (flags[0] != 0) mask[at] = uchar(is_off || is_inside(level, grid));
  if (flags[1] != 0) {
    codes[at] = is_nan(level) ? uchar(nan_code) : uchar(clamped(level, grid) - lowest);
  }
}

kernel void decode(device const uchar* codes [[buffer(0)]], constant long* shape [[buffer(1)]],
                   device const float* scales [[buffer(2)]],
                   device const float* zero_points [[buffer(3)]],
                   constant float& lowest [[buffer(4)]], constant float& highest [[buffer(5)]],
                   constant long& nan_code [[buffer(6)]], device const uchar* mask [[buffer(7)]],
                   device scalar_t* values [[buffer(8)]], uint at [[thread_position_in_grid]]) {
  if (is_past_the_end(at, shape)) return;
  const Grid grid = grid_of(channel_of(at, shape), scales, zero_points, lowest, highest);
  const bool was_nan = long(codes[at]) == nan_code && mask[at] == 0;
  values[at] = scalar_t(was_nan ? NAN : value_of(float(codes[at]) + lowest, grid));
}

kernel void apply_mask(device const scalar_t* grad [[buffer(0)]],
                       constant long* shape [[buffer(1)]], device const uchar* mask [[buffer(2)]],
                       device scalar_t* out [[buffer(3)]], uint at [[thread_position_in_grid]]) {
  if (is_past_the_end(at, shape)) return;
  out[at] = scalar_t(float(grad[at]) * float(mask[at]));
}

// Each thread takes every `shares`-th position of one channel, and leaves its two sums in arrays of
// shape [channels, shares]. Nothing is atomic, so a repeated call gives the same bits.
kernel void gradients(device const scalar_t* x [[buffer(0)]], constant long* shape [[buffer(1)]],
                      device const float* scales [[buffer(2)]],
                      device const float* zero_points [[buffer(3)]],
                      constant float& lowest [[buffer(4)]], constant float& highest [[buffer(5)]],
                      device const scalar_t* grad [[buffer(6)]],
                      device scalar_t* grad_x [[buffer(7)]], device float* scale_sums [[buffer(8)]],
                      device float* zero_point_sums [[buffer(9)]],
                      constant long& share_count [[buffer(10)]],
                      uint number [[thread_position_in_grid]]) {
  const uint channels = uint(shape[1]), inner = uint(shape[2]), shares = uint(share_count);
  if (number >= channels * shares) return;
  // Neighbouring threads read neighbouring memory.
  const bool runs_along_channels = inner < kSimdWidth;
  const uint channel = runs_along_channels ? number % channels : number / shares;
  const uint share = runs_along_channels ? number / channels : number % shares;
  const Grid grid = grid_of(channel, scales, zero_points, lowest, highest);

  float by_scale = 0.0f, by_zero_point = 0.0f;
  for (uint position = share; position < uint(shape[0]) * inner; position += shares) {
    const uint at = (position / inner * channels + channel) * inner + position % inner;
    const float value = float(x[at]), g = float(grad[at]), level = level_of(value, grid);
    const float inside = float(is_inside(level, grid));
    // Here torch adds the zero point before it rounds.
    const float nearest = value_of(rint(fma(value, grid.reciprocal, grid.zero_point)), grid);
    const float error = (nearest - value) * grid.reciprocal;
    grad_x[at] = scalar_t(g * inside);
    by_scale += g * (inside != 0.0f ? error : clamped(level, grid) - grid.zero_point);
    by_zero_point += g * (inside - 1.0f);
  }
  scale_sums[channel * shares + share] = by_scale;
  zero_point_sums[channel * shares + share] = by_zero_point * grid.scale;
}
