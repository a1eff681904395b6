// What the kernels that multiply bytes need before and after the micro-kernels.
#pragma once

#include "cpu/arguments.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// Bytes of the other signedness are moved by 128. The last word of a row is padded with 0.
template <typename V>
void CopyByteRows(const PackArgs& args) {
  const auto flip = static_cast<uint8_t>(args.source.dtype == V::kByteOfA ? 0 : 0x80);
  const int64_t steps = args.cols;
  for (int64_t row = 0; row < args.rows; ++row) {
    const auto* __restrict from =
        reinterpret_cast<const uint8_t*>(args.source.data) + row * args.source.row_stride;
    auto* __restrict to = reinterpret_cast<uint8_t*>(args.packed + row * args.row_stride);
    const auto copy = [&](int64_t stride) JG_LAMBDA {
      for (int64_t step = 0; step < steps; ++step) to[step] = from[step * stride] ^ flip;
    };
    args.source.col_stride == 1 ? copy(1) : copy(args.source.col_stride);
    for (int64_t step = steps; step % 4 != 0; ++step) to[step] = 0;
    if (args.source.col_stride == 1) PrefetchRun(from, args.rows * args.source.row_stride, steps);
  }
}

// A row of A that is all ones, padded like any other.
template <typename V>
void FillByteOnes(float* packed_row, int64_t steps) {
  packed_row[steps / 4] = 0;
  __builtin_memset(packed_row, 1, steps);
}

template <typename V>
void SubtractZeroPoints(const ZeroPointArgs& args) {
  for (int64_t row = 0; row < args.rows; ++row) {
    const int32_t given = args.zero_point ? args.zero_point[row * args.zero_point_stride] : 0;
    const uint32_t zero = static_cast<uint32_t>(given) + static_cast<uint32_t>(args.moved);
    float* c = args.c + row * args.c_stride;
    for (int64_t col = 0; col < args.cols; col += V::kLanes) {
      const auto excess = zero * V::Bits(V::Load(args.column_sums + col));
      V::Store(c + col, V::Floats(V::Bits(V::Load(c + col)) - excess));
    }
  }
}

}  // namespace jax_gemm::cpu
