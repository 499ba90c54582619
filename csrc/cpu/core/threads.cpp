#include <algorithm>
#include <atomic>
#include <exception>
#include <stdexcept>

#include "cpu/core/runtime.h"

namespace torch_tiled::cpu {
namespace {

ParallelFor host_parallel_for = nullptr;
GetThreadCount host_thread_count = nullptr;

struct TaskQueue {
  int64_t tasks;
  TaskFunction function;
  const void* context;
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error = nullptr;
};

// The host hands out disjoint ranges of worker numbers, so a range's start is this thread's alone.
void drain(int64_t worker, int64_t /*end*/, void* context) noexcept {
  TaskQueue& queue = *static_cast<TaskQueue*>(context);
  try {
    while (!queue.failed.load(std::memory_order_relaxed)) {
      const int64_t task = queue.next.fetch_add(1, std::memory_order_relaxed);
      if (task >= queue.tasks) return;
      queue.function(task, worker, queue.context);
    }
  } catch (...) {
    if (!queue.failed.exchange(true)) queue.error = std::current_exception();
  }
}

}  // namespace

void use_threads(ParallelFor parallel_for, GetThreadCount get_thread_count) {
  host_parallel_for = parallel_for;
  host_thread_count = get_thread_count;
}

int64_t thread_count() {
  uint32_t count = 1;
  if (host_thread_count && host_thread_count(&count) != 0) return 1;
  return count;
}

void run_tasks(int64_t tasks, int64_t workers, TaskFunction function, const void* context) {
  TaskQueue queue{tasks, function, context};
  workers = std::min(workers, tasks);
  if (workers <= 1 || !host_parallel_for) {
    drain(0, 1, &queue);
  } else if (host_parallel_for(0, workers, 1, drain, &queue) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }
  if (queue.error) std::rethrow_exception(queue.error);
}

}  // namespace torch_tiled::cpu
