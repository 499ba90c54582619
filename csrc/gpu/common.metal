// What every kernel file shares. Kernels are written in a small part of Metal, which on_cuda.h
// supplies to CUDA, and with these macros, which both preludes define:
//
//   KERNEL(name, ...)  Declares a kernel. It runs in a row of groups of kGroupSize threads.
//   GROUP, MEMBER      In a kernel: the group's number, and the thread's number within it.
//   VALUE(Type)        A parameter from the host: a long, a float, or a struct of one of the two.
//   SHARED             Declares memory that the threads of a group share.
//   FINISH_GROUP()     The last statement of each kernel, which every thread must reach.
//
// All lanes of a SIMD group must call a SIMD function together.

// The element type of the caller's tensors. Read with float(x), and write with scalar_t(x).
#ifdef SCALAR
typedef SCALAR scalar_t;
#endif

constant constexpr uint kGroupSize = 256;
constant constexpr uint kSimdWidth = 32;  // The loaders refuse a GPU where it differs.
constant constexpr uint kSimdGroups = kGroupSize / kSimdWidth;

// The numbers, in the whole launch, of a thread and of its SIMD group.
#define THREAD (long(GROUP) * kGroupSize + MEMBER)
#define SIMD_GROUP (long(GROUP) * kSimdGroups + MEMBER / kSimdWidth)
#define LANE (MEMBER % kSimdWidth)

inline uint size_bits(float x) { return as_type<uint>(x) & 0x7fffffffu; }

// These two read the bits, since PYTORCH_MPS_FAST_MATH lets the compiler fold isnan and isinf away.
inline bool is_nan(float x) { return size_bits(x) > 0x7f800000u; }
inline bool is_finite(float x) { return size_bits(x) < 0x7f800000u; }

// The larger of two sizes. Unlike max it keeps a NaN, whose bits are above infinity's.
inline float larger(float a, float b) { return as_type<float>(max(size_bits(a), size_bits(b))); }

// A team is a power of two of neighbouring lanes. Each of them gets the team's result.
inline float team_sum(float value, uint team) {
  for (uint mask = team / 2; mask > 0; mask /= 2) value += simd_shuffle_xor(value, ushort(mask));
  return value;
}

inline float team_largest(float value, uint team) {
  for (uint mask = team / 2; mask > 0; mask /= 2) {
    value = larger(value, simd_shuffle_xor(value, ushort(mask)));
  }
  return value;
}

inline long divide_up(long count, long each) { return (count + each - 1) / each; }

// Neighbouring values that move as one vector.
template <typename T, uint N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Run {
  T at[N];
};

// Up to N of the `count` values, then zeros. `is_aligned` promises that a Run may start here.
template <uint N, typename T>
inline Run<T, N> read_run(device const T* values, long count, bool is_aligned, long stride = 1) {
  if (is_aligned && count >= long(N)) return *reinterpret_cast<device const Run<T, N>*>(values);
  Run<T, N> run;
  for (uint i = 0; i < N; ++i) {
    run.at[i] = T(0.0f);
    if (long(i) < count) run.at[i] = values[long(i) * stride];
  }
  return run;
}

template <uint N, typename T>
inline void write_run(device T* values, long count, bool is_aligned, Run<T, N> run,
                      long stride = 1) {
  if (is_aligned && count >= long(N)) {
    *reinterpret_cast<device Run<T, N>*>(values) = run;
    return;
  }
  for (uint i = 0; i < N; ++i) {
    if (long(i) < count) values[long(i) * stride] = run.at[i];
  }
}

// Adds to a 64-bit count, as two words, since Apple's GPUs have 32-bit atomics only.
inline void add_to_count(device atomic_uint* counts, uint slot, uint amount) {
  device atomic_uint* words = counts + 2 * long(slot);
  const uint old = atomic_fetch_add_explicit(words, amount, memory_order_relaxed);
  if (old + amount < old) atomic_fetch_add_explicit(words + 1, 1u, memory_order_relaxed);
}
