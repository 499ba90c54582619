// Shared by every kernel file. The loader defines SCALAR and other macros for each variant.
#include <metal_stdlib>
using namespace metal;

#ifndef SCALAR
#define SCALAR float
#endif

// The element type of the caller's tensors. Read with float(x), and write with scalar_t(x).
typedef SCALAR scalar_t;

// Of every Apple GPU. The loader refuses a device where it differs.
constant constexpr uint kSimdWidth = 32;

// These two read the bits, since PYTORCH_MPS_FAST_MATH lets the compiler fold isnan and isinf away.
inline bool is_nan(float x) { return (as_type<uint>(x) & 0x7fffffffu) > 0x7f800000u; }
inline bool is_finite(float x) { return (as_type<uint>(x) & 0x7fffffffu) < 0x7f800000u; }
