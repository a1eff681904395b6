// Vector operations that the kernels build from an instruction set's few primitives.
//
// An instruction set is a struct. Each source file derives a private one from it, so that no
// kernel is shared between files that are compiled for different processors. It has:
//
// - kLanes, and the vector types F (float) and U (uint32_t) of that many lanes.
// - kTileRows, kTileVectors: the register tile.
// - Splat(x), Fma(x, y, z).
// - Optionally PinnedFma(x, y, z): Fma into the register of z. Its dot products then do that too.
// - LoadFirst(p, n), StoreFirst(p, n, x): the first n words, at any address, and no other memory.
// - Widen(p), Narrow(p, u): between kLanes 16-bit words in memory and the low halves of a U.
// - WidenBytes(p): kLanes bytes from memory, with their signs extended.
// - Optionally NarrowBytes(p, u): the inverse of that, where compilers do it badly.
// - Optionally WidenQuads(p): 2 * kLanes bytes as int16, each four in the order 0, 2, 1, 3.
// - DotPairs(x, y, z): z plus both products of the int16 in each lane, wrapping.
// - DotSignedBytes(x, y, z): likewise for four int8, of which none in y is -128.
// - Optionally DotNibbles(x, y, z): each int16 of z plus both products of its bytes, which are
//   below 16 in x and int8 in y.
// - Optionally DotBytes(x, y, z): likewise for four bytes, kByteOfA in x and int8 in y.
// - Optionally DotBf16(x, y, z): z plus both products of the bfloat16 in each lane, as two fused
//   multiply-adds, of which that of the high halves comes first.
// - Optionally LookUp(table, u): the floats of a table of 16 that the lowest 4 bits of u pick.
// - SplatDouble(x), FmaDoubles(x, y, z): on D, a vector of doubles as wide as F.
// - LoadF16(p), StoreF16(p, x), SplitF16(u, even, odd).
// - Transpose(line, out): word w of the 16 bytes at line(i) goes to lane i of out[w].
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/call.h"
#include "core/portability.h"
#include "cpu/arguments.h"

#define JG_LAMBDA __attribute__((always_inline))

namespace jax_gemm::cpu {

// The address may lie outside any buffer, so it is formed without pointer arithmetic.
enum Locality : uint8_t { kToL2 = 2, kToL1 = 3 };
template <Locality kLocality>
JG_INLINE void Prefetch(const void* base, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0,
                     kLocality);
}

// Prefetches the `size` bytes that lie so many bytes from `base`.
JG_INLINE void PrefetchRun(const void* base, int64_t bytes, int64_t size) {
  for (int64_t at = 0; at < size; at += kCacheLine) Prefetch<kToL2>(base, bytes + at);
}

// One turn of the prefetching that a NextBlock describes.
JG_INLINE void FetchAhead(NextBlock* next) {
  if (next == nullptr || next->runs <= 0) return;
  int64_t fetched = next->fetched;
  JG_NO_UNROLL
  for (int64_t lines = next->pace; lines > 0; --lines) {
    Prefetch<kToL2>(next->data, next->run_start + fetched);
    fetched += kCacheLine;
    if (fetched < next->run_bytes) continue;
    fetched = 0;
    next->run_start += next->run_stride;
    if (--next->runs == 0) break;
  }
  next->fetched = fetched;
}

// Calls body(first, count) for each vector of [begin, end). All but the last are whole.
template <typename V, typename Body>
JG_INLINE void ForEachVector(int64_t begin, int64_t end, const Body& body) {
  for (; begin + V::kLanes <= end; begin += V::kLanes) body(begin, int64_t{V::kLanes});
  if (begin < end) body(begin, end - begin);
}

// Hides where a pointer or an index came from. The compiler then keeps it in a register as it is,
// and does not derive from it more addresses than the registers can hold.
template <typename T>
JG_INLINE T Opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

// Calls body.template operator()<dtype>() with a run-time float dtype as a constant.
template <typename Body>
JG_INLINE auto WithDType(DType dtype, const Body& body) {
  if (dtype == DType::kF32) return body.template operator()<DType::kF32>();
  if (dtype == DType::kBF16) return body.template operator()<DType::kBF16>();
  return body.template operator()<DType::kF16>();
}

// Likewise for one of these dtypes. Any other is refused.
template <DType... kTypes, typename Body>
JG_INLINE void WithOneOf(DType dtype, const Body& body) {
  const bool found = ((dtype == kTypes && (body.template operator()<kTypes>(), true)) || ...);
  if (!found) RefuseDType(dtype);
}

// Likewise for a count in [1, kMax].
template <int kMax, typename Body>
JG_INLINE void WithCount(int64_t count, const Body& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return WithCount<kMax - 1>(count, body);
  }
  body.template operator()<kMax>();
}

template <typename Isa>
struct Vector : Isa {
  using F = typename Isa::F;
  using U = typename Isa::U;
  using Isa::kLanes;
  using Plain = Vector;  // For code that every arithmetic shares.
  using S [[gnu::vector_size(sizeof(F))]] = int32_t;
  using Halves [[gnu::vector_size(sizeof(F))]] = uint16_t;
  using SignedHalves [[gnu::vector_size(sizeof(F))]] = int16_t;
  static constexpr bool kIsInteger = false;
  static constexpr bool kDotsBytes = false;
  static constexpr int kStepFloats = 1;

  static JG_INLINE F Add(F x, F y) { return x + y; }
  static JG_INLINE F SplatStep(const float* from) { return Isa::Splat(*from); }

  static JG_INLINE U Bits(F x) { return __builtin_bit_cast(U, x); }
  static JG_INLINE F Floats(U x) { return __builtin_bit_cast(F, x); }

  template <DType kType = DType::kF32>
  static JG_INLINE F Load(const void* from) {
    if constexpr (kType == DType::kF32) {
      F x;
      __builtin_memcpy(&x, from, sizeof x);
      return x;
    } else if constexpr (kType == DType::kBF16) {
      return Floats(Isa::Widen(from) << 16);
    } else if constexpr (kType == DType::kS8) {
      return __builtin_convertvector(S(Isa::WidenBytes(from)), F);
    } else if constexpr (IsFp8(kType)) {
      return FromFp8<kType>(Isa::WidenBytes(from), 0);
    } else {
      return Isa::LoadF16(from);
    }
  }

  // Half i of each word.
  static JG_INLINE F FromF16Pairs(U words, int i) {
    F halves[2];
    Isa::SplitF16(words, halves[0], halves[1]);
    return halves[i];
  }

  // Byte i of each word.
  template <DType kType>
  static JG_INLINE F FromFp8(U words, int i) {
    const U bytes = words << (i % 2 == 0 ? 8 : 0);
    if (kType == DType::kE5M2) return FromF16Pairs(bytes & 0xFF00FF00U, i / 2);
    // One place down it is a float16, 256 times too small. Only its NaN has to be made one.
    const U magnitudes = bytes >> 1 & 0x3F803F80U;
    const U nans = (magnitudes + 0x00800080U) & 0x40004000U;
    return FromF16Pairs((bytes & 0x80008000U) | magnitudes | nans, i / 2) * Isa::Splat(256);
  }

  template <DType kType = DType::kF32>
  static JG_INLINE void Store(void* to, F x) {
    if constexpr (kType == DType::kF32) {
      __builtin_memcpy(to, &x, sizeof x);
    } else if constexpr (kType == DType::kBF16) {
      // Rounding a NaN's bits could carry into its sign, or leave an infinity.
      const U bits = Bits(x);
      const U rounded = bits + 0x7FFFU + ((bits >> 16) & 1U);
      // NOLINTNEXTLINE(misc-redundant-expression)
      Isa::Narrow(to, (x == x ? rounded : bits | 0x400000U) >> 16);
    } else {
      Isa::StoreF16(to, x);
    }
  }

  // Stores each lane as a byte. They must be in the range of int8.
  template <typename Integers>
  static JG_INLINE void StoreBytes(void* to, Integers x) {
    if constexpr (requires { Isa::NarrowBytes(to, U(x)); }) {
      Isa::NarrowBytes(to, U(x));
    } else {
      using Bytes [[gnu::vector_size(kLanes)]] = int8_t;
      const Bytes bytes = __builtin_convertvector(x, Bytes);
      __builtin_memcpy(to, &bytes, sizeof bytes);
    }
  }

  // All ones in the first `count` lanes.
  static JG_INLINE U FirstLanes(int64_t count) {
    static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return U(Bits(Load(kIndices)) < static_cast<uint32_t>(count));
  }

  // `count` elements that lie `stride` apart; the other lanes are 0.
  template <DType kType>
  static JG_INLINE F Gather(const std::byte* from, int64_t stride, int64_t count) {
    constexpr int64_t kSize = SizeOf(kType);
    if (stride == 1 && count >= kLanes) return Load<kType>(from);
    if (stride == 1 && kType == DType::kF32) return Isa::LoadFirst(from, count);
    if (stride == 1 && kSize == 2) {
      U words = Bits(Isa::LoadFirst(from, count >> 1));
      if ((count & 1) != 0) {
        uint16_t last = 0;
        __builtin_memcpy(&last, from + (count - 1) * kSize, sizeof last);
        words |= (FirstLanes((count + 1) >> 1) ^ FirstLanes(count >> 1)) & uint32_t{last};
      }
      return Load<kType>(&words);
    }
    std::byte staged[kLanes * kSize] = {};
    for (int64_t i = 0; i < Min<int64_t>(count, kLanes); ++i) {
      __builtin_memcpy(staged + i * kSize, from + i * stride * kSize, kSize);
    }
    return Load<kType>(staged);
  }

  template <DType kType>
  static JG_INLINE void Scatter(std::byte* to, int64_t stride, int64_t count, F x) {
    constexpr int64_t kSize = SizeOf(kType);
    if (stride == 1 && count >= kLanes) return Store<kType>(to, x);
    if (stride == 1 && kType == DType::kF32) return Isa::StoreFirst(to, count, x);
    std::byte staged[sizeof x];
    Store<kType>(staged, x);
    if (stride == 1) {
      // Loading just what was stored lets the processor forward it.
      F words{};
      __builtin_memcpy(&words, staged, kLanes * kSize);
      Isa::StoreFirst(to, count >> 1, words);
      __builtin_memcpy(to + (count - 1) * kSize, staged + (count - 1) * kSize, kSize);
      return;
    }
    for (int64_t i = 0; i < Min<int64_t>(count, kLanes); ++i) {
      __builtin_memcpy(to + i * stride * kSize, staged + i * kSize, kSize);
    }
  }

  // How many elements of each line one transposition reads.
  template <DType kType>
  static constexpr int kTransposeDepth = 16 / SizeOf(kType);

  // Calls use(j, x) for ascending j, where lane i of x is element j of line(i).
  template <DType kType, typename Line, typename Use>
  static JG_INLINE void ForEachTransposed(const Line& line, const Use& use) {
    F words[4];
    Isa::Transpose(line, words);
    JG_UNROLL
    for (int w = 0; w < 4; ++w) {
      if constexpr (kType == DType::kF32) {
        use(w, words[w]);
      } else if constexpr (kType == DType::kS8) {
        JG_UNROLL
        for (int i = 0; i < 4; ++i) {
          use(4 * w + i, __builtin_convertvector(S(Bits(words[w]) << (24 - 8 * i)) >> 24, F));
        }
      } else if constexpr (IsFp8(kType)) {
        JG_UNROLL
        for (int i = 0; i < 4; ++i) use(4 * w + i, FromFp8<kType>(Bits(words[w]), i));
      } else if constexpr (kType == DType::kBF16) {
        use(2 * w, Floats(Bits(words[w]) << 16));
        use(2 * w + 1, Floats(Bits(words[w]) & 0xFFFF0000U));
      } else {
        F even;
        F odd;
        Isa::SplitF16(Bits(words[w]), even, odd);
        use(2 * w, even);
        use(2 * w + 1, odd);
      }
    }
  }
};

// Makes the micro-kernel keep each sum of floats in its own register.
template <typename Isa>
struct TileVector : Vector<Isa> {
  using F = typename Isa::F;

  static JG_INLINE F Fma(F x, F y, F z) {
    if constexpr (requires { &Isa::PinnedFma; }) {
      return Isa::PinnedFma(x, y, z);
    } else {
      return Isa::Fma(x, y, z);
    }
  }
};

// Makes the micro-kernel multiply two bfloat16 in each lane.
template <typename Isa>
struct Bf16PairVector : Vector<Isa> {
  using F = typename Isa::F;

  static JG_INLINE F Fma(F x, F y, F z) { return Isa::DotBf16(x, y, z); }
};

// Makes the same kernels multiply integers, which their floats then only carry.
template <typename Isa>
struct IntegerVector : Vector<Isa> {
  using F = typename Isa::F;
  using U = typename Isa::U;
  static constexpr bool kIsInteger = true;

  static JG_INLINE F Add(F x, F y) { return F(U(x) + U(y)); }
  static JG_INLINE F Fma(F x, F y, F z) { return Isa::DotPairs(x, y, z); }
};

template <typename Isa>
struct ByteVector : IntegerVector<Isa> {
  using F = typename Isa::F;
  static constexpr bool kDotsBytes = true;

  static JG_INLINE F Fma(F x, F y, F z) { return Isa::DotBytes(x, y, z); }
};

// Makes the micro-kernel multiply doubles, whose addresses and lanes still count floats. Sums that
// changed their type at every step would not stay in registers.
template <typename Isa>
struct DoubleVector {
  using F = typename Isa::D;
  using Floats = Vector<Isa>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kTileRows = Isa::kTileRows;
  static constexpr int kTileVectors = Isa::kTileVectors;
  static constexpr int kStepFloats = 2;

  static JG_INLINE F Add(F x, F y) { return x + y; }
  static JG_INLINE F Fma(F x, F y, F z) { return Isa::FmaDoubles(x, y, z); }
  static JG_INLINE F SplatStep(const float* from) {
    double x = 0;
    __builtin_memcpy(&x, from, sizeof x);
    return Isa::SplatDouble(x);
  }

  template <DType kType = DType::kF32>
  static JG_INLINE F Load(const void* from) {
    return F(Floats::Load(from));
  }
  template <DType kType>
  static JG_INLINE F Gather(const std::byte* from, int64_t /*stride*/, int64_t count) {
    return F(Floats::template Gather<kType>(from, 1, count));
  }
  static JG_INLINE F LoadFirst(const void* from, int64_t count) {
    return F(Isa::LoadFirst(from, count));
  }
  static JG_INLINE void Store(void* to, F x) { Floats::Store(to, typename Isa::F(x)); }
  static JG_INLINE void StoreFirst(void* to, int64_t count, F x) {
    Isa::StoreFirst(to, count, typename Isa::F(x));
  }
};

}  // namespace jax_gemm::cpu
