// Markers for code that is shared by the CPU kernels and the CUDA kernels.
#pragma once

#ifdef __CUDACC__
#define JG_INLINE __host__ __device__ __forceinline__
#define JG_UNROLL _Pragma("unroll")
#define JG_NO_UNROLL _Pragma("unroll 1")
#else
// Forced, so that no copy compiled for one instruction set is ever linked into another's code.
#define JG_INLINE __attribute__((always_inline)) inline
#define JG_UNROLL _Pragma("GCC unroll 32")
#define JG_NO_UNROLL
#endif

// Between these two, a switch over an enum must name every enumerator, whatever the build's flags.
#define JG_BEGIN_EXHAUSTIVE \
  _Pragma("GCC diagnostic push") _Pragma("GCC diagnostic error \"-Wswitch\"")
#define JG_END_EXHAUSTIVE _Pragma("GCC diagnostic pop")

namespace jax_gemm {

template <typename T>
JG_INLINE constexpr T Min(T x, T y) {
  return y < x ? y : x;
}

template <typename T>
JG_INLINE constexpr T Max(T x, T y) {
  return x < y ? y : x;
}

template <typename T, typename U>
JG_INLINE constexpr T CeilDiv(T x, U divisor) {
  return (x + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <typename T, typename U>
JG_INLINE constexpr T RoundUp(T x, U multiple) {
  return CeilDiv(x, multiple) * static_cast<T>(multiple);
}

template <typename T, typename U>
JG_INLINE constexpr T RoundDown(T x, U multiple) {
  return x / static_cast<T>(multiple) * static_cast<T>(multiple);
}

}  // namespace jax_gemm
