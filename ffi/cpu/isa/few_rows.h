// Products with so few rows that reading B is the whole cost, so B is read once, in place.
#pragma once

#include "cpu/isa/vector.h"
#include "cpu/kernels.h"

namespace jax_gemm::cpu {

// Rows that share one pass over a block of B. Further rows find that block in the cache.
inline constexpr int kRowsPerPass = 4;

// B stored [K, N]. A step sweeps kSteps of its rows side by side, as that many memory streams.
template <typename V, DType kType>
struct FewRowsKN {
  using F = typename V::F;
  static constexpr int64_t kSize = SizeOf(kType);
  static constexpr int64_t kLanes = V::kLanes;
  static constexpr int64_t kSteps = 8;

  struct Sweep {
    int64_t row;
    int64_t k;
    bool opens_chunk;
    bool closes_chunk;
    bool adds_to_c;
  };

  template <int kRows, int kVectors, typename LoadB>
  static JG_INLINE void Block(const FewRowsArgs& args, const Sweep& sweep, int64_t col,
                              int64_t steps, const LoadB& load_b) {
    const float* a = args.a + sweep.row * args.a_stride + sweep.k;
    const int64_t corner = sweep.row * args.c_stride + col;
    F sum[kRows][kVectors];
    JG_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JG_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = corner + r * args.c_stride + v * kLanes;
        sum[r][v] = sweep.opens_chunk ? F{} : V::Load(args.partial + at);
      }
    }
    _Pragma("GCC unroll 8") for (int64_t k = 0; k < steps; ++k) {
      F row[kVectors];
      JG_UNROLL
      for (int v = 0; v < kVectors; ++v) row[v] = load_b(k, v);
      JG_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F x = V::Splat(a[r * args.a_stride + k]);
        JG_UNROLL
        for (int v = 0; v < kVectors; ++v) sum[r][v] = V::Fma(x, row[v], sum[r][v]);
      }
    }
    float* to = sweep.closes_chunk ? args.c : args.partial;
    JG_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JG_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* at = to + corner + r * args.c_stride + v * kLanes;
        V::Store(at, sweep.adds_to_c ? V::Load(at) + sum[r][v] : sum[r][v]);
      }
    }
  }

  template <int kRows>
  [[gnu::noinline]] static void SweepColumns(const FewRowsArgs args, const Sweep sweep,
                                             int64_t steps) {
    constexpr int kVectors = kRows <= 2 ? 4 : 2;
    const int64_t row_bytes = args.b.row_stride * kSize;
    const std::byte* b = args.b.data + sweep.k * row_bytes;
    int64_t col = 0;
    for (; steps == kSteps && col + kVectors * kLanes <= args.cols; col += kVectors * kLanes) {
      Block<kRows, kVectors>(args, sweep, col, kSteps, [&](int64_t k, int v) JG_LAMBDA {
        const std::byte* from = b + k * row_bytes + (col + v * kLanes) * kSize;
        if (v * kLanes * kSize % kCacheLine == 0) Prefetch<kToL2>(from, kSteps * row_bytes);
        return V::template Load<kType>(from);
      });
    }
    for (; col < args.cols; col += kLanes) {
      Block<kRows, 1>(args, sweep, col, steps, [&](int64_t k, int) JG_LAMBDA {
        return V::template Gather<kType>(b + k * row_bytes + col * kSize, 1, args.cols - col);
      });
    }
  }

  static void Run(const FewRowsArgs& args) {
    for (int64_t begin = 0; begin < args.depth; begin += args.chunk) {
      const int64_t end = Min(begin + args.chunk, args.depth);
      for (int64_t k = begin; k < end; k += kSteps) {
        const bool closes = k + kSteps >= end;
        for (int64_t row = 0; row < args.rows; row += kRowsPerPass) {
          const Sweep sweep{row, k, k == begin, closes, closes && (args.accumulate || begin > 0)};
          WithCount<kRowsPerPass>(args.rows - row, [&]<int kRows>() {
            SweepColumns<kRows>(args, sweep, Min(kSteps, end - k));
          });
        }
      }
    }
  }
};

// B stored [N, K]. Summing along the lanes would change the order of the sum, so the lines of B are
// transposed in registers and each lane keeps one column's sum.
template <typename V, DType kType>
struct FewRowsNK {
  using F = typename V::F;
  static constexpr int64_t kSize = SizeOf(kType);
  static constexpr int64_t kLanes = V::kLanes;
  static constexpr int64_t kDepth = V::template kTransposeDepth<kType>;

  // With kEdge, the lanes past the last column repeat it.
  template <int kRows, int kVectors, bool kEdge>
  [[gnu::noinline]] static void Columns(const FewRowsArgs args, int64_t row, int64_t col) {
    const int64_t line_bytes = args.b.col_stride * kSize;
    const int64_t cols = args.cols - col;
    const std::byte* b = args.b.data + col * line_bytes;
    const float* a = args.a + row * args.a_stride;
    for (int64_t begin = 0; begin < args.depth; begin += args.chunk) {
      const int64_t end = Min(begin + args.chunk, args.depth);
      F sum[kRows][kVectors] = {};
      const auto step = [&](int64_t k, int v, F column) JG_LAMBDA {
        JG_UNROLL
        for (int r = 0; r < kRows; ++r) {
          sum[r][v] = V::Fma(V::Splat(a[r * args.a_stride + k]), column, sum[r][v]);
        }
      };
      int64_t k = begin;
      for (; k + kDepth <= end; k += kDepth) {
        JG_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const std::byte* from = b + v * kLanes * line_bytes + k * kSize;
          V::template ForEachTransposed<kType>(
              [&](int64_t i)
                  JG_LAMBDA { return from + (kEdge ? Min(i, cols - 1) : i) * line_bytes; },
              [&](int j, F column) JG_LAMBDA { step(k + j, v, column); });
        }
      }
      for (; k < end; ++k) {
        JG_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          step(k, v,
               V::template Gather<kType>(b + v * kLanes * line_bytes + k * kSize, args.b.col_stride,
                                         cols - v * kLanes));
        }
      }
      JG_UNROLL
      for (int r = 0; r < kRows; ++r) {
        JG_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          float* to = args.c + (row + r) * args.c_stride + col + v * kLanes;
          V::Store(to, args.accumulate || begin > 0 ? V::Load(to) + sum[r][v] : sum[r][v]);
        }
      }
    }
  }

  static void Run(const FewRowsArgs& args) {
    for (int64_t col = 0; col < args.cols; col += kLanes) {
      for (int64_t row = 0; row < args.rows; row += kRowsPerPass) {
        WithCount<kRowsPerPass>(args.rows - row, [&]<int kRows>() {
          if (col + kLanes <= args.cols) {
            Columns<kRows, 1, false>(args, row, col);
          } else {
            Columns<kRows, 1, true>(args, row, col);
          }
        });
      }
    }
  }
};

template <typename V>
void MultiplyFewRows(const FewRowsArgs& args) {
  WithDType(args.b.dtype, [&]<DType kType>() {
    if (args.b.col_stride == 1) {
      FewRowsKN<V, kType>::Run(args);
    } else {
      FewRowsNK<V, kType>::Run(args);
    }
  });
}

}  // namespace jax_gemm::cpu
