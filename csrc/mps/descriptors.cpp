#include "mps/descriptors.h"

#include <limits>
#include <stdexcept>

namespace torch_tiled::mps {
namespace {

// Apple's kernels abort or wrap around past these (pytorch/pytorch#149325 and #197636).
constexpr int64_t kMaxArrayElements = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxArrayBytes = (int64_t{1} << 32) - 1;

int64_t multiply_add(int64_t a, int64_t b, int64_t c) {
  int64_t result;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result)) {
    throw std::overflow_error("a view reaches past 2**63");
  }
  return result;
}

void check_within_buffer(const Matrices& view, int64_t element_bytes) {
  int64_t last = view.offset;
  for (int axis = 0; axis < 3; ++axis) {
    if (view.sizes[axis] < 1 || view.strides[axis] < 0 || view.offset < 0) {
      throw std::invalid_argument("a view is empty, or has a negative stride or offset");
    }
    last = multiply_add(view.sizes[axis] - 1, view.strides[axis], last);
  }
  if (multiply_add(last, element_bytes, element_bytes) > view.buffer_bytes) {
    throw std::invalid_argument("a view ends past the end of its buffer");
  }
}

// The stride of an axis of length 1 means nothing.
bool steps_by(const Matrices& view, int axis, int64_t stride) {
  return view.sizes[axis] == 1 || view.strides[axis] == stride;
}

bool is_row_major(const Matrices& view) {
  return steps_by(view, 2, 1) && steps_by(view, 1, view.sizes[2]);
}

bool is_column_major(const Matrices& view) {
  return steps_by(view, 1, 1) && steps_by(view, 2, view.sizes[1]);
}

int64_t matrix_elements(const Matrices& view) {
  return multiply_add(view.sizes[1], view.sizes[2], 0);
}

bool fits_one_array(const Matrices& view, int64_t count, int64_t element_bytes) {
  const int64_t elements = multiply_add(count, matrix_elements(view), 0);
  return elements <= kMaxArrayElements && elements * element_bytes <= kMaxArrayBytes;
}

Array array_of(const Matrices& view, int64_t first, int64_t count, int64_t element_bytes) {
  const bool transposed = !is_row_major(view);
  std::vector shape{uint64_t(view.sizes[transposed ? 2 : 1]),
                    uint64_t(view.sizes[transposed ? 1 : 2])};
  if (count > 1) shape.insert(shape.begin(), uint64_t(count));
  return {uint64_t((view.offset + first * view.strides[0]) * element_bytes), shape, transposed};
}

}  // namespace

std::optional<std::vector<Multiplication>> describe_product(const Matrices& left,
                                                            const Matrices& right,
                                                            const Matrices& result,
                                                            int64_t element_bytes) {
  const auto [batch, rows, columns] = result.sizes;
  const int64_t inner = left.sizes[2];
  if (left.sizes != std::array{batch, rows, inner} ||
      right.sizes != std::array{batch, inner, columns}) {
    throw std::invalid_argument("the shapes do not make a matrix product");
  }
  if (element_bytes != 2 && element_bytes != 4) {
    throw std::invalid_argument("elements must have 2 or 4 bytes");
  }

  bool batches_are_packed = true;
  for (const Matrices* view : {&left, &right, &result}) {
    check_within_buffer(*view, element_bytes);
    if (!is_row_major(*view) && (view == &result || !is_column_major(*view))) return std::nullopt;
    batches_are_packed &= steps_by(*view, 0, matrix_elements(*view));
  }
  const int64_t count = batches_are_packed ? batch : 1;
  for (const Matrices* view : {&left, &right, &result}) {
    if (!fits_one_array(*view, count, element_bytes)) return std::nullopt;
  }

  std::vector<Multiplication> multiplications;
  for (int64_t first = 0; first < batch; first += count) {
    multiplications.push_back({array_of(left, first, count, element_bytes),
                               array_of(right, first, count, element_bytes),
                               array_of(result, first, count, element_bytes)});
  }
  return multiplications;
}

}  // namespace torch_tiled::mps
