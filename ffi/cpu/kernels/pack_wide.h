// Packing for doubles and complex numbers, in the layouts that entries.h describes.
#pragma once

#include <type_traits>

#include "core/numbers.h"
#include "cpu/arguments.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

template <typename V, typename T>
void PackWideA(const PackArgs& given) {
  const PackArgs args = given;
  constexpr int64_t kSize = sizeof(T);
  constexpr int64_t kCols = kCacheLine / kSize;
  const int64_t row_bytes = args.source.row_stride * kSize;
  const int64_t col_bytes = args.source.col_stride * kSize;
  // A transposed A is thus read in a few streams, and each line of the copy is written at once.
  for (int64_t first = 0; first < args.cols; first += kCols) {
    const int64_t cols = Min(kCols, args.cols - first);
    for (int64_t row = 0; row < args.rows; ++row) {
      const std::byte* from = args.source.data + row * row_bytes + first * col_bytes;
      auto* to = reinterpret_cast<std::byte*>(args.packed + row * args.row_stride);
      Prefetch<kToL2>(from, (kCols + row % kCols) * col_bytes);
      for (int64_t j = 0; j < cols; ++j) {
        __builtin_memcpy(to + (first + j) * kSize, from + j * col_bytes, kSize);
      }
    }
  }
}

// The rows of a panel for one step of K, from `cols` elements that lie `col_bytes` apart.
template <typename V, typename T>
JG_INLINE void PackWideStep(const std::byte* from, int64_t col_bytes, int64_t cols, float* to) {
  constexpr int64_t kCols = kPanel * sizeof(float) / sizeof(T);
  JG_UNROLL
  for (int64_t j = 0; j < kCols; ++j) {
    T x{};
    if (j < cols) __builtin_memcpy(&x, from + j * col_bytes, sizeof x);
    __builtin_memcpy(to + j * kPanel / kCols, &x, sizeof x);
    if constexpr (!std::is_same_v<T, double>) {
      const T turned{-x.im, x.re};
      __builtin_memcpy(to + kPanel + j * kPanel / kCols, &turned, sizeof x);
    }
  }
}

template <typename V, typename T>
void PackWideB(const PackArgs& given) {
  const PackArgs args = given;
  constexpr int64_t kSize = sizeof(T);
  constexpr int64_t kCols = kPanel * sizeof(float) / sizeof(T);
  constexpr int64_t kStepFloats = std::is_same_v<T, double> ? kPanel : 2 * kPanel;
  const int64_t row_bytes = args.source.row_stride * kSize;
  const int64_t col_bytes = args.source.col_stride * kSize;
  // Either way, a few lines of memory are read side by side.
  const bool along_cols = col_bytes == kSize;
  const int64_t sweep = along_cols ? 8 : args.rows;
  for (int64_t first = 0; first < args.rows; first += sweep) {
    const int64_t end = Min(first + sweep, args.rows);
    for (int64_t col = 0; col < args.cols; col += kCols) {
      for (int64_t row = first; row < end; ++row) {
        const std::byte* from = args.source.data + row * row_bytes + col * col_bytes;
        float* to = args.packed + col / kCols * args.panel_stride + row * kStepFloats;
        Prefetch<kToL2>(from, along_cols ? sweep * row_bytes : (kCols + row % kCols) * col_bytes);
        if (col + kCols > args.cols) {
          PackWideStep<V, T>(from, col_bytes, args.cols - col, to);
        } else if (along_cols) {
          PackWideStep<V, T>(from, kSize, kCols, to);
        } else {
          PackWideStep<V, T>(from, col_bytes, kCols, to);
        }
      }
    }
  }
}

}  // namespace jax_gemm::cpu
