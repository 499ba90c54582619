// The nearest points of each query, or how many lie within a radius. One group takes one query.
//
// It walks the points in rounds. A cheap lower bound rules most of them out, the survivors get
// their exact grades, and those are merged into the query's sorted list, whose last entry sets the
// limit for the next round. Points come in a scattered order, so about k * ln(points / k) survive
// however they were sorted.
#include "residuals.metal"

// What bounds a pair: the product of its residuals, or else its distance, rounded.
#if HAS_PRODUCT_FORM
typedef half estimate_t;
#else
typedef bfloat estimate_t;
#endif

constant constexpr uint kMostSurvivors = 1024;  // Of one round.
constant constexpr uint kFirstRound = 64;
constant constexpr uint kAtOnce = 8;  // Estimates that a thread reads.

enum Goal { kList, kRaggedList, kCount };

// The first `estimated` of the points have estimates, and the others are bounded directly. Query i
// skips point i + self_shift. The first step of a search starts its lists or counts.
struct Search {
  long queries, points, estimated, dims, quads, team, first_index, self_shift, goal, k, is_first;
};

struct Margins {
  float radius, product_error;
};

struct Query {
  Row row;
  device const Four* points;
  device const int* order;
  long self;
  long least_grade;
  device const estimate_t* estimates;
  device const float* point_table;  // Its row for the query's centre.
  device const float* point_scales;
  threadgroup const float* table;
  threadgroup const long* centre_grades;
  float factor, error;  // For a product, in the units of the estimates.
};

struct Round {
  uint start, stop;
  long worst;
  float limit;
  threadgroup long* survivors;
  threadgroup atomic_uint* count;
};

// `least_grade` is the best that the pair can have. It settles ties without measuring them.
inline void offer(Query query, Round turn, constant Search& sizes, uint position,
                  long least_grade) {
  const long index = query.order[position];
  if (index == query.self || entry_of(least_grade, sizes.first_index + index) >= turn.worst) return;
  const uint slot = atomic_fetch_add_explicit(turn.count, 1u, memory_order_relaxed);
  if (slot < kMostSurvivors) turn.survivors[slot] = position;
}

// A bound that is NaN rules nothing out.
inline void sift_estimates(Query query, Round turn, constant Search& sizes, uint member) {
  const uint stop = min(turn.stop, uint(sizes.estimated));
  for (uint first = turn.start + member * kAtOnce; first < stop; first += kGroupSize * kAtOnce) {
    const Run<estimate_t, kAtOnce> run = read_run<kAtOnce>(query.estimates + first, kAtOnce, true);
    uint passed = 0;
#if HAS_PRODUCT_FORM
    const Run<float, kAtOnce> scales = read_run<kAtOnce>(query.point_scales + first, kAtOnce, true);
    const Run<float, kAtOnce> table = read_run<kAtOnce>(query.point_table + first, kAtOnce, true);
#endif
    for (uint i = 0; i < kAtOnce; ++i) {
#if HAS_PRODUCT_FORM
      const float product = fma(float(run.at[i]), query.factor, query.error);
      const float centred = query.table[centre_of(scales.at[i])] + table.at[i];
      const float bound = fma(-product, scales.at[i], centred);
#else
      const float bound = min(float(run.at[i]), FLT_MAX) * (1.0f - 1.0f / 128);
#endif
      passed |= uint(!(bound > turn.limit)) << i;
    }
    for (; passed != 0; passed &= passed - 1) {
      const uint position = first + ctz(passed);
      // A point that is much repeated, such as padding, is likely a centre, whose grade is known.
      const float scale = HAS_PRODUCT_FORM ? query.point_scales[position] : 0.0f;
      const long least =
          is_a_copy(scale) ? query.centre_grades[centre_of(scale)] : query.least_grade;
      offer(query, turn, sizes, position, least);
    }
  }
}

inline void sift_directly(Query query, Round turn, constant Search& sizes, uint member) {
  const uint quads = uint(sizes.quads), start = max(turn.start, uint(sizes.estimated));
  const Four first_quad = query.row.quads[0];
  for (uint position = start + member; position < turn.stop; position += kGroupSize) {
    const Row point = {query.points + long(position) * quads, 1};
    const Measure found =
        quads == 1 ? measure_quad<METRIC>(first_quad, point.quads[0], Scaling{1.0f, 1.0f})
                   : measure<METRIC>(query.row, point, quads);
    if (!(at_least(found) > turn.limit)) offer(query, turn, sizes, position, query.least_grade);
  }
}

// Turns the survivors' positions into entries.
inline void grade_survivors(Query query, constant Search& sizes, threadgroup long* survivors,
                            uint count, uint member) {
  const uint team = uint(sizes.team), quads = uint(sizes.quads), lane = member % kSimdWidth;
  for (uint first = (member - lane) / team; first < count; first += kGroupSize / team) {
    const uint slot = first + lane / team;
    const long position = slot < count ? survivors[slot] : 0;
    const Row point = {query.points + position * quads, 1};
    const long grade = exact_grade(query.row, point, sizes.dims, quads, team, lane);
    if (slot < count && lane % team == 0) {
      survivors[slot] = entry_of(grade, sizes.first_index + query.order[position]);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// A bitonic network that only ever moves the smaller entry down, so any count suits it.
inline void sort_entries(threadgroup long* entries, uint count, uint member) {
  for (uint sorted = 1; sorted < count; sorted *= 2) {
    for (uint gap = sorted; gap > 0; gap /= 2) {
      for (uint i = member; 2 * i < count + gap; i += kGroupSize) {
        const uint low = 2 * i - (i & (gap - 1));
        const uint high = gap == sorted ? low ^ (2 * gap - 1) : low + gap;
        if (high >= count) continue;
        const long a = entries[low], b = entries[high];
        entries[low] = min(a, b);
        entries[high] = max(a, b);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }
}

template <typename Pointer>
inline uint count_below(Pointer sorted, uint count, long entry) {
  uint low = 0;
  while (low < count) {
    const uint middle = low + (count - low) / 2;
    if (sorted[middle] < entry) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// Merges sorted entries into a sorted list of k, in place: each moves up by as many of the other
// kind as lie below it. The list moves from its end, so nothing is overwritten before it is read.
inline void merge_entries(device long* list, uint k, threadgroup long* fresh, uint count,
                          uint member) {
  uint places[kMostSurvivors / kGroupSize];
#pragma unroll
  for (uint i = 0; i < kMostSurvivors / kGroupSize; ++i) {
    const uint own = i * kGroupSize + member;
    places[i] = own < count ? own + count_below(list, k, fresh[own]) : k;
  }
  for (uint chunk = (k + kGroupSize - 1) / kGroupSize; chunk > 0; --chunk) {
    const uint slot = (chunk - 1) * kGroupSize + member;
    const long entry = slot < k ? list[slot] : kEmptyEntry;
    const uint place = slot < k ? slot + count_below(fresh, count, entry) : k;
    threadgroup_barrier(mem_flags::mem_device);
    if (place != slot && place < k) list[place] = entry;
  }
  for (uint i = 0; i < kMostSurvivors / kGroupSize; ++i) {
    if (places[i] < k) list[places[i]] = fresh[i * kGroupSize + member];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
}

// `results` holds each query's k entries, or its entries between two `offsets`, or its count.
KERNEL(search_points, device const Four* queries, device const Four* points,
       device const int* order, device const Four* centres, device const estimate_t* estimates,
       device const float* query_scales, device const float* query_tables,
       device const float* point_scales, device const float* point_tables,
       device const long* offsets, device long* results, VALUE(Search) sizes,
       VALUE(Margins) margins) {
  SHARED long survivors[kMostSurvivors];
  SHARED atomic_uint counter[1];
  SHARED float table[kCentres];
  SHARED long centre_grades[kCentres];
  const long own = GROUP, batch = own / sizes.queries, row = own % sizes.queries;

  Query query = {};
  query.row = Row{queries + own * sizes.quads, 1};
  query.points = points + batch * sizes.points * sizes.quads;
  query.order = order;
  query.self = row + sizes.self_shift;
  query.least_grade = least_grade(query.row, sizes.dims, uint(sizes.quads), LANE);
  query.estimates = estimates + own * sizes.estimated;
  query.table = table;
  query.centre_grades = centre_grades;
  if (HAS_PRODUCT_FORM && sizes.estimated > 0) {
    const float scale = query_scales[own];
    query.point_table = point_tables + (batch * kCentres + centre_of(scale)) * sizes.estimated;
    query.point_scales = point_scales + batch * sizes.estimated;
    query.factor = scale * (kProductFactor / (kResidualLength * kResidualLength));
    query.error = scale * (kProductFactor * margins.product_error);
    if (MEMBER < kCentres) {
      table[MEMBER] = query_tables[(batch * kCentres + MEMBER) * sizes.queries + row];
    }
    const uint team = uint(sizes.team), number = MEMBER / team;
    if (number < kCentres) {
      const Row centre = {centres + batch * sizes.quads * kCentres + number, kCentres};
      const long grade = exact_grade(query.row, centre, sizes.dims, uint(sizes.quads), team, LANE);
      if (MEMBER % team == 0) centre_grades[number] = grade;
    }
  }

  const bool is_counting = sizes.goal == kCount, is_ragged = sizes.goal == kRaggedList;
  const uint k = uint(is_ragged ? offsets[own + 1] - offsets[own] : sizes.k);
  device long* list = results + (is_ragged ? offsets[own] - offsets[0] : own * sizes.k);
  for (uint slot = MEMBER; slot < k && sizes.is_first != 0; slot += kGroupSize) {
    list[slot] = is_counting ? 0 : kEmptyEntry;
  }
  if (MEMBER == 0) atomic_store_explicit(counter, 0u, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);

  // Rounds grow while few survive. One with too many survivors is done again, shorter.
  uint start = 0, length = kFirstRound, within = 0;
  while (k > 0 && start < uint(sizes.points)) {
    const long worst = is_counting ? entry_of(grade_of(margins.radius) + 1, 0) : list[k - 1];
    const uint stop = start + min(length, uint(sizes.points) - start);
    const Round turn = {start, stop, worst, limit_of(worst), survivors, counter};
    sift_estimates(query, turn, sizes, MEMBER);
    sift_directly(query, turn, sizes, MEMBER);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const uint count = atomic_load_explicit(counter, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (MEMBER == 0) atomic_store_explicit(counter, 0u, memory_order_relaxed);

    const bool fits = count <= kMostSurvivors;
    grade_survivors(query, sizes, survivors, fits ? count : 0, MEMBER);
    if (!fits) {
      length = max(length / 4, uint(kMostSurvivors));
      continue;
    }
    if (is_counting) {
      for (uint slot = MEMBER; slot < count; slot += kGroupSize) {
        within += uint(survivors[slot] < worst);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    } else if (count > 0) {
      sort_entries(survivors, count, MEMBER);
      merge_entries(list, k, survivors, count, MEMBER);
    }
    start = stop;
    const uint growth = 8 * count <= kMostSurvivors ? 4 : 3 * count <= kMostSurvivors ? 2 : 1;
    length = min(length, 1u << 28) * growth;
  }

  if (is_counting) {
    within = simd_sum(within);
    if (LANE == 0) atomic_fetch_add_explicit(counter, within, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (MEMBER == 0) list[0] += atomic_load_explicit(counter, memory_order_relaxed);
  }
  FINISH_GROUP();
}
