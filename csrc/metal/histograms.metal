// Histograms, in 32-bit atomic counters. A launch takes fewer than 2^31 values.
#include "common.metal"

// Up to this many bins are counted in threadgroup memory first.
constant constexpr uint kLocalBins = 4096;

#if defined(INTEGERS)

// The last bin that starts at or before the value, or -1.
inline long bin_of(long value, device const long* starts, long most, long bins) {
  if (value < starts[0] || value > most) return -1;
  long bin = 0;
  for (long left = bins; left > 1; left -= left / 2) {
    if (starts[bin + left / 2] <= value) bin += left / 2;
  }
  return bin;
}
#define BIN_OF(value) bin_of(long(value), starts, most, bins)

#else

// The formula is that of FloatBins in backends/shared/binning.py. The counts start at the bin whose
// floor is numbers[0], and the histogram ends at the one whose floor is numbers[1].
inline long bin_of(float value, constant float* formula, constant long* numbers, long bins) {
  if (is_nan(value) || value < formula[0] || value > formula[1]) return -1;
  const float place = precise::divide((value * formula[2] - formula[3]) * formula[4], formula[5]);
  const long bin = min(long(floor(place)), numbers[1]) - numbers[0];
  return bin < bins ? bin : -1;
}
#define BIN_OF(value) bin_of(float(value), formula, numbers, bins)

#endif

kernel void count_values(device const scalar_t* values [[buffer(0)]],
                         device atomic_uint* counts [[buffer(1)]],
                         constant long& length [[buffer(2)]], constant long& stride [[buffer(3)]],
                         constant long& bins [[buffer(4)]],
#if defined(INTEGERS)
                         device const long* starts [[buffer(5)]], constant long& most [[buffer(6)]],
#else
                         constant float* formula [[buffer(5)]],
                         constant long* numbers [[buffer(6)]],
#endif
                         uint position [[thread_position_in_grid]],
                         uint threads [[threads_per_grid]],
                         uint member [[thread_position_in_threadgroup]],
                         uint members [[threads_per_threadgroup]]) {
  threadgroup atomic_uint near_counts[kLocalBins];
  const uint near_bins = bins <= long(kLocalBins) ? uint(bins) : 0u;
  for (uint bin = member; bin < near_bins; bin += members) {
    atomic_store_explicit(&near_counts[bin], 0u, memory_order_relaxed);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // After a ReLU half the values are zero, and would queue for one counter.
  const long zero_bin = BIN_OF(0);
  uint beside_zero = 0;
  for (long index = position; index < length; index += threads) {
    const long bin = BIN_OF(values[index * stride]);
    if (bin < 0) continue;
    if (bin == zero_bin) {
      ++beside_zero;
    } else if (near_bins > 0) {
      atomic_fetch_add_explicit(&near_counts[bin], 1u, memory_order_relaxed);
    } else {
      atomic_fetch_add_explicit(&counts[bin], 1u, memory_order_relaxed);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  beside_zero = simd_sum(beside_zero);
  if (beside_zero > 0 && member % kSimdWidth == 0) {
    atomic_fetch_add_explicit(&counts[zero_bin], beside_zero, memory_order_relaxed);
  }
  for (uint bin = member; bin < near_bins; bin += members) {
    const uint found = atomic_load_explicit(&near_counts[bin], memory_order_relaxed);
    if (found > 0) atomic_fetch_add_explicit(&counts[bin], found, memory_order_relaxed);
  }
}
