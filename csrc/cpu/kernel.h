// What a kernel source includes. Each csrc/cpu/*.cpp is compiled once for every SIMD level:
//
//   namespace torch_tiled::cpu::TORCH_TILED_LEVEL {
//   namespace {
//   int64_t count_above(const TensorView& x, double threshold) { ... }
//   }
//   TORCH_TILED_KERNEL(count_above);
//   }
//
// and Python calls it as native.run("count_above", x, 0.5). Parameters are `const TensorView&`,
// integers, bools, enums and reals; the result is void or a number.
//
// All code must live in that namespace. The linker keeps one copy of a function such as
// std::vector<float>::resize or std::sort<float*>, and it may be the AVX-512 one. So use a std::
// template only on a type or lambda of your own. tests/native/test_levels.py checks this.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "cpu/core/runtime.h"
#include "cpu/simd.h"
#include "tensor_view.h"

namespace torch_tiled::cpu::TORCH_TILED_LEVEL {

inline void require(bool condition, const char* message) {
  if (!condition) fail(message);
}

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// Calls body(T{}) with the element type of a float32, float16 or bfloat16 tensor.
template <typename Body>
decltype(auto) visit_float(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) return body(Float16{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  require(dtype == DType::kFloat32, "the kernel does not take this dtype");
  return body(float{});
}

template <typename Body>
decltype(auto) visit_float_or_double(DType dtype, const Body& body) {
  if (dtype == DType::kFloat64) return body(double{});
  return visit_float(dtype, body);
}

// Calls body(task, worker) for each task in [0, tasks). No two calls at once share a `worker`,
// which is below `workers`, so it can index scratch. Which worker gets which task varies.
template <typename Body>
void parallel_tasks(int64_t tasks, int64_t workers, const Body& body) {
  const auto call = [](int64_t task, int64_t worker, const void* context) {
    (*static_cast<const Body*>(context))(task, worker);
  };
  run_tasks(tasks, workers, call, &body);
}

// Calls body(begin, end) for each run of `grain` in [0, count): the same runs on any thread count.
template <typename Body>
void parallel_ranges(int64_t count, int64_t grain, const Body& body) {
  parallel_tasks(divide_up(count, grain), thread_count(), [&](int64_t task, int64_t) {
    body(task * grain, min(count, (task + 1) * grain));
  });
}

// Carves aligned arrays out of the caller's uint8 tensor: kernels allocate nothing themselves.
// Without a tensor it only measures, so one piece of code both declares and lays out the scratch.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(const TensorView& bytes) : capacity_(bytes.numel()) {
    require(bytes.dtype == DType::kUInt8 && bytes.contiguous(), "scratch must be contiguous uint8");
    start_ = bytes.data<char>() + -reinterpret_cast<uintptr_t>(bytes.pointer) % kAlignment;
  }

  // One worker's part of a tensor that has a row for each.
  static Scratch of_worker(const TensorView& rows, int64_t worker) {
    char* const start = rows.data<char>() + worker * rows.strides[0];
    return Scratch(TensorView{start, rows.dtype, 1, {rows.sizes[1]}, {rows.strides[1]}});
  }

  template <typename T>
  T* take(int64_t count) {
    const int64_t offset = used_;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    if (capacity_ < 0) return nullptr;
    require(bytes() <= capacity_, "the kernel was given too little scratch");
    return reinterpret_cast<T*>(start_ + offset);
  }

  // The size of a tensor, at any address, that holds all that was taken.
  int64_t bytes() const { return used_ + kAlignment; }

 private:
  static constexpr int64_t kAlignment = 64;
  char* start_ = nullptr;
  int64_t capacity_ = -1;
  int64_t used_ = 0;
};

template <typename Parameter>
Parameter unbox(const Value& value) {
  if constexpr (std::is_same_v<std::remove_cvref_t<Parameter>, TensorView>) {
    require(value.kind == Value::Kind::kTensor, "the kernel expected a tensor or None");
    return value.tensor;
  } else {
    if constexpr (std::is_floating_point_v<Parameter>) {
      if (value.kind == Value::Kind::kReal) return static_cast<Parameter>(value.real);
    }
    require(value.kind == Value::Kind::kInteger, "the kernel expected a number of another type");
    return static_cast<Parameter>(value.integer);
  }
}

template <typename Result, typename... Parameters>
Value call_boxed(Result (*kernel)(Parameters...), const Value* arguments, int count) {
  require(count == sizeof...(Parameters), "the kernel takes another number of arguments");
  const auto call = [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return kernel(unbox<Parameters>(arguments[kIndex])...);
  };
  constexpr std::make_integer_sequence<int, sizeof...(Parameters)> indices;
  if constexpr (std::is_void_v<Result>) {
    call(indices);
    return {};
  } else if constexpr (std::is_floating_point_v<Result>) {
    return {Value::Kind::kReal, {}, 0, call(indices)};
  } else {
    return {Value::Kind::kInteger, {}, call(indices), 0};
  }
}

}  // namespace torch_tiled::cpu::TORCH_TILED_LEVEL

// The entry is a constant, so all that runs on loading, on any CPU, is one call with its address.
#define TORCH_TILED_KERNEL(name)                                                             \
  static constexpr Kernel name##_entry{                                                      \
      #name, TORCH_TILED_LEVEL_NAME,                                                         \
      [](const Value* arguments, int count) { return call_boxed(name, arguments, count); }}; \
  [[maybe_unused]] static const bool name##_registered = register_kernel(&name##_entry)
