// Histograms. The bins are those of backends/shared/binning.py.
#include "counting.metal"

struct Formula {
  float low, high, shrink, origin, times, width;
};

// The counts start at the bin whose floor is `first`, and the histogram ends at that of `last`.
struct FloatBins {
  float low, high, shrink, origin, times, width;
  int first, last, count;
};

inline int slot_of(FloatBins bins, scalar_t given) {
  const float value = float(given);
  if (is_nan(value) || value < bins.low || value > bins.high) return -1;
  const float place = precise::divide((value * bins.shrink - bins.origin) * bins.times, bins.width);
  const int bin = min(int(floor(place)), bins.last) - bins.first;
  return bin < bins.count ? bin : -1;
}

KERNEL(count_floats, device const scalar_t* values, device atomic_uint* counts,
       VALUE(Counting) sizes, VALUE(Formula) formula, VALUE(long) first, VALUE(long) last) {
  SHARED atomic_uint near_counts[kNearSlots];
  const FloatBins bins = {formula.low,    formula.high,  formula.shrink,
                          formula.origin, formula.times, formula.width,
                          int(first),     int(last),     int(sizes.slots)};
  count_by_slot(values, counts, sizes, bins, near_counts, GROUP, MEMBER);
  FINISH_GROUP();
}

struct IntegerBins {
  device const long* starts;
  long least, most;
  int count;
};

// The last bin that starts at or before the value.
inline int slot_of(IntegerBins bins, scalar_t given) {
  const long value = long(given);
  if (value < bins.least || value > bins.most) return -1;
  int bin = 0;
  for (int left = bins.count; left > 1; left -= left / 2) {
    if (bins.starts[bin + left / 2] <= value) bin += left / 2;
  }
  return bin;
}

KERNEL(count_integers, device const scalar_t* values, device atomic_uint* counts,
       VALUE(Counting) sizes, device const long* starts, VALUE(long) most) {
  SHARED atomic_uint near_counts[kNearSlots];
  const IntegerBins bins = {starts, starts[0], most, int(sizes.slots)};
  count_by_slot(values, counts, sizes, bins, near_counts, GROUP, MEMBER);
  FINISH_GROUP();
}
