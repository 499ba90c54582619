// The counting passes of backends/shared/selection.py. A launch takes fewer than 2^31 values.
#include "common.metal"

// Up to this many counts of a row are kept in threadgroup memory first.
constant constexpr uint kLocalSlots = 4096;
constant constexpr int kNanKey = 0x7fff0000;

// As keys_of in backends/shared/ranking.py.
inline int key_of(float value) {
  const int bits = as_type<int>(value), magnitude = bits & 0x7fffffff;
  return is_nan(value) ? kNanKey : bits < 0 ? -magnitude : magnitude;
}

// Where a key is counted, or -1. Without targets, the digit is the key's first.
inline int slot_of(int key, device const int* prefixes, int targets, int shift, int bits) {
  if (targets == 0) return (key >> shift) + (1 << (bits - 1)) + (key == kNanKey ? 1 : 0);
  const int prefix = key >> (shift + bits);
  int target = 0;
  for (int left = targets; left > 1; left -= left / 2) {
    if (prefixes[target + left / 2 - 1] < prefix) target += left / 2;
  }
  return prefixes[target] == prefix ? target << bits | (key >> shift & ((1 << bits) - 1)) : -1;
}

// The grid is (parts of a row, rows). `sizes` is: length, slots, targets, shift, bits.
kernel void count_digits(
    device const scalar_t* values [[buffer(0)]], device const int* all_prefixes [[buffer(1)]],
    device atomic_uint* all_counts [[buffer(2)]], constant long* sizes [[buffer(3)]],
    uint2 position [[thread_position_in_grid]], uint2 threads [[threads_per_grid]],
    uint2 member [[thread_position_in_threadgroup]], uint2 members [[threads_per_threadgroup]]) {
  const long length = sizes[0], slots = sizes[1], row = position.y;
  const int targets = int(sizes[2]), shift = int(sizes[3]), bits = int(sizes[4]);
  device const int* prefixes = all_prefixes + row * targets;
  device atomic_uint* counts = all_counts + row * slots;

  threadgroup atomic_uint near_counts[kLocalSlots];
  const uint near_slots = slots <= long(kLocalSlots) ? uint(slots) : 0u;
  for (uint slot = member.x; slot < near_slots; slot += members.x) {
    atomic_store_explicit(&near_counts[slot], 0u, memory_order_relaxed);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // After a ReLU half the values are zero, and would queue for one counter.
  uint zeros = 0;
  for (long index = position.x; index < length; index += threads.x) {
    const int key = key_of(float(values[row * length + index]));
    zeros += key == 0 ? 1u : 0u;
    const int slot = key == 0 ? -1 : slot_of(key, prefixes, targets, shift, bits);
    if (slot < 0) continue;
    if (near_slots > 0) {
      atomic_fetch_add_explicit(&near_counts[slot], 1u, memory_order_relaxed);
    } else {
      atomic_fetch_add_explicit(&counts[slot], 1u, memory_order_relaxed);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  zeros = simd_sum(zeros);
  const int zero_slot = slot_of(0, prefixes, targets, shift, bits);
  if (zeros > 0 && zero_slot >= 0 && member.x % kSimdWidth == 0) {
    atomic_fetch_add_explicit(&counts[zero_slot], zeros, memory_order_relaxed);
  }
  for (uint slot = member.x; slot < near_slots; slot += members.x) {
    const uint found = atomic_load_explicit(&near_counts[slot], memory_order_relaxed);
    if (found > 0) atomic_fetch_add_explicit(&counts[slot], found, memory_order_relaxed);
  }
}
