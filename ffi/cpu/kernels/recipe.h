// Measures and rounds one tile of an operand of a training recipe. core/recipe.h has the whole.
#pragma once

#include "cpu/arguments.h"
#include "cpu/kernels/reduce.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// Up to a vector of a row's elements, from a column on. Any other lanes are 0.
template <typename V, DType kType>
JG_INLINE typename V::F ReadOfTile(const RecipeTile& tile, int64_t row, int64_t col,
                                   int64_t count) {
  const std::byte* from = tile.data + (row * tile.stride + col) * SizeOf(kType);
  return V::template Gather<kType>(from, 1, count);
}

template <typename V, DType kType>
void MeasureTileOf(const RecipeTile tile, int32_t* magnitudes) {
  using S = typename V::S;
  const auto greater = [](auto x, auto y) JG_LAMBDA { return x > y ? x : y; };
  if (tile.run == 0) __builtin_memset(magnitudes, 0, kRecipeCols * sizeof *magnitudes);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const auto read = [&](int64_t col, int64_t count) JG_LAMBDA {
      Prefetch<kToL2>(tile.data, ((row + 2) * tile.stride + col) * SizeOf(kType));
      return Magnitudes<V>(ReadOfTile<V, kType>(tile, row, col, count));
    };
    if (tile.run == 0) {
      ForEachVector<V>(0, tile.cols, [&](int64_t col, int64_t count) JG_LAMBDA {
        const S greatest = greater(S(V::Load(magnitudes + col)), read(col, count));
        V::Store(magnitudes + col, typename V::F(greatest));
      });
      continue;
    }
    for (int64_t first = 0; first < tile.cols; first += tile.run) {
      S greatest{};
      ForEachVector<V>(first, Min(first + tile.run, tile.cols),
                       [&](int64_t col, int64_t count)
                           JG_LAMBDA { greatest = greater(greatest, read(col, count)); });
      *magnitudes++ = Reduce<int32_t>(greatest, greater);
    }
  }
}

template <typename V>
void MeasureTile(const RecipeTile& tile, int32_t* magnitudes) {
  WithDType(tile.dtype, [&]<DType kType>() { MeasureTileOf<V, kType>(tile, magnitudes); });
}

// Divides by scales, and rounds to the nearest element, with ties to even.
template <typename V, bool kIsInteger>
class Rounder {
 public:
  using F = typename V::F;
  using S = typename V::S;

  explicit JG_INLINE Rounder(DType element)
      : most_(V::Splat(kIsInteger ? 127 : (element == DType::kE4M3 ? 448 : 57344))),
        dropped_bits_(element == DType::kE4M3 ? 20 : 21),
        least_exponent_(S(V::Splat(element == DType::kE4M3 ? 0x1p-6F : 0x1p-14F))) {}

  // The byte of each element, as an int8 in its lane.
  JG_INLINE S Bytes(F x, F scale) const {
    const F quotient = x / scale;
    const S is_number = Magnitudes<V>(quotient) <= kInfiniteMagnitude;
    const F magnitude = F(Magnitudes<V>(quotient) & is_number);
    const F clamped = magnitude < most_ ? magnitude : most_;
    const S is_negative = S(quotient) >> 31 & is_number;
    // Adding a number whose last place is the element's rounds it, and counts it in those places.
    if constexpr (kIsInteger) {
      const F rounder = V::Splat(0x1p23F);
      return ((S(clamped + rounder) - S(rounder)) ^ is_negative) - is_negative;
    } else {
      const S own = S(clamped) & kInfiniteMagnitude;
      const S exponent = own > least_exponent_ ? own : least_exponent_;
      const F rounder = F(exponent + (dropped_bits_ << 23));
      const S places = S(clamped + rounder) - S(rounder);
      return (((exponent - least_exponent_) >> dropped_bits_) + places) | (is_negative & -128);
    }
  }

 private:
  F most_;
  int dropped_bits_;  // Of a float's mantissa.
  S least_exponent_;  // The bits of the least normal element, as a float.
};

template <typename V, DType kType, bool kIsInteger>
void RoundRows(const RoundArgs args) {
  const RecipeTile& tile = args.tile;
  const Rounder<V, kIsInteger> rounder(args.element);
  const float* scales = args.scales;
  for (int64_t row = 0; row < tile.rows; ++row) {
    std::byte* to = args.to + row * args.to_stride;
    for (int64_t first = 0; first < tile.cols; first += tile.run) {
      const typename V::F scale = V::Splat(*scales++);
      const auto round = [&](int64_t col, int64_t count) JG_LAMBDA {
        Prefetch<kToL2>(tile.data, ((row + 2) * tile.stride + col) * SizeOf(kType));
        const auto bytes = rounder.Bytes(ReadOfTile<V, kType>(tile, row, col, count), scale);
        if (count == V::kLanes) return V::StoreBytes(to + col, bytes);
        std::byte staged[V::kLanes];
        V::StoreBytes(staged, bytes);
        __builtin_memcpy(to + col, staged, count);
      };
      ForEachVector<V>(first, Min(first + tile.run, tile.cols), round);
    }
  }
}

// Each word holds four rows of a column. A line more keeps the rows in different cache sets.
using RecipeWords = uint32_t[kRecipeRows / 4][kRecipeCols + kPanel];

// Writes the bytes of each column in one run.
template <typename V>
[[gnu::noinline]] void TransposeWords(const RecipeWords& words, const RoundArgs args) {
  constexpr int64_t kBytes = sizeof(typename V::F);
  const int64_t last = (args.tile.rows - 1) / 4;
  for (int64_t col = 0; col < args.tile.cols; col += 4) {
    for (int64_t row = 0; row < args.tile.rows; row += kBytes) {
      typename V::F columns[4];
      const auto line = [&](int i) JG_LAMBDA {
        return reinterpret_cast<const std::byte*>(&words[Min(row / 4 + i, last)][col]);
      };
      V::Transpose(line, columns);
      for (int64_t i = 0; i < Min<int64_t>(4, args.tile.cols - col); ++i) {
        std::byte* to = args.to + (col + i) * args.to_stride + row;
        if (row + kBytes <= args.tile.rows) {
          V::Store(to, columns[i]);
        } else {
          __builtin_memcpy(to, &columns[i], args.tile.rows - row);
        }
      }
    }
  }
}

template <typename V, DType kType, bool kIsInteger>
void RoundColumns(const RoundArgs args) {
  using U = typename V::U;
  const RecipeTile& tile = args.tile;
  const Rounder<V, kIsInteger> rounder(args.element);
  alignas(kCacheLine) RecipeWords words;
  for (int64_t row = 0; row < tile.rows; ++row) {
    uint32_t* to = words[row / 4];
    const auto place = static_cast<int>(row % 4 * 8);
    ForEachVector<V>(0, tile.cols, [&](int64_t col, int64_t count) JG_LAMBDA {
      Prefetch<kToL2>(tile.data, ((row + 2) * tile.stride + col) * SizeOf(kType));
      const typename V::F x = ReadOfTile<V, kType>(tile, row, col, count);
      const U bytes = U(rounder.Bytes(x, V::Load(args.scales + col))) & 0xFFU;
      V::Store(to + col,
               V::Floats(place == 0 ? bytes : V::Bits(V::Load(to + col)) | bytes << place));
    });
  }
  TransposeWords<V>(words, args);
}

template <typename V>
void RoundTile(const RoundArgs& args) {
  WithDType(args.tile.dtype, [&]<DType kType>() {
    const bool is_integer = args.element == DType::kS8;
    if (args.tile.run == 0) {
      is_integer ? RoundColumns<V, kType, true>(args) : RoundColumns<V, kType, false>(args);
    } else {
      is_integer ? RoundRows<V, kType, true>(args) : RoundRows<V, kType, false>(args);
    }
  });
}

}  // namespace jax_gemm::cpu
