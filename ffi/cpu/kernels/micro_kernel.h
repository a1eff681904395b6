// The register-tiled product of a few rows of A with packed panels of B.
#pragma once

#include "cpu/arguments.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// Computes kRows x kVectors vectors of c from column `col` on, of which the last has `last` lanes.
template <typename V, int kRows, int kVectors>
JG_INLINE void MultiplyTile(const StripArgs& args, int64_t col, int64_t last) {
  using F = typename V::F;
  constexpr int64_t kLanes = V::kLanes;
  const int64_t panel_stride = args.panel_stride;
  const int64_t c_stride = args.c_stride;
  const float* b = args.b + col / kPanel * panel_stride + col % kPanel;
  float* c = args.c + col;

  const int64_t c_ahead = args.c_ahead * c_stride * 4;
  F sum[kRows][kVectors];
  JG_UNROLL
  for (int r = 0; r < kRows; ++r) {
    JG_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sum[r][v] = F{};
      if (v * kLanes % kPanel != 0) continue;
      Prefetch<kToL1>(c + r * c_stride, c_ahead + (v * kLanes + kPanel - 1) * 4);
    }
  }
  // One pointer per row, and one index that counts up to 0, leave the loop almost no overhead.
  const float* a_end[kRows];
  JG_UNROLL
  for (int r = 0; r < kRows; ++r) a_end[r] = Opaque(args.a + r * args.a_stride + args.depth);
  int64_t k = -args.depth;
  const auto step = [&]() JG_LAMBDA {
    F row[kVectors];
    JG_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      row[v] = V::Load(b + v * kLanes / kPanel * panel_stride + v * kLanes % kPanel);
    }
    JG_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const F x = V::SplatStep(a_end[r] + k);
      JG_UNROLL
      for (int v = 0; v < kVectors; ++v) sum[r][v] = V::Fma(x, row[v], sum[r][v]);
    }
    k += V::kStepFloats;
    b += kPanel;
  };
  // The last tile of a strip fetches the next strip of A.
  const int64_t a_ahead =
      col + kVectors * kLanes >= args.cols ? args.a_ahead * args.a_stride * 4 : 0;
  // Counting the steps is an eighth of the instructions of a small tile. But unless the sums are
  // pinned to their registers, the compiler spills them in an unrolled loop.
  constexpr bool kUnrolls =
      kRows == V::kTileRows && kVectors == V::kTileVectors && requires { &V::PinnedFma; };
  constexpr int64_t kTurns = kPanel / V::kStepFloats / (kUnrolls ? 4 : 1);
  while (k <= -kPanel) {
    if (a_ahead != 0) {
      JG_UNROLL
      for (int r = 0; r < kRows; ++r) Prefetch<kToL2>(a_end[r] + k, a_ahead);
    }
    FetchAhead(args.next_block);
    for (int64_t turn = Opaque(kTurns); turn > 0; --turn) {
      step();
      if constexpr (kUnrolls) step(), step(), step();
    }
  }
  _Pragma("GCC unroll 1") while (k != 0) step();  // NOLINT(bugprone-infinite-loop)

  const bool accumulate = args.accumulate;
  JG_UNROLL
  for (int r = 0; r < kRows; ++r) {
    JG_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* to = c + r * c_stride + v * kLanes;
      if (v < kVectors - 1 || last == kLanes) {
        V::Store(to, accumulate ? V::Add(V::Load(to), sum[r][v]) : sum[r][v]);
      } else {
        V::StoreFirst(to, last, accumulate ? V::Add(V::LoadFirst(to, last), sum[r][v]) : sum[r][v]);
      }
    }
  }
}

template <typename V, int kRows>
[[gnu::noinline]] void MultiplyRows(const StripArgs& args) {
  constexpr int64_t kTileCols = int64_t{V::kTileVectors} * V::kLanes;
  int64_t col = 0;
  for (; col + kTileCols <= args.cols; col += kTileCols) {
    MultiplyTile<V, kRows, V::kTileVectors>(args, col, V::kLanes);
  }
  if (col == args.cols) return;
  WithCount<V::kTileVectors>(CeilDiv(args.cols - col, V::kLanes), [&]<int kVectors>() {
    MultiplyTile<V, kRows, kVectors>(args, col, args.cols - col - (kVectors - 1) * V::kLanes);
  });
}

template <typename V>
void MultiplyStrip(const StripArgs& args) {
  WithCount<V::kTileRows>(args.rows, [&]<int kRows>() { MultiplyRows<V, kRows>(args); });
}

}  // namespace jax_gemm::cpu
