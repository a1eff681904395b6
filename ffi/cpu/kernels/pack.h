// Packing, which absorbs an operand's strides and dtype so that the micro-kernel sees neither.
#pragma once

#include "cpu/arguments.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// The source is contiguous along its columns, or along neither axis.
template <typename V, DType kType>
void PackStraight(const PackArgs args) {
  constexpr int64_t kSize = SizeOf(kType);
  // Several rows at once keep several memory streams busy, and write a panel in long runs.
  constexpr int64_t kRows = 8;
  const int64_t row_bytes = args.source.row_stride * kSize;
  const int64_t col_stride = args.source.col_stride;
  for (int64_t row = 0; row < args.rows; row += kRows) {
    const int64_t rows = Min(kRows, args.rows - row);
    for (int64_t col = 0; col < args.cols; col += kPanel) {
      const std::byte* from = args.source.data + row * row_bytes + col * col_stride * kSize;
      float* to = args.packed + row * args.row_stride + col / kPanel * args.panel_stride;
      if (col_stride == 1 && col + kPanel <= args.cols) {
        for (int64_t r = 0; r < rows; ++r) {
          Prefetch<kToL2>(from, (r + kRows) * row_bytes);
          JG_UNROLL
          for (int64_t j = 0; j < kPanel; j += V::kLanes) {
            V::Store(to + r * args.row_stride + j,
                     V::template Load<kType>(from + r * row_bytes + j * kSize));
          }
        }
        continue;
      }
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t j = 0; j < kPanel; j += V::kLanes) {
          const int64_t count = args.cols - col - j;
          V::Store(to + r * args.row_stride + j,
                   count <= 0
                       ? typename V::F{}
                       : V::template Gather<kType>(from + r * row_bytes + j * col_stride * kSize,
                                                   col_stride, count));
        }
      }
    }
  }
}

// One vector's worth of columns, from `col` on. With kEdge, some lie past the last and become 0.
template <typename V, DType kType, bool kEdge>
JG_INLINE void PackLines(const PackArgs& args, int64_t col) {
  using F = typename V::F;
  constexpr int64_t kSize = SizeOf(kType);
  constexpr int64_t kDepth = V::template kTransposeDepth<kType>;
  const int64_t line_bytes = args.source.col_stride * kSize;
  const int64_t lanes = kEdge ? args.cols - col : V::kLanes;
  const std::byte* lines = args.source.data + col * line_bytes;
  float* to = args.packed + col / kPanel * args.panel_stride + col % kPanel;
  const auto transpose = [&](int64_t row, int64_t rows) JG_LAMBDA {
    const std::byte* from = lines + row * kSize;
    V::template ForEachTransposed<kType>(
        [&](int64_t i) JG_LAMBDA { return from + Min(i, lanes - 1) * line_bytes; },
        [&](int j, F x) JG_LAMBDA {
          if (kEdge) x = V::Floats(V::Bits(x) & V::FirstLanes(lanes));
          if (j < rows) V::Store(to + (row + j) * args.row_stride, x);
        });
  };
  // A short line can still be read whole where the lines after it lie in what is read beyond it.
  if (args.rows < kDepth && (args.cols - col - lanes) * line_bytes >= kDepth * kSize) {
    return transpose(0, args.rows);
  }
  if (args.rows < kDepth) {
    for (int64_t row = 0; row < args.rows; ++row) {
      V::Store(to + row * args.row_stride,
               V::template Gather<kType>(lines + row * kSize, args.source.col_stride, lanes));
    }
    return;
  }
  for (int64_t row = 0; row < args.rows; row += kDepth) {
    if (row * kSize % kCacheLine == 0) {
      JG_UNROLL
      for (int i = 0; i < V::kLanes; ++i) {
        // After the last columns come the next rows.
        Prefetch<kToL2>(lines, row * kSize + (kEdge ? Min<int64_t>(i, lanes - 1) * line_bytes +
                                                          args.rows * kSize
                                                    : (i + kPanel) * line_bytes));
      }
    }
    transpose(Min(row, args.rows - kDepth), kDepth);  // The last one overlaps its neighbour.
  }
}

// The source is contiguous along its rows: each column is a line of memory.
template <typename V, DType kType>
void PackTransposed(const PackArgs args) {
  int64_t col = 0;
  for (; col + V::kLanes <= args.cols; col += V::kLanes) PackLines<V, kType, false>(args, col);
  if (col < args.cols) PackLines<V, kType, true>(args, col);
  for (col = RoundUp(args.cols, V::kLanes); col % kPanel != 0; col += V::kLanes) {
    float* to = args.packed + col / kPanel * args.panel_stride + col % kPanel;
    for (int64_t row = 0; row < args.rows; ++row) V::Store(to + row * args.row_stride, V::Splat(0));
  }
}

template <typename V, DType kType>
void PackAs(const PackArgs& args) {
  if (args.source.row_stride == 1 && args.source.col_stride != 1) {
    PackTransposed<V, kType>(args);
  } else {
    PackStraight<V, kType>(args);
  }
}

template <typename V>
void Pack(const PackArgs& args) {
  const auto pack = [&]<DType kType>() { PackAs<V, kType>(args); };
  if (args.source.dtype == DType::kE4M3) return pack.template operator()<DType::kE4M3>();
  if (args.source.dtype == DType::kE5M2) return pack.template operator()<DType::kE5M2>();
  WithDType(args.source.dtype, pack);
}

}  // namespace jax_gemm::cpu
