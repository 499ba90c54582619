// The p-norms, a vector at a time, and the distance of one pair at any magnitude.
//
// A norm says how a pair of coordinates is added to a sum, how two sums merge, and what root turns
// a sum into a distance. Where `is_doubtful`, a power may have left the range of its type.
#pragma once

#include "cpu/matrix.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {

template <typename T>
using Mask = decltype(Vector<T>{} < Vector<T>{});

template <typename M>
inline bool any_lane(M mask) {
  return any(bit_cast<Ints>(mask));
}

template <typename T>
inline constexpr T kLargest = sizeof(T) == 4 ? __FLT_MAX__ : __DBL_MAX__;
// A sum this large has lost nothing that matters to terms that underflowed.
template <typename T>
inline constexpr T kLeastSum = sizeof(T) == 4 ? 0x1p-80 : 0x1p-900;

// x to a fixed power, within a few units of the last place, for x >= 0. Zero, infinity and NaN
// give themselves.
class Power {
 public:
  explicit Power(double exponent) {
    exponent = min(exponent, 0x1p60);
    whole_ = static_cast<float>(exponent);
    high_ = bit_cast<float>(bit_cast<uint32_t>(whole_) & 0xfffff000u);
    low_ = static_cast<float>(exponent - high_);
  }

  TORCH_TILED_INLINE Floats operator()(Floats x) const {
    const Floats result = of(split(x));
    return x > 0 ? (x <= __FLT_MAX__ ? result : x) : x;
  }

  // The power of x / y, which may itself be beyond the range of floats.
  TORCH_TILED_INLINE Floats of_ratio(Floats x, Floats y) const {
    const Split above = split(x), below = split(y), ratio = split(above.mantissa / below.mantissa);
    const Floats result = of({ratio.mantissa, ratio.exponent + above.exponent - below.exponent});
    return ((x > 0) & (x <= __FLT_MAX__) & (y <= __FLT_MAX__)) ? result : x / y;
  }

 private:
  struct Split {
    Floats mantissa, exponent;  // The first is within a factor of sqrt(2) of 1.
  };

  static TORCH_TILED_INLINE Split split(Floats x) {
    constexpr int32_t kRootHalf = 0x3f3504f3;
    const Ints is_subnormal = x < __FLT_MIN__;
    const Ints bits = (bit_cast<Ints>(is_subnormal ? x * 0x1p24f : x) & INT32_MAX) - kRootHalf;
    return {bit_cast<Floats>((bits & 0x7fffff) + kRootHalf),
            convert<Floats>((bits >> 23) - (is_subnormal & 24))};
  }

  TORCH_TILED_INLINE Floats of(Split x) const {
    const auto [m, e] = x;
    const Floats t = (m - 1) / (m + 1);  // log2(m) = 2 atanh(t) / ln(2)
    const Floats log_m = t * polynomial(t * t, 2.88539008f, 0.96179669f, 0.57707802f, 0.41219858f);

    // `high_ * e` is exact, so a large e costs no precision.
    const Floats exact = high_ * e, rest = fma(splat(low_), e, whole_ * log_m);
    const Floats n = round_even(clamp(exact + rest, 250));
    const Floats f = clamp((exact - n) + rest, 1);
    const Floats two_to_f = polynomial(f, 1.0f, 0.69314718f, 0.24022651f, 0.05550411f, 0.00961813f,
                                       0.00133336f, 0.00015404f, 0.00001525f);
    const Ints count = convert<Ints>(n), half = count >> 1;
    return two_to_f * two_to(half) * two_to(count - half);
  }

  template <typename... Others>
  static TORCH_TILED_INLINE Floats polynomial(Floats x, float first, Others... others) {
    if constexpr (sizeof...(others) == 0) {
      return splat(first);
    } else {
      return fma(polynomial(x, others...), x, splat(first));
    }
  }
  static Floats clamp(Floats x, float most) { return min(max(x, splat(-most)), splat(most)); }
  static Floats two_to(Ints n) { return bit_cast<Floats>((n + 127) << 23); }

  float whole_, high_, low_;
};

template <typename T>
struct PlainSum {
  using V = Vector<T>;
  static constexpr bool kIsSum = true, kTakesPowers = false;
  static V merge(V a, V b) { return a + b; }
  static V root(V sum) { return sum; }
  static Mask<T> is_doubtful(V) { return Mask<T>{}; }
};

template <typename T, typename V = Vector<T>>
struct CountNorm : PlainSum<T> {
  static V add(V sum, V a, V b) {
    const V size = abs(a - b);
    return sum + (size > 0 ? splat<T>(1) : size);
  }
};

template <typename T, typename V = Vector<T>>
struct ManhattanNorm : PlainSum<T> {
  // The same as a plain sum, but on AMD it runs beside the subtraction, on the multipliers.
  static V add(V sum, V a, V b) { return fma(abs(a - b), splat<T>(1), sum); }
};

template <typename T, typename V = Vector<T>>
struct LargestNorm : PlainSum<T> {
  static constexpr bool kIsSum = false;
  // As integers, sizes keep their order and NaN comes last, so it is never lost.
  static V merge(V a, V b) { return bit_cast<V>(max(bit_cast<Mask<T>>(a), bit_cast<Mask<T>>(b))); }
  static V add(V sum, V a, V b) { return merge(sum, abs(a - b)); }
};

template <typename T, typename V = Vector<T>>
struct EuclideanNorm : PlainSum<T> {
  static constexpr bool kTakesPowers = true;
  static V add(V sum, V a, V b) { return fma(a - b, a - b, sum); }
  static V root(V sum) { return sqrt(sum); }
  static Mask<T> is_doubtful(V sum) { return (sum < kLeastSum<T>) | (sum > kLargest<T>); }
};

struct PowerNorm : PlainSum<float> {
  static constexpr bool kTakesPowers = true;
  Power power, root;
  float least_sum;  // Below p = 1, powers lie closer to 1 than the differences do.

  explicit PowerNorm(double p) : power(p), root(1 / p), least_sum(p < 1 ? 0 : kLeastSum<float>) {}
  TORCH_TILED_INLINE V add(V sum, V a, V b) const { return sum + power(abs(a - b)); }
  Ints is_doubtful(V sum) const { return (sum < least_sum) | (sum > __FLT_MAX__); }
};

// Merges any number of sums with no growth in error, by Kahan's method.
template <typename T>
struct Total {
  Vector<T> value, excess;

  template <typename Norm>
  void add(Vector<T> sum) {
    if constexpr (Norm::kIsSum) {
      const Vector<T> term = sum - excess, next = value + term;
      excess = abs(next) <= kLargest<T> ? (next - value) - term : Vector<T>{};
      value = next;
    } else {
      value = Norm::merge(value, sum);
    }
  }
};

// The sum of the first rows of `a` and `b`. `add` is as a norm's.
template <typename Norm, typename T, typename Add>
TORCH_TILED_INLINE T sum_of_pair(const Matrix<T>& a, const Matrix<T>& b, const Add& add) {
  constexpr int64_t kRun = 64 * kLanesOf<T>;
  const auto sum_of_run = [&](int64_t first) {
    Vector<T> sum = {};
    for (int64_t dim = first; dim < min(first + kRun, a.columns); dim += kLanesOf<T>) {
      sum = add(sum, a.load(0, dim), b.load(0, dim));
    }
    return sum;
  };
  Total<T> total{sum_of_run(0), {}};
  for (int64_t dim = kRun; dim < a.columns; dim += kRun) total.template add<Norm>(sum_of_run(dim));
  return reduce_lanes(total.value, Norm::merge);
}

// Powers of ratios to the largest difference neither overflow nor, where they matter, underflow.
template <typename Norm, typename T, typename V = Vector<T>>
__attribute__((noinline)) T rescaled_distance(const Norm& norm, const Matrix<T>& a,
                                              const Matrix<T>& b) {
  const T largest = sum_of_pair<LargestNorm<T>>(a, b, LargestNorm<T>::add);
  if (!(largest > 0 && largest <= kLargest<T>)) return largest;
  const T sum = sum_of_pair<Norm>(
      a, b, [&](V total, V x, V y) { return norm.add(total, (x - y) / largest, V{}); });
  return largest * norm.root(splat(sum))[0];
}

template <typename Norm, typename T, typename V = Vector<T>>
__attribute__((noinline)) T distance(const Norm& norm, const Matrix<T>& a, const Matrix<T>& b) {
  const V sum =
      splat(sum_of_pair<Norm>(a, b, [&](V total, V x, V y) { return norm.add(total, x, y); }));
  if constexpr (Norm::kTakesPowers) {
    if (any_lane(norm.is_doubtful(sum))) return rescaled_distance(norm, a, b);
  }
  return norm.root(sum)[0];
}

// Checks (*batch, rows, dims) and (*batch, columns, dims) against (*batch, rows, columns).
inline void require_pairs(const TensorView& x1, const TensorView& x2, const TensorView& matrices) {
  const int last = matrices.dims - 1;
  require(last >= 1 && x1.dims == matrices.dims && x2.dims == matrices.dims, "wrong ndim");
  for (int dim = 0; dim < last; ++dim) {
    require(x1.sizes[dim] == matrices.sizes[dim], "x1 has the wrong shape");
    require(x2.sizes[dim] == matrices.sizes[dim + (dim == last - 1)], "x2 has the wrong shape");
  }
  require(x1.sizes[last] == x2.sizes[last] && x1.sizes[last] > 0, "the points differ in length");
  require(x1.dtype == x2.dtype && (x1.dtype == DType::kFloat32 || x1.dtype == DType::kFloat64),
          "the points must be float32 or float64");
}

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL
