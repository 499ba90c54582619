// x @ weight.T + bias for a few rows of x, straight from the packed weight.
//
// A vector of packed bytes holds eight codes in each lane, and a shift brings one of them down. So
// the weight is never put in order: x is, once, to match it.
#include "cpu/nf4.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {
namespace {

using namespace nf4;

constexpr int kCodesPerLane = 8;
constexpr int kChunk = kCodesPerLane * kLanes;   // The elements in one vector of bytes.
constexpr int kFeatures = kVectorRegisters / 8;  // Rows of the weight in registers at once.
constexpr int kMostRows = 4;                     // And of x.
constexpr int64_t kWeightsPerTask = 1 << 18;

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
      for (int lane = 0; lane < kLanes; ++lane) *out++ = chunk[lane * kCodesPerLane + code];
    }
  }
}

// Up to kFeatures rows of the weight. Missing ones repeat the last.
struct Panel {
  const uint8_t* codes[kFeatures];
  const float* scales[kFeatures];
  const float* levels;
  int64_t inner;
  int shift;

  // The scale of each lane's codes, in the chunk that starts at `column`.
  TORCH_TILED_INLINE Floats scales_at(int feature, int64_t column) const {
    const float* const first = scales[feature] + (column >> shift);
    if constexpr (kChunk == kSmallestBlock) return splat(*first);
    const Ints blocks = lane_numbers() * kCodesPerLane >> shift;
    if constexpr (kLanes == kLevels) return Table(first)[bit_cast<UInts>(blocks)];
    return blocks == 0 ? splat(first[0]) : splat(first[1]);
  }
};

template <int kRows>
TORCH_TILED_INLINE void add_chunk(const Panel& panel, const Table& table, int64_t column,
                                  const UInts (&words)[kFeatures], const float* x, int64_t x_stride,
                                  Floats (&sums)[kRows][kFeatures]) {
  // One row is cheaper scaled after its sum, and several are cheaper with the weight scaled.
  Floats scales[kFeatures], unscaled[kFeatures] = {};
#pragma GCC unroll 4
  for (int feature = 0; feature < kFeatures; ++feature) {
    scales[feature] = panel.scales_at(feature, column);
  }
#pragma GCC unroll 8
  for (int code = 0; code < kCodesPerLane; ++code) {
    const float* const inputs = x + column + code * kLanes;
#pragma GCC unroll 4
    for (int feature = 0; feature < kFeatures; ++feature) {
      const Floats levels = table[words[feature] >> nibble_shift(code)];
      if constexpr (kRows == 1) {
        unscaled[feature] = fma(levels, load(inputs), unscaled[feature]);
      } else {
        const Floats weights = levels * scales[feature];
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          sums[row][feature] = fma(weights, load(inputs + row * x_stride), sums[row][feature]);
        }
      }
    }
  }
  if constexpr (kRows == 1) {
#pragma GCC unroll 4
    for (int feature = 0; feature < kFeatures; ++feature) {
      sums[0][feature] = fma(unscaled[feature], scales[feature], sums[0][feature]);
    }
  }
}

template <int kRows>
void multiply(const Panel& panel, const float* x, int64_t x_stride, float (*out)[kFeatures]) {
  const Table table(panel.levels);
  Floats sums[kRows][kFeatures] = {};
  int64_t column = 0;
  for (; column + kChunk <= panel.inner; column += kChunk) {
    UInts words[kFeatures];
#pragma GCC unroll 4
    for (int feature = 0; feature < kFeatures; ++feature) {
      words[feature] = load_bits<UInts>(panel.codes[feature] + column / 2);
    }
    add_chunk(panel, table, column, words, x, x_stride, sums);
  }
  if (column < panel.inner) {
    UInts words[kFeatures];
#pragma GCC unroll 4
    for (int feature = 0; feature < kFeatures; ++feature) {
      const auto* rest = reinterpret_cast<const float*>(panel.codes[feature] + column / 2);
      words[feature] = bit_cast<UInts>(load_some(rest, (panel.inner - column) / kCodesPerLane));
    }
    add_chunk(panel, table, column, words, x, x_stride, sums);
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
    Panel panel{{}, {}, weight.levels, inner, weight.shift};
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
    const auto fill_columns = [&](int64_t feature, int64_t count, float* own_scales) {
      constexpr decltype(&multiply<1>) kByRows[] = {multiply<1>, multiply<2>, multiply<3>,
                                                    multiply<4>};
      const Panel panel = panel_at(feature, count, own_scales);
      for (int64_t top = 0; top < rows; top += kMostRows) {
        const int64_t height = min<int64_t>(kMostRows, rows - top);
        float sums[kMostRows][kFeatures];
        kByRows[height - 1](panel, buffers.x + top * buffers.x_stride, buffers.x_stride, sums);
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
    const int64_t per_task = round_up(divide_up(kWeightsPerTask, inner), kFeatures);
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
