// What a kernel needs from the process that runs it.
#pragma once

namespace stand_in {

enum : unsigned { kSimdWidth = 32 };

struct Lanes {
  unsigned values[kSimdWidth];
  unsigned active;  // One bit a lane.
  unsigned own;
};

// Each waits for the other threads of its group. `line` tells one call site from another.
void meet_threadgroup(int line);
Lanes meet_simdgroup(unsigned value, int line);

void count_atomic();

#ifndef __OPENCL_CPP_VERSION__

// The values of Metal's attributes of the same names.
struct Position {
  unsigned thread_position_in_grid[3];
  unsigned thread_position_in_threadgroup[3];
  unsigned threadgroup_position_in_grid[3];
  unsigned threadgroups_per_grid[3];
  unsigned threads_per_grid[3];
  unsigned threads_per_threadgroup[3];
  unsigned thread_index_in_threadgroup[1];
  unsigned thread_index_in_simdgroup[1];
  unsigned threads_per_simdgroup[1];
  unsigned simdgroup_index_in_threadgroup[1];
  unsigned simdgroups_per_threadgroup[1];
};

using Entry = void (*)(void* const* buffers, const Position& position);

// What a kernel's parameter points to.
struct Element {
  const char* name;
  unsigned long bytes;
};

// Runs a grid as `dispatchThreads:` does: the last threadgroup on each axis may be short. The last
// `dropped` groups never run, as when macOS stops a launch. Returns how many atomics it took.
unsigned long dispatch(Entry entry, void* const* buffers, const unsigned* threads,
                       const unsigned* group, unsigned dropped);

// Of the thread that is running.
const Position& position();

// Counts a threadgroup variable against the limit, and fills it with NaN for each new group.
void declare_threadgroup(void* variable, unsigned long bytes);

[[noreturn]] void fail(const char* format, ...);

#endif

}  // namespace stand_in
