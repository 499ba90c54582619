// Exact neighbour searches on float32 rows. A cheap lower bound rules out nearly every pair while
// it is still in a register (sweep.h, packing.h), and the rest are ordered by one fixed
// recomputation (selection.h, metrics.h). So no filter, order or thread count changes a result.
#include <algorithm>

#include "cpu/neighbours/search.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL::neighbours {
namespace {

bool has_byte_products() {
#if defined(TORCH_TILED_BYTE_PRODUCTS)
  return true;
#else
  return false;
#endif
}

int64_t search_scratch_bytes(Filter filter, int64_t chunk_points, int64_t workers, int64_t slices,
                             int64_t query_count, int64_t dims, int64_t k) {
  Scratch measure;
  Workspace(measure, {filter, chunk_points, workers, slices}, query_count, dims, k);
  return measure.bytes();
}

void check_inputs(const TensorView& queries, const TensorView& points, Metric metric,
                  Settings settings, const TensorView& scratch) {
  for (const TensorView* rows : {&queries, &points}) {
    require(rows->dims == 3 && rows->dtype == DType::kFloat32, "a search takes 3-D float32 rows");
    require(rows->numel() > 0 && rows->sizes[1] <= 1 << 30, "a search takes 1 to 2^30 rows");
    require(rows->sizes[2] == 1 || rows->strides[2] == 1, "a search takes packed rows");
  }
  require(queries.sizes[0] == points.sizes[0] && queries.sizes[2] == points.sizes[2],
          "the shapes of the queries and the points differ");
  require(metric >= Metric::kEuclidean && metric <= Metric::kInnerProduct, "unknown metric");
  const bool has_products = is_euclidean(metric) || metric >= Metric::kCosine;
  const Filter filter = settings.filter;
  require(filter == Filter::kNone || filter == Filter::kDoubles ||
              (filter == Filter::kDifferences && metric != Metric::kInnerProduct) ||
              (filter == Filter::kBoxes && metric < Metric::kCosine) ||
              (has_products && (filter == Filter::kProducts || filter == Filter::kBlas ||
                                (filter == Filter::kBytes && has_byte_products()))),
          "the filter does not suit the metric or the CPU");
  require(filter != Filter::kBoxes || (points.sizes[2] <= kMostBoxDims && settings.slices == 1),
          "boxes take few dimensions, and one slice");
  require(min(settings.chunk_points, min(settings.workers, settings.slices)) > 0, "bad settings");
  require(scratch.dims == 2 && scratch.sizes[0] > 0, "scratch must be a matrix");
}

void check_array(const TensorView& view, DType dtype, int64_t count) {
  require(view.dtype == dtype && view.contiguous() && view.numel() == count,
          "a search was given a result of the wrong kind");
}

Rows rows_of(const TensorView& view, int64_t batch) {
  return {view.data<float>() + batch * view.strides[0], view.sizes[1], view.sizes[2],
          view.strides[1]};
}

Workspace workspace_in(const TensorView& scratch, int64_t row, Settings settings, Rows queries,
                       int64_t k) {
  Scratch own = Scratch::of_worker(scratch, row);
  return Workspace(own, settings, queries.count, queries.dims, k);
}

// Adds the points to the (batch, queries, k) best so far. As many searches of the batch run at
// once as `scratch` has rows. For `seen` and the result, see Search::run.
int64_t add_nearest(const TensorView& queries, const TensorView& points, Metric metric,
                    int64_t self_shift, Filter filter, int64_t chunk_points, int64_t workers,
                    int64_t slices, const TensorView& scratch, int64_t seen, int64_t first_index,
                    const TensorView& keys, const TensorView& indices) {
  const Settings settings{filter, chunk_points, workers, slices};
  check_inputs(queries, points, metric, settings, scratch);
  require(keys.dims == 3 && keys.sizes[2] > 0 && keys.sizes[2] <= 1 << 30, "k is out of range");
  const int64_t count = queries.sizes[1], k = keys.sizes[2];
  check_array(keys, DType::kInt32, queries.sizes[0] * count * k);
  check_array(indices, DType::kInt64, keys.numel());

  Filter last = filter;
  parallel_tasks(queries.sizes[0], scratch.sizes[0], [&](int64_t batch, int64_t row) {
    const Workspace workspace = workspace_in(scratch, row, settings, rows_of(queries, batch), k);
    const Sinks sinks{{.first_number = k}, count, k, workspace.entries};
    const Problem problem{rows_of(queries, batch), rows_of(points, batch), metric, self_shift,
                          sinks};
    int32_t* const own_keys = keys.data<int32_t>() + batch * count * k;
    int64_t* const own_indices = indices.data<int64_t>() + batch * count * k;
    const int64_t grain = divide_up(2048, k);
    parallel_items(count, 8 * grain, workers, [&](int64_t query, int64_t) {
      sinks.resume(query, slices, own_keys + query * k);
    });
    const Filter used = Search(problem, settings, workspace).run(seen);
    if (batch == 0) last = used;
    parallel_items(count, grain, workers, [&](int64_t query, int64_t) {
      sinks.finish(query, slices, first_index, own_keys + query * k, own_indices + query * k);
    });
  });
  return static_cast<int64_t>(last);
}

// Advances each query's cursor by its pairs with no key over `radius`. With `lists`, it also
// leaves an Entry for each at the cursor, short of the query's place in `ends`.
void add_within(const TensorView& queries, const TensorView& points, Metric metric,
                int64_t self_shift, Filter filter, int64_t chunk_points, int64_t workers,
                int64_t slices, const TensorView& scratch, int64_t seen, int64_t first_index,
                int32_t radius, const TensorView& cursors, const TensorView& ends,
                const TensorView& lists) {
  const Settings settings{filter, chunk_points, workers, slices};
  check_inputs(queries, points, metric, settings, scratch);
  const Rows rows = rows_of(queries, 0);
  check_array(cursors, DType::kInt64, queries.sizes[0] * rows.count);
  Sinks sinks{{.radius = radius, .cursor = cursors.data<int64_t>()}, rows.count};
  if (lists.defined()) {
    check_array(ends, DType::kInt64, rows.count);
    check_array(lists, DType::kInt64, ends.data<int64_t>()[rows.count - 1]);
    require(first_index + points.sizes[1] < UINT32_MAX, "an entry cannot hold these indices");
    sinks.first.list = lists.data<Entry>();
    sinks.first.first_number = first_index;
    sinks.list_ends = ends.data<int64_t>();
  }
  const Problem problem{rows, rows_of(points, 0), metric, self_shift, sinks};
  Search(problem, settings, workspace_in(scratch, 0, settings, rows, 0)).run(seen);
}

// Sorts the entries that add_within left in `indices`, and parts them into indices and distances.
void finish_lists(const TensorView& offsets, const TensorView& indices, const TensorView& distances,
                  Metric metric) {
  const int64_t count = offsets.numel() - 1;
  require(count > 0, "there are no lists");
  check_array(offsets, DType::kInt64, count + 1);
  const int64_t* const starts = offsets.data<int64_t>();
  check_array(indices, DType::kInt64, starts[count]);
  check_array(distances, distances.dtype, starts[count]);
  Entry* const entries = indices.data<Entry>();
  const int64_t grain = divide_up(2048 * count, starts[count] - starts[0] + 1);
  parallel_items(count, grain, thread_count(), [&](int64_t query, int64_t) {
    std::sort(entries + starts[query], entries + starts[query + 1]);
    visit_float(distances.dtype, [&]<typename T>(T) {
      for (int64_t place = starts[query]; place < starts[query + 1]; ++place) {
        const float score = float_of(entries[place].key());
        distances.data<T>()[place] = narrow<T>(metric == Metric::kInnerProduct ? 0 - score : score);
        entries[place].bits = entries[place].number();
      }
    });
  });
}

}  // namespace

TORCH_TILED_KERNEL(has_blas);
TORCH_TILED_KERNEL(has_byte_products);
TORCH_TILED_KERNEL(search_scratch_bytes);
TORCH_TILED_KERNEL(add_nearest);
TORCH_TILED_KERNEL(add_within);
TORCH_TILED_KERNEL(finish_lists);

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL::neighbours
