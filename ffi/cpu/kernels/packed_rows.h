// Products of few rows with a packed b, which is read once and decoded in registers.
#pragma once

#include "cpu/kernels/decode.h"

namespace jax_gemm::cpu {

inline constexpr int kMaxPackedPass = 6;

// The fewer the rows, the more columns it takes to keep eight sums under way. With 32 registers,
// wider passes also load less of A, unless each column's parameters need the room.
template <typename V, typename D>
constexpr int PassVectors(int64_t rows) {
  if (rows <= 2) return rows == 1 ? 8 : 4;
  return D::kHasParams ? 2 : V::kTileVectors;
}

// A few rows' way through one chunk of a few columns.
struct PackedPass {
  int64_t row;
  int64_t col;
  int64_t step;
  // From each word to the one to prefetch, in bytes, and how that changes from word to word. The
  // passes over a chunk share the fetching of the next, so that memory works while they all do.
  int64_t ahead;
  int64_t drift;
  // The chunk's parameters, as parameters.h lays them out, from the panel at `table_col` on.
  const float* table;
  int64_t table_col;
  int64_t plane;
};

// Vectors past the last column repeat the last one.
template <typename V, typename D, int kRows>
[[gnu::noinline]] void RunPackedPass(const PackedRowsArgs& args, const PackedPass pass) {
  using F = typename V::F;
  constexpr int kVectors = PassVectors<V, D>(kRows);
  const Encoded& b = args.b;
  const int64_t a_stride = args.a_stride;
  int64_t cols[kVectors];
  const std::byte* words[kVectors];
  int64_t params[kVectors];
  JG_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    cols[v] = Min(pass.col + v * V::kLanes, RoundDown(args.cols - 1, V::kLanes));
    words[v] = FirstWord(b, cols[v]);
    params[v] = PlaceInPanels(cols[v] - pass.table_col, kPlanes * pass.plane / kPanel);
  }
  const float* a = args.a + pass.row * a_stride + pass.step / D::kSteps * D::kValues;
  int64_t at = pass.step / D::kSteps * D::kWords * kWordBytes;
  int64_t ahead = at + pass.ahead;
  const int64_t end = Min(pass.step + args.chunk, args.depth);
  Blocks blocks(b, pass.step);
  F sum[kRows][kVectors] = {};
  const float* table = pass.table;
  for (int64_t step = pass.step; step < end; table += kPanel) {
    const int64_t stop = blocks.Reach(step, end);
    D decoders[kVectors];
    JG_UNROLL
    for (int v = 0; v < kVectors; ++v) decoders[v].Seek(b, table + params[v], pass.plane);
    for (; step < stop; step += D::kSteps) {
      JG_UNROLL
      for (int word = 0; word < D::kWords; ++word, ahead += kWordBytes + pass.drift) {
        JG_UNROLL
        for (int v = 0; v < kVectors; v += kPanel / V::kLanes) Prefetch<kToL2>(words[v], ahead);
      }
      JG_UNROLL
      for (int i = 0; i < D::kValues; ++i) {
        JG_UNROLL
        for (int v = 0; v < kVectors; v += 2) {
          const F left = decoders[v].Value(D::Read(words[v] + at), i);
          const F right = decoders[v + 1].Value(D::Read(words[v + 1] + at), i);
          JG_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const F x = V::Splat(a[r * a_stride + i]);
            sum[r][v] = V::Fma(x, left, sum[r][v]);
            sum[r][v + 1] = V::Fma(x, right, sum[r][v + 1]);
          }
        }
        at = Opaque(at);  // Loading a word again is cheaper than keeping it in a register.
      }
      a += D::kValues;
      at += D::kWords * kWordBytes;
    }
  }
  const bool adds = args.accumulate || pass.step > 0;
  JG_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    if (pass.col + v * V::kLanes >= args.cols) continue;
    JG_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* to = args.c + (pass.row + r) * args.c_stride + cols[v];
      V::Store(to, adds ? V::Add(V::Load(to), sum[r][v]) : sum[r][v]);
    }
  }
}

// Decodes the parameters of one chunk for columns [first, first + width), and returns the floats in
// a plane of their table.
template <typename V>
[[gnu::noinline]] int64_t DecodeChunkParameters(const PackedRowsArgs& args, int64_t step,
                                                int64_t first, int64_t width, float* table) {
  const int64_t first_block = Blocks(args.b, step).index;
  const int64_t last_step = Min(step + args.chunk, args.depth) - 1;
  const int64_t blocks = Blocks(args.b, last_step).index + 1 - first_block;
  for (int64_t col = first; col < Min(first + width, args.cols); col += V::kLanes) {
    DecodeParameters<V>(args.b, {first_block, blocks, col, blocks * kPanel}, args.cols,
                        table + PlaceInPanels(col - first, kPlanes * blocks));
  }
  return blocks * kPanel;
}

template <typename V, typename D>
void MultiplyPackedRowsAs(const PackedRowsArgs& args) {
  constexpr int64_t kNearBytes = 2048;  // The processor's own prefetcher stops at each page.
  const int64_t passes = CeilDiv(args.rows, kMaxPackedPass);
  const int64_t width = Max(int64_t{PassVectors<V, D>(args.rows / passes)} * V::kLanes, kPanel);
  const int64_t share = kWordBytes / passes;
  // A chunk may begin in the middle of a block.
  constexpr int64_t kMaxBlocks = D::kHasParams ? kMaxChunk / kMinFewRowsBlock + 1 : 1;
  alignas(kCacheLine) float table[kPlanes * kMaxBlocks * PassVectors<V, D>(1) * V::kLanes];
  for (int64_t first = 0; first < args.cols; first += width) {
    for (int64_t step = 0; step < args.depth; step += args.chunk) {
      const int64_t words = CeilDiv(Min(args.chunk, args.depth - step), D::kSteps) * D::kWords;
      const int64_t plane =
          D::kHasParams ? DecodeChunkParameters<typename V::Plain>(args, step, first, width, table)
                        : 0;
      int64_t next = passes == 1 ? kNearBytes : words * kWordBytes;
      if (passes > 1 && step + args.chunk >= args.depth) {
        next = width * args.b.col_stride * 4 - step / D::kSteps * D::kWords * kWordBytes;
      }
      for (int64_t i = 0; i < passes; ++i) {
        const int64_t row = args.rows * i / passes;
        const int64_t rows = args.rows * (i + 1) / passes - row;
        WithCount<kMaxPackedPass>(rows, [&]<int kRows>() {
          for (int64_t col = first; col < Min(first + width, args.cols);
               col += int64_t{PassVectors<V, D>(kRows)} * V::kLanes) {
            RunPackedPass<V, D, kRows>(args, {row, col, step, next + i * words * share,
                                              share - kWordBytes, table, first, plane});
          }
        });
      }
    }
  }
}

template <typename V>
void MultiplyPackedRows(const PackedRowsArgs& args) {
  WithDecoder<V>(args.b, [&]<typename D>() { MultiplyPackedRowsAs<V, D>(args); });
}

}  // namespace jax_gemm::cpu
