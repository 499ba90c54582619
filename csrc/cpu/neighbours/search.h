// Walks the points a chunk at a time: all threads pack it, then all sweep it.
#pragma once

#include "cpu/neighbours/sweep.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL::neighbours {

// Visits [0, count) in steps of the golden ratio. In any sorted order each point could be the best
// so far; in this one hardly more are than if the points were shuffled.
class Scatter {
 public:
  explicit Scatter(int64_t count) : count_(count), step_(count * 618 / 1000 + 1) {
    while (!are_coprime(step_, count)) ++step_;
  }

  int64_t operator[](int64_t turn) const { return turn * step_ % count_; }
  int64_t after(int64_t place) const { return place + step_ - (place + step_ >= count_) * count_; }

 private:
  static bool are_coprime(int64_t a, int64_t b) { return b == 0 ? a == 1 : are_coprime(b, a % b); }

  int64_t count_, step_;
};

// Counts equal points, in the order of their indices. No filter can rule out a tie, but a point
// with enough equals before it cannot be among the best. A collision only forgets a count.
class Copies {
 public:
  // How many equals of the point were seen before it.
  int64_t see(Rows points, int64_t point) {
    uint64_t hash = 0;
    for (int64_t dim = 0; dim < min(points.dims, kHashedDims); ++dim) {
      hash = (hash + bit_cast<uint32_t>(points[point][dim])) * 0x9e3779b97f4a7c15;
    }
    Seen& seen = table_[hash >> (64 - kTableBits)];
    if (seen.count > 0 && seen.hash == hash && points.are_equal(seen.point, point)) {
      return seen.count++;
    }
    seen = {hash, static_cast<uint32_t>(point), 1};
    return 0;
  }

 private:
  static constexpr int64_t kHashedDims = 6, kTableBits = 9;
  struct Seen {
    uint64_t hash;
    uint32_t point, count;
  };
  Seen table_[1 << kTableBits] = {};
};

// What backends/cpu/neighbours.py has chosen.
struct Settings {
  Filter filter;
  int64_t chunk_points;
  int64_t workers;
  int64_t slices;  // Of the points, which different threads then take.
};

struct Workspace {
  Entry* heaps;
  float *centres, *rooms;
  int64_t room_length;
  Packed queries;
  Chunk chunk;
  uint32_t* kept;

  Workspace(Scratch& scratch, Settings settings, int64_t query_count, int64_t dims, int64_t k)
      : Workspace(
            scratch, settings, settings.slices * query_count * k,
            settings.filter == Filter::kNone ? 0 : round_up(query_count, kPatchRows),
            settings.filter == Filter::kNone ? 0 : round_up(settings.chunk_points, kPatchColumns),
            settings.filter == Filter::kNone ? 0 : dims) {}

 private:
  Workspace(Scratch& scratch, Settings settings, int64_t entries, int64_t rows, int64_t slots,
            int64_t dims)
      : heaps(scratch.take<Entry>(entries)),
        centres(scratch.take<float>(2 * round_up(dims, 16))),
        rooms(scratch.take<float>(settings.workers * round_up(dims, 16))),
        room_length(round_up(dims, 16)),
        queries(scratch, rows, dims),
        chunk{Packed(scratch, slots, dims), scratch.take<uint32_t>(slots),
              Boxes(scratch, settings.filter == Filter::kBoxes ? slots : 0)},
        kept(scratch.take<uint32_t>(slots)) {}
};

// Calls body(item, worker) for each of `count` items, `grain` of them to a task.
template <typename Body>
void parallel_items(int64_t count, int64_t grain, int64_t workers, const Body& body) {
  parallel_tasks(divide_up(count, grain), workers, [&](int64_t task, int64_t worker) {
    for (int64_t item = task * grain; item < min(count, (task + 1) * grain); ++item) {
      body(item, worker);
    }
  });
}

class Search {
 public:
  Search(const Problem& problem, Settings settings, const Workspace& workspace)
      : problem_(problem), settings_(settings), room_(workspace), dims_(problem.points.dims) {}

  // Bytes are too coarse for some data, such as a few tight clusters, and then rest for a number
  // of chunks. It takes and returns that number.
  int64_t run(int64_t resting) {
    if (settings_.filter == Filter::kNone) {
      scan_rows();
      return resting;
    }
    if (!uses_differences(settings_.filter)) {
      find_centre(problem_.metric, problem_.queries, room_.centres);
      find_centre(problem_.metric, problem_.points, room_.centres + room_.room_length);
    }
    const int64_t count = problem_.points.count, chunks = divide_up(count, settings_.chunk_points);
    const Scatter order(chunks);
    for (int64_t turn = 0; turn < chunks; ++turn) {
      const bool rests = settings_.filter == Filter::kBytes && resting > 0;
      use(rests ? Filter::kProducts : settings_.filter);
      choose_points(order[turn] * count / chunks, (order[turn] + 1) * count / chunks);
      pack_points();
      const int64_t wasted = sweep();
      resting = rests ? resting - 1 : is_too_many(wasted) ? kRestingChunks : 0;
    }
    return resting;
  }

 private:
  static constexpr int64_t kRestingChunks = 8, kFloatsPerTask = 1 << 14, kGroupEntries = 1 << 14;

  // In cycles: what judging a pair costs, against what bytes save on every pair.
  bool is_too_many(int64_t wasted) const {
    const int64_t pairs = problem_.queries.count * room_.chunk.count;
    // Empty heaps let a whole panel through any filter.
    wasted -= problem_.queries.count * kPatchColumns;
    return wasted * (dims_ / 6 + 50) > pairs * dims_ / (3 * kLanes);
  }

  void scan_rows() const {
    const int64_t count = problem_.points.count, slices = settings_.slices;
    const int64_t pieces = divide_up(count, divide_up(4 * kFloatsPerTask, dims_ + 16));
    const Scatter order(pieces);
    const Judge judge = judge_for(problem_.metric);
    parallel_tasks(slices, settings_.workers, [&](int64_t slice, int64_t) {
      for (int64_t turn = slice * pieces / slices; turn < (slice + 1) * pieces / slices; ++turn) {
        const int64_t begin = order[turn] * count / pieces,
                      end = (order[turn] + 1) * count / pieces;
        for (int64_t query = 0; query < problem_.queries.count; ++query) {
          judge(problem_, problem_.sinks.of(slice, query), query, begin, end, true);
        }
      }
    });
  }

  void use(Filter filter) {
    if (filter == filter_) return;
    filter_ = filter;
    const Rows queries = problem_.queries;
    pack(Side::kQueries, room_.queries, queries.count, kPatchRows,
         [&](int64_t slot) { return queries[slot]; });
  }

  void choose_points(int64_t begin, int64_t end) {
    const Rows points = problem_.points;
    const Sink& sink = problem_.sinks.first;
    Copies copies;
    int64_t count = 0;
    for (int64_t point = begin; point < end; ++point) {
      __builtin_prefetch(points[min(point + 32, end - 1)]);
      // One more than k, since one of them may be the query itself.
      if (!sink.heap || copies.see(points, point) <= sink.k) room_.kept[count++] = point;
    }
    const Scatter order(count);
    for (int64_t slot = 0, place = 0; slot < count; ++slot, place = order.after(place)) {
      room_.chunk.points[slot] = room_.kept[place];
    }
    if (filter_ == Filter::kBoxes) room_.chunk.boxes.arrange(points, room_.chunk.points, count);
    room_.chunk.count = count;
    room_.chunk.first_point = begin;
  }

  void pack_points() {
    Chunk& chunk = room_.chunk;
    pack(Side::kPoints, chunk.packed, chunk.count, kPatchColumns, [&](int64_t slot) {
      prefetch(problem_.points[chunk.points[min(slot + 4, chunk.count - 1)]], dims_);
      return problem_.points[chunk.points[slot]];
    });
    Lengths longest;
    for (int64_t slot = 0; slot < chunk.count; ++slot) {
      longest.scaled = max(longest.scaled, chunk.packed.lengths[slot].scaled);
      longest.rounded = max(longest.rounded, chunk.packed.lengths[slot].rounded);
    }
    chunk.longest = longest;
    if (filter_ == Filter::kBoxes)
      chunk.boxes.measure(reinterpret_cast<float*>(chunk.packed.bytes));
  }

  template <typename RowAt>
  void pack(Side side, const Packed& packed, int64_t count, int64_t multiple,
            const RowAt& row_at) const {
    const Packer packer{filter_, problem_.metric, dims_, room_.centres,
                        room_.centres + room_.room_length};
    const int64_t grain = round_up(divide_up(kFloatsPerTask, dims_ + 16), multiple);
    parallel_items(round_up(count, multiple), grain, settings_.workers,
                   [&](int64_t slot, int64_t worker) {
                     float* const room = room_.rooms + worker * room_.room_length;
                     packer.pack(side, slot < count ? row_at(slot) : nullptr, packed, slot, room);
                   });
  }

  int64_t sweep() const {
    const int64_t count = problem_.queries.count, slices = settings_.slices;
    const int64_t strips = divide_up(count, kPatchRows);
    const int64_t panels = divide_up(room_.chunk.count, kPatchColumns);
    // Equal groups whose heaps stay in L2, and the same number of them for each thread.
    const int64_t most_strips = kGroupEntries / kPatchRows / (problem_.sinks.first.k + 1) + 1;
    const int64_t fewest_groups =
        divide_up(strips, min<int64_t>(most_strips, kGroupRows / kPatchRows));
    const int64_t groups =
        min(round_up(fewest_groups, divide_up(settings_.workers, slices)), strips);
    int64_t wasted = 0;
    parallel_tasks(groups * slices, settings_.workers, [&](int64_t task, int64_t) {
      const int64_t group = task / slices, slice = task % slices;
      const int64_t first = group * strips / groups * kPatchRows;
      const int64_t last = min((group + 1) * strips / groups * kPatchRows, count);
      Sweep sweep(problem_, filter_, room_.queries, room_.chunk, slice, first, last - first);
      const int64_t own = sweep.run(slice * panels / slices * kPatchColumns,
                                    (slice + 1) * panels / slices * kPatchColumns);
      __atomic_fetch_add(&wasted, own, __ATOMIC_RELAXED);
    });
    return wasted;
  }

  const Problem& problem_;
  const Settings settings_;
  Workspace room_;
  const int64_t dims_;
  Filter filter_ = Filter::kNone;  // For which the queries are packed.
};

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL::neighbours
