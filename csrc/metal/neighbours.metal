// The k nearest points, for small k. Keys come from differences, in a fixed order, so they need no
// filter and no second look. Ranks are as in backends/shared/neighbours.py.
#include "points.metal"

// In the order of METRICS in backends/shared/neighbours.py. Cosine takes rows of length 1.
#define EUCLIDEAN 0
#define SQEUCLIDEAN 1
#define MANHATTAN 2
#define CHEBYSHEV 3
#define COSINE 4
#define INNER_PRODUCT 5
#ifndef METRIC
#define METRIC EUCLIDEAN
#endif

// The threads of a group keep this many lists for each query, each of its own columns of a tile.
constant constexpr uint kLists = kSide * kSide / kTile;
constant constexpr uint kColumnsOfAList = kTile / kLists;

inline int rank_of(float key) {
  const int bits = as_type<int>(key);
  if (is_nan(key)) return INT_MAX - 1;
  if (bits == INT_MIN) return 0;  // Minus zero.
  return bits < 0 ? bits ^ INT_MAX : bits;
}

inline float add_term(float partial, float query, float point) {
  if (METRIC == MANHATTAN) return partial + fabs(query - point);
  if (METRIC == CHEBYSHEV) return larger(partial, query - point);
  if (METRIC == COSINE || METRIC == INNER_PRODUCT) return fma(query, point, partial);
  return fma(query - point, query - point, partial);
}

inline float key_of(float total, device const float* query, device const float* point, long dims) {
  if (METRIC == INNER_PRODUCT) return -total;
  if (METRIC == COSINE) return is_nan(total) ? total : clamp(1.0f - total, 0.0f, 2.0f);
  if (METRIC != EUCLIDEAN) return total;
  if (is_finite(total) && total > 1e-25f) return precise::sqrt(total);
  return rescaled_euclidean(query, 1, point, 1, dims);
}

// Puts a pair into a sorted list, unless it is no better than the last. Says whether it did.
inline bool insert(device int* ranks, device long* indices, long k, int rank, long index) {
  long slot = k;
  for (; slot > 0; --slot) {
    const int other = ranks[slot - 1];
    if (other < rank || (other == rank && indices[slot - 1] < index)) break;
    if (slot == k) continue;
    ranks[slot] = other;
    indices[slot] = indices[slot - 1];
  }
  if (slot == k) return false;
  ranks[slot] = rank;
  indices[slot] = index;
  return true;
}

// One group for each kTile queries and each slice of the points. It fills kLists lists for each
// query with the best pairs that beat the query's best so far. Unused slots get the index -1.
// `sizes` holds the queries, points, dimensions, k, the first point's index, and the shift from a
// query to the point that it skips.
kernel void select_nearest(
    device const float* queries [[buffer(0)]], constant long* query_strides [[buffer(1)]],
    device const float* points [[buffer(2)]], constant long* point_strides [[buffer(3)]],
    device const int* best_ranks [[buffer(4)]], device int* list_ranks [[buffer(5)]],
    device long* list_indices [[buffer(6)]], constant long* sizes [[buffer(7)]],
    uint3 group [[threadgroup_position_in_grid]], uint3 groups [[threadgroups_per_grid]],
    uint3 own [[thread_position_in_threadgroup]]) {
  threadgroup float left[kChunk * kPitch];
  threadgroup float right[kChunk * kPitch];
  threadgroup int tile_ranks[kTile * kPitch];
  const long rows = sizes[0], columns = sizes[1], dims = sizes[2], k = sizes[3];
  const long batch = long(group.z), first_row = long(group.y) * long(kTile);

  const uint own_row = (own.y * kSide + own.x) % kTile, own_list = (own.y * kSide + own.x) / kTile;
  const long query = first_row + long(own_row), owner = batch * rows + query;
  const long list = (owner * long(groups.x) + long(group.x)) * long(kLists) + long(own_list);
  int worst = INT_MIN;  // Nothing beats it, so a thread past the last query touches no list.
  if (query < rows) {
    worst = best_ranks[owner * k + k - 1];
    for (long slot = list * k; slot < (list + 1) * k; ++slot) {
      list_ranks[slot] = worst;
      list_indices[slot] = -1;
    }
  }

  for (long first_column = long(group.x) * long(kTile); first_column < columns;
       first_column += long(groups.x) * long(kTile)) {
    float total[kEach * kEach] = {}, lost[kEach * kEach] = {};
    for (long first_dim = 0; first_dim < dims; first_dim += long(kChunk)) {
      load_points(left, queries, query_strides, batch, first_row, rows, first_dim, dims, own.xy);
      load_points(right, points, point_strides, batch, first_column, columns, first_dim, dims,
                  own.xy);
      threadgroup_barrier(mem_flags::mem_threadgroup);

      float partial[kEach * kEach] = {};
      const uint count = uint(min(dims - first_dim, long(kChunk)));
      for (uint d = 0; d < count; ++d) {
        float a[kEach], b[kEach];
        for (uint i = 0; i < kEach; ++i) {
          a[i] = left[d * kPitch + i * kSide + own.y];
          b[i] = right[d * kPitch + i * kSide + own.x];
        }
        for (uint pair = 0; pair < kEach * kEach; ++pair) {
          partial[pair] = add_term(partial[pair], a[pair / kEach], b[pair % kEach]);
        }
      }
      for (uint pair = 0; pair < kEach * kEach; ++pair) {
        if (METRIC == CHEBYSHEV) {
          total[pair] = larger(total[pair], partial[pair]);
        } else {
          add_compensated(total[pair], lost[pair], partial[pair]);
        }
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    for (uint pair = 0; pair < kEach * kEach; ++pair) {
      const uint i = pair / kEach * kSide + own.y, j = pair % kEach * kSide + own.x;
      const long row = first_row + long(i), column = first_column + long(j);
      int rank = INT_MAX;
      if (row < rows && column < columns && column != row + sizes[5]) {
        rank = rank_of(key_of(total[pair], queries + at(query_strides, batch, row, 0),
                              points + at(point_strides, batch, column, 0), dims));
      }
      tile_ranks[j * kPitch + i] = rank;
    }
    // The barriers of the next tile keep these ranks in place until every thread has read them.
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint j = own_list * kColumnsOfAList; j < (own_list + 1) * kColumnsOfAList; ++j) {
      const int rank = tile_ranks[j * kPitch + own_row];
      if (rank >= worst) continue;
      insert(list_ranks + list * k, list_indices + list * k, k, rank,
             sizes[4] + first_column + long(j));
      worst = list_ranks[list * k + k - 1];
    }
  }
}

// One thread for each query moves its lists into its best so far. `sizes` holds the queries of
// all batches, the lists of each, and k.
kernel void merge_lists(device const int* list_ranks [[buffer(0)]],
                        device const long* list_indices [[buffer(1)]],
                        device int* best_ranks [[buffer(2)]],
                        device long* best_indices [[buffer(3)]], constant long* sizes [[buffer(4)]],
                        uint own [[thread_position_in_grid]]) {
  const long query = long(own), lists = sizes[1], k = sizes[2];
  if (query >= sizes[0]) return;
  device int* ranks = best_ranks + query * k;
  device long* indices = best_indices + query * k;
  for (long list = query * lists; list < (query + 1) * lists; ++list) {
    for (long slot = list * k; slot < (list + 1) * k && list_indices[slot] >= 0; ++slot) {
      if (!insert(ranks, indices, k, list_ranks[slot], list_indices[slot])) break;
    }
  }
}
