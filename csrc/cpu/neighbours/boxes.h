// In few dimensions, points that follow each other along a Z-order curve lie close together. Cut
// into leaves, most of them are then ruled out by their bounding boxes.
#pragma once

#include "cpu/neighbours/packing.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL::neighbours {

inline constexpr int kMostBoxDims = 4, kLeafPoints = 64;
static_assert(kLeafPoints % kPatchColumns == 0);

class Boxes {
 public:
  Boxes(Scratch& scratch, int64_t slots)
      : keys_(scratch.take<uint64_t>(slots)),
        spare_(scratch.take<uint64_t>(slots)),
        pitch_(round_up(divide_up(slots, kLeafPoints), 16)),
        sides_(scratch.take<float>(2 * kMostBoxDims * pitch_)) {}

  // Sorts `points` along the curve. Those in one cell keep their order.
  void arrange(Rows rows, uint32_t* points, int64_t count) {
    dims_ = rows.dims;
    count_ = count;
    for (int dim = 0; dim < dims_; ++dim) fit_grid(rows, points, dim);
    for (int64_t i = 0; i < count; ++i) keys_[i] = key_for(rows[points[i]]) | points[i];
    for (int shift = 32; shift < 32 + kCodeBits; shift += kDigitBits) sort_by_digit(shift);
    for (int64_t i = 0; i < count; ++i) points[i] = static_cast<uint32_t>(keys_[i]);
  }

  // From the packed points. The zeros that pad the last panel only widen its box.
  void measure(const float* panels) const {
    for (int64_t leaf = 0; leaf < round_up(leaf_count(), kLanes); ++leaf) {
      const int64_t end = min((leaf + 1) * kLeafPoints, count_);
      for (int dim = 0; dim < dims_; ++dim) {
        Floats low = splat(kInfinity), high = -low;
        for (int64_t slot = leaf * kLeafPoints; slot < end; slot += kLanes) {
          const Floats values = coordinates(panels, slot, dim);
          low = min(values, low);  // In this order they drop a NaN, which ranks last anyway.
          high = max(values, high);
        }
        sides_[2 * dim * pitch_ + leaf] = min_lanes(low);
        sides_[(2 * dim + 1) * pitch_ + leaf] = max_lanes(high);
      }
    }
  }

  int64_t leaf_count() const { return divide_up(count_, kLeafPoints); }

  // The leaf in which the row would lie.
  int64_t home_of(const float* row) const {
    const uint64_t key = key_for(row);
    int64_t leaf = 0;
    for (int64_t left = leaf_count(); left > 1; left -= left / 2) {
      leaf += (keys_[(leaf + left / 2) * kLeafPoints] <= key) * (left / 2);
    }
    return leaf;
  }

  // How far `value` lies outside a vector of boxes, along one dimension.
  Floats gaps(int64_t first_leaf, int dim, float value) const {
    const float* const low = sides_ + 2 * dim * pitch_ + first_leaf;
    return max(max(load(low) - value, value - load(low + pitch_)), Floats{});
  }

  Floats coordinates(const float* panels, int64_t slot, int dim) const {
    const int64_t within = slot % kPatchColumns;
    return load(panels + (slot - within) * dims_ + dim * kPatchColumns + within);
  }

 private:
  static constexpr int kCodeBits = 24, kDigitBits = 8;

  void fit_grid(Rows rows, const uint32_t* points, int dim) {
    constexpr int64_t kSampled = 256;  // The rest may fall outside, into the outermost cells.
    float low = kHuge, high = -kHuge;
    for (int64_t i = 0; i < count_; i += divide_up(count_, kSampled)) {
      const float value = rows[points[i]][dim];
      if (!(__builtin_fabsf(value) < kHuge)) continue;
      low = min(value, low);
      high = max(value, high);
    }
    origin_[dim] = low;
    cells_per_unit_[dim] = static_cast<float>(1 << kCodeBits / dims_) / max(high - low, kTiny);
  }

  // The bits of the row's cell along each dimension, interleaved, above room for its index.
  uint64_t key_for(const float* row) const {
    const int bits = kCodeBits / dims_;
    uint64_t code = 0;
    for (int dim = 0; dim < dims_; ++dim) {
      const float place = max((row[dim] - origin_[dim]) * cells_per_unit_[dim], 0.0f);
      const uint64_t cell = static_cast<int32_t>(min(place, static_cast<float>((1 << bits) - 1)));
      code |= spread(cell) << dim;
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
    for (int64_t i = 0; i < count_; ++i) ++starts[(keys_[i] >> shift) % kDigits + 1];
    for (int digit = 0; digit < kDigits; ++digit) starts[digit + 1] += starts[digit];
    uint64_t *const from = keys_, *const to = spare_;
    for (int64_t i = 0, count = count_; i < count; ++i) {
      to[starts[(from[i] >> shift) % kDigits]++] = from[i];
    }
    keys_ = to;
    spare_ = from;
  }

  uint64_t *keys_, *spare_;
  int64_t pitch_;
  float* sides_;  // For each dimension, the low side of every box and then the high one.
  int64_t count_ = 0;
  int dims_ = 0;
  float origin_[kMostBoxDims] = {}, cells_per_unit_[kMostBoxDims] = {};
};

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL::neighbours
