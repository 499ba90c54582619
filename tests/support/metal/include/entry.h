// Helpers for the entry points that the tests generate around each kernel.
#pragma once

namespace stand_in {

template <typename T, int Given>
T attribute(const unsigned (&values)[Given]) {
  if constexpr (__is_arithmetic(T)) {
    return T(values[0]);
  } else {
    static_assert(Given == 3, "this attribute is a scalar");
    T vector;
    for (unsigned i = 0; i < 3 && i < sizeof(T) / sizeof(vector[0]); ++i) vector[i] = values[i];
    return vector;
  }
}

// The name that the launcher gives to elements of this type, or "" for a struct or a vector.
template <typename T>
constexpr const char* element_name() {
  using Plain = __remove_cv(T);
  if (__is_same(Plain, float)) return "float32";
  if (__is_same(Plain, half)) return "float16";
  if (__is_same(Plain, bfloat)) return "bfloat16";
  if (!__is_integral(Plain)) return "";
  return sizeof(T) == 8 ? "int64" : sizeof(T) == 4 ? "int32" : sizeof(T) == 2 ? "int16" : "int8";
}

template <typename T>
constexpr Element element() {
  return {element_name<T>(), sizeof(T)};
}

}  // namespace stand_in
