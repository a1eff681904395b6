// Turns the scales, zero points and offsets of b into a table that has one form for every format.
//
// They come in many dtypes, and some have a second level of scales. Only this file knows that. It
// is compiled once for an instruction set, and the kernels, of which there are many, read its
// table.
#pragma once

#include "cpu/arguments.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// In elements, for panels that have so many of them in a column.
JG_INLINE int64_t PlaceInPanels(int64_t col, int64_t height) {
  const int64_t lane = col & (kPanel - 1);
  return (col - lane) * height + lane;
}

// A panel of the table has these planes, each of [blocks][kPanel] lanes. Zero points are int32, and
// the others float. The planes of zero points and offsets are left as they are if b has none.
enum Plane : uint8_t { kScales, kZeroPoints, kOffsets };
static_assert(kOffsets + 1 == kPlanes);

// Some consecutive blocks of K, for one vector of columns.
struct ParameterRange {
  int64_t first_block;
  int64_t blocks;
  int64_t col;
  int64_t ahead;  // Packed parameters are prefetched so many elements further on.
};

template <typename V, DType kType>
JG_INLINE typename V::F LoadParameter(const std::byte* from) {
  using U = typename V::U;
  if constexpr (kType == DType::kU8) {
    return __builtin_convertvector(typename V::S(V::WidenBytes(from) & 0xFFU), typename V::F);
  } else if constexpr (kType == DType::kE8M0) {
    // A float's exponent. The least one is a subnormal float, and the greatest is NaN.
    const U exponent = V::WidenBytes(from) & 0xFFU;
    return V::Floats(exponent << 23 | (U(((exponent + 1) & 0xFEU) == 0) & 0x400000U));
  } else {
    return V::template Load<kType>(from);
  }
}

// Stores load(address) for each block of a parameter that lies in panels.
template <typename V, int64_t kSize, typename Load>
JG_INLINE void CopyPlane(const Encoded& b, const Parameter& parameter, const ParameterRange range,
                         float* to, const Load& load) {
  const std::byte* from =
      parameter.data +
      (PlaceInPanels(range.col, b.params_stride) + range.first_block * kPanel) * kSize;
  for (int64_t i = 0; i < range.blocks; ++i, from += kPanel * kSize) {
    Prefetch<kToL2>(from, range.ahead * kSize);
    V::Store(to + i * kPanel, load(from));
  }
}

// Scales or offsets in panels, times those of the second level if there is one.
template <typename V>
[[gnu::noinline]] void DecodeFactors(const Encoded& b, const Parameter& inner,
                                     const Parameter& outer, const ParameterRange& range,
                                     float* to) {
  using enum DType;
  WithOneOf<kF16, kF32, kBF16, kU8, kS8, kE4M3, kE8M0>(inner.dtype, [&]<DType kType>() JG_LAMBDA {
    CopyPlane<V, SizeOf(kType)>(b, inner, range, to, [](const std::byte* from) JG_LAMBDA {
      return LoadParameter<V, kType>(from);
    });
  });
  if (outer.data == nullptr) return;
  const int64_t first = range.first_block / b.blocks_per_outer;
  const int64_t size = SizeOf(outer.dtype);
  const std::byte* from =
      outer.data + (PlaceInPanels(range.col, b.outer_stride) + first * kPanel) * size;
  int64_t end = first * b.blocks_per_outer - range.first_block;
  for (int64_t i = 0; i < range.blocks; from += kPanel * size) {
    const typename V::F factor =
        WithDType(outer.dtype, [&]<DType kType>() { return V::template Load<kType>(from); });
    end = Min(end + b.blocks_per_outer, range.blocks);
    for (; i < end; ++i) V::Store(to + i * kPanel, V::Load(to + i * kPanel) * factor);
  }
}

template <typename V>
JG_INLINE void DecodeZeroPoints(const Encoded& b, const ParameterRange& range, float* to) {
  using enum DType;
  WithOneOf<kU8, kS8, kS32>(b.zero_point.dtype, [&]<DType kType>() JG_LAMBDA {
    CopyPlane<V, SizeOf(kType)>(b, b.zero_point, range, to, [](const std::byte* from) JG_LAMBDA {
      if (kType == kS32) return V::Load(from);
      return V::Floats(V::WidenBytes(from) & (kType == kU8 ? 0xFFU : ~0U));
    });
  });
}

// Fills one vector's lanes of the table, of which `to` is the first. b has `cols` columns.
template <typename V>
[[gnu::noinline]] void DecodeParameters(const Encoded& b, const ParameterRange& range, int64_t cols,
                                        float* to) {
  const auto plane = [&](Plane which) JG_LAMBDA { return to + which * range.blocks * kPanel; };
  // Outside panels, every parameter has 32 bits, and there are no offsets.
  const auto gather = [&](const Parameter& parameter, Plane which) JG_LAMBDA {
    for (int64_t i = 0; i < range.blocks; ++i) {
      const int64_t at = (range.first_block + i) * b.block_stride + range.col * b.params_stride;
      V::Store(plane(which) + i * kPanel,
               V::template Gather<DType::kF32>(parameter.data + at * 4, b.params_stride,
                                               cols - range.col));
    }
  };
  if (b.scale.data == nullptr) {
    for (int64_t i = 0; i < range.blocks; ++i) V::Store(plane(kScales) + i * kPanel, V::Splat(1));
  } else if (b.packed_params) {
    DecodeFactors<V>(b, b.scale, b.outer_scale, range, plane(kScales));
  } else {
    gather(b.scale, kScales);
  }
  if (b.zero_point.data != nullptr) {
    b.packed_params ? DecodeZeroPoints<V>(b, range, plane(kZeroPoints))
                    : gather(b.zero_point, kZeroPoints);
  }
  if (b.offset.data != nullptr)
    DecodeFactors<V>(b, b.offset, b.outer_offset, range, plane(kOffsets));
}

}  // namespace jax_gemm::cpu
