// out = beta * addend + alpha * a @ b, summed in float32. Half types are widened as they are packed
// and rounded as they are stored, which a BLAS could only do in passes of their own.
#include "cpu/matrix.h"
#include "cpu/patch.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {
namespace {

// A patch of the result stays in registers, a strip of `a` in L1, and a block of `b` in L2.
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockColumns = 512;
constexpr int64_t kBlockRows = 128 * kPatchRows;
// A transposed `a` is packed as it lies, in bands that are whole strips and whole vectors.
constexpr int64_t kBandRows = kPatchRows / 2 * kLanes;

struct Workspace {
  float* strip;     // kPatchRows rows of kBlockDepth, or kBlockDepth columns of a band.
  float* panels;    // For each kPatchColumns columns of `b`, their rows one after another.
  Patch* partials;  // A block's sums so far, if the inner dimension takes several passes.

  Workspace(Scratch& scratch, int64_t inner)
      : strip(scratch.take<float>(kBandRows * kBlockDepth)),
        panels(scratch.take<float>(min(inner, kBlockDepth) * kBlockColumns)),
        partials(scratch.take<Patch>(
            inner > kBlockDepth ? kBlockRows / kPatchRows * (kBlockColumns / kPatchColumns) : 0)) {}
};

template <typename T>
struct Block {
  Matrix<T> a, b, addend, out;
  float alpha, beta;

  template <bool kIsTransposed>
  void multiply(const Workspace& workspace) const {
    const int64_t rows = out.rows, columns = out.columns, inner = a.columns;
    for (int64_t k = 0; k < inner; k += kBlockDepth) {
      const int64_t depth = min(kBlockDepth, inner - k);
      for (int64_t column = 0; column < columns; column += kPatchColumns) {
        pack(b.block(k, column, depth, kPatchColumns), workspace.panels + column * depth, depth,
             kPatchColumns, kPatchColumns);
      }
      Patch* partial = workspace.partials;
      for (int64_t row = 0; row < rows; row += kPatchRows) {
        const float* strip = workspace.strip + (kIsTransposed ? row % kBandRows : 0);
        if (!kIsTransposed) {
          pack(a.block(row, k, kPatchRows, depth), workspace.strip, kPatchRows,
               round_up(depth, kLanes), kBlockDepth);
        } else if (row % kBandRows == 0) {
          pack(a.block(row, k, kBandRows, depth).transposed(), workspace.strip, depth, kBandRows,
               kBandRows);
        }
        for (int64_t column = 0; column < columns; column += kPatchColumns) {
          Patch sums = {};
          multiply_patch<kIsTransposed ? 1 : kBlockDepth, kIsTransposed ? kBandRows : 1>(
              strip, workspace.panels + column * depth, depth, sums);
          if (k > 0) for_each_vector([&](int r, int v) { sums[r][v] += (*partial)[r][v]; });
          if (k + depth < inner) {
            for_each_vector([&](int r, int v) { (*partial)[r][v] = sums[r][v]; });
          } else {
            finish(sums, row, column);
          }
          if (inner > kBlockDepth) ++partial;
        }
      }
    }
  }

  TORCH_TILED_INLINE void finish(const Patch& sums, int64_t row, int64_t column) const {
    const bool is_whole = row + kPatchRows <= out.rows && column + kPatchColumns <= out.columns;
    if (is_whole && out.column_stride == 1 && !addend.start) {
      T* const corner = out.at(row, column);
      const int64_t stride = out.row_stride;
      const Floats scale = splat(alpha);
      for_each_vector(
          [&](int r, int v) { store(corner + r * stride + v * kLanes, scale * sums[r][v]); });
      return;
    }
    if (is_whole && out.column_stride == 1 && addend.column_stride == 1) {
      for_each_vector([&](int r, int v) {
        const int64_t at = column + v * kLanes;
        store(out.at(row + r, at), alpha * sums[r][v] + beta * load(addend.at(row + r, at)));
      });
      return;
    }
    Patch spilled;  // Indexing `sums` with a variable would keep it out of registers.
    for_each_vector([&](int r, int v) { spilled[r][v] = sums[r][v]; });
    finish_any(spilled, row, column);
  }

  void finish_any(const Patch& sums, int64_t row, int64_t column) const {
    for (int r = 0; r < kPatchRows && row + r < out.rows; ++r) {
      for (int v = 0; v < kPatchVectors && column + v * kLanes < out.columns; ++v) {
        Floats values = alpha * sums[r][v];
        if (addend.start) values += beta * addend.load(row + r, column + v * kLanes);
        out.store(row + r, column + v * kLanes, values);
      }
    }
  }
};

int64_t multiply_scratch_bytes_each(int64_t inner) {
  Scratch measure;
  Workspace(measure, inner);
  return measure.bytes();
}

// All are 3-D and of one dtype; `addend` may be None. `scratch` has a row for each worker.
void multiply(const TensorView& a, const TensorView& b, const TensorView& addend,
              const TensorView& out, double alpha, double beta, const TensorView& scratch) {
  require(a.dims == 3 && b.dims == 3 && out.dims == 3 && scratch.dims == 2, "wrong ndim");
  require(a.dtype == out.dtype && b.dtype == out.dtype, "the dtypes differ");
  require(!addend.defined() || (addend.dims == 3 && addend.dtype == out.dtype), "wrong addend");
  const int64_t rows = out.sizes[1], columns = out.sizes[2], inner = a.sizes[2];
  require(a.sizes[1] == rows && b.sizes[2] == columns && b.sizes[1] == inner, "shapes differ");
  require(a.sizes[0] == out.sizes[0] && b.sizes[0] == out.sizes[0], "batches differ");
  require(!addend.defined() || addend.numel() == out.numel(), "the addend is not expanded");
  require(inner > 0, "the inner dimension is empty");
  if (out.numel() == 0) return;

  const int64_t workers = scratch.sizes[0];
  const int64_t across = divide_up(columns, kBlockColumns);
  // Shorter blocks pack `b` more often, but leave no thread idle.
  const int64_t wanted = min(divide_up(2 * workers, out.sizes[0] * across), divide_up(rows, 48));
  const int64_t block_rows =
      round_up(divide_up(rows, max(wanted, divide_up(rows, kBlockRows))), kPatchRows);
  const int64_t block_columns = round_up(divide_up(columns, across), kPatchColumns);
  const int64_t down = divide_up(rows, block_rows);

  visit_float(out.dtype, [&]<typename T>(T) {
    parallel_tasks(out.sizes[0] * across * down, workers, [&](int64_t task, int64_t worker) {
      // Neighbouring tasks take different rows, so that threads do not fault in the same pages.
      const int64_t row = task % down * block_rows, batch = task / down / across;
      const int64_t column = task / down % across * block_columns;
      if (column >= columns) return;
      Scratch own = Scratch::of_worker(scratch, worker);
      const auto matrix = [&](const TensorView& view) {
        return Matrix<T>::of(view, batch * view.strides[0]);
      };
      const auto part = [&](const TensorView& view) {
        return view.defined() ? matrix(view).block(row, column, block_rows, block_columns)
                              : Matrix<T>{};
      };
      const Block<T> block{matrix(a).some_rows(row, block_rows),
                           matrix(b).some_columns(column, block_columns),
                           part(addend),
                           part(out),
                           static_cast<float>(alpha),
                           static_cast<float>(beta)};
      const Workspace workspace(own, inner);
      const bool is_transposed = block.a.row_stride == 1 && block.a.column_stride > 1;
      is_transposed ? block.template multiply<true>(workspace)
                    : block.template multiply<false>(workspace);
    });
  });
}

bool is_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace

TORCH_TILED_KERNEL(multiply_scratch_bytes_each);
TORCH_TILED_KERNEL(multiply);
TORCH_TILED_KERNEL(is_amd);

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
