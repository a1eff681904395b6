// The RMS or layer normalisation of rows.
//
// A row is read two or three times, from the first-level cache after the first. Its statistics are
// summed in short runs of floats, and those in doubles. The variance is always taken about the
// mean, and what rounding that mean to a float loses is subtracted too. So the result is at least
// as accurate as any of the usual formulas in float32, and it is rounded once.
#pragma once

#include "cpu/arguments.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

template <typename V>
class RowNormalizer {
 public:
  static void Run(const NormalizeArgs& args) {
    for (int64_t row = 0; row < args.rows; ++row) {
      const std::byte* from = args.from + row * args.size * SizeOf(args.from_dtype);
      std::byte* to = args.to + row * args.size * SizeOf(args.to_dtype);
      const auto size = static_cast<double>(args.size);
      const float mean = args.centers ? static_cast<float>(Sum(args, from, 0).values / size) : 0;
      const Sums sums = Sum(args, from, mean);
      const double rest = args.centers ? sums.values / size : 0;
      const double variance = sums.squares / size - rest * rest;
      // This comparison lets NaN through.
      const double factor = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + args.epsilon);
      Write(args, from, mean, static_cast<float>(rest), static_cast<float>(factor), to);
    }
  }

 private:
  using F = typename V::F;
  static constexpr int64_t kLanes = V::kLanes;
  static constexpr int64_t kRun = 8 * kLanes;

  struct Sums {
    double values;
    double squares;
  };

  static JG_INLINE F Read(const std::byte* from, DType dtype, int64_t first, int64_t count) {
    return WithDType(dtype, [&]<DType kType>() JG_LAMBDA {
      return V::template Gather<kType>(from + first * SizeOf(kType), 1, count);
    });
  }

  // Of the row's differences from `center`.
  [[gnu::noinline]] static Sums Sum(const NormalizeArgs& args, const std::byte* row, float center) {
    double values[kLanes] = {};
    double squares[kLanes] = {};
    for (int64_t begin = 0; begin < args.size; begin += kRun) {
      F run_values{};
      F run_squares{};
      const int64_t end = Min(begin + kRun, args.size);
      ForEachVector<V>(begin, end, [&](int64_t first, int64_t count) JG_LAMBDA {
        F x = Read(row, args.from_dtype, first, count) - V::Splat(center);
        if (count < kLanes) x = V::Floats(V::Bits(x) & V::FirstLanes(count));
        run_values += x;
        run_squares = V::Fma(x, x, run_squares);
      });
      for (int lane = 0; lane < kLanes; ++lane) {
        values[lane] += run_values[lane];
        squares[lane] += run_squares[lane];
      }
    }
    Sums sums{};
    for (int lane = 0; lane < kLanes; ++lane) {
      sums.values += values[lane];
      sums.squares += squares[lane];
    }
    return sums;
  }

  // `args` is a copy, which the stores cannot alias.
  static JG_INLINE void Write(const NormalizeArgs args, const std::byte* from, float mean,
                              float rest, float factor, std::byte* to) {
    ForEachVector<V>(0, args.size, [&](int64_t first, int64_t count) JG_LAMBDA {
      const F x = Read(from, args.from_dtype, first, count);
      F y = (x - V::Splat(mean) - V::Splat(rest)) * V::Splat(factor);
      if (args.scale.data != nullptr) y *= Read(args.scale.data, args.scale.dtype, first, count);
      if (args.bias.data != nullptr) y += Read(args.bias.data, args.bias.dtype, first, count);
      WithDType(args.to_dtype, [&]<DType kType>() JG_LAMBDA {
        V::template Scatter<kType>(to + first * SizeOf(kType), 1, count, y);
      });
    });
  }
};

}  // namespace jax_gemm::cpu
