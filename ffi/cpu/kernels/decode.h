// Turns the words of a quantised or packed b into what the micro-kernels multiply.
//
// A word is 32 bits of one column: as many consecutive steps of K as fit, the first one lowest.
#pragma once

#include "cpu/arguments.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// In bytes, for panels of so many words in a column.
JG_INLINE int64_t PlaceInPanels(int64_t col, int64_t words) {
  const int64_t lane = col & (kPanel - 1);
  return ((col - lane) * words + lane) * 4;
}

// Decodes the words of kLanes columns. With kAdjusts, it applies zero points and scales.
template <typename V, DType kType, bool kAdjusts>
class Decoder {
 public:
  using F = typename V::F;
  using U = typename V::U;
  using S = typename V::S;
  using Halves = typename V::Halves;
  static constexpr bool kHasParams = kAdjusts;
  static constexpr int kSteps = StepsPerWord(kType);
  static constexpr int kValues = V::kDotsBytes ? 1 : (V::kIsInteger ? 2 : kSteps);

  // For the `count` columns from `col` on, in this block of K.
  JG_INLINE void Seek(const Encoded& b, int64_t block, int64_t col, int64_t count) {
    if constexpr (kAdjusts) {
      const auto read = [&](const void* params) JG_LAMBDA {
        const std::byte* first = static_cast<const std::byte*>(params) + block * b.block_stride * 4;
        if (b.packed_params) return V::Load(first + PlaceInPanels(col, b.params_stride));
        return V::template Gather<DType::kF32>(first + col * b.params_stride * 4, b.params_stride,
                                               count);
      };
      const U zero = b.zero_point == nullptr ? U{} : V::Bits(read(b.zero_point));
      zero_ = V::kIsInteger ? V::Floats((zero & 0xFFFFU) | zero << 16) : ToFloats(S(zero));
      scale_ = b.scale == nullptr ? V::Splat(1) : read(b.scale);
    }
  }

  // The i-th step as floats, or for integer kernels steps i and i + 2 as two int16.
  JG_INLINE F Value(U word, int i) const {
    if constexpr (V::kDotsBytes) {
      return V::Floats(word);
    } else if constexpr (V::kIsInteger) {
      const Halves high = i == 0 ? Halves(word) << 8 : Halves(word);
      const Halves pair =
          kType == DType::kU8 ? high >> 8 : Halves(typename V::SignedHalves(high) >> 8);
      return F(kAdjusts ? pair - Halves(zero_) : pair);
    } else {
      return kAdjusts ? (Stored(word, i) - zero_) * scale_ : Stored(word, i);
    }
  }

 private:
  static JG_INLINE F ToFloats(S x) { return __builtin_convertvector(x, F); }

  static JG_INLINE F Stored(U word, int i) {
    constexpr int kBits = 32 / kSteps;
    const U top = word << (32 - kBits * (i + 1));
    if constexpr (kType == DType::kF32) {
      return V::Floats(word);
    } else if constexpr (kType == DType::kBF16) {
      return V::Floats(i == 0 ? top : top & 0xFFFF0000U);
    } else if constexpr (kType == DType::kF16) {
      return V::FromF16Pairs(word, i);
    } else if constexpr (IsFp8(kType)) {
      return V::template FromFp8<kType>(word, i);
    } else if constexpr (kType == DType::kU8) {
      return ToFloats(S(top >> 24));
    } else {
      return ToFloats(S(top) >> (32 - kBits));
    }
  }

  F zero_{};
  F scale_{};
};

// Calls body.template operator()<Decoder>() with the one that b needs.
template <typename V, typename Body>
JG_INLINE void WithDecoder(const Encoded& b, const Body& body) {
  const auto call = [&]<DType kType, bool kAdjusts>() {
    body.template operator()<Decoder<V, kType, kAdjusts>>();
  };
  const auto either = [&]<DType kType>() {
    b.scale == nullptr&& b.zero_point == nullptr ? call.template operator()<kType, false>()
                                                 : call.template operator()<kType, true>();
  };
  if constexpr (V::kDotsBytes) {
    call.template operator()<DType::kS8, false>();
  } else {
    if (b.dtype == DType::kS8) return either.template operator()<DType::kS8>();
    if (b.dtype == DType::kU8) return call.template operator()<DType::kU8, true>();
  }
  if constexpr (!V::kIsInteger) {
    if (b.dtype == DType::kS4) return either.template operator()<DType::kS4>();
    if (b.dtype == DType::kE4M3) return either.template operator()<DType::kE4M3>();
    if (b.dtype == DType::kE5M2) return either.template operator()<DType::kE5M2>();
    WithDType(b.dtype, [&]<DType kType>() { call.template operator()<kType, false>(); });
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

JG_INLINE const std::byte* PackedWords(const Encoded& b, int64_t col) {
  return b.data + PlaceInPanels(col, b.col_stride);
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
  for (int64_t first = 0; first < args.depth; first += sweep) {
    const int64_t end = Min(first + sweep, args.depth);
    const Blocks first_blocks(b, first);
    for (int64_t col = 0; col < args.cols; col += V::kLanes) {
      const auto* words = reinterpret_cast<const std::byte*>(gathered);
      if (b.packed) {
        words = PackedWords(b, col);
      } else {
        GatherWords<V>(b, first, end - first, col, args.cols - col, gathered);
      }
      const int64_t word_bytes = (b.packed ? kPanel : V::kLanes) * 4;
      float* to = args.packed + col / kPanel * args.panel_stride + col % kPanel +
                  first / D::kSteps * D::kValues * kPanel;
      Blocks blocks = first_blocks;
      for (int64_t step = first; step < end;) {
        const int64_t stop = blocks.Reach(step, end);
        D decoder;
        decoder.Seek(b, blocks.index, col, args.cols - col);
        for (; step < stop; step += D::kSteps) {
          const typename V::U word = V::Bits(V::Load(words));
          JG_UNROLL
          for (int i = 0; i < D::kValues; ++i, to += kPanel) V::Store(to, decoder.Value(word, i));
          words += word_bytes;
        }
      }
    }
  }
}

template <typename V>
void Decode(const DecodeArgs& args) {
  WithDecoder<V>(args.b, [&]<typename D>() { DecodeAs<V, D>(args); });
}

// For an arithmetic whose b has only this dtype, and no parameters.
template <typename V, DType kType>
void DecodeOnly(const DecodeArgs& args) {
  DecodeAs<V, Decoder<V, kType, false>>(args);
}

}  // namespace jax_gemm::cpu
