// Turns strided views into the packed arrays that Apple's matrix product takes. Integers only, so
// that all of the route's arithmetic can be tested on any machine.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

namespace torch_tiled::mps {

// A batch of matrices inside one buffer. Offsets, sizes and strides count elements.
struct Matrices {
  int64_t buffer_bytes;
  int64_t offset;
  std::array<int64_t, 3> sizes;
  std::array<int64_t, 3> strides;
};

// One MPSNDArray: packed in `shape`, slowest axis first, then perhaps read as its transpose. A
// single matrix has two axes, since M5 gets half types wrong with more (pytorch/pytorch#180776).
struct Array {
  uint64_t byte_offset;
  std::vector<uint64_t> shape;
  bool transposed;
};

struct Multiplication {
  Array left;
  Array right;
  Array result;
};

// The multiplications that make `result = left @ right`: one, or one for each matrix where a batch
// is broadcast or has gaps. Empty if a matrix is not packed, the result is transposed, or an array
// is too large for Apple's kernels. Throws if the shapes disagree or a view leaves its buffer.
std::optional<std::vector<Multiplication>> describe_product(const Matrices& left,
                                                            const Matrices& right,
                                                            const Matrices& result,
                                                            int64_t element_bytes);

}  // namespace torch_tiled::mps
