// Combines the lanes of vectors, for the kernels that need the range or the sum of a row.
#pragma once

#include <utility>

#include "cpu/kernels/vector.h"

namespace jax_gemm::cpu {

// As integers, magnitudes keep their order, and infinity and NaN are the greatest.
template <typename V>
JG_INLINE typename V::S Magnitudes(typename V::F x) {
  return typename V::S(x) & 0x7FFFFFFF;
}
inline constexpr int32_t kInfiniteMagnitude = 0x7F800000;

template <typename T, int kCount>
struct VectorOf {
  using Type [[gnu::vector_size(kCount * sizeof(T))]] = T;
};

// Copying its bytes would keep x in memory.
template <typename T, int kFirst, typename Lanes, int... kLane>
JG_INLINE auto SomeLanes(Lanes x, std::integer_sequence<int, kLane...> /*lanes*/) {
  return typename VectorOf<T, sizeof...(kLane)>::Type{x[kFirst + kLane]...};
}

// Combines the lanes of x, each of which is a T, by halving the vector until four are left.
template <typename T, typename Lanes, typename Combine>
JG_INLINE void ReduceToFour(Lanes x, const Combine& combine, T (&to)[4]) {
  if constexpr (sizeof x == sizeof to) {
    __builtin_memcpy(to, &x, sizeof to);
  } else {
    constexpr int kHalf = sizeof x / sizeof(T) / 2;
    constexpr std::make_integer_sequence<int, kHalf> kLanes;
    ReduceToFour(combine(SomeLanes<T, 0>(x, kLanes), SomeLanes<T, kHalf>(x, kLanes)), combine, to);
  }
}

// Combines all lanes of x.
template <typename T, typename Lanes, typename Combine>
JG_INLINE T Reduce(Lanes x, const Combine& combine) {
  T four[4];
  ReduceToFour(x, combine, four);
  return combine(combine(four[0], four[1]), combine(four[2], four[3]));
}

// Lane i of the result combines all lanes of make(i), for each i below `count`.
template <typename V, typename T, typename Make, typename Combine>
JG_INLINE auto ReduceEach(int64_t count, const Make& make, const Combine& combine) {
  using Lanes = decltype(make(0));
  alignas(kCacheLine) T fours[V::kLanes][4];
  for (int64_t i = 0; i < V::kLanes; i += V::kLanes / 4) V::Store(fours[i], typename V::F{});
  for (int64_t i = 0; i < count; ++i) ReduceToFour(make(i), combine, fours[i]);
  typename V::F x[4];
  V::Transpose([&](int i) JG_LAMBDA { return reinterpret_cast<const std::byte*>(fours[i]); }, x);
  return combine(combine(Lanes(x[0]), Lanes(x[1])), combine(Lanes(x[2]), Lanes(x[3])));
}

}  // namespace jax_gemm::cpu
