// The gradient of pairwise distances, from the differences themselves, so that nothing cancels.
#include "cpu/norms.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {
namespace {

// One vector of dimensions of a few points of x1 stays in registers, with its gradient. A block of
// weights stays in L1.
constexpr int kPatchRows = kVectorRegisters == 32 ? 8 : 6;
constexpr int64_t kBlockRows = 48, kBlockColumns = 64, kBlockDims = 1024;
constexpr int64_t kLeastTaskWork = 1 << 19;

// `size` with the sign of `difference`, or the difference itself if that is 0 or NaN.
template <typename V>
TORCH_TILED_INLINE V signed_like(V difference, V size) {
  return difference > 0 ? size : (difference < 0 ? -size : difference);
}

// The weights and lengths of a block of pairs.
template <typename T>
struct Weights {
  alignas(64) T weights[kBlockRows * kBlockColumns];
  alignas(64) T lengths[kBlockRows * kBlockColumns];
  int64_t height;

  void fill(const Matrix<T>& grad) {
    height = round_up(grad.rows, kPatchRows);
    pack(grad, weights, height, kBlockColumns, kBlockColumns);
  }

  // A pair at distance 0 has no gradient, whatever its weight.
  void fill_lengths(const Matrix<T>& distances) {
    pack(distances, lengths, height, kBlockColumns, kBlockColumns);
    for (int64_t i = 0; i < height * kBlockColumns; i += kLanesOf<T>) {
      const Vector<T> length = load(lengths + i);
      store(weights + i, length == 0 ? Vector<T>{} : load(weights + i));
      store(lengths + i, length == 0 ? splat<T>(1) : length);
    }
  }

  // Divides each weight by its length, unless some quotient might leave the range of T.
  bool divide() {
    Vector<T> least = splat<T>(1), most = least;
    for (int64_t i = 0; i < height * kBlockColumns; i += kLanesOf<T>) {
      least = min(load(lengths + i), least);
      most = max(load(lengths + i), most);
    }
    if (min_lanes(least) < T{0x1p-32} || max_lanes(most) > T{0x1p32}) return false;
    for (int64_t i = 0; i < height * kBlockColumns; i += kLanesOf<T>) {
      store(weights + i, load(weights + i) / load(lengths + i));
    }
    return true;
  }
};

// Adds `weight * slope(difference, length)` of each pair to the gradient of its point of x1.
template <typename T, typename Slope>
__attribute__((noinline)) void add_terms(const Matrix<T> x1, const Matrix<T> x2,
                                         const Weights<T>& block, const Matrix<T> out,
                                         const Slope slope) {
  using V = Vector<T>;
  for (int64_t dim = 0; dim < x1.columns; dim += kLanesOf<T>) {
    V others[kBlockColumns];
    for (int64_t column = 0; column < x2.rows; ++column) others[column] = x2.load(column, dim);
    for (int64_t row = 0; row < x1.rows; row += kPatchRows) {
      V points[kPatchRows], sums[kPatchRows] = {}, totals[kPatchRows];
#pragma GCC unroll 1
      for (int r = 0; r < kPatchRows; ++r) points[r] = x1.load(min(row + r, x1.rows - 1), dim);
      for (int64_t column = 0; column < x2.rows; ++column) {
#pragma GCC unroll 8
        for (int r = 0; r < kPatchRows; ++r) {
          const int64_t pair = (row + r) * kBlockColumns + column;
          sums[r] = fma(splat(block.weights[pair]),
                        slope(points[r] - others[column], block.lengths + pair), sums[r]);
        }
      }
      // Indexing `sums` with a variable would keep it out of registers.
#pragma GCC unroll 8
      for (int r = 0; r < kPatchRows; ++r) totals[r] = sums[r];
      for (int64_t r = row; r < min(row + kPatchRows, x1.rows); ++r) {
        out.store(r, dim, out.load(r, dim) + totals[r - row]);
      }
    }
  }
}

template <typename T>
void add_block(const Matrix<T>& x1, const Matrix<T>& x2, const Matrix<T>& grad,
               const Matrix<T>& distances, const Matrix<T>& out, double p) {
  using V = Vector<T>;
  Weights<T> block;
  const auto add = [&](const auto& slope) { add_terms(x1, x2, block, out, slope); };
  block.fill(grad);
  if (p == 1) return add([](V difference, const T*) { return signed_like(difference, V{} + 1); });
  block.fill_lengths(distances);
  if (p == 2) {
    if (block.divide()) return add([](V difference, const T*) { return difference; });
    return add([](V difference, const T* length) { return difference / *length; });
  }
  if (p > DBL_MAX) {
    return add([](V difference, const T* length) {
      return signed_like(difference, abs(difference) == *length ? V{} + 1 : V{});
    });
  }
  if constexpr (std::is_same_v<T, float>) {
    add([power = Power(p - 1)](V difference, const T* length) {
      return signed_like(difference, power(abs(difference) / *length));
    });
  } else {
    fail("no float64 kernel takes this p");
  }
}

template <typename T>
void add_blocks(const TensorView& x1, const TensorView& x2, const TensorView& grad,
                const TensorView& distances, const TensorView& out, double p) {
  const Batch kept(out);
  Batch summed(grad);
  for (int dim = 0; dim < kept.dims; ++dim) summed.sizes[dim] /= kept.sizes[dim];
  const int last = out.dims - 1;
  const int64_t rows = out.sizes[last - 1], dims = out.sizes[last], columns = grad.sizes[last];
  const int64_t across = divide_up(dims, kBlockDims);
  const int64_t wanted = divide_up(thread_count(), kept.count() * across);
  const int64_t block_rows = min(round_up(divide_up(rows, wanted), kPatchRows), kBlockRows);
  const int64_t down = divide_up(rows, block_rows);
  const int64_t work = summed.count() * block_rows * columns * (min(dims, kBlockDims) + 16);

  // Each task owns a part of the result, so the order of its sums is fixed.
  const auto add_to_part = [&](int64_t index) {
    const int64_t dim = index % across * kBlockDims, row = index / across % down * block_rows;
    const int64_t matrix = index / across / down;
    const Matrix<T> part =
        Matrix<T>::of(out, kept.offset(out, matrix)).block(row, dim, block_rows, kBlockDims);
    for (int64_t term = 0; term < summed.count(); ++term) {
      const auto of = [&](const TensorView& view) {
        return Matrix<T>::of(view, kept.offset(view, matrix) + summed.offset(view, term));
      };
      const Matrix<T> points = of(x1).block(row, dim, block_rows, kBlockDims), others = of(x2);
      const Matrix<T> weights = of(grad), lengths = distances.defined() ? of(distances) : weights;
      for (int64_t column = 0; column < columns; column += kBlockColumns) {
        add_block(points, others.block(column, dim, kBlockColumns, kBlockDims),
                  weights.block(row, column, block_rows, kBlockColumns),
                  lengths.block(row, column, block_rows, kBlockColumns), part, p);
      }
    }
  };
  parallel_ranges(kept.count() * down * across, divide_up(kLeastTaskWork, work),
                  [&](int64_t begin, int64_t end) {
                    for (int64_t index = begin; index < end; ++index) add_to_part(index);
                  });
}

// Adds the gradient of x1 to `out`, summing along batch dimensions where that has length 1. All
// have one dtype. `distances` is shaped like `grad`, and may be None for p = 1.
void add_distances_gradient(const TensorView& x1, const TensorView& x2, const TensorView& grad,
                            const TensorView& distances, const TensorView& out, double p) {
  require(p > 0 && (p == 1 || distances.defined()), "p must be positive, with its distances");
  require_pairs(x1, x2, grad);
  if (distances.defined()) require_pairs(x1, x2, distances);
  require(grad.dtype == x1.dtype && out.dtype == x1.dtype &&
              (!distances.defined() || distances.dtype == x1.dtype),
          "the dtypes differ");
  require(out.dims == x1.dims, "wrong ranks");
  for (int dim = 0; dim < out.dims; ++dim) {
    require(out.sizes[dim] == x1.sizes[dim] || (out.sizes[dim] == 1 && dim < out.dims - 2),
            "the gradient has the wrong shape");
  }
  if (grad.numel() == 0) return;
  if (x1.dtype == DType::kFloat32) return add_blocks<float>(x1, x2, grad, distances, out, p);
  add_blocks<double>(x1, x2, grad, distances, out, p);
}

}  // namespace

TORCH_TILED_KERNEL(add_distances_gradient);

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
