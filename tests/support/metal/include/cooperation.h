// How threads work together: barriers, SIMD-group functions and atomics.
#pragma once

#include "scheduler.h"

namespace stand_in {

// Every active lane offers a value, and sees them all.
template <typename T>
Lanes exchange(T value, int line) {
  static_assert(__is_arithmetic(T) && sizeof(T) == 4, "SIMD functions take float, int or uint");
  return meet_simdgroup(as_type<uint>(value), line);
}

// Reading an inactive lane is undefined, which here means all bits set.
template <typename T>
T read_lane(Lanes lanes, uint lane) {
  return as_type<T>(lane < kSimdWidth && (lanes.active >> lane & 1) ? lanes.values[lane] : ~0u);
}

template <typename T, typename Combine>
T fold(Lanes lanes, uint stop, T total, Combine combine) {
  for (uint lane = 0; lane < stop; ++lane) {
    if (lanes.active >> lane & 1) total = combine(total, read_lane<T>(lanes, lane));
  }
  return total;
}

}  // namespace stand_in

// OpenCL has atomic types of these names already.
#define atomic_int stand_in_atomic_int
#define atomic_uint stand_in_atomic_uint
#define atomic_float stand_in_atomic_float

namespace metal {

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) {
  stand_in::meet_threadgroup(line);
}
inline void simdgroup_barrier(mem_flags, int line = __builtin_LINE()) {
  stand_in::meet_simdgroup(0, line);
}

#define STAND_IN_FOLD(name, stop, start, combined)                                     \
  template <typename T>                                                                \
  T name(T value, int line = __builtin_LINE()) {                                       \
    const stand_in::Lanes lanes = stand_in::exchange(value, line);                     \
    return stand_in::fold(lanes, stop, start, [](T a, T b) -> T { return combined; }); \
  }
STAND_IN_FOLD(simd_sum, stand_in::kSimdWidth, T(0), a + b)
STAND_IN_FOLD(simd_min, stand_in::kSimdWidth, value, min(a, b))
STAND_IN_FOLD(simd_max, stand_in::kSimdWidth, value, max(a, b))
STAND_IN_FOLD(simd_or, stand_in::kSimdWidth, value, a | b)
STAND_IN_FOLD(simd_prefix_exclusive_sum, lanes.own, T(0), a + b)
STAND_IN_FOLD(simd_prefix_inclusive_sum, lanes.own + 1, T(0), a + b)

#define STAND_IN_SHUFFLE(name, source)                             \
  template <typename T>                                            \
  T name(T value, ushort operand, int line = __builtin_LINE()) {   \
    const stand_in::Lanes lanes = stand_in::exchange(value, line); \
    const uint own = lanes.own;                                    \
    return stand_in::read_lane<T>(lanes, source);                  \
  }
STAND_IN_SHUFFLE(simd_shuffle, operand)
STAND_IN_SHUFFLE(simd_broadcast, operand)
STAND_IN_SHUFFLE(simd_shuffle_xor, own ^ operand)
STAND_IN_SHUFFLE(simd_shuffle_up, own >= operand ? own - operand : own)
STAND_IN_SHUFFLE(simd_shuffle_down, own + operand < stand_in::kSimdWidth ? own + operand : own)

template <typename T>
T simd_broadcast_first(T value, int line = __builtin_LINE()) {
  const stand_in::Lanes lanes = stand_in::exchange(value, line);
  return stand_in::read_lane<T>(lanes, ctz(lanes.active));
}
inline bool simd_any(bool value, int line = __builtin_LINE()) {
  return simd_max(uint(value), line);
}
inline bool simd_all(bool value, int line = __builtin_LINE()) {
  return simd_min(uint(value), line);
}

// One fiber runs at a time, so plain arithmetic is atomic.
enum memory_order { memory_order_relaxed };

template <typename T>
struct atomic {
  static_assert(sizeof(T) == 4, "only 32-bit atomics work on every Apple GPU");
  using Value = T;
  T unguarded;
};
typedef atomic<int> atomic_int;
typedef atomic<uint> atomic_uint;
typedef atomic<float> atomic_float;

template <typename Atomic>
typename Atomic::Value atomic_load_explicit(Atomic* object, memory_order) {
  return object->unguarded;
}

template <typename Atomic>
void atomic_store_explicit(Atomic* object, typename Atomic::Value value, memory_order) {
  object->unguarded = value;
}

#define STAND_IN_ATOMIC(name, updated)                                                        \
  template <typename Atomic>                                                                  \
  typename Atomic::Value name(Atomic* object, typename Atomic::Value operand, memory_order) { \
    stand_in::count_atomic();                                                                 \
    const typename Atomic::Value old = object->unguarded;                                     \
    object->unguarded = updated;                                                              \
    return old;                                                                               \
  }
STAND_IN_ATOMIC(atomic_exchange_explicit, operand)
STAND_IN_ATOMIC(atomic_fetch_add_explicit, old + operand)
STAND_IN_ATOMIC(atomic_fetch_sub_explicit, old - operand)
STAND_IN_ATOMIC(atomic_fetch_and_explicit, old& operand)
STAND_IN_ATOMIC(atomic_fetch_or_explicit, old | operand)
STAND_IN_ATOMIC(atomic_fetch_min_explicit, min(old, operand))
STAND_IN_ATOMIC(atomic_fetch_max_explicit, max(old, operand))

}  // namespace metal
