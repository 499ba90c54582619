// The counting passes of backends/shared/quantile_selection.py.
#include "counting.metal"

constant constexpr int kNanKey = 0x7fff0000;

// As keys_of in backends/shared/keys.py.
inline int key_of(float value) {
  const int size = int(size_bits(value));
  return is_nan(value) ? kNanKey : as_type<int>(value) < 0 ? -size : size;
}

// The digit ends `shift` bits before the key. Without targets, it is the key's first.
struct Digit {
  long targets, shift, bits;
};

struct Digits {
  device const int* prefixes;
  int targets, shift, bits, lowest, highest;
};

inline int slot_of(Digits digits, scalar_t value) {
  const int key = key_of(float(value)), shift = digits.shift, bits = digits.bits;
  if (digits.targets == 0) return (key >> shift) + (1 << (bits - 1)) + (key == kNanKey ? 1 : 0);
  const int prefix = key >> (shift + bits);
  if (prefix < digits.lowest || prefix > digits.highest) return -1;
  int target = 0;
  for (int left = digits.targets; left > 1; left -= left / 2) {
    if (digits.prefixes[target + left / 2 - 1] < prefix) target += left / 2;
  }
  if (digits.prefixes[target] != prefix) return -1;
  return target << bits | (key >> shift & ((1 << bits) - 1));
}

KERNEL(count_digits, device const scalar_t* values, device atomic_uint* counts,
       VALUE(Counting) sizes, device const int* prefixes, VALUE(Digit) digit) {
  SHARED atomic_uint near_counts[kNearSlots];
  const long row = GROUP / uint(sizes.parts);
  Digits digits = {
      prefixes + row * digit.targets, int(digit.targets), int(digit.shift), int(digit.bits), 0, 0};
  if (digits.targets > 0) {
    digits.lowest = digits.prefixes[0];
    digits.highest = digits.prefixes[digits.targets - 1];
  }
  count_by_slot(values + row * sizes.length, counts + 2 * row * sizes.slots, sizes, digits,
                near_counts, GROUP % uint(sizes.parts), MEMBER);
  FINISH_GROUP();
}
