// Histograms. Values are first turned into slots, with vectors, and then counted.
#include "cpu/blocks.h"
#include "cpu/kernel.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {
namespace {

constexpr int64_t kTaskLength = 1 << 16;
constexpr int64_t kRun = 16, kLag = 2 * kRun;

// A worker has `copies` neighbouring slots for each bin, and for one more that takes the outsiders.
int64_t slots_per_worker(int64_t bins, int64_t copies) { return round_up((bins + 1) * copies, 16); }

int64_t histogram_scratch_bytes(int64_t bins, int64_t workers, int64_t copies) {
  Scratch scratch;
  scratch.take<uint32_t>(workers * slots_per_worker(bins, copies));
  return scratch.bytes();
}

// Adds to `counts`. find_slots(block, count, slots) may fill `slots` up to a whole vector.
template <typename T, typename FindSlots>
void tally(const TensorView& values, const TensorView& counts, const TensorView& scratch_bytes,
           int64_t workers, int64_t copies, const FindSlots& find_slots) {
  require(values.dims > 0 && values.numel() <= UINT32_MAX, "too many values for 32-bit counts");
  require(counts.dtype == DType::kInt64 && counts.dims == 1 && counts.contiguous(),
          "counts must be a contiguous int64 vector");
  require(workers > 0 && (copies == 1 || copies == 2 || copies == 4), "bad workers or copies");
  const int64_t bins = counts.sizes[0], total = values.numel();
  const int64_t per_worker = slots_per_worker(bins, copies);
  uint32_t* const tallies = Scratch(scratch_bytes).take<uint32_t>(workers * per_worker);
  __builtin_memset(tallies, 0, workers * per_worker * sizeof(uint32_t));

  parallel_tasks(divide_up(total, kTaskLength), workers, [&](int64_t task, int64_t worker) {
    uint32_t* const own = tallies + worker * per_worker;
    const int64_t begin = task * kTaskLength, end = min(begin + kTaskLength, total);
    for_each_block<T>(values, begin, end, [&](const T* block, int64_t count) {
      alignas(64) uint32_t slots[kBlockLength];
      uint32_t* const tally = own;
      const FindSlots find = find_slots;  // A copy, which no count can alias.
      // Counting trails behind finding, so that memory, vectors and integers all work at once.
      int64_t found = 0, counted = 0;
      for (; found + kRun <= count; found += kRun) {
        __builtin_prefetch(block + found + 2 * kBlockLength);
        find(block + found, kRun, slots + found);
        if (found < kLag) continue;
#pragma GCC unroll 16
        for (int64_t i = 0; i < kRun; ++i) ++tally[slots[counted + i]];
        counted += kRun;
      }
      find(block + found, count - found, slots + found);
#pragma GCC unroll 8
      for (; counted < count; ++counted) ++tally[slots[counted]];
    });
  });

  for (int64_t worker = 0; worker < workers; ++worker) {
    const uint32_t* slot = tallies + worker * per_worker;
    for (int64_t bin = 0; bin < bins; ++bin) {
      for (int64_t copy = 0; copy < copies; ++copy) counts.data<int64_t>()[bin] += *slot++;
    }
  }
}

// The formula is that of FloatBins in backends/shared/binning.py. `counts` starts at the bin whose
// floor is `first`, and the histogram ends at the one whose floor is `last`.
void count_floats(const TensorView& values, const TensorView& counts, const TensorView& scratch,
                  int64_t workers, int64_t copies, double low, double high, double shrink,
                  double origin, double times, double width, int32_t first, int32_t last) {
  visit_float_or_double(values.dtype, [&]<typename T>(T) {
    using Real = Wide<T>;
    constexpr int kCount = kLanesOf<Real>;
    using Reals = Vector<Real>;
    using Numbers = Vector<int32_t, kCount>;
    using Slots = Vector<uint32_t, kCount>;
    const int shift = __builtin_ctzll(copies);
    const Slots outside = Slots{} + static_cast<uint32_t>(counts.numel());
    Slots copy_of_lane{};
    for (int lane = 0; lane < kCount; ++lane) copy_of_lane[lane] = lane % copies;

    const auto find_slots = [=](const T* block, int64_t count, uint32_t* __restrict slots) {
      for (int64_t i = 0; i < count; i += kCount) {
        const Reals x = load(block + i);
        Reals place = (x * Real(shrink) - Real(origin)) * Real(times) / Real(width);
        place = x >= Real(low) && x <= Real(high) ? place : splat(Real(-0x1p30));
        Numbers number = convert<Numbers>(place);
        number += convert<Numbers>(convert<Reals>(number) > place);  // Truncation becomes floor.
        const Slots bin = bit_cast<Slots>(min(number, Numbers{} + last) - first);
        store_bits(slots + i, min(bin, outside) << shift | copy_of_lane);
      }
    };
    tally<T>(values, counts, scratch, workers, copies, find_slots);
  });
}

template <typename Body>
void visit_integer(DType dtype, const Body& body) {
  if (dtype == DType::kInt8) return body(int8_t{});
  if (dtype == DType::kUInt8) return body(uint8_t{});
  if (dtype == DType::kInt16) return body(int16_t{});
  if (dtype == DType::kInt32) return body(int32_t{});
  require(dtype == DType::kInt64, "the kernel does not take this dtype");
  return body(int64_t{});
}

// Finds the last bin that starts at or before a value.
class Edges {
 public:
  Edges(const int64_t* starts, int64_t bins, int64_t most)
      : starts_(starts), bins_(bins), most_(most) {
    const double width = above_first(starts[bins - 1]);
    bins_per_unit_ = width > 0 ? static_cast<double>(bins - 1) / width : 0;
  }

  int64_t bin_of(int64_t value) const {
    if (value < starts_[0] || value > most_) return bins_;
    const double place = above_first(value) * bins_per_unit_;
    const auto guess = static_cast<int64_t>(min(place, static_cast<double>(bins_ - 1)));
    if (starts_[guess] <= value && (guess == bins_ - 1 || value < starts_[guess + 1])) return guess;
    int64_t bin = 0;
    for (int64_t left = bins_; left > 1; left -= left / 2) {
      bin += starts_[bin + left / 2] <= value ? left / 2 : 0;
    }
    return bin;
  }

 private:
  double above_first(int64_t value) const {
    return static_cast<double>(static_cast<uint64_t>(value) - static_cast<uint64_t>(starts_[0]));
  }

  const int64_t* starts_;
  int64_t bins_, most_;
  double bins_per_unit_;
};

void count_integers(const TensorView& values, const TensorView& counts, const TensorView& scratch,
                    int64_t workers, int64_t copies, const TensorView& starts, int64_t most) {
  require(starts.dtype == DType::kInt64 && starts.contiguous() && starts.numel() > 0 &&
              starts.numel() == counts.numel(),
          "each bin needs an int64 start");
  const Edges edges(starts.data<int64_t>(), starts.numel(), most);
  visit_integer(values.dtype, [&]<typename T>(T) {
    uint32_t bin_of_byte[256];
    if constexpr (sizeof(T) == 1) {
      for (int byte = 0; byte < 256; ++byte) bin_of_byte[byte] = edges.bin_of(static_cast<T>(byte));
    }
    const auto find_slots = [&](const T* block, int64_t count, uint32_t* __restrict slots) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t bin =
            sizeof(T) == 1 ? bin_of_byte[static_cast<uint8_t>(block[i])] : edges.bin_of(block[i]);
        slots[i] = static_cast<uint32_t>(bin * copies + (i & (copies - 1)));
      }
    };
    tally<T>(values, counts, scratch, workers, copies, find_slots);
  });
}

// Widens the range in `out` to take in the values. With a NaN among them, both ends become NaN.
void widen_extremes(const TensorView& values, const TensorView& out) {
  require(values.dims > 0 && out.dtype == DType::kFloat64 && out.numel() == 2 && out.contiguous(),
          "widen_extremes takes values and room for two doubles");
  constexpr int64_t kMostWorkers = 256;
  struct Found {
    double least = __builtin_inf(), most = -__builtin_inf();
    bool has_nan = false;
  } found[kMostWorkers];
  const int64_t total = values.numel(), workers = min(thread_count(), kMostWorkers);

  visit_float_or_double(values.dtype, [&]<typename T>(T) {
    using Real = Wide<T>;
    parallel_tasks(divide_up(total, kTaskLength), workers, [&](int64_t task, int64_t worker) {
      Vector<Real> least = splat(Real(__builtin_inf())), most = -least;
      decltype(least < most) is_nan{};
      const int64_t begin = task * kTaskLength, end = min(begin + kTaskLength, total);
      for_each_block<T>(values, begin, end, [&](const T* block, int64_t count) {
        auto low = least, high = most;  // Copies, which stay in registers.
        auto has_nan = is_nan;
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; i += kLanesOf<Real>) {
          __builtin_prefetch(block + i + 2 * kBlockLength);
          const Vector<Real> x = load(block + i);
          low = min(x, low), high = max(x, high), has_nan |= x != x;
        }
        least = low, most = high, is_nan = has_nan;
      });
      Found& own = found[worker];
      own.least = min<double>(own.least, min_lanes(least));
      own.most = max<double>(own.most, max_lanes(most));
      own.has_nan |= min_lanes(is_nan) != 0;
    });
  });

  const double* const ends = out.data<double>();
  Found all{ends[0], ends[1], ends[0] != ends[0]};
  for (const Found& own : found) {
    all = {min(all.least, own.least), max(all.most, own.most), all.has_nan || own.has_nan};
  }
  out.data<double>()[0] = all.has_nan ? __builtin_nan("") : all.least;
  out.data<double>()[1] = all.has_nan ? __builtin_nan("") : all.most;
}

}  // namespace

TORCH_TILED_KERNEL(histogram_scratch_bytes);
TORCH_TILED_KERNEL(count_floats);
TORCH_TILED_KERNEL(count_integers);
TORCH_TILED_KERNEL(widen_extremes);

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
