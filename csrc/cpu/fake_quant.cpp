// Fake quantization and its gradients, on contiguous tensors of shape [outer, channels, inner].
#include "cpu/kernel.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {
namespace {

constexpr int64_t kTaskElements = 1 << 16;
constexpr int64_t kTaskChannels = 64;
constexpr int64_t kMostPartialSums = 1024;
constexpr int64_t kRunVectors = 64;  // Few enough to sum in float32.
constexpr int64_t kRunRows =
    8;  // Across channels a run is strided, and a long one defeats the prefetcher.

// Vectors that share one grid. Either all lanes are of `channel`, or lane i is of `channel + i`.
struct Run {
  int64_t channel;
  int64_t first, vectors, stride;
  int64_t count, shrink;  // The first vector has `count` elements, and each next `shrink` fewer.

  template <typename Body>
  TORCH_TILED_INLINE void for_each(const Body& body) const {
    for (int64_t i = 0; i < vectors; ++i) body(first + i * stride, count - i * shrink);
  }
};

// Cuts a tensor into tasks, the same on any number of threads: a group of channels each, and one
// of `parts` ranges of the positions (outer, inner).
struct Tasks {
  int64_t channels, inner, positions, group, parts;
  bool lanes_are_channels;

  explicit Tasks(const TensorView& x)
      : channels(x.sizes[1]), inner(x.sizes[2]), positions(x.sizes[0] * x.sizes[2]) {
    if (channels == 1) inner = positions;
    lanes_are_channels = inner == 1;
    group = lanes_are_channels ? kTaskChannels : kTaskElements / positions;
    group = max<int64_t>(min(group, kTaskChannels), 1);
    parts = divide_up(positions * min(group, channels), kTaskElements);
    parts = max<int64_t>(min(parts, kMostPartialSums / channels), 1);
  }

  // Calls body(first channel, end channel, part) for each task.
  template <typename Body>
  void run(const Body& body) const {
    const int64_t workers = min<int64_t>(thread_count(), channels * positions / kTaskElements + 1);
    parallel_tasks(divide_up(channels, group) * parts, workers, [&](int64_t task, int64_t) {
      const int64_t first = task / parts * group;
      body(first, min(first + group, channels), task % parts);
    });
  }

  template <typename Body>
  void for_each_run(int64_t first, int64_t end, int64_t part, const Body& body) const {
    const int64_t share = round_up(divide_up(positions, parts), kLanes);
    const int64_t stop = min(positions, (part + 1) * share);
    for (int64_t at = part * share, length; at < stop; at += length) {
      if (lanes_are_channels) {
        length = min(stop - at, kRunRows);
        for (int64_t c = first; c < end; c += kLanes) {
          body(Run{c, at * channels + c, length, channels, end - c, 0});
        }
      } else {
        const int64_t outer = at / inner, column = at % inner;
        length = min(min(stop - at, inner - column), kRunVectors * kLanes);
        for (int64_t c = first; c < end; ++c) {
          const int64_t start = (outer * channels + c) * inner + column;
          body(Run{c, start, divide_up(length, kLanes), kLanes, length, kLanes});
        }
      }
    }
  }
};

struct Grid {
  Floats scale, reciprocal, zero_point, lowest, highest;

  Floats clamp(Floats levels) const { return min(highest, max(lowest, levels)); }  // Keeps NaN.
  // Torch multiplies by the reciprocal, and dividing would round some near ties the other way.
  Floats levels(Floats x) const { return round_even(x * reciprocal) + zero_point; }
  Floats values(Floats levels) const { return (levels - zero_point) * scale; }

  // In steps. Here torch adds the zero point before it rounds, and in one fused operation.
  Floats rounding_error(Floats x) const {
#if defined(TORCH_TILED_BASELINE)
    const auto wide = [](Floats each) { return convert<Vector<double, kLanes>>(each); };
    const Floats place = convert<Floats>(wide(x) * wide(reciprocal) + wide(zero_point));
#else
    const Floats place = fma(x, reciprocal, zero_point);
#endif
    return (values(round_even(place)) - x) * reciprocal;
  }
};

struct Grids {
  const float* scales;
  const float* zero_points;
  float quant_min, quant_max;

  Grid of(const Run& run, bool lanes_are_channels) const {
    const auto read = [&](const float* each) {
      return lanes_are_channels ? load_some(each + run.channel, run.count)
                                : splat(each[run.channel]);
    };
    Grid grid{read(scales), 1.0f / read(scales), {}, splat(quant_min), splat(quant_max)};
    grid.zero_point = grid.clamp(round_even(read(zero_points)));
    return grid;
  }
};

void require_like(const TensorView& tensor, const TensorView& x, DType dtype) {
  require(x.dims == 3 && tensor.numel() == x.numel() && tensor.contiguous(),
          "fake_quantize takes contiguous 3-D tensors of one shape");
  require(tensor.dtype == dtype, "fake_quantize was given a tensor of the wrong dtype");
}

float* per_channel(const TensorView& vector, const TensorView& x) {
  require(vector.dtype == DType::kFloat32 && vector.contiguous() && vector.numel() == x.sizes[1],
          "fake_quantize takes one float32 for each channel");
  return vector.data<float>();
}

Floats load_bytes(const uint8_t* source, int64_t count) {
  Vector<uint8_t, kLanes> bytes = {};
  if (count >= kLanes) bytes = load_bits<decltype(bytes)>(source);
#if defined(TORCH_TILED_AVX512)
  if (count < kLanes) bytes = load_first<decltype(bytes)>(source, count);
#else
  for (int lane = 0; count < kLanes && lane < count; ++lane) bytes[lane] = source[lane];
#endif
  return convert<Floats>(bit_cast<Ints>(zero_extend(bytes)));
}

void store_bytes(uint8_t* target, Ints x, int64_t count) {
#if defined(TORCH_TILED_AVX2)  // GCC would narrow lane by lane.
  const __m256i wide = bit_cast<__m256i>(x);
  const __m128i shorts =
      _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  const auto bytes =
      bit_cast<Vector<uint8_t, kLanes>>(_mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
#else
  const auto bytes = convert<Vector<uint8_t, kLanes>>(x);
#endif
  if (count >= kLanes) return store_bits(target, bytes);
#if defined(TORCH_TILED_AVX512)
  store_first(target, bytes, count);
#else
  for (int lane = 0; lane < count; ++lane) target[lane] = bytes[lane];
#endif
}

// `mask` and `codes` may be None.
void fake_quantize(const TensorView& x, const TensorView& scale, const TensorView& zero_point,
                   float quant_min, float quant_max, float nan_code, const TensorView& values,
                   const TensorView& mask, const TensorView& codes) {
  require_like(x, x, x.dtype);
  require_like(values, x, x.dtype);
  if (mask.defined()) require_like(mask, x, DType::kBool);
  if (codes.defined()) require_like(codes, x, DType::kUInt8);
  const Grids grids{per_channel(scale, x), per_channel(zero_point, x), quant_min, quant_max};
  if (x.numel() == 0) return;
  const Tasks tasks(x);

  visit_float(x.dtype, [&]<typename T>(T) {
    tasks.run([&](int64_t first, int64_t end, int64_t part) {
      const T* const source = x.data<T>();
      T* const target = values.data<T>();
      uint8_t* const mask_bytes = mask.defined() ? mask.data<uint8_t>() : nullptr;
      uint8_t* const code_bytes = codes.defined() ? codes.data<uint8_t>() : nullptr;
      tasks.for_each_run(first, end, part, [&](const Run& run) {
        const Grid grid = grids.of(run, tasks.lanes_are_channels);
        run.for_each([=](int64_t at, int64_t count) {
          const Floats levels = grid.levels(load_some(source + at, count));
          const Floats clamped = grid.clamp(levels);
          store_some(target + at, grid.values(clamped), count);
          if (mask_bytes) store_bytes(mask_bytes + at, (levels == clamped) & 1, count);
          if (code_bytes) {
            const Floats code = clamped == clamped ? clamped - grid.lowest : splat(nan_code);
            store_bytes(code_bytes + at, convert<Ints>(code), count);
          }
        });
      });
    });
  });
}

// The values that fake_quantize gave along with these codes and this mask.
void fake_quantize_decode(const TensorView& codes, const TensorView& scale,
                          const TensorView& zero_point, float quant_min, float quant_max,
                          float nan_code, const TensorView& mask, const TensorView& values) {
  require_like(codes, codes, DType::kUInt8);
  require_like(mask, codes, DType::kBool);
  require_like(values, codes, values.dtype);
  const Grids grids{per_channel(scale, codes), per_channel(zero_point, codes), quant_min,
                    quant_max};
  if (codes.numel() == 0) return;
  const Tasks tasks(codes);

  visit_float(values.dtype, [&]<typename T>(T) {
    tasks.run([&](int64_t first, int64_t end, int64_t part) {
      const uint8_t* const code_bytes = codes.data<uint8_t>();
      const uint8_t* const mask_bytes = mask.data<uint8_t>();
      T* const target = values.data<T>();
      tasks.for_each_run(first, end, part, [&](const Run& run) {
        const Grid grid = grids.of(run, tasks.lanes_are_channels);
        run.for_each([=](int64_t at, int64_t count) {
          const Floats code = load_bytes(code_bytes + at, count);
          const Ints is_nan = (code == nan_code) & (load_bytes(mask_bytes + at, count) == 0.0f);
          const Floats value = grid.values(code + grid.lowest);
          store_some(target + at, is_nan ? splat(__builtin_nanf("")) : value, count);
        });
      });
    });
  });
}

void fake_quantize_apply_mask(const TensorView& grad, const TensorView& mask,
                              const TensorView& out) {
  require_like(grad, grad, grad.dtype);
  require_like(mask, grad, DType::kBool);
  require_like(out, grad, grad.dtype);
  visit_float(grad.dtype, [&]<typename T>(T) {
    parallel_ranges(grad.numel(), kTaskElements, [&](int64_t begin, int64_t end) {
      const T* const source = grad.data<T>();
      const uint8_t* const inside = mask.data<uint8_t>();
      T* const target = out.data<T>();
      for (int64_t at = begin; at < end; at += kLanes) {
        const int64_t count = end - at;
        store_some(target + at, load_some(source + at, count) * load_bytes(inside + at, count),
                   count);
      }
    });
  });
}

struct Sums {
  double scale, zero_point;

  void add(double to_scale, double to_zero_point) {
    scale += to_scale;
    zero_point += to_zero_point;
  }
};

// Writes the gradient of x, and adds those of the scale and the zero point to their sums.
void fake_quantize_backward(const TensorView& x, const TensorView& scale,
                            const TensorView& zero_point, float quant_min, float quant_max,
                            const TensorView& grad, const TensorView& grad_x,
                            const TensorView& scale_sum, const TensorView& zero_point_sum) {
  require_like(x, x, x.dtype);
  require_like(grad, x, x.dtype);
  require_like(grad_x, x, x.dtype);
  const Grids grids{per_channel(scale, x), per_channel(zero_point, x), quant_min, quant_max};
  float* const scale_sums = per_channel(scale_sum, x);
  float* const zero_point_sums = per_channel(zero_point_sum, x);
  if (x.numel() == 0) return;
  const Tasks tasks(x);
  const auto finish = [&](int64_t channel, Sums sums) {
    scale_sums[channel] += static_cast<float>(sums.scale);
    zero_point_sums[channel] += static_cast<float>(sums.zero_point);
  };
  Sums partial[kMostPartialSums];

  visit_float(x.dtype, [&]<typename T>(T) {
    tasks.run([&](int64_t first, int64_t end, int64_t part) {
      const T* const source = x.data<T>();
      const T* const incoming = grad.data<T>();
      T* const outgoing = grad_x.data<T>();
      Sums own[kTaskChannels] = {};
      tasks.for_each_run(first, end, part, [&](const Run& run) {
        const Grid grid = grids.of(run, tasks.lanes_are_channels);
        Floats by_scale = {}, by_zero_point = {};
        run.for_each([&](int64_t at, int64_t count) {
          const Floats value = load_some(source + at, count), g = load_some(incoming + at, count);
          const Floats levels = grid.levels(value), clamped = grid.clamp(levels);
          const Floats inside = levels == clamped ? splat(1.0f) : Floats{};
          store_some(outgoing + at, g * inside, count);
          by_scale +=
              g * (levels == clamped ? grid.rounding_error(value) : clamped - grid.zero_point);
          by_zero_point += g * (inside - 1.0f);
        });
        by_zero_point *= grid.scale;
        Sums* const sums = own + (run.channel - first);
        if (!tasks.lanes_are_channels) {
          return sums->add(sum_lanes(by_scale), sum_lanes(by_zero_point));
        }
        for (int lane = 0; lane < min<int64_t>(run.count, kLanes); ++lane) {
          sums[lane].add(by_scale[lane], by_zero_point[lane]);
        }
      });
      for (int64_t c = first; c < end; ++c) {
        if (tasks.parts == 1) {
          finish(c, own[c - first]);
        } else {
          partial[c * tasks.parts + part] = own[c - first];
        }
      }
    });
  });

  for (int64_t c = 0; tasks.parts > 1 && c < tasks.channels; ++c) {
    Sums total = {};
    for (int64_t at = c * tasks.parts; at < (c + 1) * tasks.parts; ++at) {
      total.add(partial[at].scale, partial[at].zero_point);
    }
    finish(c, total);
  }
}

}  // namespace

TORCH_TILED_KERNEL(fake_quantize);
TORCH_TILED_KERNEL(fake_quantize_decode);
TORCH_TILED_KERNEL(fake_quantize_apply_mask);
TORCH_TILED_KERNEL(fake_quantize_backward);

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
