// Counts values by slot, for histograms and quantiles. A launch takes fewer than 2^31 values.
// Each kernel has a kind of rule, and `slot_of(rule, value)` is a value's slot, or else negative.
#include "common.metal"

// Up to this many slots are counted within the group first.
constant constexpr uint kNearSlots = 4096;
constant constexpr uint kValuesAtOnce = 8;

// `parts` groups share each row of the values, and of the 64-bit counts.
struct Counting {
  long length, stride, slots, parts, is_aligned;
};

template <typename Rule>
inline void count_by_slot(device const scalar_t* values, device atomic_uint* counts,
                          constant Counting& sizes, Rule rule, threadgroup atomic_uint* near_counts,
                          uint part, uint member) {
  const uint near_slots = sizes.slots <= long(kNearSlots) ? uint(sizes.slots) : 0u;
  for (uint slot = member; slot < near_slots; slot += kGroupSize) {
    atomic_store_explicit(&near_counts[slot], 0u, memory_order_relaxed);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // After a ReLU half the values are zero, and would queue for one counter.
  const int zero_slot = slot_of(rule, scalar_t(0.0f));
  uint beside_zero = 0;
  const uint length = uint(sizes.length), step = uint(sizes.parts) * kGroupSize * kValuesAtOnce;
  for (uint first = (part * kGroupSize + member) * kValuesAtOnce; first < length; first += step) {
    const Run<scalar_t, kValuesAtOnce> run = read_run<kValuesAtOnce>(
        values + first * sizes.stride, length - first, sizes.is_aligned != 0, sizes.stride);
#pragma unroll
    for (uint i = 0; i < kValuesAtOnce; ++i) {
      const int slot = slot_of(rule, run.at[i]);
      if (slot < 0 || first + i >= length) continue;
      if (slot == zero_slot) {
        ++beside_zero;
      } else if (near_slots > 0) {
        atomic_fetch_add_explicit(&near_counts[slot], 1u, memory_order_relaxed);
      } else {
        add_to_count(counts, uint(slot), 1u);
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  beside_zero = simd_sum(beside_zero);
  if (beside_zero > 0 && member % kSimdWidth == 0)
    add_to_count(counts, uint(zero_slot), beside_zero);
  for (uint slot = member; slot < near_slots; slot += kGroupSize) {
    const uint found = atomic_load_explicit(&near_counts[slot], memory_order_relaxed);
    if (found > 0) add_to_count(counts, slot, found);
  }
}
