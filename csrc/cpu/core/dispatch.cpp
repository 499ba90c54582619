#include "cpu/core/dispatch.h"

#include <algorithm>
#include <stdexcept>

namespace torch_tiled::cpu {
namespace {

std::vector<const Kernel*>& registry() {
  static std::vector<const Kernel*> kernels;
  return kernels;
}

// Keep these features in step with the compiler flags in csrc/cpu/kernels.cmake.
std::vector<std::string> detect_levels() {
  std::vector<std::string> levels = {"baseline"};
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return levels;
  levels.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    levels.push_back("avx512");
  }
#elif defined(__aarch64__)
  levels.push_back("neon");
#endif
  return levels;
}

}  // namespace

bool register_kernel(const Kernel* kernel) {
  registry().push_back(kernel);
  return true;
}

void fail(const char* message) { throw std::invalid_argument(message); }

const std::vector<std::string>& supported_levels() {
  static const std::vector<std::string> levels = detect_levels();
  return levels;
}

const Kernel& find_kernel(std::string_view name, std::string_view level) {
  const auto& levels = supported_levels();
  if (std::find(levels.begin(), levels.end(), level) == levels.end()) {
    throw std::invalid_argument("this CPU has no SIMD level " + std::string(level));
  }
  for (const Kernel* kernel : registry()) {
    if (name == kernel->name && level == kernel->level) return *kernel;
  }
  throw std::invalid_argument("there is no CPU kernel named " + std::string(name));
}

}  // namespace torch_tiled::cpu
