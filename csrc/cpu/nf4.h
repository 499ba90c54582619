// The NF4 layout, as the kernels of nf4*.cpp see it. See docs/nf4-format.md.
#pragma once

#include "cpu/kernel.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL::nf4 {

inline constexpr int kLevels = 16, kScaleLevels = 256;
inline constexpr int kGroupSize = 256;  // Blocks whose scales are quantized together.
inline constexpr int kSmallestBlock = 32;

inline void require_flat(const TensorView& tensor, DType dtype, int64_t count) {
  require(tensor.defined() && tensor.dtype == dtype && tensor.contiguous(),
          "an NF4 kernel was given a strided tensor, or one of another dtype");
  require(tensor.numel() >= count, "an NF4 kernel was given too short a tensor");
}

inline int block_shift(int64_t block_size) {
  require(block_size >= kSmallestBlock && (block_size & (block_size - 1)) == 0,
          "an NF4 block size must be a power of two, and at least 32");
  return __builtin_ctzll(block_size);
}

// `levels` holds the 16 values of the codes, and then the 256 of the quantized scales.
inline const float* levels_of(const TensorView& levels) {
  require_flat(levels, DType::kFloat32, kLevels + kScaleLevels);
  return levels.data<float>();
}

// The stored form of elements [first, first + count). Each tensor starts with the entry that covers
// `first`, and the methods take positions in the whole weight.
class Window {
 public:
  Window(const TensorView& codes, const TensorView& scales, const TensorView& group_scales,
         const TensorView& offset, const TensorView& levels, int64_t block_size, int64_t first,
         int64_t count)
      : shift(block_shift(block_size)),
        levels(levels_of(levels)),
        first_byte_(first / 2),
        first_block_(first >> shift),
        codes_(codes.data<uint8_t>()),
        scales_(scales.pointer) {
    require(first >= 0, "an NF4 window cannot start before the weight");
    const auto entries = [&](int64_t each) {
      return count ? divide_up(first + count, each) - first / each : 0;
    };
    require_flat(codes, DType::kUInt8, entries(2));
    const bool is_nested = group_scales.defined();
    require_flat(scales, is_nested ? DType::kUInt8 : DType::kFloat32, entries(block_size));
    if (!is_nested) return;
    require_flat(group_scales, DType::kFloat32, entries(block_size * kGroupSize));
    require_flat(offset, DType::kFloat32, 1);
    group_scales_ = group_scales.data<float>();
    offset_ = *offset.data<float>();
  }

  const uint8_t* codes_at(int64_t element) const { return codes_ + (element / 2 - first_byte_); }

  float scale_of(int64_t block) const {
    if (!group_scales_) return static_cast<const float*>(scales_)[block - first_block_];
    return levels[kLevels + *scale_codes_at(block)] * group_scale_of(block) + offset_;
  }

  void copy_scales(int64_t block, int64_t count, float* __restrict out) const {
    if (!group_scales_) {
      const float* const scales = static_cast<const float*>(scales_) + (block - first_block_);
      __builtin_memcpy(out, scales, count * sizeof(float));
      return;
    }
    while (count > 0) {
      const int64_t run = min(count, kGroupSize - block % kGroupSize);
      const uint8_t* const indices = scale_codes_at(block);
      const float group_scale = group_scale_of(block);
      for (int64_t i = 0; i < run; ++i)
        out[i] = levels[kLevels + indices[i]] * group_scale + offset_;
      block += run, out += run, count -= run;
    }
  }

  const int shift;  // From an element to its block.
  const float* const levels;

 private:
  const uint8_t* scale_codes_at(int64_t block) const {
    return static_cast<const uint8_t*>(scales_) + (block - first_block_);
  }
  float group_scale_of(int64_t block) const {
    return group_scales_[block / kGroupSize - first_block_ / kGroupSize];
  }

  int64_t first_byte_, first_block_;
  const uint8_t* codes_;
  const void* scales_;
  const float* group_scales_ = nullptr;
  float offset_ = 0;
};

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL::nf4
