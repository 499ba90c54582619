// Pairwise distances under every p-norm.
#include "cpu/core/blas.h"
#include "cpu/norms.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {
namespace {

// As in backends/cpu/distances.py, which chooses.
enum class Form {
  kPairs,        // One pair at a time, with nothing packed.
  kDifferences,  // A patch of pairs at a time.
  kProducts,     // |a|^2 + |b|^2 - 2ab of centred points, for p = 2 in float32.
};

// A patch of pairs stays in registers, a strip of x1 in L1, and a block of x2 in L2.
constexpr int kPatchRows = 6;
constexpr int kPatchVectors = kVectorRegisters / 8;
template <typename T>
constexpr int kPatchColumns = kPatchVectors * kLanesOf<T>;
constexpr int64_t kBlockRows = 480, kBlockColumns = 512;
// Also the most terms that are added one after another, which bounds the rounding error.
constexpr int64_t kDepth = 128;

// Products cancel in a pair whose squared distance is under this share of its squared norms.
constexpr float kTrustedShare = 0.25f;
// Once more than one pair in this many has been computed again, differences are the faster form.
constexpr int64_t kPairsForEachRetry = 24, kGraceRows = 12;
constexpr int64_t kOriginSamples = 32;
constexpr int64_t kLeastTaskWork = 1 << 19;

struct InnerProduct : PlainSum<float> {
  static V add(V sum, V a, V b) { return fma(a, b, sum); }
};

// A norm that needs registers of its own takes a patch in parts.
template <typename Norm>
constexpr int kRowsAtOnce = kPatchRows / 2;
template <typename T>
constexpr int kRowsAtOnce<EuclideanNorm<T>> = kPatchRows;
template <>
constexpr int kRowsAtOnce<InnerProduct> = kPatchRows;
template <>
constexpr int kRowsAtOnce<PowerNorm> = 1;

template <int kRows, typename Body>
TORCH_TILED_INLINE void for_each_vector(const Body& body) {
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kPatchVectors; ++vector) body(row, vector);
  }
}

template <typename T, typename Norm>
__attribute__((noinline)) void sum_patch(const Norm norm, const T* strip, const T* panel,
                                         int64_t depth, T* result, int64_t pitch) {
  Vector<T> sums[kRowsAtOnce<Norm>][kPatchVectors] = {};
  const T* const end = strip + depth;
  do {
    for_each_vector<kRowsAtOnce<Norm>>([&](int row, int vector) __attribute__((always_inline)) {
      sums[row][vector] = norm.add(sums[row][vector], splat(strip[row * kDepth]),
                                   load(panel + vector * kLanesOf<T>));
    });
    panel += kPatchColumns<T>;
  } while (++strip < end);
  for_each_vector<kRowsAtOnce<Norm>>([&](int row, int vector) {
    store(result + row * pitch + vector * kLanesOf<T>, sums[row][vector]);
  });
}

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

  Matrix<float> fill(const Matrix<float> source, const float* origin, bool is_first) const {
    for (int64_t row = 0; row < source.rows; ++row) {
      Floats squares = {};
      for (int64_t dim = 0; dim < source.columns; dim += kLanes) {
        const Floats moved = source.load(row, dim) - load(origin + dim);
        store(points + row * kDepth + dim, moved);
        squares = fma(moved, moved, squares);
      }
      running_norms[row] = (is_first ? 0 : running_norms[row]) + sum_lanes(squares);
      squared_norms[row] = static_cast<float>(running_norms[row]);
    }
    return {points, source.rows, source.columns, kDepth, 1};
  }
};

// Near enough to the mean of the points.
void find_origin(const Matrix<float>& points, float* origin) {
  const int64_t count = min(points.rows, kOriginSamples), step = points.rows / count;
  for (int64_t dim = 0; dim < points.columns; dim += kLanes) {
    Floats sum = {};
    for (int64_t sample = 0; sample < count; ++sample) sum += points.load(sample * step, dim);
    store(origin + dim, sum / static_cast<float>(count));
  }
}

// One worker's scratch, for blocks of a result of `rows` by `columns`.
template <typename T>
struct Workspace {
  T* strip = nullptr;          // kPatchRows points of x1.
  T* panels = nullptr;         // For each kPatchColumns points of x2, their coordinates dim by dim.
  T* sums = nullptr;           // Of a strip, or of the whole block if they come from the BLAS.
  int64_t pitch = 0;           // Of `sums` and `totals`.
  Total<T>* totals = nullptr;  // The block's sums so far, if the dimensions take several passes.
  Centred first, second;
  bool uses_blas;

  Workspace(Scratch& scratch, Form form, int64_t rows, int64_t columns, int64_t dims)
      : uses_blas(form == Form::kProducts && has_blas()) {
    if (form == Form::kPairs) return;
    rows = round_up(min(rows, kBlockRows), kPatchRows);
    pitch = round_up(min(columns, kBlockColumns), kPatchColumns<T>);
    sums = scratch.take<T>((uses_blas ? rows : kPatchRows) * pitch);
    strip = scratch.take<T>(kPatchRows * kDepth);
    panels = scratch.take<T>(pitch * min(dims, kDepth));
    if (dims > kDepth) totals = scratch.take<Total<T>>(rows * pitch / kLanesOf<T>);
    if (form != Form::kProducts) return;
    first = Centred(scratch, rows);
    second = Centred(scratch, pitch);
  }
};

template <typename Half>
__attribute__((noinline)) void round_into(const Matrix<Half> target, const Matrix<float> row) {
  for (int64_t c = 0; c < row.columns; c += kLanes) target.store(0, c, row.load(0, c));
}

// The distances from some points of x1 to some points of x2.
template <typename T>
struct Block {
  static constexpr int kCount = kLanesOf<T>, kColumns = kPatchColumns<T>;

  Matrix<T> x1, x2;
  const TensorView& out;
  int64_t out_offset;
  const Workspace<T>& room;

  template <typename Norm>
  void by_pairs(const Norm& norm) const {
    for (int64_t row = 0; row < x1.rows; ++row) {
      T spare[kBlockColumns];
      write_row(row, spare, [&](const Matrix<T>& results) {
        for (int64_t column = 0; column < x2.rows; ++column) {
          *results.at(0, column) = distance(norm, x1.some_rows(row, 1), x2.some_rows(column, 1));
        }
      });
    }
  }

  template <typename Norm>
  void by_differences(const Norm& norm) const {
    for (int64_t dim = 0; dim < x1.columns; dim += kDepth) {
      const auto take = [&](T* sums, int64_t row) {
        if (!complete<Norm>(sums, row, dim)) return true;
        write_row(row, sums,
                  [&](const Matrix<T>& results) { take_roots(norm, sums, row, results); });
        return true;
      };
      sum_rows(norm, x1.some_columns(dim, kDepth), x2.some_columns(dim, kDepth), dim, take);
    }
  }

  // False if it gave up, because the products cancel in too many pairs.
  bool by_products() const {
    int64_t retries = 0;
    for (int64_t dim = 0; dim < x1.columns; dim += kDepth) {
      const auto take = [&](float* products, int64_t row) {
        if (!complete<InnerProduct>(products, row, dim)) return true;
        write_row(row, products, [&](const Matrix<float>& results) {
          retries += products_to_distances(products, row, results);
        });
        return retries * kPairsForEachRetry <= (row + kGraceRows) * x2.rows;
      };
      float origin[kDepth];
      find_origin(x2.some_columns(dim, kDepth), origin);
      const Matrix<float> a = room.first.fill(x1.some_columns(dim, kDepth), origin, dim == 0);
      const Matrix<float> b = room.second.fill(x2.some_columns(dim, kDepth), origin, dim == 0);
      if (!(room.uses_blas ? blas_rows(a, b, take) : sum_rows(InnerProduct{}, a, b, dim, take))) {
        return false;
      }
    }
    return true;
  }

 private:
  // Calls take(sums, row) for each row of `a`, for as long as it returns true.
  template <typename Norm, typename Take>
  bool sum_rows(const Norm& norm, const Matrix<T>& a, const Matrix<T>& b, int64_t dim,
                const Take& take) const {
    const int64_t depth = a.columns;
    for (int64_t column = 0; column < b.rows; column += kColumns) {
      T* const panel = room.panels + column * depth;
      pack(b.some_rows(column, kColumns).transposed(), panel, depth, kColumns, kColumns);
    }
    for (int64_t row = 0; row < a.rows; row += kPatchRows) {
      const Matrix<T> strip = a.some_rows(row, kPatchRows);
      pack(strip, room.strip, kPatchRows, round_up(depth, kCount), kDepth);
      for (int64_t column = 0; column < b.rows; column += kColumns) {
        if (is_last(dim)) prefetch_results(row, strip.rows, column);
        for (int r = 0; r < strip.rows; r += kRowsAtOnce<Norm>) {
          sum_patch(norm, room.strip + r * kDepth, room.panels + column * depth, depth,
                    room.sums + r * room.pitch + column, room.pitch);
        }
      }
      for (int64_t r = 0; r < strip.rows; ++r) {
        if (!take(room.sums + r * room.pitch, row + r)) return false;
      }
    }
    return true;
  }

  template <typename Take>
  bool blas_rows(const Matrix<float>& a, const Matrix<float>& b, const Take& take) const {
    blas_inner_products({a.start, a.rows, a.row_stride}, {b.start, b.rows, b.row_stride}, a.columns,
                        room.sums, room.pitch);
    for (int64_t row = 0; row < a.rows; ++row) {
      if (!take(room.sums + row * room.pitch, row)) return false;
    }
    return true;
  }

  bool is_last(int64_t dim) const { return dim + kDepth >= x1.columns; }

  // Merges in the sums of earlier dimensions, and says whether these were the last.
  template <typename Norm>
  bool complete(T* sums, int64_t row, int64_t dim) const {
    if (x1.columns <= kDepth) return true;
    Total<T>* total = room.totals + row * room.pitch / kCount;
    for (T* const end = sums + x2.rows; sums < end; sums += kCount, ++total) {
      if (dim == 0) *total = Total<T>{};
      total->template add<Norm>(load(sums));
      store(sums, total->value);
    }
    return is_last(dim);
  }

  template <typename Norm>
  void take_roots(const Norm norm, const T* sums, int64_t row, const Matrix<T> results) const {
    const auto retry = [&](const Matrix<T>& b) {
      return rescaled_distance(norm, x1.some_rows(row, 1), b);
    };
    for (int64_t column = 0; column < results.columns; column += kCount) {
      const Vector<T> sum = load(sums + column);
      results.store(0, column, norm.root(sum));
      if constexpr (Norm::kTakesPowers) {
        if (any_lane(norm.is_doubtful(sum))) mend(results, column, norm.is_doubtful(sum), retry);
      }
    }
  }

  // Returns how many pairs it had to compute again.
  int64_t products_to_distances(const float* products, int64_t row,
                                const Matrix<float> results) const {
    int64_t retries = 0;
    const auto retry = [&](const Matrix<float>& b) {
      ++retries;
      return distance(EuclideanNorm<float>{}, x1.some_rows(row, 1), b);
    };
    const float own = room.first.squared_norms[row], *const others = room.second.squared_norms;
    const Floats most = splat(FLT_MAX);
    for (int64_t column = 0; column < results.columns; column += kLanes) {
      const Floats norms = own + load(others + column);
      const Floats squares = fma(splat(-2.0f), load(products + column), norms);
      const Floats least = fma(splat(kTrustedShare), norms, splat(kLeastSum<float>));
      results.store(0, column, sqrt(squares));
      // NaN, from a norm that overflowed, fails the comparisons too.
      if ((bits_at_most(least, squares) & bits_at_most(squares, most)) == kAllLanes) continue;
      mend(results, column, ~((least <= squares) & (squares <= most)), retry);
    }
    return retries;
  }

  template <typename Retry>
  __attribute__((noinline)) void mend(const Matrix<T> results, int64_t column, Mask<T> doubtful,
                                      const Retry& retry) const {
    for (int lane = 0; lane < min<int64_t>(kCount, results.columns - column); ++lane) {
      if (doubtful[lane]) *results.at(0, column + lane) = retry(x2.some_rows(column + lane, 1));
    }
  }

  template <typename Out>
  Matrix<Out> row_of_out(int64_t row) const {
    return Matrix<Out>::of(out, out_offset).block(row, 0, 1, x2.rows);
  }

  bool is_out_half() const { return out.dtype == DType::kFloat16 || out.dtype == DType::kBFloat16; }

  // Calls fill(results) with a row of `out`, or with `spare` if that must be rounded into it.
  template <typename Fill>
  void write_row(int64_t row, T* spare, const Fill& fill) const {
    const Matrix<T> results =
        is_out_half() ? Matrix<T>{spare, 1, x2.rows, 0, 1} : row_of_out<T>(row);
    fill(results);
    if constexpr (std::is_same_v<T, float>) {
      if (out.dtype == DType::kFloat16) round_into(row_of_out<Float16>(row), results);
      if (out.dtype == DType::kBFloat16) round_into(row_of_out<BFloat16>(row), results);
    }
  }

  // So that the cache misses of a strip's results overlap with its arithmetic. Out of line, GCC
  // would find that this has no effect, and drop the call.
  TORCH_TILED_INLINE void prefetch_results(int64_t row, int64_t rows, int64_t column) const {
    if (is_out_half()) return;
    const Matrix<T> results = Matrix<T>::of(out, out_offset);
    for (int64_t c = column; c < min(column + kColumns, x2.rows); c += 64 / sizeof(T)) {
      for (int64_t r = row; r < row + rows; ++r) __builtin_prefetch(results.at(r, c), 1, 2);
    }
  }
};

template <typename T>
__attribute__((noinline)) void compute(const Block<T>& block, double p, Form form) {
  const auto with = [&](const auto& norm) {
    form == Form::kPairs ? block.by_pairs(norm) : block.by_differences(norm);
  };
  if (p == 0) return with(CountNorm<T>{});
  if (p == 1) return with(ManhattanNorm<T>{});
  if (p > DBL_MAX) return with(LargestNorm<T>{});
  if constexpr (std::is_same_v<T, float>) {
    if (p != 2) return with(PowerNorm(p));
    if (form == Form::kProducts && block.by_products()) return;
  }
  require(p == 2, "no float64 kernel takes this p");
  with(EuclideanNorm<T>{});
}

template <typename T>
void compute_blocks(const TensorView& x1, const TensorView& x2, const TensorView& out, double p,
                    Form form, const TensorView& scratch) {
  const Batch batch(out);
  const int last = out.dims - 1;
  const int64_t rows = out.sizes[last - 1], columns = out.sizes[last], dims = x1.sizes[last];
  const int64_t workers = scratch.sizes[0];
  const int64_t block_columns =
      round_up(divide_up(columns, divide_up(columns, kBlockColumns)), kPatchColumns<T>);
  const int64_t across = divide_up(columns, block_columns);
  // Shorter blocks pack x2 more often, but leave no thread idle.
  const int64_t wanted = min(divide_up(4 * workers, batch.count() * across), divide_up(rows, 48));
  const int64_t block_rows =
      round_up(divide_up(rows, max(wanted, divide_up(rows, kBlockRows))), kPatchRows);
  const int64_t down = divide_up(rows, block_rows), blocks = batch.count() * across * down;
  const int64_t grain = divide_up(kLeastTaskWork, block_rows * block_columns * (dims + 16));

  parallel_tasks(divide_up(blocks, grain), workers, [&](int64_t task, int64_t worker) {
    Scratch own = Scratch::of_worker(scratch, worker);
    const Workspace<T> room(own, form, rows, columns, dims);
    for (int64_t index = task * grain; index < min(blocks, (task + 1) * grain); ++index) {
      // The workers sweep a band of rows each. So they do not fault in the same pages, and a page
      // that the system has just cleared is still in the cache when it is filled.
      const int64_t matrix = index / (down * across), within = index % (down * across);
      const int64_t first = within / (workers * across) * workers;
      const int64_t bands = min(workers, down - first), place = within - first * across;
      const int64_t row = (first + place % bands) * block_rows,
                    column = place / bands * block_columns;
      const int64_t corner = row * out.strides[last - 1] + column * out.strides[last];
      const Block<T> block{
          Matrix<T>::of(x1, batch.offset(x1, matrix)).some_rows(row, block_rows),
          Matrix<T>::of(x2, batch.offset(x2, matrix)).some_rows(column, block_columns), out,
          batch.offset(out, matrix) + corner, room};
      compute(block, p, form);
    }
  });
}

int64_t distances_scratch_bytes_each(Form form, int64_t rows, int64_t columns, int64_t dims,
                                     bool is_double) {
  Scratch measure;
  if (is_double) {
    Workspace<double>(measure, form, rows, columns, dims);
  } else {
    Workspace<float>(measure, form, rows, columns, dims);
  }
  return measure.bytes();
}

// x1 is (*batch, rows, dims) and x2 (*batch, columns, dims), both float32 or both float64. From
// float32, `out` may also be of a half type. `scratch` has a row for each worker.
void distances(const TensorView& x1, const TensorView& x2, const TensorView& out, double p,
               Form form, const TensorView& scratch) {
  require_pairs(x1, x2, out);
  require(scratch.dims == 2 && scratch.sizes[0] > 0, "scratch must have a row for each worker");
  require(p >= 0, "p is negative");
  if (out.numel() == 0) return;
  const bool rounds = out.dtype == DType::kFloat16 || out.dtype == DType::kBFloat16;
  require(x1.dtype == (rounds ? DType::kFloat32 : out.dtype), "the dtypes differ");
  if (x1.dtype == DType::kFloat32) return compute_blocks<float>(x1, x2, out, p, form, scratch);
  compute_blocks<double>(x1, x2, out, p, form, scratch);
}

}  // namespace

TORCH_TILED_KERNEL(distances_scratch_bytes_each);
TORCH_TILED_KERNEL(distances);

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
