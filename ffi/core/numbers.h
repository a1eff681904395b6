// The accumulators other than float: double, complex numbers, and integers that wrap around.
#pragma once

#include <cstdint>

#include "core/call.h"
#include "core/portability.h"

namespace jax_gemm {

// Unlike std::complex it works in CUDA kernels, and multiplies by the plain formula, as BLAS does.
template <typename Real>
struct Complex {
  Real re;
  Real im;

  friend JG_INLINE bool operator==(Complex x, Complex y) { return x.re == y.re && x.im == y.im; }
  friend JG_INLINE Complex operator+(Complex x, Complex y) { return {x.re + y.re, x.im + y.im}; }
  friend JG_INLINE Complex operator*(Complex x, Complex y) {
    return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
  }
};

// The bits of an int32.
using Wrapping = uint32_t;

// Calls body(T{}) with the type T of a dtype for which IsWide holds.
template <typename Body>
inline decltype(auto) WithWideType(DType dtype, const Body& body) {
  if (dtype == DType::kF64) return body(double{});
  if (dtype == DType::kC64) return body(Complex<float>{});
  return body(Complex<double>{});
}

}  // namespace jax_gemm
