// What the kernels of every SIMD level share: a registry and threads. Compiled once, for the
// baseline, and free of Python, so that tests/native can drive the kernels on its own.
#pragma once

#include <cstdint>

#include "tensor_view.h"

namespace torch_tiled::cpu {

// An argument or a result of a kernel.
struct Value {
  enum class Kind { kNothing, kTensor, kInteger, kReal };
  Kind kind;
  TensorView tensor;
  int64_t integer;
  double real;
};

struct Kernel {
  const char* name;
  const char* level;
  Value (*call)(const Value* arguments, int count);
};

bool register_kernel(const Kernel* kernel);

// Throws std::invalid_argument, which reaches Python as a ValueError.
[[noreturn]] void fail(const char* message);

// The signatures of torch_parallel_for and torch_get_num_threads, which return 0 on success.
using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, RangeFunction, void*);
using GetThreadCount = int32_t (*)(uint32_t* count);

// Until this is called, kernels run on the calling thread alone.
void use_threads(ParallelFor parallel_for, GetThreadCount get_thread_count);
int64_t thread_count();

// Runs tasks [0, tasks) on up to `workers` threads, each taking the next as it becomes free. The
// first exception stops the rest, and is rethrown on the calling thread.
using TaskFunction = void (*)(int64_t task, int64_t worker, const void* context);
void run_tasks(int64_t tasks, int64_t workers, TaskFunction function, const void* context);

}  // namespace torch_tiled::cpu
