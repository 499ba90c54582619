// Judges the pairs that a filter lets through, and keeps those that belong in the result.
#pragma once

#include "cpu/neighbours/metrics.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL::neighbours {

// A rank, and a number that breaks ties, in one integer that sorts by both.
struct Entry {
  int64_t bits;

  static Entry of(int32_t rank, int64_t number) { return {int64_t{rank} * (1LL << 32) + number}; }
  int32_t rank() const { return static_cast<int32_t>(bits >> 32); }
  int64_t number() const { return bits & UINT32_MAX; }
  bool operator<(Entry other) const { return bits < other.bits; }
};

// Puts `entry` in place of the largest of a heap. Four children each halve the chain of loads.
inline void replace_top(Entry* heap, int64_t size, Entry entry) {
  const auto larger = [&](int64_t a, int64_t b) { return a + (b - a) * (heap[a] < heap[b]); };
  int64_t hole = 0;
  for (int64_t first = 1; first < size; first = 4 * hole + 1) {
    const auto child = [&](int which) { return min(first + which, size - 1); };
    const int64_t largest = larger(larger(first, child(1)), larger(child(2), child(3)));
    if (!(entry < heap[largest])) break;
    heap[hole] = heap[largest];
    hole = largest;
  }
  heap[hole] = entry;
}

// Where one thread puts one query's pairs: a heap of the k best, or all within a radius.
struct Sink {
  Entry* heap = nullptr;
  int64_t k = 0;

  int32_t radius = 0;
  int64_t* cursor = nullptr;  // Threads share it.
  Entry* list = nullptr;      // Without it, pairs are only counted.
  int64_t list_end = 0;

  int64_t first_number = 0;  // That of point 0.

  int32_t worst_rank() const { return heap ? heap[0].rank() : radius; }

  // Says whether the pair was kept.
  bool offer(int32_t rank, int64_t point) const {
    const Entry entry = Entry::of(rank, first_number + point);
    if (heap) {
      if (!(entry < heap[0])) return false;
      replace_top(heap, k, entry);
      return true;
    }
    if (rank > radius) return false;
    const int64_t place = __atomic_fetch_add(cursor, 1, __ATOMIC_RELAXED);
    if (list) {
      require(place < list_end, "radius: the inputs changed during the search");
      list[place] = entry;
    }
    return true;
  }
};

// The sinks of all queries. Threads that share out the points have a heap for each slice of them.
struct Sinks {
  Sink first;
  int64_t query_count;
  const int64_t* list_ends = nullptr;

  Sink of(int64_t slice, int64_t query) const {
    Sink sink = first;
    if (sink.heap) sink.heap += (slice * query_count + query) * sink.k;
    if (sink.cursor) sink.cursor += query;
    if (sink.list) sink.list_end = list_ends[query];
    return sink;
  }
};

// A query's best pairs between calls, best first. They come from earlier points than the call's,
// so in a heap they take the numbers below k, and new points count on from there.
struct Best {
  int32_t* ranks;
  int64_t* indices;
  int64_t k;

  void fill_heaps(const Sinks& sinks, int64_t slices, int64_t query) const {
    for (int64_t slice = 0; slice < slices; ++slice) {
      Entry* const heap = sinks.of(slice, query).heap;
      for (int64_t place = 0; place < k; ++place) {
        const int64_t slot = slice == 0 ? k - 1 - place : k - 1;
        heap[place] = Entry::of(ranks[slot], slot);
      }
    }
  }

  void drain_heaps(const Sinks& sinks, int64_t slices, int64_t query, int64_t first_index) const {
    Entry* const heap = sinks.of(0, query).heap;
    for (int64_t slice = 1; slice < slices; ++slice) {
      const Entry* const other = sinks.of(slice, query).heap;
      for (int64_t place = 0; place < k; ++place) {
        if (other[place] < heap[0]) replace_top(heap, k, other[place]);
      }
    }
    // From the back, since an old pair can only have moved that way.
    for (int64_t slot = k - 1; slot >= 0; --slot) {
      const int64_t number = heap[0].number();
      ranks[slot] = heap[0].rank();
      indices[slot] = number < k ? indices[number] : first_index + number - k;
      replace_top(heap, slot, heap[slot]);
    }
  }
};

struct Problem {
  Rows queries, points;
  Metric metric;
  int64_t self_shift;  // Query i skips point i + self_shift.
  Sinks sinks;
};

// Whether no point from `first_point` on can enter the heap of a query of zeros. Such a query ties
// with every point under cosine and the inner product, so no filter would rule any out.
inline bool is_settled(const Problem& problem, const Sink& sink, int64_t query,
                       int64_t first_point) {
  if (!sink.heap || problem.metric < Metric::kCosine) return false;
  const int32_t tie = rank_of(problem.metric == Metric::kCosine ? 1 : 0);
  if (Entry::of(tie, sink.first_number + first_point) < sink.heap[0]) return false;
  for (int64_t dim = 0; dim < problem.queries.dims; ++dim) {
    if (problem.queries[query][dim] != 0) return false;
  }
  return true;
}

// Offers points [begin, end) to the query's sink. With `estimates` it first tries float
// arithmetic on each, and returns how many that ruled out.
template <Metric kMetric>
int64_t judge(const Problem& problem, const Sink& sink, int64_t query, int64_t begin, int64_t end,
              bool estimates) {
  const Rows points = problem.points;
  const float* const row = problem.queries[query];
  const int64_t ahead = points.dims > 256 ? 1 : points.dims > 64 ? 6 : 32;
  int64_t recomputed = 0;
  for (int64_t point = begin; point < end; ++point, ++recomputed) {
    if (estimates) {
      const double most = largest_measure(kMetric, sink.worst_rank());
      while (least_measure<kMetric>(row, points[point], points[min(point + ahead, end - 1)],
                                    points.dims) > most) {
        if (++point == end) return end - begin - recomputed;
      }
    }
    if (point == query + problem.self_shift) continue;
    if (sink.offer(rank_of(exact_key<kMetric>(row, points[point], points.dims)), point)) continue;
    // The copies that follow it would lose too.
    while (point + 1 < end && points.are_equal(point, point + 1)) ++point;
  }
  return end - begin - recomputed;
}

using Judge = decltype(&judge<Metric::kEuclidean>);

inline Judge judge_for(Metric metric) {
  constexpr Judge kJudges[] = {judge<Metric::kEuclidean>, judge<Metric::kSqeuclidean>,
                               judge<Metric::kManhattan>, judge<Metric::kChebyshev>,
                               judge<Metric::kCosine>,    judge<Metric::kInnerProduct>};
  return kJudges[static_cast<int>(metric)];
}

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL::neighbours
