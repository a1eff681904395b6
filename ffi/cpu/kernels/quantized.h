// Quantises whole rows of A, and widens rows of bytes for the kernels that multiply int16.
#pragma once

#include "core/quantize.h"
#include "cpu/arguments.h"
#include "cpu/kernels/reduce.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// Each four steps become int16 in the order 0, 2, 1, 3, as b's do. The last four are padded with 0.
template <typename V, typename T>
JG_INLINE void WidenRow(const T* __restrict from, int64_t stride, int64_t steps, int32_t zero_point,
                        float* __restrict to) {
  using Half [[gnu::may_alias]] = uint16_t;
  auto* halves = reinterpret_cast<Half*>(to);
  const auto zero = static_cast<uint16_t>(zero_point);
  const auto value = [&](int64_t step)
                         JG_LAMBDA { return static_cast<uint16_t>(from[step * stride] - zero); };
  int64_t quad = 0;
  if constexpr (requires { V::WidenQuads(from); }) {
    for (; stride == 1 && 4 * quad + 2 * V::kLanes <= steps; quad += V::kLanes / 2) {
      V::Store(halves + 4 * quad,
               typename V::F(typename V::Halves(V::WidenQuads(from + 4 * quad)) - zero));
    }
  }
  constexpr int64_t kOrder[] = {0, 2, 1, 3};
  const int64_t whole = steps / 4;
  for (; quad < whole; ++quad) {
    JG_UNROLL
    for (int64_t i = 0; i < 4; ++i) halves[4 * quad + i] = value(4 * quad + kOrder[i]);
  }
  for (int64_t i = 0; i < 4 && 4 * whole < steps; ++i) {
    halves[4 * whole + i] = 4 * whole + kOrder[i] < steps ? value(4 * whole + kOrder[i]) : 0;
  }
}

// Packs rows of int8 or uint8 as int16, less their zero points.
template <typename V>
void WidenRows(const PackArgs& args) {
  const auto widen = [&]<typename T>(const T* first) JG_LAMBDA {
    for (int64_t row = 0; row < args.rows; ++row) {
      const T* from = first + row * args.source.row_stride;
      const int32_t zero = args.zero_point ? args.zero_point[row * args.zero_point_stride] : 0;
      float* to = args.packed + row * args.row_stride;
      args.source.col_stride == 1 ? WidenRow<V>(from, 1, args.cols, zero, to)
                                  : WidenRow<V>(from, args.source.col_stride, args.cols, zero, to);
      if (args.source.col_stride == 1) {
        PrefetchRun(from, args.rows * args.source.row_stride, args.cols);
      }
    }
  };
  args.source.dtype == DType::kS8 ? widen(reinterpret_cast<const int8_t*>(args.source.data))
                                  : widen(reinterpret_cast<const uint8_t*>(args.source.data));
}

template <typename V, DType kType>
JG_INLINE RowQuantizer QuantizeRowOf(const std::byte* from, int64_t size, int8_t* __restrict to) {
  using F = typename V::F;
  using S = typename V::S;
  const auto less = [](auto x, auto y) JG_LAMBDA { return x < y ? x : y; };
  const auto greater = [](auto x, auto y) JG_LAMBDA { return x > y ? x : y; };
  const auto read = [&](int64_t at)
                        JG_LAMBDA { return V::template Load<kType>(from + at * SizeOf(kType)); };
  const int64_t whole = RoundDown(size, V::kLanes);
  const F last =
      whole < size ? V::template Gather<kType>(from + whole * SizeOf(kType), 1, size - whole) : F{};
  F lows = less(last, F{});
  F highs = greater(last, F{});
  S magnitudes = Magnitudes<V>(last);
  for (int64_t at = 0; at < whole; at += V::kLanes) {
    const F x = read(at);
    lows = less(x, lows);
    highs = greater(x, highs);
    magnitudes = greater(Magnitudes<V>(x), magnitudes);
  }
  const bool is_finite = Reduce<int32_t>(magnitudes, greater) < kInfiniteMagnitude;
  const RowQuantizer quantizer = RowQuantizer::ForRange(
      Reduce<float>(lows, less), is_finite ? Reduce<float>(highs, greater) : RowQuantizer::kNaN);
  if (!quantizer.is_finite()) {
    __builtin_memset(to, 0, size);
    return quantizer;
  }

  // As RowQuantizer::Quantize. Added to this number, a product is rounded to even, and lies in its
  // lowest bits.
  const F rounder = V::Splat(0x1.8p23F);
  const S origin = S(rounder) - quantizer.zero_point;
  const auto quantize = [&](F x) JG_LAMBDA {
    const S steps = S(x * quantizer.factor + rounder) - origin;
    return less(greater(steps, S{} - 128), S{} + 127);
  };
  for (int64_t at = 0; at < whole; at += V::kLanes) V::StoreBytes(to + at, quantize(read(at)));
  if (whole < size) {
    int8_t bytes[V::kLanes];
    V::StoreBytes(bytes, quantize(last));
    __builtin_memcpy(to + whole, bytes, size - whole);
  }
  return quantizer;
}

template <typename V>
RowQuantizer QuantizeRow(const std::byte* from, DType dtype, int64_t size, int8_t* to) {
  return WithDType(dtype, [&]<DType kType>() { return QuantizeRowOf<V, kType>(from, size, to); });
}

}  // namespace jax_gemm::cpu
