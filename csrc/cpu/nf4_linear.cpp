// x @ weight.T + bias for a few rows of x, straight from the packed weight.
//
// The weight's values are used in whatever order their lookup gives. x is put in that order, once.
#include "cpu/nf4_lookup.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {
namespace {

using namespace nf4;

constexpr int kFeatures = kVectorRegisters / 8;  // Rows of the weight in registers at once.
constexpr int kMostRows = 4;                     // And of x.
// Within these, each worker gets one run of the weight, which memory streams best.
constexpr int64_t kLeastWeightsPerTask = 1 << 15, kMostWeightsPerTask = 1 << 20;
constexpr int64_t kPrefetchBytes = 4096;  // What is multiplied while memory answers.

struct Buffers {
  Buffers(Scratch& scratch, int64_t rows, int64_t inner, int64_t block_size, int64_t workers)
      : x_stride(round_up(inner, kChunk)),
        scales_stride(round_up(kFeatures * (inner / block_size) + kLevels, kLevels)),
        x(scratch.take<float>(rows * x_stride)),
        scales(scratch.take<float>(workers * scales_stride)) {}

  int64_t x_stride, scales_stride;
  float* x;
  float* scales;  // Each worker's, with zeros behind them for a load that runs over.
};

int64_t nf4_linear_scratch_bytes(int64_t rows, int64_t inner, int64_t block_size, int64_t workers) {
  block_shift(block_size);
  Scratch scratch;
  Buffers(scratch, rows, inner, block_size, workers);
  return scratch.bytes();
}

template <typename T>
void reorder_row(const T* x, int64_t stride, int64_t inner, float* out) {
  for (int64_t start = 0; start < inner; start += kChunk) {
    float chunk[kChunk];
    for (int i = 0; i < kChunk; i += kLanes) {
      const int64_t at = start + i;
      store(chunk + i, at < inner ? load_some(x + at * stride, inner - at, stride) : Floats{});
    }
    for (int code = 0; code < kCodesPerLane; ++code) {
      for (int lane = 0; lane < kLanes; ++lane) *out++ = chunk[Lookup<T>::element(code, lane)];
    }
  }
}

// Up to kFeatures rows of the weight. Missing ones repeat the last.
struct Panel {
  const uint8_t* codes[kFeatures];
  const float* scales[kFeatures];
  int64_t inner;
  int shift;

  // The scale of each lane's codes, in the chunk that starts at `column`.
  TORCH_TILED_INLINE Floats scales_at(int feature, int64_t column) const {
    const float* const first = scales[feature] + (column >> shift);
#if defined(TORCH_TILED_AVX512)
    return Table(first)[bit_cast<UInts>(lane_numbers() * kCodesPerLane >> shift)];
#elif defined(TORCH_TILED_AVX2)
    const float* const second = first + (kSmallestBlock >> shift);
    return _mm256_blend_ps(splat(*first), splat(*second), 0xf0);
#else
    return splat(*first);
#endif
  }
};

template <typename T, int kRows>
void multiply(const Panel& panel, const Lookup<T>& shared_lookup, const float* x, int64_t x_stride,
              float (*out)[kFeatures]) {
  const Lookup<T> lookup = shared_lookup;      // A copy can stay in registers.
  constexpr int kChains = kRows == 1 ? 2 : 1;  // Of sums, each waiting for its last term.
  Floats sums[kRows][kFeatures] = {};
  const auto add_chunk = [&](int feature, int64_t column,
                             UInts words) __attribute__((always_inline)) {
    // Scaling each row's sum takes fewer multiplications than scaling the weights.
    Floats unscaled[kRows][kChains];
    lookup.each(words, [&](int i, Floats levels) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        const Floats inputs = load(x + row * x_stride + column + i * kLanes);
        Floats& sum = unscaled[row][i % kChains];
        sum = i < kChains ? levels * inputs : fma(levels, inputs, sum);
      }
    });
    const Floats scales = panel.scales_at(feature, column);
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      Floats total = unscaled[row][0];
      for (int chain = 1; chain < kChains; ++chain) total += unscaled[row][chain];
      sums[row][feature] = fma(total, scales, sums[row][feature]);
    }
  };
  const int64_t ahead = max(kFeatures * (panel.inner >> 1), kPrefetchBytes);
  int64_t column = 0;
  for (; column + kChunk <= panel.inner; column += kChunk) {
#pragma GCC unroll 4
    for (int feature = 0; feature < kFeatures; ++feature) {
      const uint8_t* const codes = panel.codes[feature] + (column >> 1);
      __builtin_prefetch(codes + ahead);
      add_chunk(feature, column, load_bits<UInts>(codes));
    }
  }
  if (column < panel.inner) {
#pragma GCC unroll 4
    for (int feature = 0; feature < kFeatures; ++feature) {
      const auto* rest = reinterpret_cast<const float*>(panel.codes[feature] + column / 2);
      __builtin_prefetch(reinterpret_cast<const char*>(rest) + ahead);
      add_chunk(feature, column,
                bit_cast<UInts>(load_some(rest, (panel.inner - column) / kCodesPerLane)));
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kFeatures; ++i) {
    out[i / kFeatures][i % kFeatures] = sum_lanes(sums[i / kFeatures][i % kFeatures]);
  }
}

void nf4_linear(const TensorView& codes, const TensorView& scales, const TensorView& group_scales,
                const TensorView& offset, int64_t block_size, int64_t first,
                const TensorView& levels, const TensorView& x, const TensorView& bias,
                const TensorView& out, const TensorView& scratch_bytes, int64_t workers) {
  require(x.dims == 2 && out.dims == 2 && x.sizes[0] == out.sizes[0] && x.dtype == out.dtype,
          "nf4_linear takes matrices of one height and dtype");
  const int64_t rows = x.sizes[0], inner = x.sizes[1], features = out.sizes[1];
  require(!bias.defined() || (bias.dims == 1 && bias.sizes[0] == features && bias.dtype == x.dtype),
          "nf4_linear takes one bias for each feature");
  const Window weight(codes, scales, group_scales, offset, levels, block_size, first,
                      features * inner);
  require(inner > 0 && inner % block_size == 0 && first % block_size == 0,
          "nf4_linear takes rows of whole blocks");
  Scratch scratch(scratch_bytes);
  const Buffers buffers(scratch, rows, inner, block_size, workers);
  __builtin_memset(buffers.scales, 0, workers * buffers.scales_stride * sizeof(float));
  const int64_t blocks = inner / block_size;

  const auto panel_at = [&](int64_t feature, int64_t count, float* own_scales) {
    const int64_t start = first + feature * inner;
    weight.copy_scales(start >> weight.shift, count * blocks, own_scales);
    Panel panel{{}, {}, inner, weight.shift};
    for (int64_t i = 0; i < kFeatures; ++i) {
      panel.codes[i] = weight.codes_at(start + min(i, count - 1) * inner);
      panel.scales[i] = own_scales + min(i, count - 1) * blocks;
    }
    return panel;
  };

  visit_float(x.dtype, [&]<typename T>(T) {
    for (int64_t row = 0; row < rows; ++row) {
      reorder_row(x.data<T>() + row * x.strides[0], x.strides[1], inner,
                  buffers.x + row * buffers.x_stride);
    }
    // float16 shares float32's kernels.
    using Precision = std::conditional_t<std::is_same_v<T, BFloat16>, T, float>;
    const Lookup<Precision> lookup(weight.levels);
    const auto fill_columns = [&](int64_t feature, int64_t count, float* own_scales) {
      constexpr decltype(&multiply<Precision, 1>) kByRows[] = {
          multiply<Precision, 1>, multiply<Precision, 2>, multiply<Precision, 3>,
          multiply<Precision, 4>};
      const Panel panel = panel_at(feature, count, own_scales);
      for (int64_t top = 0; top < rows; top += kMostRows) {
        const int64_t height = min<int64_t>(kMostRows, rows - top);
        float sums[kMostRows][kFeatures];
        kByRows[height - 1](panel, lookup, buffers.x + top * buffers.x_stride, buffers.x_stride,
                            sums);
        for (int64_t i = 0; i < count; ++i) {
          const float added =
              bias.defined() ? widen(bias.data<T>()[(feature + i) * bias.strides[0]]) : 0;
          T* const column = out.data<T>() + top * out.strides[0] + (feature + i) * out.strides[1];
          for (int64_t row = 0; row < height; ++row) {
            column[row * out.strides[0]] = narrow<T>(sums[row][i] + added);
          }
        }
      }
    };
    const int64_t share =
        min(max(features * inner / workers, kLeastWeightsPerTask), kMostWeightsPerTask);
    const int64_t per_task = round_up(divide_up(share, inner), kFeatures);
    parallel_tasks(divide_up(features, per_task), workers, [&](int64_t task, int64_t worker) {
      const int64_t end = min(features, (task + 1) * per_task);
      for (int64_t feature = task * per_task; feature < end; feature += kFeatures) {
        fill_columns(feature, min<int64_t>(kFeatures, end - feature),
                     buffers.scales + worker * buffers.scales_stride);
      }
    });
  });
}

}  // namespace

TORCH_TILED_KERNEL(nf4_linear_scratch_bytes);
TORCH_TILED_KERNEL(nf4_linear);

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
