// A stand-in for Accelerate's cblas_sgemm, written from the CBLAS specification. It is as unkind as
// a BLAS may be: it ends the process on a bad argument, and adds its terms one after another.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr int kRowMajor = 101, kColumnMajor = 102, kAsItIs = 111, kTransposed = 112;

std::atomic<long> calls = 0;

struct Steps {
  long row, column;
};

Steps steps_of(int order, int transpose, int rows, int columns, int leading) {
  const bool by_rows = (order == kRowMajor) == (transpose == kAsItIs);
  const bool is_known = (order == kRowMajor || order == kColumnMajor) &&
                        (transpose == kAsItIs || transpose == kTransposed);
  if (!is_known || rows < 0 || columns < 0 || leading < std::max(1, by_rows ? columns : rows)) {
    std::fputs("BLAS error: a parameter of cblas_sgemm is invalid\n", stderr);
    std::abort();
  }
  return by_rows ? Steps{leading, 1} : Steps{1, leading};
}

}  // namespace

extern "C" long sgemm_calls() { return calls; }

extern "C" void cblas_sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k,
                            float alpha, const float* a, int lda, const float* b, int ldb,
                            float beta, float* c, int ldc) {
  calls.fetch_add(1, std::memory_order_relaxed);
  const Steps in_a = steps_of(order, transpose_a, m, k, lda);
  const Steps in_b = steps_of(order, transpose_b, k, n, ldb);
  const Steps in_c = steps_of(order, kAsItIs, m, n, ldc);
  for (long row = 0; row < m; ++row) {
    for (long column = 0; column < n; ++column) {
      float sum = 0;
      for (long i = 0; i < k; ++i) {
        sum += a[row * in_a.row + i * in_a.column] * b[i * in_b.row + column * in_b.column];
      }
      float& result = c[row * in_c.row + column * in_c.column];
      result = alpha * sum + (beta == 0 ? 0 : beta * result);
    }
  }
}
