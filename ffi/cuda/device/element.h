// How a CUDA thread reads, computes and writes the elements of an epilogue: one at a time with any
// strides, or four aligned neighbours at once.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/epilogue.h"
#include "cuda/device/runtime.h"

namespace jax_gemm::cuda {

struct Math {
  using F = float;
  static JG_INLINE F Splat(float x) { return x; }
  static JG_INLINE F Fma(F x, F y, F z) { return fmaf(x, y, z); }
  static JG_INLINE F NegativeAbs(F x) { return -fabsf(x); }
  static JG_INLINE F Exp(F x) { return expf(x); }
  static JG_INLINE F IfLess(F x, F y, F then, F otherwise) { return x < y ? then : otherwise; }
};

// kWidth neighbours, moved by one instruction.
template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) Run {
  T at[kWidth];
};

using Quad = Run<float, 4>;

template <typename Function, typename... Quads>
JG_INLINE Quad Map(const Function& function, const Quads&... quads) {
  Quad result;
  JG_UNROLL
  for (int i = 0; i < 4; ++i) result.at[i] = function(quads.at[i]...);
  return result;
}

// clang-format off
JG_INLINE Quad operator+(Quad x, Quad y) { return Map([](float a, float b) { return a + b; }, x, y); }
JG_INLINE Quad operator-(Quad x, Quad y) { return Map([](float a, float b) { return a - b; }, x, y); }
JG_INLINE Quad operator*(Quad x, Quad y) { return Map([](float a, float b) { return a * b; }, x, y); }
JG_INLINE Quad operator/(Quad x, Quad y) { return Map([](float a, float b) { return a / b; }, x, y); }
// clang-format on

struct QuadMath {
  using F = Quad;
  static JG_INLINE F Splat(float x) { return {{x, x, x, x}}; }
  static JG_INLINE F Fma(F x, F y, F z) { return Map(Math::Fma, x, y, z); }
  static JG_INLINE F NegativeAbs(F x) { return Map(Math::NegativeAbs, x); }
  static JG_INLINE F Exp(F x) { return Map(Math::Exp, x); }
  static JG_INLINE F IfLess(F x, F y, F then, F otherwise) {
    return Map(Math::IfLess, x, y, then, otherwise);
  }
};

template <typename To, int kWidth, typename From>
JG_INLINE Run<To, kWidth> Convert(Run<From, kWidth> from) {
  Run<To, kWidth> to;
  JG_UNROLL
  for (int i = 0; i < kWidth; ++i) to.at[i] = static_cast<To>(from.at[i]);
  return to;
}

template <int kWidth>
JG_INLINE Run<float, kWidth> ReadRun(const Tensor& tensor, int64_t offset) {
  const std::byte* from = tensor.At(offset);
  if (tensor.dtype == DType::kF32) return *reinterpret_cast<const Run<float, kWidth>*>(from);
  if (tensor.dtype == DType::kBF16) {
    return Convert<float>(*reinterpret_cast<const Run<__nv_bfloat16, kWidth>*>(from));
  }
  return Convert<float>(*reinterpret_cast<const Run<__half, kWidth>*>(from));
}

template <int kWidth>
JG_INLINE void WriteRun(const Tensor& tensor, int64_t offset, Run<float, kWidth> x) {
  std::byte* to = tensor.At(offset);
  if (tensor.dtype == DType::kF32) {
    *reinterpret_cast<Run<float, kWidth>*>(to) = x;
  } else if (tensor.dtype == DType::kBF16) {
    *reinterpret_cast<Run<__nv_bfloat16, kWidth>*>(to) = Convert<__nv_bfloat16>(x);
  } else {
    *reinterpret_cast<Run<__half, kWidth>*>(to) = Convert<__half>(x);
  }
}

JG_INLINE float Read(const Tensor& tensor, int64_t offset) {
  return ReadRun<1>(tensor, offset).at[0];
}

JG_INLINE void Write(const Tensor& tensor, int64_t offset, float x) {
  WriteRun<1>(tensor, offset, {{x}});
}

// Positions for ApplyEpilogue.
struct Element {
  static constexpr int kWidth = 1;
  Offsets at;

  JG_INLINE float Load(const Tensor& tensor, Slot slot) const { return Read(tensor, at[slot]); }
  JG_INLINE void Store(const Tensor& tensor, float x) const { Write(tensor, at[kOut], x); }
};

struct FourElements {
  static constexpr int kWidth = 4;
  Offsets at;

  JG_INLINE Quad Load(const Tensor& tensor, Slot slot) const {
    return ReadRun<4>(tensor, at[slot]);
  }
  JG_INLINE void Store(const Tensor& tensor, Quad x) const { WriteRun(tensor, at[kOut], x); }
};

}  // namespace jax_gemm::cuda
