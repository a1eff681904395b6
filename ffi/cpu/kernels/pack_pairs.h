// Packing for the dot product of bfloat16, which takes two steps of K in each lane.
//
// The instruction multiplies the high halves first. So the earlier step goes there, and the bits
// are those of the float kernels. An odd last step is paired with -0 in A and +0 in B, whose
// product changes no sum. If another run of K follows, its first step takes the place of that zero.
#pragma once

#include "cpu/arguments.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

inline constexpr int64_t kBf16Bytes = SizeOf(DType::kBF16);
inline constexpr uint32_t kHighHalf = 0xFFFF0000U;

// In memory, the earlier of two steps is the low half of their word.
template <typename V>
JG_INLINE typename V::F SwapHalves(typename V::F words) {
  return V::Floats(V::Bits(words) << 16 | V::Bits(words) >> 16);
}

// The high half of each lane of `first`, followed by that of `second`.
template <typename V>
JG_INLINE typename V::F PairSteps(typename V::F first, typename V::F second) {
  return V::Floats((V::Bits(first) & kHighHalf) | V::Bits(second) >> 16);
}

// Packs any part of A as floats, a small block at a time, and then pairs those.
template <typename V>
[[gnu::noinline]] void PairThroughFloats(const PackArgs& args) {
  static_assert(V::kLanes == kPanel);
  using Steps [[gnu::vector_size(kPanel * 4)]] = uint64_t;
  using Pairs [[gnu::vector_size(kPanel * 2)]] = uint32_t;
  constexpr int64_t kRows = 96;
  constexpr int64_t kSteps = 2 * kPanel;
  alignas(kCacheLine) float floats[kRows * kSteps];
  for (int64_t row = 0; row < args.rows; row += kRows) {
    const int64_t rows = Min(kRows, args.rows - row);
    for (int64_t step = 0; step < args.cols; step += kSteps) {
      const int64_t steps = Min(kSteps, args.cols - step);
      Matrix block = args.source;
      block.data += (row * block.row_stride + step * block.col_stride) * kBf16Bytes;
      PackAs<V, DType::kBF16>({block, rows, steps, floats, kSteps, kPanel});
      for (int64_t r = 0; r < rows; ++r) {
        float* to = args.packed + (row + r) * args.row_stride + step / 2;
        if (steps % 2 == 1) floats[r * kSteps + steps] = -0.0F;
        for (int64_t at = 0; at < steps; at += V::kLanes) {
          const Steps two = Steps(V::Load(floats + r * kSteps + at));
          const Pairs pairs = __builtin_convertvector(two | two >> 48, Pairs);
          __builtin_memcpy(to + at / 2, &pairs, sizeof pairs);
        }
      }
    }
  }
}

template <typename V>
void PackPairsOfA(const PackArgs& given) {
  PackArgs args = given;
  Matrix& source = args.source;
  const int64_t row_bytes = source.row_stride * kBf16Bytes;
  if (args.steps_before % 2 == 1) {
    for (int64_t row = 0; row < args.rows; ++row) {
      __builtin_memcpy(args.packed + row * args.row_stride - 1, source.data + row * row_bytes,
                       kBf16Bytes);
    }
    if (--args.cols == 0) return;
    source.data += source.col_stride * kBf16Bytes;
  }
  const int64_t words = source.col_stride == 1 ? args.cols / 2 : 0;
  for (int64_t row = 0; words > 0 && row < args.rows; ++row) {
    const std::byte* from = source.data + row * row_bytes;
    float* to = args.packed + row * args.row_stride;
    for (int64_t word = 0; word < words; word += V::kLanes) {
      Prefetch<kToL2>(from, args.rows * row_bytes + word * 4);
      V::Store(to + word,
               SwapHalves<V>(V::template Gather<DType::kF32>(from + word * 4, 1, words - word)));
    }
  }
  if (2 * words == args.cols) return;
  source.data += words * 4;
  args.packed += words;
  args.cols -= 2 * words;
  PairThroughFloats<V>(args);
}

// Packs as many whole words of a B in [N,K] as it can by transposing them, and returns that number.
template <typename V>
int64_t TransposePairs(const PackArgs args) {
  constexpr int64_t kWords = V::template kTransposeDepth<DType::kF32>;
  const int64_t words = args.rows / 2;
  if (words < kWords) return 0;
  const int64_t line_bytes = args.source.col_stride * kBf16Bytes;
  for (int64_t col = 0; col < args.cols; col += V::kLanes) {
    const int64_t lanes = Min<int64_t>(args.cols - col, V::kLanes);
    const typename V::U inside = V::FirstLanes(lanes);
    const std::byte* lines = args.source.data + col * line_bytes;
    float* to = args.packed + col / kPanel * args.panel_stride;
    for (int64_t next = 0; next < words; next += kWords) {
      const int64_t word = Min(next, words - kWords);  // The last ones overlap their neighbours.
      for (int i = 0; next * 4 % kCacheLine == 0 && i < V::kLanes; ++i) {
        Prefetch<kToL2>(lines, (i + V::kLanes) * line_bytes + next * 4);
      }
      V::template ForEachTransposed<DType::kF32>(
          [&](int64_t i) JG_LAMBDA { return lines + Min(i, lanes - 1) * line_bytes + word * 4; },
          [&](int j, typename V::F x) JG_LAMBDA {
            V::Store(to + (word + j) * kPanel, SwapHalves<V>(V::Floats(V::Bits(x) & inside)));
          });
    }
  }
  return words;
}

template <typename V>
void PackPairsOfB(const PackArgs& given) {
  static_assert(V::kLanes == kPanel);
  constexpr int64_t kSweep = 8;  // Rows that are read side by side, as in PackStraight.
  PackArgs args = given;
  Matrix& source = args.source;
  const int64_t row_bytes = source.row_stride * kBf16Bytes;
  const auto place = [&](int64_t row, int64_t col) JG_LAMBDA {
    return source.data + row * row_bytes + col * source.col_stride * kBf16Bytes;
  };
  const auto load = [&](int64_t row, int64_t col) JG_LAMBDA {
    return V::template Gather<DType::kBF16>(place(row, col), source.col_stride, args.cols - col);
  };
  if (args.steps_before % 2 == 1) {
    for (int64_t col = 0; col < args.cols; col += kPanel) {
      float* last = args.packed + col / kPanel * args.panel_stride - kPanel;
      V::Store(last, PairSteps<V>(V::Load(last), load(0, col)));
    }
    if (--args.rows == 0) return;
    source.data += row_bytes;
  }
  const bool is_nk = source.row_stride == 1 && source.col_stride != 1;
  for (int64_t first = is_nk ? 2 * TransposePairs<V>(args) : 0; first < args.rows;
       first += kSweep) {
    const int64_t end = Min(first + kSweep, args.rows);
    for (int64_t col = 0; col < args.cols; col += kPanel) {
      float* to = args.packed + col / kPanel * args.panel_stride + first / 2 * kPanel;
      for (int64_t row = first; row < end; row += 2, to += kPanel) {
        // A line of the cache serves two panels, and each fetches it for one of the two rows.
        Prefetch<kToL2>(place(row, col), (kSweep + col / kPanel % 2) * row_bytes);
        V::Store(to,
                 PairSteps<V>(load(row, col), row + 1 < end ? load(row + 1, col) : V::Splat(0)));
      }
    }
  }
}

// A packed B has its steps in pairs already.
template <typename V>
void DecodePairs(const DecodeArgs& args) {
  static_assert(V::kLanes == kPanel);
  const int64_t words = args.depth / 2;
  for (int64_t col = 0; col < args.cols; col += kPanel) {
    const std::byte* from = args.b.data + col * args.b.col_stride * 4;
    float* to = args.packed + col / kPanel * args.panel_stride;
    for (int64_t at = 0; at < words * kPanel; at += kPanel) {
      V::Store(to + at, SwapHalves<V>(V::Load(from + at * 4)));
    }
    if (args.depth % 2 == 0) continue;
    V::Store(to + words * kPanel, V::Floats(V::Bits(V::Load(from + words * kPanel * 4)) << 16));
  }
}

}  // namespace jax_gemm::cpu
