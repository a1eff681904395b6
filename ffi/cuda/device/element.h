// How a CUDA thread reads, computes and writes the elements of an epilogue: one at a time with any
// strides, or several at once.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <numbers>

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

// kWidth values. Up to 16 bytes of them are moved by one instruction.
template <typename T, int kWidth>
struct alignas(Min<size_t>(sizeof(T) * kWidth, 16)) Run {
  T at[kWidth];
};

using Quad = Run<float, 4>;

// The hardware's approximations, which are good to a few units in the last place.
JG_INLINE float FastExp(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950408889634F));
  return x;
#else
  return exp2f(x * std::numbers::log2e_v<float>);
#endif
}

JG_INLINE float FastDivide(float x, float y) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return x * y;
#else
  return x * (1 / y);
#endif
}

template <typename Function, int kWidth, typename... Runs>
JG_INLINE Run<float, kWidth> Map(const Function& function, const Run<float, kWidth>& first,
                                 const Runs&... others) {
  Run<float, kWidth> result;
  JG_UNROLL
  for (int i = 0; i < kWidth; ++i) result.at[i] = function(first.at[i], others.at[i]...);
  return result;
}

#define JG_RUN_OPERATOR(symbol, value)                                        \
  template <int kWidth>                                                       \
  JG_INLINE Run<float, kWidth> operator symbol(const Run<float, kWidth>& x,   \
                                               const Run<float, kWidth>& y) { \
    return Map([](float a, float b) { return value; }, x, y);                 \
  }

JG_RUN_OPERATOR(+, (a + b))
JG_RUN_OPERATOR(-, (a - b))
JG_RUN_OPERATOR(*, (a * b))
JG_RUN_OPERATOR(/, FastDivide(a, b))

template <int kWidth>
struct RunMath {
  using F = Run<float, kWidth>;
  static JG_INLINE F Splat(float x) {
    return Map([x](float) { return x; }, F{});
  }
  static JG_INLINE F Fma(F x, F y, F z) { return Map(Math::Fma, x, y, z); }
  static JG_INLINE F NegativeAbs(F x) { return Map(Math::NegativeAbs, x); }
  static JG_INLINE F Exp(F x) { return Map(FastExp, x); }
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

JG_INLINE float AsFloat(uint32_t bits) {
  float x = 0;
  memcpy(&x, &bits, sizeof x);
  return x;
}

JG_INLINE uint32_t AsBits(float x) {
  uint32_t bits = 0;
  memcpy(&bits, &x, sizeof x);
  return bits;
}

// The part of a tile that lies inside the result, and where it starts in each tensor.
struct Patch {
  Offsets at;
  int rows;
  int cols;
  int64_t first_col;
};

// Positions for ApplyEpilogue.
struct Element {
  static constexpr int kWidth = 1;
  Offsets at;

  JG_INLINE float Load(const Tensor& tensor, Slot slot) const { return Read(tensor, at[slot]); }
  JG_INLINE void Store(const Tensor& tensor, float x) const { Write(tensor, at[kOut], x); }
  // For any dtype.
  JG_INLINE void Clear(const Tensor& tensor) const {
    JG_NO_UNROLL
    for (int i = 0; i < SizeOf(tensor.dtype); ++i) tensor.At(at[kOut])[i] = std::byte{};
  }
};

struct FourElements {
  static constexpr int kWidth = 4;
  Offsets at;

  JG_INLINE Quad Load(const Tensor& tensor, Slot slot) const {
    return ReadRun<4>(tensor, at[slot]);
  }
  JG_INLINE void Store(const Tensor& tensor, Quad x) const { WriteRun(tensor, at[kOut], x); }
  JG_INLINE void Clear(const Tensor& tensor) const { Store(tensor, {}); }
};

}  // namespace jax_gemm::cuda
