// The first and the last step of a neighbour search: the two that see the caller's SCALAR.
#include "entries.metal"

// Position i of the copy gets row i * scatter % count. `team` lanes share a row.
struct Gathering {
  long batches, count, dims, quads, team, scatter, is_cosine, is_aligned;
  Strides strides;
};

inline Four read_quad(device const scalar_t* row, constant Gathering& sizes, long quad) {
  Four values = {};
  if (4 * quad >= sizes.dims) return values;
  const Run<scalar_t, 4> run =
      read_run<4>(row + 4 * quad * sizes.strides.column, sizes.dims - 4 * quad,
                  sizes.is_aligned != 0, sizes.strides.column);
  for (uint i = 0; i < 4; ++i) values.at[i] = float(run.at[i]);
  return values;
}

// Copies rows to float32, padded with zeros, and notes where each came from. For cosine it gives
// them length 1: a row of zeros gets a 1 just past its end, at a right angle to all others.
KERNEL(gather_rows, device const scalar_t* rows, device Four* copies, device int* order,
       VALUE(Gathering) sizes) {
  const uint team = uint(sizes.team), part = MEMBER % team;
  const long total = sizes.batches * sizes.count;
  const long wanted = long(GROUP) * (kGroupSize / team) + MEMBER / team;
  const long item = min(wanted, total - 1),
             index = item % sizes.count * sizes.scatter % sizes.count;
  device const scalar_t* row = rows + offset_of(sizes.strides, item / sizes.count, index, 0);

  float largest = 0.0f, length = 1.0f;
  if (sizes.is_cosine != 0) {
    for (long quad = part; quad < sizes.quads; quad += team) {
      const Four values = read_quad(row, sizes, quad);
      for (uint i = 0; i < 4; ++i) largest = larger(largest, values.at[i]);
    }
    largest = team_largest(largest, team);
    Sum sum = {};
    for (long quad = part; quad < sizes.quads; quad += team) {
      const Four values = read_quad(row, sizes, quad);
      for (uint i = 0; i < 4; ++i) {
        const float ratio = precise::divide(values.at[i], largest);
        add(sum, ratio * ratio);
      }
    }
    length = precise::sqrt(team_sum(sum.total, team));
  }

  for (long quad = part; quad < sizes.quads && wanted < total; quad += team) {
    Four values = read_quad(row, sizes, quad);
    for (uint i = 0; i < 4 && sizes.is_cosine != 0; ++i) {
      const long dim = 4 * quad + i;
      const float unit = precise::divide(precise::divide(values.at[i], largest), length);
      values.at[i] = largest == 0.0f ? float(dim == sizes.dims) : dim < sizes.dims ? unit : 0.0f;
    }
    copies[item * sizes.quads + quad] = values;
  }
  if (part == 0 && wanted < sizes.count) order[item] = int(index);
  FINISH_GROUP();
}

// One thread for each entry, which it turns into an index, in place, and a distance.
KERNEL(write_results, device long* entries, device scalar_t* distances, VALUE(long) count,
       VALUE(long) first_index, VALUE(float) direction) {
  if (THREAD < count) {
    const long entry = entries[THREAD];
    distances[THREAD] = scalar_t(direction * key_of(entry) + 0.0f);  // Never minus zero.
    entries[THREAD] = entry == kEmptyEntry ? -1 : first_index + (entry & (kIndices - 1));
  }
  FINISH_GROUP();
}
