// Euclidean distances as |a|^2 + |b|^2 - 2ab, in float32, for one block of the result.
#pragma once

#include "cpu/core/blas.h"
#include "cpu/distances/centring.h"
#include "cpu/distances/norms.h"
#include "cpu/patch.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {

// Of one pass. It is the most terms that are added one after another, which bounds their error.
inline constexpr int64_t kDepth = 128;

// Points with an origin subtracted, `kDepth` dimensions at a time.
struct Centred {
  float* points = nullptr;
  double* running_norms = nullptr;
  float* squared_norms = nullptr;  // Of the dimensions so far.

  Centred() = default;
  Centred(Scratch& scratch, int64_t count)
      : points(scratch.take<float>(count * kDepth)),
        running_norms(scratch.take<double>(count)),
        squared_norms(scratch.take<float>(count)) {}

  // Pads the points with zeros to `count`. False if a norm is NaN, or so large that sums overflow.
  bool fill(const Matrix<float> source, int64_t count, const float* origin, bool is_first) const {
    bool are_in_range = true;
    for (int64_t row = 0; row < source.rows; ++row) {
      float* const target = points + row * kDepth;
      const auto put = [&](int64_t dim, Floats moved) { store(target + dim, moved); };
      running_norms[row] = (is_first ? 0 : running_norms[row]) + centre(source, row, origin, put);
      squared_norms[row] = static_cast<float>(running_norms[row]);
      are_in_range &= squared_norms[row] < __FLT_MAX__ / 8;
    }
    for (int64_t row = source.rows; row < count; ++row) {
      __builtin_memset(points + row * kDepth, 0, kDepth * sizeof(float));
      squared_norms[row] = 0;
    }
    return are_in_range;
  }
};

struct ProductRoom {
  Centred first, second;
  float* blas_products = nullptr;

  ProductRoom() = default;
  ProductRoom(Scratch& scratch, int64_t rows, int64_t columns)
      : first(scratch, rows),
        second(scratch, columns),
        blas_products(scratch.take<float>(has_blas() ? rows * columns : 0)) {}
};

struct ProductBlock {
  Matrix<float> x1, x2;
  const TensorView& out;
  int64_t out_offset;
  ProductRoom room;
  float* panels;         // For each kPatchColumns points of x2, their coordinates dim by dim.
  Total<float>* totals;  // The products so far, patch by patch, if they take several passes.
  int64_t retries = 0;

  // False if it gave up, because the products overflow, or cancel in too many pairs.
  bool compute() {
    const int64_t height = round_up(x1.rows, kPatchRows), width = round_up(x2.rows, kPatchColumns);
    for (int64_t dim = 0; dim < x1.columns; dim += kDepth) {
      const int64_t depth = min(kDepth, x1.columns - dim);
      float origin[kDepth];
      find_origin(x2.some_columns(dim, kDepth), origin);
      if (!room.first.fill(x1.some_columns(dim, kDepth), height, origin, dim == 0) ||
          !room.second.fill(x2.some_columns(dim, kDepth), width, origin, dim == 0)) {
        return false;
      }
      if (has_blas()) {
        blas_multiply({room.first.points, kDepth}, {room.second.points, kDepth, true},
                      {height, depth, width}, room.blas_products, width);
      } else {
        const Matrix<float> others{room.second.points, depth, width, 1, kDepth};
        for (int64_t column = 0; column < width; column += kPatchColumns) {
          pack(others.some_columns(column, kPatchColumns), panels + column * depth, depth,
               kPatchColumns, kPatchColumns);
        }
      }
      for (int64_t row = 0; row < height; row += kPatchRows) {
        add_strip(row, width, dim, depth);
        if (retries * kPairsForEachRetry > (row + kGraceRows) * x2.rows) return false;
      }
    }
    return true;
  }

 private:
  // Once more than one pair in this many has been computed again, differences are the faster form.
  static constexpr int64_t kPairsForEachRetry = 24, kGraceRows = 3 * kPatchRows;

  __attribute__((noinline)) void add_strip(int64_t row, int64_t width, int64_t dim, int64_t depth) {
    const bool uses_blas = has_blas(), is_last = dim + depth == x1.columns;
    const Matrix<float> results = Matrix<float>::of(out, out_offset);
    const bool is_plain =
        out.dtype == DType::kFloat32 && results.column_stride == 1 && row + kPatchRows <= x1.rows;
    for (int64_t column = 0; column < width; column += kPatchColumns) {
      const bool stores_at_once = is_last && is_plain && column + kPatchColumns <= x2.rows;
      if (stores_at_once) {  // So that the cache misses overlap with the arithmetic.
        for (int r = 0; r < kPatchRows; ++r) {
          __builtin_prefetch(results.at(row + r, column + kPatchColumns - 1), 1);
        }
      }
      Patch sums = {};
      if (uses_blas) {
        const float* const corner = room.blas_products + row * width + column;
        for_each_vector([&](int r, int v) { sums[r][v] = load(corner + r * width + v * kLanes); });
      } else {
        multiply_patch<kDepth>(room.first.points + row * kDepth, panels + column * depth, depth,
                               sums);
      }
      if (x1.columns > kDepth) {
        Total<float>* const own = totals + (row * width + column * kPatchRows) / kLanes;
        for_each_vector([&](int r, int v) __attribute__((always_inline)) {
          Total<float>& total = own[r * kPatchVectors + v];
          if (dim == 0) total = Total<float>{};
          total.add<PlainSum<float>>(sums[r][v]);
          sums[r][v] = total.value;
        });
        if (!is_last) continue;
      }
      Patch products;  // Indexing `sums` with a variable would keep it out of registers.
      for_each_vector([&](int r, int v) { products[r][v] = sums[r][v]; });
      if (stores_at_once) {
        float* const corner = results.at(row, column);
        Floats least = splat(__FLT_MAX__);
        for_each_vector([&](int r, int v) __attribute__((always_inline)) {
          const auto [squares, margin] = squared(sums[r][v], row + r, column + v * kLanes);
          store(corner + r * results.row_stride + v * kLanes, sqrt(squares));
          least = min(least, margin);
        });
        if (all(least >= kLeastSum<float>)) continue;
      }
      finish_any(products, row, column);
    }
  }

  struct Squares {
    Floats values, margins;  // A margin under kLeastSum has cancelled or underflowed.
  };

  TORCH_TILED_INLINE Squares squared(Floats products, int64_t row, int64_t column) const {
    const Floats norms = room.first.squared_norms[row] + load(room.second.squared_norms + column);
    const Floats squares = fma(splat(-2.0f), products, norms);
    return {squares, fma(splat(-kTrustedShare), norms, squares)};
  }

  __attribute__((noinline)) void finish_any(const Patch& products, int64_t first_row,
                                            int64_t first_column) {
    visit_float(out.dtype, [&]<typename Out>(Out) {
      const Matrix<Out> results = Matrix<Out>::of(out, out_offset).block(0, 0, x1.rows, x2.rows);
      for (int64_t r = 0, row = first_row; r < kPatchRows && row < x1.rows; ++r, ++row) {
        for (int64_t v = 0, column = first_column; v < kPatchVectors && column < x2.rows;
             ++v, column += kLanes) {
          const auto [squares, margins] = squared(products[r][v], row, column);
          Floats distances = sqrt(squares);
          for (uint32_t left = mask_bits(margins < kLeastSum<float>); left != 0; left &= left - 1) {
            const int lane = __builtin_ctz(left);
            if (column + lane >= x2.rows) break;
            distances[lane] = distance(EuclideanNorm<float>{}, x1.some_rows(row, 1),
                                       x2.some_rows(column + lane, 1));
            ++retries;
          }
          results.store(row, column, distances);
        }
      }
    });
  }
};

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
