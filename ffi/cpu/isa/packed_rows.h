// Products of few rows with a packed b, which is read once and decoded in registers.
#pragma once

#include "cpu/isa/decode.h"
#include "cpu/isa/few_rows.h"

namespace jax_gemm::cpu {

inline constexpr int64_t kAheadBytes = 1024;

// The fewer the rows, the more columns it takes to keep eight sums under way. Each panel is also a
// memory stream of its own. Vectors past the last column repeat the last one.
template <typename V, typename D, int kRows>
[[gnu::noinline]] void MultiplyPackedColumns(const PackedRowsArgs& args, int64_t row,
                                             int64_t first_col, int64_t end_col) {
  using F = typename V::F;
  constexpr int kVectors = 8 / kRows;
  const Encoded& b = args.b;
  const int64_t a_stride = args.a_stride;
  for (; first_col < end_col; first_col += int64_t{kVectors} * V::kLanes) {
    int64_t cols[kVectors];
    const std::byte* words[kVectors];
    JG_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      cols[v] = Min(first_col + v * V::kLanes, RoundDown(end_col - 1, V::kLanes));
      words[v] = PackedWords(b, cols[v]);
    }
    const float* a = args.a + row * a_stride;
    int64_t at = 0;
    Blocks blocks(b, 0);
    for (int64_t step = 0; step < args.depth;) {
      const bool adds = args.accumulate || step > 0;
      const int64_t chunk_end = Min(step + args.chunk, args.depth);
      F sum[kRows][kVectors] = {};
      while (step < chunk_end) {
        const int64_t stop = blocks.Reach(step, chunk_end);
        D decoders[kVectors];
        JG_UNROLL
        for (int v = 0; v < kVectors; ++v)
          decoders[v].Seek(b, blocks.index, cols[v], end_col - cols[v]);
        for (; step < stop; step += D::kSteps) {
          // The processor's own prefetcher starts afresh on each page.
          JG_UNROLL
          for (int v = 0; v < kVectors; v += CeilDiv(kPanel, V::kLanes))
            Prefetch<kToL1>(words[v], at + kAheadBytes);
          JG_UNROLL
          for (int i = 0; i < D::kValues; ++i) {
            JG_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              const F value = decoders[v].Value(V::Bits(V::Load(words[v] + at)), i);
              JG_UNROLL
              for (int r = 0; r < kRows; ++r) {
                sum[r][v] = V::Fma(V::Splat(a[r * a_stride + i]), value, sum[r][v]);
              }
            }
            at = Opaque(at);  // Loading a word again is cheaper than keeping it in a register.
          }
          a += D::kValues;
          at += kPanel * 4;
        }
      }
      JG_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        if (first_col + v * V::kLanes >= end_col) continue;
        JG_UNROLL
        for (int r = 0; r < kRows; ++r) {
          float* to = args.c + (row + r) * args.c_stride + cols[v];
          V::Store(to, adds ? V::Add(V::Load(to), sum[r][v]) : sum[r][v]);
        }
      }
    }
  }
}

template <typename V>
void MultiplyPackedRows(const PackedRowsArgs& args) {
  // Further rows find these columns in the cache.
  const int64_t width = args.rows > kRowsPerPass ? int64_t{8} * V::kLanes : args.cols;
  WithDecoder<V>(args.b, [&]<typename D>() {
    for (int64_t col = 0; col < args.cols; col += width) {
      for (int64_t row = 0; row < args.rows; row += kRowsPerPass) {
        WithCount<kRowsPerPass>(args.rows - row, [&]<int kRows>() {
          MultiplyPackedColumns<V, D, kRows>(args, row, col, Min(col + width, args.cols));
        });
      }
    }
  });
}

}  // namespace jax_gemm::cpu
