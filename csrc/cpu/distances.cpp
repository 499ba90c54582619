// Pairwise Manhattan distances.
#include "cpu/kernel.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {
namespace {

// Each worker widens one row of x1 at a time.
float* take_rows(Scratch& scratch, int64_t dims, int64_t workers) {
  return scratch.take<float>(workers * round_up(dims, kLanes));
}

int64_t manhattan_scratch_bytes(int64_t dims, int64_t workers) {
  Scratch scratch;
  take_rows(scratch, dims, workers);
  return scratch.bytes();
}

void manhattan(const TensorView& x1, const TensorView& x2, const TensorView& out,
               const TensorView& scratch_bytes, int64_t workers) {
  require(x1.dims == 2 && x2.dims == 2 && out.dims == 2, "manhattan takes matrices");
  require(x1.dtype == x2.dtype && x1.dtype == out.dtype, "manhattan takes one dtype");
  const int64_t rows = x1.sizes[0], columns = x2.sizes[0], dims = x1.sizes[1];
  require(x2.sizes[1] == dims && out.sizes[0] == rows && out.sizes[1] == columns,
          "manhattan was given mismatched shapes");
  Scratch scratch(scratch_bytes);
  float* const widened = take_rows(scratch, dims, workers);

  visit_float(x1.dtype, [&]<typename T>(T) {
    const auto load_at = [&](const TensorView& x, int64_t row, int64_t dim) {
      const T* source = x.data<T>() + row * x.strides[0] + dim * x.strides[1];
      return load_some(source, dims - dim, x.strides[1]);
    };
    parallel_tasks(rows, workers, [&](int64_t row, int64_t worker) {
      float* const own = widened + worker * round_up(dims, kLanes);
      for (int64_t dim = 0; dim < dims; dim += kLanes) store(own + dim, load_at(x1, row, dim));
      for (int64_t column = 0; column < columns; ++column) {
        Floats sum = {};
        for (int64_t dim = 0; dim < dims; dim += kLanes) {
          sum += abs(load(own + dim) - load_at(x2, column, dim));
        }
        out.data<T>()[row * out.strides[0] + column * out.strides[1]] = narrow<T>(sum_lanes(sum));
      }
    });
  });
}

}  // namespace

TORCH_TILED_KERNEL(manhattan_scratch_bytes);
TORCH_TILED_KERNEL(manhattan);

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
