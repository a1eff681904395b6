// Brings both operands of a product in blocks of integers into bytes.
//
// A quad is a lane of four bytes, which one dot product multiplies. Masking a word of 4-bit
// elements gives its steps 0, 2, 4 and 6 as a quad, and after a shift its steps 1, 3, 5 and 7. So
// for any b of fewer than 8 bits, the rows of A are stored in that order, and b is never shuffled.
//
// The bytes of b may differ from its elements by a bias, because some instructions take only
// unsigned bytes and others only signed ones. A block's sum then starts from minus the bias times
// the sum of A's bytes, which costs the kernels nothing.
#pragma once

#include "core/quantize.h"
#include "cpu/arguments.h"
#include "cpu/kernels/decode.h"
#include "cpu/kernels/reduce.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// Whether the instruction set has a dot product of bytes, and whether b's go into it unsigned.
template <typename V>
inline constexpr bool kHasDotBytes = requires { V::kByteOfA; };
template <typename V>
inline constexpr bool kTakesUnsignedB = requires { requires V::kByteOfA == DType::kU8; };

// Nearly all blocks are whole runs of this many steps, so the loops over a run are unrolled.
inline constexpr int64_t kRunSteps = 32;

// How the bytes of b come from its elements.
struct ByteForm {
  uint32_t flip;  // These bits of each word are inverted.
  int32_t bias;   // A byte is then so much more than its element.
};

// Narrow elements become small unsigned bytes, which every instruction takes.
template <typename V>
JG_INLINE ByteForm ByteFormOf(DType dtype) {
  if (dtype == DType::kS4) return {0x88888888U, 8};
  if (dtype == DType::kS6) return {0, kS6Bias};
  if (dtype == DType::kS8 && kTakesUnsignedB<V>) return {0x80808080U, 128};
  if (dtype == DType::kU8 && !kTakesUnsignedB<V>) return {0x80808080U, -128};
  return {0, 0};
}

// Reads the quads of a unit of packed words, whose elements have so many bits.
template <typename V, int kElementBits>
struct PackedQuads {
  using U = typename V::U;
  static constexpr int kQuads = kElementBits == 8 ? 1 : (kElementBits == 4 ? 2 : 4);
  static constexpr int kWords = kQuads * kElementBits / 8;

  static JG_INLINE U Read(const std::byte* unit, int quad, U flip) {
    const U word = V::Bits(V::Load(unit + quad / 2 * kWordBytes));
    if constexpr (kElementBits == 8) {
      return word ^ flip;
    } else if constexpr (kElementBits == 4) {
      return (word >> 4 * quad ^ flip) & 0x0F0F0F0FU;
    } else {
      const U tops = V::Bits(V::Load(unit + 2 * kWordBytes));
      const U top = quad < 2 ? tops << (4 - 2 * quad) : tops >> (2 * quad - 4);
      return (word >> quad % 2 * 4 & 0x0F0F0F0FU) | (top & 0x30303030U);
    }
  }
};

// Reads what DecodeBlocks has written.
template <typename V>
struct DecodedQuads {
  using U = typename V::U;
  static constexpr int kQuads = 1;
  static constexpr int kWords = 1;

  static JG_INLINE U Read(const std::byte* unit, int /*quad*/, U /*flip*/) {
    return V::Bits(V::Load(unit));
  }
};

// Calls body.template operator()<bits>() with the width of an integer b's elements.
template <typename Body>
JG_INLINE void WithElementBits(DType dtype, const Body& body) {
  using enum DType;
  WithOneOf<kS4, kU4, kS6, kS8, kU8>(
      dtype, [&]<DType kType>() { body.template operator()<BitsOf(kType)>(); });
}

// A decoded panel has its quads, and from this float on its table of parameters.
JG_INLINE int64_t PlaceOfTable(int64_t steps) { return RoundUp(steps, kPanel) / 4 * kPanel; }

template <typename V, typename Quads>
[[gnu::noinline]] void DecodeQuads(const DecodeArgs& args, int64_t col, float* to) {
  const typename V::U flip = typename V::U{} + ByteFormOf<V>(args.b.dtype).flip;
  const int64_t next_panel = args.b.col_stride * kWordBytes;
  const std::byte* from = FirstWord(args.b, col);
  for (int64_t left = args.depth; left > 0; left -= 4 * Quads::kQuads) {
    JG_UNROLL
    for (int i = 0; i < Quads::kQuads; ++i, to += kPanel) {
      V::Store(to, V::Floats(Quads::Read(from, i, flip)));
    }
    JG_UNROLL
    for (int i = 0; i < Quads::kWords; ++i, from += kWordBytes) Prefetch<kToL2>(from, next_panel);
  }
}

// Decodes one chunk of b, which starts with a block.
template <typename V>
void DecodeBlocks(const DecodeArgs& args) {
  const Encoded& b = args.b;
  ParameterRange range{.first_block = b.first_step / b.block,
                       .blocks = CeilDiv(args.depth, b.block),
                       .col = 0,
                       .ahead = b.params_stride * kPanel};
  for (; range.col < args.cols; range.col += V::kLanes) {
    float* to = args.packed + range.col / kPanel * args.panel_stride + range.col % kPanel;
    WithElementBits(
        b.dtype, [&]<int kBits>() { DecodeQuads<V, PackedQuads<V, kBits>>(args, range.col, to); });
    DecodeParameters<V>(b, range, args.cols, to + PlaceOfTable(args.depth));
  }
}

// Quantises up to one block for each lane, symmetrically. One block alone would be a long chain of
// dependent instructions. It writes whole vectors, with 0 after the last element of a finite block.
// With kAreRuns, each block is one whole run.
template <typename V, DType kType, bool kAreRuns>
[[gnu::noinline]] void QuantizeSomeBlocks(const std::byte* from, int64_t size, int64_t block,
                                          int32_t bias, int8_t* values, RowBlock* blocks) {
  using F = typename V::F;
  using S = typename V::S;
  using U = typename V::U;
  if (kAreRuns) block = kRunSteps;
  const int64_t count = CeilDiv(size, block);
  const auto for_each_vector = [&](int64_t i, const auto& visit) JG_LAMBDA {
    const int64_t steps = kAreRuns ? block : Min(block, size - i * block);
    for (int64_t step = 0; step < steps; step += V::kLanes) {
      const int64_t at = i * block + step;
      visit(at, V::template Gather<kType>(from + at * SizeOf(kType), 1, steps - step));
    }
  };

  const auto greater = [](auto x, auto y) JG_LAMBDA { return x < y ? y : x; };
  const auto measure = [&](int64_t i) JG_LAMBDA {
    S most{};
    for_each_vector(i, [&](int64_t, F x) JG_LAMBDA { most = greater(most, Magnitudes<V>(x)); });
    return most;
  };
  const S most = ReduceEach<V, int32_t>(count, measure, greater);
  const F quotients = F(most) / 127;
  float scales[V::kLanes];
  V::Store(scales, most >= kInfiniteMagnitude ? V::Splat(RowQuantizer::kNaN)
                                              : (quotients == 0 ? V::Splat(1) : quotients));

  const auto quantize = [&](int64_t i) JG_LAMBDA {
    const F scale = V::Splat(scales[i]);
    U sums{};
    for_each_vector(i, [&](int64_t at, F x) JG_LAMBDA {
      // Added to this number, a quotient is rounded to even, and lies in its lowest bits.
      const F rounder = V::Splat(0x1.8p23F);
      auto steps = S(U(x / scale + rounder) - U(rounder));
      // Only a scale that is subnormal or NaN needs this.
      steps = greater(steps > 127 ? S{} + 127 : steps, S{} - 127);
      sums += U(steps);
      V::StoreBytes(values + at, steps);
    });
    return sums;
  };
  const U sums =
      ReduceEach<V, uint32_t>(count, quantize, [](auto x, auto y) JG_LAMBDA { return x + y; });
  for (int64_t i = 0; i < count; ++i) {
    blocks[i] = {
        .scale = scales[i], .start = sums[i] * static_cast<uint32_t>(-bias), .sum = sums[i]};
  }
}

// Puts each 8 bytes into the order 0, 2, 4, 6, 1, 3, 5, 7. It reads and writes whole vectors.
template <typename V>
JG_INLINE void SortEvenStepsFirst(int8_t* row, int64_t size) {
  using Eights [[gnu::vector_size(sizeof(typename V::F))]] = uint64_t;
  const auto exchange = [](Eights x, uint64_t lower, int distance) JG_LAMBDA {
    const Eights difference = (x ^ x >> distance) & lower;
    return x ^ difference ^ difference << distance;
  };
  for (int64_t at = 0; at < size; at += sizeof(Eights)) {
    const Eights pairs = exchange(Eights(V::Load(row + at)), 0x0000FF000000FF00U, 8);
    V::Store(row + at, typename V::F(exchange(pairs, 0x00000000FFFF0000U, 16)));
  }
}

template <typename V>
void QuantizeBlocks(const QuantizeBlocksArgs& args) {
  const int32_t bias = ByteFormOf<V>(args.b_dtype).bias;
  const int64_t size = args.size;
  const int64_t block = args.block;
  __builtin_memset(args.values + size, 0, kRowPadding);
  WithDType(args.dtype, [&]<DType kType>() {
    const auto quantize = block == kRunSteps && size % kRunSteps == 0
                              ? &QuantizeSomeBlocks<V, kType, true>
                              : &QuantizeSomeBlocks<V, kType, false>;
    RowBlock* to = args.blocks;
    for (int64_t at = 0; at < size; at += V::kLanes * block, to += V::kLanes) {
      quantize(args.row + at * SizeOf(kType), Min(V::kLanes * block, size - at), block, bias,
               args.values + at, to);
    }
  });
  if (BitsOf(args.b_dtype) < 8) SortEvenStepsFirst<V>(args.values, size);
}

// The steps of a partial last unit are out of order, so its padding is copied too.
template <typename V>
void CopyBlockRows(const PackArgs& args) {
  for (int64_t row = 0; row < args.rows; ++row) {
    const std::byte* from = args.source.data + row * args.source.row_stride;
    __builtin_memcpy(args.packed + row * args.row_stride, from, RoundUp(args.cols, kPanel));
    PrefetchRun(from, args.rows * args.source.row_stride, args.cols);
  }
}

}  // namespace jax_gemm::cpu
