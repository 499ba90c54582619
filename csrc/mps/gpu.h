// What the Objective-C++ offers to the rest of the module, in plain C++.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "mps/descriptors.h"

namespace torch_tiled::mps {

struct DeviceFacts {
  std::string name;
  std::string macos;
  int apple_family;  // 7 for M1, 8 for M2, 9 for M3 and M4. 0 if it is not an Apple GPU.
  uint64_t max_buffer_bytes;
  uint64_t working_set_bytes;
};

// Empty if the machine has no Metal device.
std::optional<DeviceFacts> device_facts();

// Whether this macOS can run `multiply`, which needs version 15.
bool can_multiply();

enum class Element { kFloat32, kFloat16, kBFloat16 };

// Each is an id<MTLBuffer>, which is what torch keeps as the data pointer of an mps storage.
struct Buffers {
  void* left;
  void* right;
  void* result;
};

// Runs one tile in one command buffer on our own queue, and waits for it. The caller has already
// waited for torch's queue. Throws std::bad_alloc or std::runtime_error if the GPU fails.
void multiply(const Buffers& buffers, Element element,
              const std::vector<Multiplication>& multiplications);

}  // namespace torch_tiled::mps
