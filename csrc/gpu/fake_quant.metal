// Fake quantization and its gradients, on contiguous tensors of shape [outer, channels, inner]
// with fewer than 2^31 elements. The arithmetic is that of csrc/cpu/fake_quant.cpp.
#include "common.metal"

constant constexpr uint kEach = 8;  // Values that a thread takes at once.
typedef Run<scalar_t, kEach> Values;
typedef Run<uchar, kEach> Bytes;

// A scale or zero point that has no tensor is the one in `Levels`.
struct Pass {
  long outer, channels, inner, is_aligned, has_scales, has_zero_points, nan_code;
};

struct Levels {
  float lowest, highest, scale, zero_point;
};

#define GRID_PARAMETERS                                                          \
  device const float *scales, device const float *zero_points, VALUE(Pass) pass, \
      VALUE(Levels) levels
#define GRID_ARGUMENTS scales, zero_points, pass, levels

struct Grid {
  float scale, reciprocal, zero_point, lowest, highest;
};

inline Grid grid_of(uint channel, device const float* scales, device const float* zero_points,
                    constant Pass& pass, constant Levels& levels) {
  float scale = levels.scale, zero_point = levels.zero_point;
  if (pass.has_scales != 0) scale = scales[channel];
  if (pass.has_zero_points != 0) zero_point = zero_points[channel];
  zero_point = min(max(rint(zero_point), levels.lowest), levels.highest);
  return Grid{scale, precise::divide(1.0f, scale), zero_point, levels.lowest, levels.highest};
}

// Follows a thread's values through the channels, so that it divides once and not for each.
struct Cursor {
  uint channel, remaining;
  Grid grid;
};

inline Cursor cursor_at(uint at, device const float* scales, device const float* zero_points,
                        constant Pass& pass, constant Levels& levels) {
  if (pass.channels == 1) return Cursor{0, kEach, grid_of(0, GRID_ARGUMENTS)};
  const uint inner = uint(pass.inner), channel = at / inner % uint(pass.channels);
  return Cursor{channel, inner - at % inner, grid_of(channel, GRID_ARGUMENTS)};
}

inline Grid next_grid(thread Cursor& cursor, device const float* scales,
                      device const float* zero_points, constant Pass& pass,
                      constant Levels& levels) {
  if (cursor.remaining == 0) {
    const uint channel = cursor.channel + 1 == uint(pass.channels) ? 0 : cursor.channel + 1;
    cursor = Cursor{channel, uint(pass.inner), grid_of(channel, GRID_ARGUMENTS)};
  }
  --cursor.remaining;
  return cursor.grid;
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

struct Options {
  long has_mask, has_codes, has_switch;
};

KERNEL(quantize, device const scalar_t* x, device scalar_t* values, device uchar* mask,
       device uchar* codes, device const float* enabled, VALUE(Options) options, GRID_PARAMETERS) {
  const long at = THREAD * kEach, count = pass.outer * pass.channels * pass.inner - at;
  if (count > 0) {
    const bool is_aligned = pass.is_aligned != 0;
    const bool is_off = options.has_switch != 0 && enabled[0] == 0.0f;
    Cursor cursor = cursor_at(uint(at), GRID_ARGUMENTS);
    Values run = read_run<kEach>(x + at, count, is_aligned);
    Bytes inside, code;
#pragma unroll
    for (uint i = 0; i < kEach; ++i) {
      const Grid grid = next_grid(cursor, GRID_ARGUMENTS);
      const float level = level_of(float(run.at[i]), grid);
      if (!is_off) run.at[i] = scalar_t(value_of(clamped(level, grid), grid));
      inside.at[i] = uchar(is_off || is_inside(level, grid));
      const bool is_coded = options.has_codes != 0 && !is_nan(level);
      code.at[i] = is_coded ? uchar(clamped(level, grid) - grid.lowest) : uchar(pass.nan_code);
    }
    write_run(values + at, count, is_aligned, run);
    if (options.has_mask != 0) write_run(mask + at, count, is_aligned, inside);
    if (options.has_codes != 0) write_run(codes + at, count, is_aligned, code);
  }
  FINISH_GROUP();
}

KERNEL(decode, device const uchar* codes, device const uchar* mask, device scalar_t* values,
       GRID_PARAMETERS) {
  const long at = THREAD * kEach, count = pass.outer * pass.channels * pass.inner - at;
  if (count > 0) {
    const bool is_aligned = pass.is_aligned != 0;
    Cursor cursor = cursor_at(uint(at), GRID_ARGUMENTS);
    const Bytes code = read_run<kEach>(codes + at, count, is_aligned);
    const Bytes inside = read_run<kEach>(mask + at, count, is_aligned);
    Values run;
#pragma unroll
    for (uint i = 0; i < kEach; ++i) {
      const Grid grid = next_grid(cursor, GRID_ARGUMENTS);
      const bool was_nan = long(code.at[i]) == pass.nan_code && inside.at[i] == 0;
      run.at[i] = scalar_t(was_nan ? NAN : value_of(float(code.at[i]) + grid.lowest, grid));
    }
    write_run(values + at, count, is_aligned, run);
  }
  FINISH_GROUP();
}

KERNEL(apply_mask, device const scalar_t* grad, device const uchar* mask, device scalar_t* out,
       VALUE(long) total, VALUE(long) is_aligned) {
  const long at = THREAD * kEach, count = total - at;
  if (count > 0) {
    Values run = read_run<kEach>(grad + at, count, is_aligned != 0);
    const Bytes inside = read_run<kEach>(mask + at, count, is_aligned != 0);
    for (uint i = 0; i < kEach; ++i) run.at[i] = scalar_t(float(run.at[i]) * float(inside.at[i]));
    write_run(out + at, count, is_aligned != 0, run);
  }
  FINISH_GROUP();
}

// A part of the gradients of one channel's scale and zero point.
struct alignas(8) Share {
  float scale, zero_point;
};

// `threads` share each channel. A team of them reads neighbouring memory, and leaves one share.
// Without teams, neighbouring threads have neighbouring channels.
struct Sharing {
  long threads, team;
};

// Nothing is atomic, so a repeated call gives the same bits. `shares` is (channels, teams).
KERNEL(gradients, device const scalar_t* x, device const scalar_t* grad, device scalar_t* grad_x,
       device Share* shares, VALUE(Sharing) sharing, GRID_PARAMETERS) {
  const uint channels = uint(pass.channels), inner = uint(pass.inner), team = uint(sharing.team);
  const uint threads = uint(sharing.threads), number = uint(THREAD);
  // A team is a whole SIMD group, so all its lanes agree here.
  if (THREAD < pass.channels * sharing.threads) {
    const uint channel = team == 1 ? number % channels : number / threads;
    const uint own = team == 1 ? number / channels : number % threads;
    const Grid grid = grid_of(channel, GRID_ARGUMENTS);
    const uint runs = (inner + kEach - 1) / kEach;
    const bool is_aligned =
        pass.is_aligned != 0 && (inner % kEach == 0 || pass.outer * pass.channels == 1);

    Share share = {};
    for (uint run = own; run < uint(pass.outer) * runs; run += threads) {
      const uint start = run % runs * kEach, count = inner - start;
      const uint at = (run / runs * channels + channel) * inner + start;
      const Values values = read_run<kEach>(x + at, count, is_aligned);
      Values grads = read_run<kEach>(grad + at, count, is_aligned);
      Share part = {};
#pragma unroll
      for (uint i = 0; i < kEach; ++i) {
        if (i >= count) continue;
        const float value = float(values.at[i]), g = float(grads.at[i]);
        const float level = level_of(value, grid), inside = float(is_inside(level, grid));
        // Here torch adds the zero point before it rounds.
        const float nearest = value_of(rint(fma(value, grid.reciprocal, grid.zero_point)), grid);
        const float error = (nearest - value) * grid.reciprocal;
        grads.at[i] = scalar_t(g * inside);
        part.scale += g * (inside != 0.0f ? error : clamped(level, grid) - grid.zero_point);
        part.zero_point += g * (inside - 1.0f);
      }
      write_run(grad_x + at, count, is_aligned, grads);
      share.scale += part.scale;
      share.zero_point += part.zero_point;
    }
    share = Share{team_sum(share.scale, team), team_sum(share.zero_point, team) * grid.scale};
    if (own % team == 0) shares[(channel * threads + own) / team] = share;
  }
  FINISH_GROUP();
}

// The first step of a sum replaces what the results held.
struct Summing {
  long channels, teams, is_first;
};

// One SIMD group for each channel.
KERNEL(add_shares, device const Share* shares, device float* by_scale, device float* by_zero_point,
       VALUE(Summing) sizes, VALUE(float) factor) {
  const long channel = SIMD_GROUP;
  if (channel < sizes.channels) {
    Share total = {};
    for (long i = LANE; i < sizes.teams; i += kSimdWidth) {
      const Share share = shares[channel * sizes.teams + i];
      total = Share{total.scale + share.scale, total.zero_point + share.zero_point};
    }
    total = Share{simd_sum(total.scale) * factor, simd_sum(total.zero_point) * factor};
    if (LANE == 0) {
      by_scale[channel] = total.scale + (sizes.is_first != 0 ? 0.0f : by_scale[channel]);
      by_zero_point[channel] =
          total.zero_point + (sizes.is_first != 0 ? 0.0f : by_zero_point[channel]);
    }
  }
  FINISH_GROUP();
}
