// Pairwise distances under every p-norm.
#include "cpu/distances/products.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {
namespace {

// As in backends/cpu/distances.py, which chooses.
enum class Form {
  kPairs,        // One pair at a time, with nothing packed.
  kDifferences,  // A patch of pairs at a time.
  kProducts,     // |a|^2 + |b|^2 - 2ab of centred points, for p = 2 in float32.
};

// A patch of pairs stays in registers, a strip of x1 in L1, and a block of x2 in L2.
template <typename T>
constexpr int kPatchColumnsOf = kPatchVectors * kLanesOf<T>;
constexpr int64_t kBlockRows = 480, kBlockColumns = 512;
constexpr int64_t kLeastTaskWork = 1 << 19;

// A norm that needs registers of its own takes a patch in parts.
template <typename Norm>
constexpr int kRowsAtOnce = kPatchRows / 2;
template <typename T>
constexpr int kRowsAtOnce<EuclideanNorm<T>> = kPatchRows;
template <>
constexpr int kRowsAtOnce<PowerNorm> = 1;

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
    panel += kPatchColumnsOf<T>;
  } while (++strip < end);
  for_each_vector<kRowsAtOnce<Norm>>([&](int row, int vector) {
    store(result + row * pitch + vector * kLanesOf<T>, sums[row][vector]);
  });
}

// One worker's scratch, for blocks of a result of `rows` by `columns`.
template <typename T>
struct Workspace {
  T* strip = nullptr;          // kPatchRows points of x1.
  T* panels = nullptr;         // For each kPatchColumns points of x2, their coordinates dim by dim.
  T* sums = nullptr;           // Of a strip.
  int64_t pitch = 0;           // Of `sums` and `totals`.
  Total<T>* totals = nullptr;  // The block's sums so far, if the dimensions take several passes.
  ProductRoom products;

  Workspace(Scratch& scratch, Form form, int64_t rows, int64_t columns, int64_t dims) {
    if (form == Form::kPairs) return;
    rows = round_up(min(rows, kBlockRows), kPatchRows);
    pitch = round_up(min(columns, kBlockColumns), kPatchColumnsOf<T>);
    sums = scratch.take<T>(kPatchRows * pitch);
    strip = scratch.take<T>(kPatchRows * kDepth);
    panels = scratch.take<T>(pitch * min(dims, kDepth));
    if (dims > kDepth) totals = scratch.take<Total<T>>(rows * pitch / kLanesOf<T>);
    if (form == Form::kProducts) products = ProductRoom(scratch, rows, pitch);
  }
};

template <typename Half>
__attribute__((noinline)) void round_into(const Matrix<Half> target, const Matrix<float> row) {
  for (int64_t c = 0; c < row.columns; c += kLanes) target.store(0, c, row.load(0, c));
}

// The distances from some points of x1 to some points of x2.
template <typename T>
struct Block {
  static constexpr int kCount = kLanesOf<T>, kColumns = kPatchColumnsOf<T>;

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
      const Matrix<T> a = x1.some_columns(dim, kDepth), b = x2.some_columns(dim, kDepth);
      for (int64_t column = 0; column < b.rows; column += kColumns) {
        T* const panel = room.panels + column * a.columns;
        pack(b.some_rows(column, kColumns).transposed(), panel, a.columns, kColumns, kColumns);
      }
      for (int64_t row = 0; row < a.rows; row += kPatchRows) {
        add_strip(norm, a.some_rows(row, kPatchRows), row, dim);
      }
    }
  }

 private:
  template <typename Norm>
  void add_strip(const Norm& norm, const Matrix<T> strip, int64_t row, int64_t dim) const {
    const int64_t depth = strip.columns;
    pack(strip, room.strip, kPatchRows, round_up(depth, kCount), kDepth);
    for (int64_t column = 0; column < x2.rows; column += kColumns) {
      if (is_last(dim)) prefetch_results(row, strip.rows, column);
      for (int r = 0; r < strip.rows; r += kRowsAtOnce<Norm>) {
        sum_patch(norm, room.strip + r * kDepth, room.panels + column * depth, depth,
                  room.sums + r * room.pitch + column, room.pitch);
      }
    }
    for (int64_t r = 0; r < strip.rows; ++r) {
      T* const sums = room.sums + r * room.pitch;
      if (!complete<Norm>(sums, row + r, dim)) continue;
      write_row(row + r, sums,
                [&](const Matrix<T>& results) { take_roots(norm, sums, row + r, results); });
    }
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
  if (p > __DBL_MAX__) return with(LargestNorm<T>{});
  if constexpr (std::is_same_v<T, float>) {
    if (p != 2) return with(PowerNorm(p));
    const auto& [x1, x2, out, offset, room] = block;
    ProductBlock products{x1, x2, out, offset, room.products, room.panels, room.totals};
    if (form == Form::kProducts && products.compute()) return;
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
      round_up(divide_up(columns, divide_up(columns, kBlockColumns)), kPatchColumnsOf<T>);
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
