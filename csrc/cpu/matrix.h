// A strided matrix inside a tensor, and its packing into the dense form that inner loops read.
#pragma once

#include "cpu/kernel.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {

// Numbers the matrices of a tensor whose last two dimensions are rows and columns.
struct Batch {
  int dims = 0;
  int64_t sizes[kMaxDims] = {};

  explicit Batch(const TensorView& view) : dims(view.dims - 2) {
    for (int dim = 0; dim < dims; ++dim) sizes[dim] = view.sizes[dim];
  }

  int64_t count() const {
    int64_t product = 1;
    for (int dim = 0; dim < dims; ++dim) product *= sizes[dim];
    return product;
  }

  int64_t offset(const TensorView& view, int64_t index) const {
    int64_t elements = 0;
    for (int dim = dims - 1; dim >= 0 && index > 0; index /= sizes[dim--]) {
      elements += index % sizes[dim] * view.strides[dim];
    }
    return elements;
  }
};

template <typename T>
struct Matrix {
  T* start;
  int64_t rows, columns;
  int64_t row_stride, column_stride;

  // The last two dimensions of a tensor, `offset` elements in.
  static Matrix of(const TensorView& view, int64_t offset) {
    const int64_t *sizes = view.sizes + view.dims - 2, *strides = view.strides + view.dims - 2;
    return {view.data<T>() + offset, sizes[0], sizes[1], strides[0], strides[1]};
  }

  T* at(int64_t row, int64_t column) const {
    return start + row * row_stride + column * column_stride;
  }

  // Cut short at the matrix's edges.
  Matrix block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {at(row, column), min(height, rows - row), min(width, columns - column), row_stride,
            column_stride};
  }
  Matrix some_rows(int64_t row, int64_t height) const { return block(row, 0, height, columns); }
  Matrix some_columns(int64_t column, int64_t width) const { return block(0, column, rows, width); }
  Matrix transposed() const { return {start, columns, rows, column_stride, row_stride}; }

  // A vector along a row, with zeros past its end.
  TORCH_TILED_INLINE Vector<Wide<T>> load(int64_t row, int64_t column) const {
    return is_dense_at(column) ? TORCH_TILED_LEVEL::load(at(row, column))
                               : gather(at(row, column), columns - column, column_stride);
  }
  TORCH_TILED_INLINE void store(int64_t row, int64_t column, Vector<Wide<T>> values) const {
    is_dense_at(column) ? TORCH_TILED_LEVEL::store(at(row, column), values)
                        : scatter(at(row, column), values, columns - column, column_stride);
  }

 private:
  bool is_dense_at(int64_t column) const {
    return __builtin_expect(column_stride == 1 && column + kLanesOf<Wide<T>> <= columns, true);
  }

  // Out of line, since inlining them everywhere would double the time to compile.
  __attribute__((noinline)) static Vector<Wide<T>> gather(const T* source, int64_t count,
                                                          int64_t stride) {
    const bool is_expanded = stride == 0 && count >= kLanesOf<Wide<T>>;
    return is_expanded ? splat(widen(*source)) : load_some(source, count, stride);
  }
  __attribute__((noinline)) static void scatter(T* target, Vector<Wide<T>> values, int64_t count,
                                                int64_t stride) {
    store_some(target, values, count, stride);
  }
};

// Fills `height` rows of `target`, `pitch` apart, with `width` values each: those of `source`, and
// zeros beyond it. `width` is a whole number of vectors.
template <typename T>
__attribute__((noinline)) void pack(const Matrix<T> source, Wide<T>* target, int64_t height,
                                    int64_t width, int64_t pitch) {
  using V = Vector<Wide<T>>;
  constexpr int kCount = kCountOf<V>;
  const auto load_or_zero = [](const Matrix<T>& matrix, int64_t row, int64_t column) {
    return row < matrix.rows && column < matrix.columns ? matrix.load(row, column) : V{};
  };
  if (source.row_stride != 1 || source.column_stride <= 1) {
    for (int64_t row = 0; row < height; ++row) {
      for (int64_t column = 0; column < width; column += kCount) {
        store(target + row * pitch + column, load_or_zero(source, row, column));
      }
    }
    return;
  }
  const Matrix<T> flipped = source.transposed();
  for (int64_t column = 0; column < width; column += kCount) {
    for (int64_t row = 0; row < height; row += kCount) {
      V square[kCount];
      for (int i = 0; i < kCount; ++i) square[i] = load_or_zero(flipped, column + i, row);
      transpose(square);
      for (int i = 0; i < min<int64_t>(kCount, height - row); ++i) {
        store(target + (row + i) * pitch + column, square[i]);
      }
    }
  }
}

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
