// Turns the words of a quantised or packed b into what the micro-kernels multiply.
//
// A word is 32 bits of one column: as many consecutive steps of K as fit, the first one lowest.
// Elements of 6 bits fill three words with 16 steps, as docs/ffi.md describes. So the kernels go
// through K in units, each of one word or of those three.
#pragma once

#include "cpu/arguments.h"
#include "cpu/kernels/parameters.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// From one word of a column to the next, in a panel.
inline constexpr int64_t kWordBytes = kPanel * 4;

// The values of the elements of 4 bits.
inline constexpr float kS4Values[] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
inline constexpr float kU4Values[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
inline constexpr float kE2M1Values[] = {0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                        -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};

// An element of 6 bits is stored as so much more than it is.
inline constexpr int kS6Bias = 32;

// Decodes the words of kLanes columns. With kAdjusts, it applies zero points, scales and offsets.
template <typename V, DType kType, bool kAdjusts>
class Decoder {
 public:
  using F = typename V::F;
  using U = typename V::U;
  using S = typename V::S;
  using Halves = typename V::Halves;
  static constexpr bool kHasParams = kAdjusts;
  static constexpr int kWords = WordsPerUnit(kType);
  static constexpr int kSteps = StepsPerUnit(kType);
  static constexpr int kValues = V::kDotsBytes ? 1 : (V::kIsInteger ? 2 : kSteps);

  struct Unit {
    U words[kWords];
  };

  static JG_INLINE Unit Read(const std::byte* from) {
    Unit unit;
    JG_UNROLL
    for (int i = 0; i < kWords; ++i) unit.words[i] = V::Bits(V::Load(from + i * kWordBytes));
    return unit;
  }

  // Takes one block's parameters from the table of parameters.h, whose planes are `plane` apart.
  JG_INLINE void Seek(const Encoded& b, const float* table, int64_t plane) {
    if constexpr (kAdjusts) {
      const U zero =
          b.zero_point.data == nullptr ? U{} : V::Bits(V::Load(table + kZeroPoints * plane));
      zero_ = V::kIsInteger ? V::Floats((zero & 0xFFFFU) | zero << 16) : ToFloats(S(zero));
      if (kType == DType::kS6) zero_ += V::Splat(kS6Bias);
      scale_ = V::Load(table + kScales * plane);
      // Only -0 changes nothing that it is added to.
      offset_ = b.offset.data == nullptr ? V::Splat(-0.0F) : V::Load(table + kOffsets * plane);
    }
  }

  // The i-th step as floats, or for integer kernels steps i and i + 2 as two int16.
  JG_INLINE F Value(const Unit& unit, int i) const {
    const U word = unit.words[0];
    if constexpr (V::kDotsBytes) {
      return V::Floats(word);
    } else if constexpr (V::kIsInteger) {
      const Halves high = i == 0 ? Halves(word) << 8 : Halves(word);
      const Halves pair =
          kType == DType::kU8 ? high >> 8 : Halves(typename V::SignedHalves(high) >> 8);
      return F(kAdjusts ? pair - Halves(zero_) : pair);
    } else if constexpr (kType == DType::kS6) {
      static_assert(kAdjusts, "the zero point takes the bias away");
      const U low = unit.words[i / 8] >> i % 8 * 4 & 0x0FU;
      const int place = i % 8 / 2 * 8 + i / 8 * 4 + i % 2 * 2;
      const U high = place < 4 ? unit.words[2] << (4 - place) : unit.words[2] >> (place - 4);
      return Adjusted(ToFloats(S(low | (high & 0x30U))));
    } else {
      return kAdjusts ? Adjusted(Stored(word, i)) : Stored(word, i);
    }
  }

 private:
  static JG_INLINE F ToFloats(S x) { return __builtin_convertvector(x, F); }

  JG_INLINE F Adjusted(F element) const { return V::Fma(element - zero_, scale_, offset_); }

  static JG_INLINE F Stored(U word, int i) {
    constexpr int kBits = 32 / kSteps;
    const U top = word << (32 - kBits * (i + 1));
    if constexpr (kBits == 4 && requires { V::LookUp(nullptr, word); }) {
      const float* integers = kType == DType::kS4 ? kS4Values : kU4Values;
      return V::LookUp(kType == DType::kE2M1 ? kE2M1Values : integers, word >> 4 * i);
    } else if constexpr (kType == DType::kF32) {
      return V::Floats(word);
    } else if constexpr (kType == DType::kBF16) {
      return V::Floats(i == 0 ? top : top & 0xFFFF0000U);
    } else if constexpr (kType == DType::kF16) {
      return V::FromF16Pairs(word, i);
    } else if constexpr (IsFp8(kType)) {
      return V::template FromFp8<kType>(word, i);
    } else if constexpr (kType == DType::kE2M1) {
      // With a float's bias, the exponent 0 gives 0.5 and 0.75, in place of 0 and 0.5.
      const F normal = V::Floats((top >> 6 & 0x01C00000U) + 0x3F000000U);
      const F small = normal + normal - 1;
      return V::Floats(V::Bits(small < normal ? small : normal) | (top & 0x80000000U));
    } else if constexpr (kType == DType::kU8 || kType == DType::kU4) {
      return ToFloats(S(top >> (32 - kBits)));
    } else {
      static_assert(kType == DType::kS8 || kType == DType::kS4, "this dtype has no decoder");
      return ToFloats(S(top) >> (32 - kBits));
    }
  }

  F zero_{};
  F scale_{};
  F offset_{};
};

// Calls body.template operator()<Decoder>() with the one that b needs.
template <typename V, typename Body>
JG_INLINE void WithDecoder(const Encoded& b, const Body& body) {
  using enum DType;
  const auto choose = [&]<DType kType>() {
    // The types that seldom come without parameters have only the decoder that applies them.
    constexpr bool kAlways = kType == kU8 || kType == kU4 || kType == kE2M1 || kType == kS6;
    if constexpr (IsFloat(kType) || V::kDotsBytes) {
      body.template operator()<Decoder<V, kType, false>>();
    } else if (b.scale.data != nullptr || b.zero_point.data != nullptr ||
               b.offset.data != nullptr) {
      body.template operator()<Decoder<V, kType, true>>();
    } else {
      body.template operator()<Decoder<V, kType, kAlways>>();
    }
  };
  if constexpr (V::kDotsBytes) {
    WithOneOf<kS8>(b.dtype, choose);
  } else if constexpr (V::kIsInteger) {
    WithOneOf<kS8, kU8>(b.dtype, choose);
  } else {
    WithOneOf<kF32, kBF16, kF16, kS8, kU8, kE4M3, kE5M2, kS6, kS4, kU4, kE2M1>(b.dtype, choose);
  }
}

// Walks through the blocks of K without dividing.
struct Blocks {
  JG_INLINE Blocks(const Encoded& b, int64_t step)
      : size(b.block),
        index((b.first_step + step) / size),
        end((index + 1) * size - b.first_step) {}

  // Moves to the block that holds `step`, and returns where that ends, but no later than `limit`.
  JG_INLINE int64_t Reach(int64_t step, int64_t limit) {
    if (step >= end) ++index, end += size;
    return Min(end, limit);
  }

  int64_t size;
  int64_t index;
  int64_t end;
};

JG_INLINE const std::byte* FirstWord(const Encoded& b, int64_t col) {
  return b.data + PlaceInPanels(col, b.col_stride) * 4;
}

// Reads an unpacked b of bytes as words, with 0 outside it.
template <typename V>
[[gnu::noinline]] void GatherWords(const Encoded& b, int64_t step, int64_t steps, int64_t col,
                                   int64_t cols, typename V::U* words) {
  using U = typename V::U;
  const std::byte* corner = b.data + step * b.step_stride + col * b.col_stride;
  int64_t done = 0;
  for (; cols >= V::kLanes && b.step_stride == 1 && done + 16 <= steps; done += 16) {
    typename V::F columns[4];
    V::Transpose([&](int i) JG_LAMBDA { return corner + i * b.col_stride + done; }, columns);
    JG_UNROLL
    for (int i = 0; i < 4; ++i) words[done / 4 + i] = V::Bits(columns[i]);
  }
  for (; cols >= V::kLanes && b.col_stride == 1 && done + 4 <= steps; done += 4) {
    U word{};
    JG_UNROLL
    for (int i = 0; i < 4; ++i)
      word |= (V::WidenBytes(corner + (done + i) * b.step_stride) & 0xFFU) << 8 * i;
    words[done / 4] = word;
  }
  for (; done < steps; ++done) {
    if (done % 4 == 0) words[done / 4] = U{};
    for (int64_t lane = 0; lane < Min<int64_t>(cols, V::kLanes); ++lane) {
      const auto byte = static_cast<uint32_t>(corner[done * b.step_stride + lane * b.col_stride]);
      words[done / 4][lane] |= byte << done % 4 * 8;
    }
  }
}

template <typename V, typename D>
[[gnu::noinline]] void DecodeAs(const DecodeArgs args) {
  const Encoded& b = args.b;
  // Memory delivers b fastest along its contiguous axis, so [K,N] is swept a few rows at a time.
  const int64_t sweep = !b.packed && b.col_stride == 1 ? 16 : kMaxIntegerChunk;
  typename V::U gathered[kMaxIntegerChunk / 4];
  constexpr int64_t kTableBlocks = 16;
  alignas(kCacheLine) float table[kPlanes * kTableBlocks * kPanel];
  for (int64_t first = 0; first < args.depth; first += sweep) {
    const int64_t end = Min(first + sweep, args.depth);
    const Blocks first_blocks(b, first);
    const int64_t end_block = Blocks(b, end - 1).index + 1;
    for (int64_t col = 0; col < args.cols; col += V::kLanes) {
      const auto* words = reinterpret_cast<const std::byte*>(gathered);
      if (b.packed) {
        words = FirstWord(b, col);
      } else {
        GatherWords<V>(b, first, end - first, col, args.cols - col, gathered);
      }
      const int64_t unit_bytes = (b.packed ? D::kWords * kPanel : V::kLanes) * 4;
      float* to = args.packed + col / kPanel * args.panel_stride + col % kPanel +
                  first / D::kSteps * D::kValues * kPanel;
      Blocks blocks = first_blocks;
      ParameterRange range{blocks.index, 0, col, kPanel * b.params_stride};
      for (int64_t step = first; step < end;) {
        const int64_t stop = blocks.Reach(step, end);
        if (D::kHasParams && blocks.index == range.first_block + range.blocks) {
          range.first_block = blocks.index;
          range.blocks = Min(kTableBlocks, end_block - blocks.index);
          DecodeParameters<typename V::Plain>(b, range, args.cols, table);
        }
        D decoder;
        decoder.Seek(b, table + (blocks.index - range.first_block) * kPanel, range.blocks * kPanel);
        for (; step < stop; step += D::kSteps) {
          const typename D::Unit unit = D::Read(words);
          JG_UNROLL
          for (int i = 0; i < D::kValues; ++i, to += kPanel) V::Store(to, decoder.Value(unit, i));
          words += unit_bytes;
        }
      }
    }
  }
}

template <typename V>
void Decode(const DecodeArgs& args) {
  WithDecoder<V>(args.b, [&]<typename D>() { DecodeAs<V, D>(args); });
}

}  // namespace jax_gemm::cpu
