// Turns stored elements of b into pairs of 16-bit floats, two in a word and the first one lowest.
// Every result is exact.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuda/device/element.h"
#include "cuda/intrinsics/sm80.h"

namespace jax_gemm::cuda {

// std::bit_cast would refuse CUDA's pairs, which are not trivially copyable.
template <typename To, typename From>
JG_DEVICE To SameBits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

// The pair whose halves both have these bits.
JG_INLINE constexpr uint32_t Twice(uint32_t bits) { return bits * 0x10001U; }

template <DType kType>
JG_DEVICE uint32_t SubtractPairs(uint32_t x, uint32_t y) {
  using Pair = std::conditional_t<kType == DType::kBF16, __nv_bfloat162, __half2>;
  return SameBits<uint32_t>(__hsub2(SameBits<Pair>(x), SameBits<Pair>(y)));
}

template <DType kType>
JG_DEVICE uint32_t PairOf(float x) {
  if constexpr (kType == DType::kBF16) return SameBits<uint32_t>(__float2bfloat162_rn(x));
  return SameBits<uint32_t>(__float2half2_rn(x));
}

// Integers of kBits become floats without a conversion, as the low bits of a power of two. That
// adds a constant, which goes away when a zero point is given the same treatment and subtracted.
template <DType kType, int kBits>
class IntegerPairs {
 public:
  explicit JG_DEVICE IntegerPairs(bool is_signed) : sign_(is_signed ? kTopBit : 0) {}

  // Prepares a zero point for Decode. It must be in the range of the elements.
  JG_DEVICE uint32_t ZeroPoint(uint32_t bits) const { return PlusConstant(PickBytes(bits, 0, 0)); }

  // The elements are the lowest bits of each half of `stored`.
  JG_DEVICE uint32_t Decode(uint32_t stored, uint32_t zero_point) const {
    return SubtractPairs<kType>(PlusConstant(stored), zero_point);
  }

 private:
  static constexpr uint32_t kTopBit = 1U << (kBits - 1);
  // 128 or 1024, whose last place is worth 1.
  static constexpr uint32_t kPower = kType == DType::kBF16 ? 0x4300 : 0x6400;

  JG_DEVICE uint32_t PlusConstant(uint32_t stored) const {
    if constexpr (kType == DType::kBF16 && kBits == 8) {
      // Only seven bits fit. The eighth picks whether 128 or 256 is subtracted.
      return SubtractPairs<kType>(
          MaskAndFlip(stored, Twice(kTopBit - 1), Twice(kPower)),
          MaskAndFlip(stored, Twice(kTopBit), Twice(kPower | (sign_ ^ kTopBit))));
    } else {
      return MaskAndFlip(stored, Twice(2 * kTopBit - 1), Twice(kPower | sign_));
    }
  }

  uint32_t sign_;
};

// Decodes half 0 or 1 of a word of fp4 elements. Their magnitudes pick bytes from tables of eight.
template <DType kType>
JG_DEVICE Run<uint32_t, 2> Fp4Pairs(uint32_t word, int half) {
  const uint32_t magnitudes = word >> 16 * half & 0x7777U;
  const uint32_t signs = PickBytes(word << 4, word, half == 0 ? 0x5140 : 0x7362);
  constexpr bool kIsBf16 = kType == DType::kBF16;
  const uint32_t lower = kIsBf16 ? PickBytes(0xC0800000U, 0xC0804000U, magnitudes) : 0;
  const uint32_t upper = MaskAndFlip(signs, 0x80808080U,
                                     kIsBf16 ? PickBytes(0x3F3F3F00U, 0x40404040U, magnitudes)
                                             : PickBytes(0x3E3C3800U, 0x46444240U, magnitudes));
  return {{PickBytes(lower, upper, 0x5140), PickBytes(lower, upper, 0x7362)}};
}

// Decodes half 0 or 1 of a word of fp8 elements.
template <DType kType, DType kElement>
JG_DEVICE uint32_t Fp8Pair(uint32_t word, int half) {
  // An e5m2 is the upper byte of a float16.
  // NOLINTNEXTLINE(misc-const-correctness): it changes for the other types.
  uint32_t pair = PickBytes(word, 0, half == 0 ? 0x1404 : 0x3424);
  if constexpr (kElement == DType::kE4M3) {
#if __CUDA_ARCH__ >= 890
    const auto bytes = static_cast<__nv_fp8x2_storage_t>(word >> 16 * half);
    pair = SameBits<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3));
#else
    // One place down it is a float16, 256 times too small. Only its NaN has to be made one.
    constexpr uint32_t k256 = 0x5C00;
    const uint32_t magnitude = (pair & Twice(0x7F00)) >> 1;
    pair = (pair & Twice(0x8000)) | magnitude | ((magnitude + Twice(0x80)) & Twice(0x4000));
    pair = SameBits<uint32_t>(__hmul2(SameBits<__half2>(pair), SameBits<__half2>(Twice(k256))));
#endif
  }
  if constexpr (kType == DType::kBF16) {
    const auto halves = SameBits<__half2>(pair);
    pair = PickBytes(AsBits(__low2float(halves)), AsBits(__high2float(halves)), 0x7632);
  }
  return pair;
}

}  // namespace jax_gemm::cuda
