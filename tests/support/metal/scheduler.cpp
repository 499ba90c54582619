// Runs a threadgroup as one fiber a thread, in a shuffled order that exposes a missing barrier.
#include "include/scheduler.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

// Saves the callee-saved registers and moves to another stack. Under ASan, swapcontext makes a
// system call and wipes the stack's shadow at every switch.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
.text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace stand_in {
namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kMaxThreadgroupBytes = 32 * 1024;
constexpr size_t kStackWords = 8 * 1024;

enum class State { kReady, kAtSimdCall, kAtBarrier, kFinished };

struct Fiber {
  Position position;
  State state;
  int line;
  unsigned offered;
  void* stack;
};

alignas(16) void* stacks[kMaxThreads][kStackWords];
std::vector<Fiber> fibers;
Fiber* current;
void* scheduler_stack;
Entry running_entry;
void* const* running_buffers;
Lanes exchanged;
std::vector<void*> declared;
size_t declared_bytes;
unsigned long atomics;
std::minstd_rand shuffler;

void pause(State state, int line) {
  current->state = state;
  current->line = line;
  switch_stack(&current->stack, scheduler_stack);
}

void run_fiber() {
  running_entry(running_buffers, current->position);
  pause(State::kFinished, 0);
}

void* fresh_stack(unsigned index) {
  void** top = stacks[index] + kStackWords;
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(run_fiber);
  std::fill(top - 8, top - 2, nullptr);
  return top - 8;
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

// Runs these lanes until each has finished or reached a threadgroup barrier.
void run_simdgroup(Fiber* lanes, unsigned count) {
  do {
    // Any odd step visits every lane, and costs less than a shuffle at each SIMD call.
    const unsigned first = shuffler(), step = shuffler() / 8 | 1;
    for (unsigned turn = 0; turn < kSimdWidth; ++turn) {
      const unsigned lane = (first + turn * step) % kSimdWidth;
      if (lane >= count) continue;
      current = lanes + lane;
      if (current->state == State::kReady) switch_stack(&scheduler_stack, current->stack);
    }
    exchanged.active = 0;
    int line = 0;
    for (unsigned lane = 0; lane < count; ++lane) {
      Fiber& fiber = lanes[lane];
      if (fiber.state != State::kAtSimdCall) continue;
      if (line && line != fiber.line)
        fail("divergent SIMD calls, lines %d and %d", line, fiber.line);
      line = fiber.line;
      fiber.state = State::kReady;
      exchanged.values[lane] = fiber.offered;
      exchanged.active |= 1u << lane;
    }
    // Metal would go on without the others, but CUDA would not.
    if (line && unsigned(__builtin_popcount(exchanged.active)) != count) {
      fail("divergent SIMD call: not every lane reaches line %d", line);
    }
  } while (exchanged.active);
}

void run_threadgroup() {
  declared.clear();
  declared_bytes = 0;
  const unsigned count = fibers.size();
  for (;;) {
    for (unsigned simdgroup : shuffled((count + kSimdWidth - 1) / kSimdWidth)) {
      const unsigned first = simdgroup * kSimdWidth;
      run_simdgroup(&fibers[first], std::min<unsigned>(kSimdWidth, count - first));
    }
    const int line = fibers[0].line;
    for (Fiber& fiber : fibers) {
      if (fiber.line != line) {
        fail("divergent barrier: not every thread reaches line %d", std::max(line, fiber.line));
      }
      fiber.state = State::kReady;
    }
    if (line == 0) return;
  }
}

void create_fibers(Position position, const unsigned* group) {
  unsigned count = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const unsigned first = position.threadgroup_position_in_grid[axis] * group[axis];
    count *= position.threads_per_threadgroup[axis] =
        std::min(group[axis], position.threads_per_grid[axis] - first);
  }
  position.threads_per_simdgroup[0] = kSimdWidth;
  position.simdgroups_per_threadgroup[0] = (count + kSimdWidth - 1) / kSimdWidth;
  fibers.clear();
  for (unsigned index = 0; index < count; ++index) {
    for (unsigned axis = 0, rest = index; axis < 3; ++axis) {
      const unsigned local = rest % position.threads_per_threadgroup[axis];
      rest /= position.threads_per_threadgroup[axis];
      position.thread_position_in_threadgroup[axis] = local;
      position.thread_position_in_grid[axis] =
          position.threadgroup_position_in_grid[axis] * group[axis] + local;
    }
    position.thread_index_in_threadgroup[0] = index;
    position.thread_index_in_simdgroup[0] = index % kSimdWidth;
    position.simdgroup_index_in_threadgroup[0] = index / kSimdWidth;
    fibers.push_back({position, State::kReady, 0, 0, fresh_stack(index)});
  }
}

}  // namespace

void meet_threadgroup(int line) { pause(State::kAtBarrier, line); }

Lanes meet_simdgroup(unsigned value, int line) {
  current->offered = value;
  pause(State::kAtSimdCall, line);
  exchanged.own = current->position.thread_index_in_simdgroup[0];
  return exchanged;
}

void declare_threadgroup(void* variable, unsigned long bytes) {
  if (std::find(declared.begin(), declared.end(), variable) != declared.end()) return;
  declared.push_back(variable);
  declared_bytes += (bytes + 15) / 16 * 16;
  if (declared_bytes > kMaxThreadgroupBytes) fail("more than 32 KiB of threadgroup memory");
  std::memset(variable, 0xff, bytes);
}

void count_atomic() { ++atomics; }

const Position& position() { return current->position; }

unsigned long dispatch(Entry entry, void* const* buffers, const unsigned* threads,
                       const unsigned* group, unsigned dropped) {
  atomics = 0;
  shuffler.seed();
  running_entry = entry;
  running_buffers = buffers;
  Position position{};
  unsigned groups = 1;
  for (int axis = 0; axis < 3; ++axis) {
    position.threads_per_grid[axis] = threads[axis];
    groups *= position.threadgroups_per_grid[axis] =
        (threads[axis] + group[axis] - 1) / group[axis];
  }
  std::vector<unsigned> order = shuffled(groups);
  order.resize(groups - std::min(dropped, groups));
  for (unsigned rest : order) {
    for (int axis = 0; axis < 3; ++axis) {
      position.threadgroup_position_in_grid[axis] = rest % position.threadgroups_per_grid[axis];
      rest /= position.threadgroups_per_grid[axis];
    }
    create_fibers(position, group);
    run_threadgroup();
  }
  return atomics;
}

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vfprintf(stderr, format, arguments);
  va_end(arguments);
  std::_Exit(1);
}

}  // namespace stand_in
