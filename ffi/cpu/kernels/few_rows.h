// Products with so few rows that reading B is the whole cost, so B is read once, in place.
#pragma once

#include "cpu/arguments.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// Rows that share one pass over a block of B. Further rows find that block in the cache.
inline constexpr int kRowsPerPass = 4;

// B stored [K, N], with short rows. The sums of some columns stay in registers for a whole chunk.
// The first columns bring the chunk into the cache for the others.
template <typename V, DType kType>
struct FewRowsNarrowKN {
  using F = typename V::F;
  static constexpr int64_t kSize = SizeOf(kType);
  static constexpr int64_t kLanes = V::kLanes;
  static constexpr int64_t kMaxRowBytes = 256;
  static constexpr int64_t kStepsAhead = 16;

  // With kEdge, the one vector may be a partial one.
  template <int kRows, int kVectors, bool kEdge = false>
  [[gnu::noinline]] static void Columns(const FewRowsArgs& args, int64_t row, int64_t col,
                                        int64_t begin) {
    const int64_t row_bytes = args.b.row_stride * kSize;
    const int64_t a_stride = args.a_stride;
    const int64_t lanes = kEdge ? args.cols - col : kLanes;
    const std::byte* b = args.b.data + begin * row_bytes + col * kSize;
    const float* a = args.a + row * a_stride + begin * V::kStepFloats;
    F sum[kRows][kVectors] = {};
    const int64_t fetched = row == 0 && col == 0 ? args.cols * kSize : 0;
    int64_t at = 0;
    for (int64_t left = Min(args.chunk, args.depth - begin); left > 0; --left) {
      PrefetchRun(b, at + kStepsAhead * row_bytes, fetched);
      F x[kRows];
      JG_UNROLL
      for (int r = 0; r < kRows; ++r) x[r] = V::SplatStep(a + r * a_stride);
      JG_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        const F y = V::template Gather<kType>(b + at + v * kLanes * kSize, 1, lanes);
        JG_UNROLL
        for (int r = 0; r < kRows; ++r) sum[r][v] = V::Fma(x[r], y, sum[r][v]);
      }
      a += V::kStepFloats;
      at += row_bytes;
    }
    const bool adds = args.accumulate || begin > 0;
    JG_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JG_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        float* to = args.c + (row + r) * args.c_stride + col + v * kLanes;
        V::Store(to, adds ? V::Load(to) + sum[r][v] : sum[r][v]);
      }
    }
  }

  template <int kRows>
  static void AllColumns(const FewRowsArgs& args, int64_t row, int64_t begin) {
    constexpr int kVectors = kRows * 4 <= V::kTileRows * V::kTileVectors ? 4 : 2;
    int64_t col = 0;
    for (; col + kVectors * kLanes <= args.cols; col += kVectors * kLanes) {
      Columns<kRows, kVectors>(args, row, col, begin);
    }
    for (; col + 2 * kLanes <= args.cols; col += 2 * kLanes)
      Columns<kRows, 2>(args, row, col, begin);
    for (; col < args.cols; col += kLanes) Columns<kRows, 1, true>(args, row, col, begin);
  }

  static void Run(const FewRowsArgs& args) {
    for (int64_t begin = 0; begin < args.depth; begin += args.chunk) {
      for (int64_t row = 0; row < args.rows; row += kRowsPerPass) {
        WithCount<kRowsPerPass>(args.rows - row,
                                [&]<int kRows>() { AllColumns<kRows>(args, row, begin); });
      }
    }
  }
};

// B stored [K, N]. A step sweeps kSteps of its rows side by side, as that many memory streams.
// The processor's own prefetcher follows those better than prefetch instructions do, unless several
// share a page.
template <typename V, DType kType>
struct FewRowsKN {
  using F = typename V::F;
  static constexpr int64_t kSize = SizeOf(kType);
  static constexpr int64_t kLanes = V::kLanes;
  static constexpr int64_t kSteps = 8;
  static constexpr int64_t kPage = 4096;

  struct Sweep {
    int64_t row;
    int64_t k;
    bool opens_chunk;
    bool closes_chunk;
    bool adds_to_c;
  };

  template <int kVectors, int kRows, typename LoadB>
  static JG_INLINE void Block(const FewRowsArgs& args, const Sweep& sweep,
                              const F (&a)[kRows][kSteps], int64_t col, int64_t steps,
                              const LoadB& load_b) {
    F sum[kRows][kVectors];
    JG_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JG_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = (sweep.row + r) * args.partial_stride + col + v * kLanes;
        sum[r][v] = sweep.opens_chunk ? F{} : V::Load(args.partial + at);
      }
    }
    _Pragma("GCC unroll 8") for (int64_t k = 0; k < steps; ++k) {
      F row[kVectors];
      JG_UNROLL
      for (int v = 0; v < kVectors; ++v) row[v] = load_b(k, v);
      JG_UNROLL
      for (int r = 0; r < kRows; ++r) {
        JG_UNROLL
        for (int v = 0; v < kVectors; ++v) sum[r][v] = V::Fma(a[r][k], row[v], sum[r][v]);
      }
    }
    float* to = sweep.closes_chunk ? args.c : args.partial;
    const int64_t stride = sweep.closes_chunk ? args.c_stride : args.partial_stride;
    JG_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JG_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* at = to + (sweep.row + r) * stride + col + v * kLanes;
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
    F a[kRows][kSteps];
    JG_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JG_UNROLL
      for (int64_t k = 0; k < kSteps; ++k) {
        const int64_t step = sweep.k + Min(k, steps - 1);
        a[r][k] = V::SplatStep(args.a + (sweep.row + r) * args.a_stride + step * V::kStepFloats);
      }
    }
    if (sweep.row == 0 && row_bytes < kPage) {
      for (int64_t k = kSteps; k < 2 * kSteps; ++k)
        PrefetchRun(b, k * row_bytes, args.cols * kSize);
    }
    int64_t col = 0;
    for (; steps == kSteps && col + kVectors * kLanes <= args.cols; col += kVectors * kLanes) {
      Block<kVectors>(args, sweep, a, col, kSteps, [&](int64_t k, int v) JG_LAMBDA {
        return V::template Load<kType>(b + k * row_bytes + (col + v * kLanes) * kSize);
      });
    }
    for (; col < args.cols; col += kLanes) {
      Block<1>(args, sweep, a, col, steps, [&](int64_t k, int) JG_LAMBDA {
        return V::template Gather<kType>(b + k * row_bytes + col * kSize, 1, args.cols - col);
      });
    }
  }

  static void Run(const FewRowsArgs& args) {
    using Narrow = FewRowsNarrowKN<V, kType>;
    if (args.cols * kSize <= Narrow::kMaxRowBytes) return Narrow::Run(args);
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
  static constexpr int64_t kLineSteps = kCacheLine / kSize;
  // Each pass transposes B anew, and needs only one register for each row.
  static constexpr int kMostRows = 2 * kRowsPerPass;
  // Streams that lie a multiple of this apart share few sets of the first-level cache. From 16 on,
  // they would push out each other's lines between two transpositions.
  static constexpr int64_t kCrowdingBytes = 4096;

  static JG_INLINE void CopyLines(const std::byte* from, int64_t stride, std::byte* to) {
    JG_UNROLL
    for (int64_t i = 0; i < kLanes; ++i, to += kCacheLine) {
      if (i > 0) from = Opaque(from + stride);
      JG_UNROLL
      for (int64_t at = 0; at < kCacheLine; at += sizeof(F)) V::Store(to + at, V::Load(from + at));
    }
  }

  // Lane i takes column col + i * spacing. With kEdge, the lanes past the last column repeat it.
  template <int kRows, bool kEdge>
  [[gnu::noinline]] static void Columns(const FewRowsArgs& args, int64_t row, int64_t col,
                                        int64_t spacing) {
    const int64_t lanes = kEdge ? args.cols - col : kLanes;
    const int64_t lane_stride = spacing * args.b.col_stride;
    const bool copies_lines = kLanes >= 16 && !kEdge && lane_stride * kSize % kCrowdingBytes == 0;
    const std::byte* b = args.b.data + col * args.b.col_stride * kSize;
    const int64_t a_stride = args.a_stride;
    const float* a = args.a + row * a_stride;
    const auto c = [&](int r) JG_LAMBDA {
      return reinterpret_cast<std::byte*>(args.c + (row + r) * args.c_stride + col);
    };

    F total[kRows] = {};
    for (int r = 0; r < kRows && args.accumulate; ++r) {
      total[r] = V::template Gather<DType::kF32>(c(r), spacing, lanes);
    }
    for (int64_t begin = 0; begin < args.depth; begin += args.chunk) {
      const int64_t end = Min(begin + args.chunk, args.depth);
      F sum[kRows] = {};
      const auto step = [&](int64_t k, F column) JG_LAMBDA {
        JG_UNROLL
        for (int r = 0; r < kRows; ++r) {
          sum[r] = V::Fma(V::Splat(a[r * a_stride + k]), column, sum[r]);
        }
      };
      int64_t k = begin;
      for (; copies_lines && k + kLineSteps <= end; k += kLineSteps) {
        alignas(kCacheLine) std::byte lines[kLanes * kCacheLine];
        CopyLines(b + k * kSize, lane_stride * kSize, lines);
        _Pragma("GCC unroll 1") for (int64_t done = 0; done < kLineSteps; done += kDepth) {
          V::template ForEachTransposed<kType>(
              [&](int64_t i) JG_LAMBDA { return lines + i * kCacheLine + done * kSize; },
              [&](int j, F column) JG_LAMBDA { step(k + done + j, column); });
        }
      }
      for (; k + kDepth <= end; k += kDepth) {
        V::template ForEachTransposed<kType>(
            [&](int64_t i) JG_LAMBDA { return b + (Min(i, lanes - 1) * lane_stride + k) * kSize; },
            [&](int j, F column) JG_LAMBDA { step(k + j, column); });
      }
      for (; k < end; ++k) step(k, V::template Gather<kType>(b + k * kSize, lane_stride, lanes));
      JG_UNROLL
      for (int r = 0; r < kRows; ++r) {
        total[r] = args.accumulate || begin > 0 ? total[r] + sum[r] : sum[r];
      }
    }
    for (int r = 0; r < kRows; ++r) {
      V::template Scatter<DType::kF32>(c(r), spacing, lanes, total[r]);
    }
  }

  template <bool kEdge>
  static void AllRows(const FewRowsArgs& args, int64_t col, int64_t spacing) {
    int64_t row = 0;
    for (; !kEdge && row + kMostRows <= args.rows; row += kMostRows) {
      Columns<kMostRows, false>(args, row, col, spacing);
    }
    for (; row < args.rows; row += kRowsPerPass) {
      WithCount<kRowsPerPass>(args.rows - row,
                              [&]<int kRows>() { Columns<kRows, kEdge>(args, row, col, spacing); });
    }
  }

  static void Run(const FewRowsArgs& args) {
    // Each lane works through a range of neighbouring columns, and so reads one long stream.
    const int64_t spacing = args.cols / kLanes;
    for (int64_t col = 0; col < spacing; ++col) AllRows<false>(args, col, spacing);
    if (spacing * kLanes < args.cols) AllRows<true>(args, spacing * kLanes, 1);
  }
};

template <typename V>
void MultiplyFewRows(const FewRowsArgs& args) {
  const auto run = [&]<DType kType>() {
    if (args.b.col_stride == 1) {
      FewRowsKN<V, kType>::Run(args);
    } else {
      FewRowsNK<V, kType>::Run(args);
    }
  };
  args.b.dtype == DType::kS8 ? run.template operator()<DType::kS8>() : WithDType(args.b.dtype, run);
}

}  // namespace jax_gemm::cpu
