// The softmax of a row of float32, in three passes over the first-level cache.
#pragma once

#include "cpu/arguments.h"
#include "cpu/kernels/math.h"
#include "cpu/kernels/reduce.h"
#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

template <typename V>
class RowSoftmax {
 public:
  static void Run(const SoftmaxArgs& given) {
    const SoftmaxArgs args = given;  // The stores cannot alias a copy.
    const float peak = WriteLogits(args);
    double total = 0;
    for (int64_t begin = 0; begin < args.size; begin += kRun) {
      total += Exponentiate(args.to + begin, Min(kRun, args.size - begin), peak);
    }
    const F share = V::Splat(static_cast<float>(1 / total));
    // Otherwise the exponential of the fill is 0 already.
    const bool zeroes = args.zeroes && total != total;
    ForEachVector<V>(0, args.size, [&](int64_t at, int64_t count) JG_LAMBDA {
      const F x = Read(args.to + at, count) * share;
      Write(args.to + at, count, zeroes ? Masked(args, at, count, x, F{}) : x);
    });
  }

 private:
  using F = typename V::F;
  static constexpr int kChains = 4;
  using M = Math<V, kChains>;
  static constexpr int64_t kLanes = V::kLanes;
  static constexpr int64_t kRun = 256;  // So many exponentials are summed as floats.
  static constexpr float kNothing = -__builtin_inff();

  static JG_INLINE F Read(const float* from, int64_t count) {
    return V::template Gather<DType::kF32>(reinterpret_cast<const std::byte*>(from), 1, count);
  }
  static JG_INLINE void Write(float* to, int64_t count, F x) {
    V::template Scatter<DType::kF32>(reinterpret_cast<std::byte*>(to), 1, count, x);
  }
  static JG_INLINE F Padded(F x, int64_t count) {
    return count >= kLanes ? x : (V::FirstLanes(count) != 0 ? x : V::Splat(kNothing));
  }

  static JG_INLINE F Masked(const SoftmaxArgs& args, int64_t at, int64_t count, F x, F fill) {
    const F flags = V::template Gather<DType::kS8>(args.mask + at, 1, count);
    return flags == V::Splat(args.inverts ? 0 : 1) ? x : fill;
  }

  // Returns the greatest. That may pass over NaN, which reaches the sum all the same.
  static JG_INLINE float WriteLogits(const SoftmaxArgs& args) {
    const auto greater = [](auto x, auto y) JG_LAMBDA { return x > y ? x : y; };
    F peaks = V::Splat(kNothing);
    ForEachVector<V>(0, args.size, [&](int64_t at, int64_t count) JG_LAMBDA {
      F x = Read(args.from + at, count) * V::Splat(args.factor);
      if (args.bias != nullptr) x += Read(args.bias + at, count);
      if (args.mask != nullptr) x = Masked(args, at, count, x, V::Splat(args.fill));
      peaks = greater(Padded(x, count), peaks);
      Write(args.to + at, count, x);
    });
    return Reduce<float>(peaks, greater);
  }

  // Replaces logits by their exponentials, and returns the sum of those.
  static JG_INLINE float Exponentiate(float* run, int64_t size, float peak) {
    F sums{};
    const auto some = [&](int64_t at, int64_t count) JG_LAMBDA {
      const auto lanes = [&](int i) JG_LAMBDA { return Min(count - i * kLanes, kLanes); };
      const typename M::F x = M::Exp(M::Each([&](int i) JG_LAMBDA {
        if (lanes(i) <= 0) return V::Splat(kNothing);
        return Padded(Read(run + at + i * kLanes, lanes(i)) - V::Splat(peak), lanes(i));
      }));
      JG_UNROLL
      for (int i = 0; i < kChains; ++i) {
        if (lanes(i) > 0) Write(run + at + i * kLanes, lanes(i), x.at[i]);
      }
      sums += (x.at[0] + x.at[1]) + (x.at[2] + x.at[3]);
    };
    int64_t at = 0;
    for (; at + kChains * kLanes <= size; at += kChains * kLanes) some(at, kChains * kLanes);
    if (at < size) some(at, size - at);
    return Reduce<float>(sums, [](auto x, auto y) JG_LAMBDA { return x + y; });
  }
};

}  // namespace jax_gemm::cpu
