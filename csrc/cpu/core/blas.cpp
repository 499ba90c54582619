#include "cpu/core/blas.h"

#include <climits>

#include "cpu/core/runtime.h"

namespace torch_tiled::cpu {
namespace {

constexpr int kRowMajor = 101, kAsItIs = 111, kTransposed = 112;  // As in cblas.h.

Sgemm platform_sgemm = nullptr;

// Accelerate ends the process on a bad argument.
int checked(int64_t size, int64_t least) {
  if (size < least || size > INT_MAX) fail("a size or pitch does not suit the BLAS");
  return static_cast<int>(size);
}

}  // namespace

void use_blas(Sgemm sgemm) { platform_sgemm = sgemm; }

bool has_blas() { return platform_sgemm != nullptr; }

void blas_inner_products(PackedRows a, PackedRows b, int64_t depth, float* out, int64_t out_pitch) {
  if (!has_blas()) fail("this platform has no BLAS");
  platform_sgemm(kRowMajor, kAsItIs, kTransposed, checked(a.count, 1), checked(b.count, 1),
                 checked(depth, 1), 1, a.start, checked(a.pitch, depth), b.start,
                 checked(b.pitch, depth), 0, out, checked(out_pitch, b.count));
}

}  // namespace torch_tiled::cpu
