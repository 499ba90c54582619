// Finds a kernel by name and SIMD level. For the kernels' callers; no kernel includes it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cpu/core/runtime.h"

namespace torch_tiled::cpu {

// The levels that were compiled in and that this CPU can run, slowest first.
const std::vector<std::string>& supported_levels();

const Kernel& find_kernel(std::string_view name, std::string_view level);

}  // namespace torch_tiled::cpu
