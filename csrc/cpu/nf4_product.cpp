// x @ weight.T + bias, or x @ weight, for many rows of x. A BLAS would first need the weight dense,
// and then pack it. Here each task decodes a few columns straight into the form that it reads.
#include "cpu/matrix.h"
#include "cpu/nf4_lookup.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {
namespace {

using namespace nf4;

// A patch of the result stays in registers, and a task's panel of the weight in L2.
constexpr int kPatchRows = 6, kPatchVectors = kVectorRegisters / 8;
constexpr int kPatchColumns = kPatchVectors * kLanes;
constexpr int kPanelColumns = kPatchColumns > kSmallestBlock ? kPatchColumns : kSmallestBlock;
constexpr int64_t kTransposedDepth = 128;

struct Workspace {
  Workspace(Scratch& scratch, int64_t depth)
      : panel(scratch.take<float>(depth * kPanelColumns)),
        rows(scratch.take<float>(kPanelColumns * kTransposedDepth)) {}

  float* panel;  // `depth` rows of kPanelColumns.
  float* rows;   // Part of the panel, before it is transposed.
};

int64_t nf4_product_scratch_bytes_each(int64_t depth) {
  Scratch measure;
  Workspace(measure, depth);
  return measure.bytes();
}

void multiply_patch(const Matrix<float>& x, const float* panel, const Matrix<float>& bias,
                    const Matrix<float>& out) {
  const float* rows[kPatchRows];  // Missing ones repeat the last.
  for (int row = 0; row < kPatchRows; ++row) rows[row] = x.at(min<int64_t>(row, x.rows - 1), 0);
  Floats sums[kPatchRows * kPatchVectors] = {};
#pragma GCC unroll 4
  for (int64_t k = 0; k < x.columns; ++k) {
#pragma GCC unroll 24
    for (int i = 0; i < kPatchRows * kPatchVectors; ++i) {
      sums[i] = fma(splat(rows[i / kPatchVectors][k]),
                    load(panel + k * kPanelColumns + i % kPatchVectors * kLanes), sums[i]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kPatchRows * kPatchVectors; ++i) {
    const int row = i / kPatchVectors, column = i % kPatchVectors * kLanes;
    if (row >= out.rows || column >= out.columns) continue;
    out.store(row, column, bias.start ? sums[i] + bias.load(0, column) : sums[i]);
  }
}

// The matrix that x is multiplied by: the weight if `is_reversed`, and else its transpose.
struct Factor {
  Window weight;
  BlockDecoder<float> decoder;
  int64_t first, depth, width;
  bool is_reversed;

  // Fills the panel with `count` columns from `left` on, and zeros beside them.
  void decode(int64_t left, int64_t count, const Workspace& space) const {
    if (is_reversed) {
      if (count < kPanelColumns)
        __builtin_memset(space.panel, 0, depth * kPanelColumns * sizeof(float));
      for (int64_t k = 0; k < depth; ++k) {
        const int64_t start = first + k * width + left;
        decode_range(weight, decoder, start, start + count, space.panel + k * kPanelColumns);
      }
      return;
    }
    for (int64_t k = 0; k < depth; k += kTransposedDepth) {
      const int64_t length = min(kTransposedDepth, depth - k);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t start = first + (left + i) * depth + k;
        decode_range(weight, decoder, start, start + length, space.rows + i * kTransposedDepth);
      }
      pack(Matrix<float>{space.rows, length, count, 1, kTransposedDepth},
           space.panel + k * kPanelColumns, length, kPanelColumns, kPanelColumns);
    }
  }
};

// `out` and `bias` start at `first_column` of a result that is `width` wide. `scratch` has a row
// for each worker.
void nf4_product(const TensorView& codes, const TensorView& scales, const TensorView& group_scales,
                 const TensorView& offset, int64_t block_size, int64_t first,
                 const TensorView& levels, bool is_reversed, int64_t width, int64_t first_column,
                 const TensorView& input, const TensorView& bias, const TensorView& result,
                 const TensorView& scratch) {
  require(input.dims == 2 && result.dims == 2 && scratch.dims == 2 && input.contiguous() &&
              input.dtype == DType::kFloat32 && result.dtype == DType::kFloat32,
          "nf4_product takes float32 matrices, of which the input is contiguous");
  const auto x = Matrix<float>::of(input, 0), out = Matrix<float>::of(result, 0);
  require(x.rows == out.rows && first_column >= 0 && first_column + out.columns <= width,
          "the result of nf4_product does not fit its operands");
  Matrix<float> added{};
  if (bias.defined()) {
    require(bias.dims == 1 && bias.sizes[0] == out.columns && bias.dtype == DType::kFloat32,
            "nf4_product takes one bias for each column");
    added = {bias.data<float>(), 1, out.columns, 0, bias.strides[0]};
  }
  const Window weight(codes, scales, group_scales, offset, levels, block_size, first,
                      x.columns * width);
  const Factor factor{weight,     BlockDecoder<float>(weight.levels), first, x.columns, width,
                      is_reversed};

  const int64_t tasks = divide_up(out.columns, kPanelColumns);
  parallel_tasks(tasks, scratch.sizes[0], [&](int64_t task, int64_t worker) {
    Scratch own = Scratch::of_worker(scratch, worker);
    const Workspace space(own, x.columns);
    const int64_t left = task * kPanelColumns;
    const int64_t right = min(left + kPanelColumns, out.columns);
    factor.decode(first_column + left, right - left, space);
    for (int64_t row = 0; row < x.rows; row += kPatchRows) {
      for (int64_t column = left; column < right; column += kPatchColumns) {
        multiply_patch(x.some_rows(row, kPatchRows), space.panel + (column - left),
                       added.start ? added.some_columns(column, kPatchColumns) : added,
                       out.block(row, column, kPatchRows, kPatchColumns));
      }
    }
  });
}

}  // namespace

TORCH_TILED_KERNEL(nf4_product_scratch_bytes_each);
TORCH_TILED_KERNEL(nf4_product);

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
