// In few dimensions, points that follow each other along a Z-order curve lie close together. They
// are cut into leaves, and those into branches, most of which their bounding boxes rule out.
#pragma once

#include "cpu/neighbours/best.h"
#include "cpu/neighbours/packing.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL::neighbours {

inline constexpr int kMostBoxDims = 4, kLeafPoints = 32, kBranchLeaves = kLanes;
static_assert(kLeafPoints % kDoubleColumns == 0);

// For each dimension, the low side of every box and then the high one.
class Sides {
 public:
  Sides(Scratch& scratch, int64_t boxes)
      : pitch_(round_up(boxes, kLanes)), sides_(scratch.take<float>(2 * kMostBoxDims * pitch_)) {}

  float* lows(int dim) const { return sides_ + 2 * dim * pitch_; }
  float* highs(int dim) const { return lows(dim) + pitch_; }

  // How far `value` lies outside a vector of boxes, along one dimension.
  Floats gaps(int64_t first, int dim, float value) const {
    return max(max(load(lows(dim) + first) - value, value - load(highs(dim) + first)), Floats{});
  }

 private:
  int64_t pitch_;
  float* sides_;
};

class Boxes {
 public:
  Sides leaves, branches;

  Boxes(Scratch& scratch, int64_t slots)
      : leaves(scratch, divide_up(slots, kLeafPoints)),
        branches(scratch, divide_up(slots, kLeafPoints * kBranchLeaves)),
        codes_(scratch.take<uint64_t>(slots)),
        spare_(scratch.take<uint64_t>(slots)) {}

  // Sorts `points` along the curve, and measures their boxes.
  void arrange(Rows rows, uint32_t* points, int64_t count) {
    dims_ = rows.dims;
    count_ = count;
    for (int dim = 0; dim < dims_; ++dim) fit_grid(rows, points, dim);
    parallel_ranges(count, kPointsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) codes_[i] = code_for(rows[points[i]]) | points[i];
    });
    for (int shift = 32; shift < 32 + kCodeBits; shift += kDigitBits) sort_by_digit(shift);
    for (int64_t i = 0; i < count; ++i) points[i] = static_cast<uint32_t>(codes_[i]);
    parallel_ranges(round_up(branch_count(), kLanes), kPointsPerTask / kLeafPoints / kBranchLeaves,
                    [&](int64_t begin, int64_t end) {
                      while (begin < end) measure_branch(rows, points, begin++);
                    });
  }

  int64_t leaf_count() const { return divide_up(count_, kLeafPoints); }
  int64_t branch_count() const { return divide_up(leaf_count(), kBranchLeaves); }

  // The leaf in which the row would lie.
  int64_t home_of(const float* row) const {
    const uint64_t code = code_for(row);
    int64_t leaf = 0;
    for (int64_t left = leaf_count(); left > 1; left -= left / 2) {
      leaf += (codes_[(leaf + left / 2) * kLeafPoints] <= code) * (left / 2);
    }
    return leaf;
  }

 private:
  static constexpr int kCodeBits = 24, kDigitBits = 8, kLines = 128, kPointsPerTask = 4096;

  void measure_branch(Rows rows, const uint32_t* points, int64_t branch) const {
    const int64_t first = branch * kBranchLeaves;
    const bool is_real = branch < branch_count();
    for (int dim = 0; dim < dims_; ++dim) {
      for (int64_t leaf = first; is_real && leaf < first + kBranchLeaves; ++leaf) {
        float low = kInfinity, high = -low;
        for (int64_t i = leaf * kLeafPoints; i < min((leaf + 1) * kLeafPoints, count_); ++i) {
          low = min(rows[points[i]][dim], low);  // In this order they drop a NaN, which comes last.
          high = max(rows[points[i]][dim], high);
        }
        leaves.lows(dim)[leaf] = low;
        leaves.highs(dim)[leaf] = high;
      }
      branches.lows(dim)[branch] = is_real ? min_lanes(load(leaves.lows(dim) + first)) : 0;
      branches.highs(dim)[branch] = is_real ? max_lanes(load(leaves.highs(dim) + first)) : 0;
    }
  }

  // The grid's lines lie at quantiles of a sample, so that outliers and gaps take few of its cells.
  void fit_grid(Rows rows, const uint32_t* points, int dim) {
    constexpr int kEach = 4, kSampled = kEach * kLines;
    Entry sample[kSampled], spare[kSampled];
    for (int i = 0; i < kSampled; ++i) {
      sample[i] = Entry::of(key_of(bounded(rows[points[i * count_ / kSampled]][dim])), i);
    }
    sort(sample, spare, kSampled);
    for (int i = 0; i <= kLines; ++i) {
      lines_[dim][i] = float_of(sample[min(i * kEach, kSampled - 1)].key());
    }
  }

  static float bounded(float value) { return max(min(value, kHuge), -kHuge); }

  // The bits of the row's cell along each dimension, interleaved, above room for its index.
  uint64_t code_for(const float* row) const {
    const float cells_each = static_cast<float>(1 << kCodeBits / dims_) / kLines;
    uint64_t code = 0;
    for (int dim = 0; dim < dims_; ++dim) {
      const float value = bounded(row[dim]), *const lines = lines_[dim];
      Ints passed = {};
      for (int i = 0; i < kLines; i += kLanes) passed -= load(lines + i) <= value;
      const int line = max(sum_lanes(passed) - 1, 0);
      const float part = (value - lines[line]) / max(lines[line + 1] - lines[line], kTiny);
      const float place = static_cast<float>(line) + min(max(part, 0.0f), 0.99f);
      code |= spread(static_cast<int32_t>(place * cells_each)) << dim;
    }
    return code << 32;
  }

  // Moves bit i to bit i * dims.
  uint64_t spread(uint64_t x) const {
    constexpr uint64_t kMasks[kMostBoxDims - 1][4] = {
        {0x00ff00ff, 0x0f0f0f0f, 0x33333333, 0x55555555},
        {0x000000ff, 0x0000f00f, 0x000c30c3, 0x00249249},
        {0x000000ff, 0x000f000f, 0x03030303, 0x11111111}};
    if (dims_ == 1) return x;
    for (int step = 0; step < 4; ++step) {
      x = (x | x << (8 >> step) * (dims_ - 1)) & kMasks[dims_ - 2][step];
    }
    return x;
  }

  void sort_by_digit(int shift) {
    constexpr int kDigits = 1 << kDigitBits;
    uint32_t starts[kDigits + 1] = {};
    for (int64_t i = 0; i < count_; ++i) ++starts[(codes_[i] >> shift) % kDigits + 1];
    for (int digit = 0; digit < kDigits; ++digit) starts[digit + 1] += starts[digit];
    uint64_t *const from = codes_, *const to = spare_;
    for (int64_t i = 0, count = count_; i < count; ++i) {
      to[starts[(from[i] >> shift) % kDigits]++] = from[i];
    }
    codes_ = to;
    spare_ = from;
  }

  uint64_t *codes_, *spare_;
  int64_t count_ = 0;
  int dims_ = 0;
  float lines_[kMostBoxDims][kLines + 1] = {};
};

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL::neighbours
