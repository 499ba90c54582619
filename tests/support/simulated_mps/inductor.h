// As much of Metal and of torch's Metal headers as Inductor's kernels for simple programs use.
#include <algorithm>
#include <barrier>
#include <cmath>
#include <cstdint>
#include <thread>
#include <vector>

#define kernel
#define device
#define constant const
#define threadgroup static
#define TORCH_REPORT_ERROR(...) std::abort()

using uint = unsigned;
using uchar = unsigned char;

struct Position {
  uint x, y;
  operator uint() const { return x; }
};
using uint2 = Position;

inline std::barrier<>* group;

// The threads of a group run together, and groups one after another.
template <typename Body>
void launch(const long* threads, const long* sizes, Body body) {
  for (uint y = 0; y < threads[1]; y += sizes[1])
    for (uint x = 0; x < threads[0]; x += sizes[0]) {
      if (sizes[0] * sizes[1] == 1 && !group) {
        body(Position{x, y}, Position{});
        continue;
      }
      std::barrier<> barrier(sizes[0] * sizes[1]);
      group = &barrier;
      std::vector<std::thread> members;
      for (uint j = 0; j < sizes[1]; ++j)
        for (uint i = 0; i < sizes[0]; ++i)
          members.emplace_back([=] { body(Position{x + i, y + j}, Position{i, j}); });
      for (std::thread& member : members) member.join();
      group = nullptr;
    }
}

// What all threads of the group have passed.
template <typename T>
std::vector<T> share(T value, uint index, uint size) {
  static T values[1024];
  values[index] = value;
  if (group) group->arrive_and_wait();
  std::vector<T> all(values, values + size);
  if (group) group->arrive_and_wait();
  return all;
}

namespace metal {
using std::abs, std::exp, std::floor, std::isnan, std::log, std::sqrt, std::tanh;
inline float rsqrt(float x) { return 1 / std::sqrt(x); }
auto min(auto a, auto b) { return a < b ? a : b; }
namespace precise = ::metal;
enum class mem_flags { mem_threadgroup };
inline void threadgroup_barrier(mem_flags) {
  if (group) group->arrive_and_wait();
}
}  // namespace metal

namespace c10::metal {
struct ErrorMessages;
auto max(auto a, auto b) { return a > b ? a : b; }
auto min(auto a, auto b) { return a < b ? a : b; }
long floor_divide(long a, long b) { return a / b; }  // Of indices.

template <typename T>
struct MaxOp {
  static T identity() { return -INFINITY; }
};

template <typename T>
T threadgroup_sum(T*, auto value, uint index, uint size) {
  T total = 0;
  for (T each : share<T>(value, index, size)) total += each;
  return total;
}

template <typename T>
T threadgroup_max(T*, auto value, uint index, uint size) {
  return std::ranges::max(share<T>(value, index, size));
}
}  // namespace c10::metal
