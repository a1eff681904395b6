// Reads a row of a or a column of b of an encoded product, eight steps of K at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "core/quantize.h"
#include "cuda/device/element.h"
#include "cuda/device/runtime.h"
#include "cuda/intrinsics/sm80.h"

namespace jax_gemm::cuda {

inline constexpr int kRunSteps = 8;
using Eight = Run<float, kRunSteps>;

// So many stored elements, the first one lowest.
template <int kBits, int kCount = kRunSteps>
using Words = Run<uint32_t, CeilDiv(kBits* kCount, 32)>;

// Calls body.template operator()<bits>() with the width of a dtype as a constant. A Line widens
// elements of 6 bits to 8.
template <typename Body>
JG_DEVICE auto WithBits(DType dtype, const Body& body) {
  if (BitsOf(dtype) == 4) return body.template operator()<4>();
  if (SizeOf(dtype) == 1) return body.template operator()<8>();
  if (SizeOf(dtype) == 2) return body.template operator()<16>();
  return body.template operator()<32>();
}

JG_DEVICE float FromHalf(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}

template <int kBits, int kCount, typename DecodeBits>
JG_DEVICE Run<float, kCount> DecodeEach(const Words<kBits, kCount>& words,
                                        const DecodeBits& decode) {
  Run<float, kCount> values;
  JG_UNROLL
  for (int i = 0; i < kCount; ++i) {
    values.at[i] = decode(words.at[i * kBits / 32] >> i * kBits % 32 & ~0U >> (32 - kBits));
  }
  return values;
}

template <int kBits, int kCount = kRunSteps>
JG_DEVICE Run<float, kCount> Decode(DType dtype, const Words<kBits, kCount>& words) {
  const auto each = [&](const auto& decode) { return DecodeEach<kBits, kCount>(words, decode); };
  if constexpr (kBits == 32) {
    return each([](uint32_t bits) { return AsFloat(bits); });
  } else if constexpr (kBits == 16) {
    if (dtype == DType::kBF16) return each([](uint32_t bits) { return AsFloat(bits << 16); });
    return each([](uint32_t bits) { return FromHalf(bits); });
  } else {
    if (kBits == 8 && dtype == DType::kE5M2) {
      return each([](uint32_t bits) { return FromHalf(bits << 8); });
    }
    if (kBits == 8 && dtype == DType::kE4M3) {
      // One place down it is a float16, 256 times too small. Only its NaN has to be made one.
      return each([](uint32_t bits) {
        const uint32_t magnitude = (bits & 0x7FU) << 7;
        return 256 * FromHalf((bits & 0x80U) << 8 | magnitude | ((magnitude + 0x80U) & 0x4000U));
      });
    }
    if (kBits == 4 && dtype == DType::kE2M1) {
      // Below a float16's sign and three more zeros, it is that float16, 2^14 times too small.
      return each(
          [](uint32_t bits) { return 0x1p14F * FromHalf((bits & 8U) << 12 | (bits & 7U) << 9); });
    }
    // As the low bits of 2^23, which is faster than a conversion.
    const bool is_unsigned = dtype == (kBits == 4 ? DType::kU4 : DType::kU8);
    const uint32_t offset = 0x4B000000U | (is_unsigned ? 0 : 1U << (kBits - 1));
    return each([&](uint32_t bits) { return AsFloat(bits ^ offset) - AsFloat(offset); });
  }
}

// The same for the dtypes of parameters.
template <int kBits, int kCount>
JG_DEVICE Run<float, kCount> DecodeParameters(DType dtype, const Words<kBits, kCount>& words) {
  if (kBits == 32 && dtype == DType::kS32) {
    return DecodeEach<kBits, kCount>(
        words, [](uint32_t bits) { return static_cast<float>(static_cast<int32_t>(bits)); });
  }
  if (kBits == 8 && dtype == DType::kE8M0) {
    // The same bit makes the least one subnormal and the greatest one NaN.
    return DecodeEach<kBits, kCount>(words, [](uint32_t bits) {
      return AsFloat(bits << 23 | (bits == 0 || bits == 0xFF ? 1U << 22 : 0));
    });
  }
  return Decode<kBits, kCount>(dtype, words);
}

JG_DEVICE float ParameterAt(const Tensor& tensor, int64_t at, float if_absent) {
  if (!tensor.present) return if_absent;
  const DType dtype = tensor.dtype;
  if (SizeOf(dtype) == 4) return DecodeParameters<32, 1>(dtype, {{tensor.Get<uint32_t>(at)}}).at[0];
  if (SizeOf(dtype) == 2) return DecodeParameters<16, 1>(dtype, {{tensor.Get<uint16_t>(at)}}).at[0];
  return DecodeParameters<8, 1>(dtype, {{tensor.Get<uint8_t>(at)}}).at[0];
}

// Whatever a call holds, differences then stay small enough for their sums to be exact in floats.
JG_DEVICE int32_t ZeroPointAt(const Tensor& zero_point, int64_t at) {
  if (!zero_point.present) return 0;
  if (zero_point.dtype == DType::kS8) return zero_point.Get<int8_t>(at);
  if (zero_point.dtype == DType::kU8) return zero_point.Get<uint8_t>(at);
  return Min(Max(zero_point.Get<int32_t>(at), -128), 255);
}

class Line {
 public:
  enum class Storage : uint8_t { kElements, kWords, kSixBitWords };

  JG_DEVICE Line(const std::byte* first, int64_t stride, Storage storage)
      : first_(first), stride_(stride), storage_(storage) {}

  // From step k on, a multiple of kRunSteps. Nothing is read from `depth` on; those bits are 0.
  template <int kBits>
  JG_DEVICE Words<kBits> Load(int64_t k, int64_t depth) const {
    constexpr int kSteps = 32 / kBits;
    const auto* aligned = reinterpret_cast<const uint32_t*>(first_);
    Words<kBits> words{};
    if constexpr (kBits == 8) {
      if (storage_ == Storage::kSixBitWords) return k < depth ? WidenSixBits(k) : words;
    }
    if (storage_ == Storage::kWords || kBits == 4) {
      JG_UNROLL
      for (int64_t i = 0; i < kBits / 4; ++i) {
        if (k + i * kSteps < depth) words.at[i] = aligned[(k / kSteps + i) * kPanel];
      }
    } else if (stride_ == 1 && reinterpret_cast<uintptr_t>(first_) % 4 == 0 &&
               k + kRunSteps <= depth) {
      JG_UNROLL
      for (int i = 0; i < kBits / 4; ++i) words.at[i] = aligned[k / kSteps + i];
    } else {
      JG_UNROLL
      for (int i = 0; i < kRunSteps; ++i) {
        if (k + i < depth) words.at[i / kSteps] |= Bits<kBits>(k + i) << i % kSteps * kBits;
      }
    }
    return words;
  }

  JG_DEVICE Eight Read(DType dtype, int64_t k, int64_t depth) const {
    return WithBits(dtype,
                    [&]<int kBits>() { return Decode<kBits>(dtype, Load<kBits>(k, depth)); });
  }

 private:
  // Returns signed bytes. docs/quantization.md describes the three words of each 16 steps.
  JG_DEVICE Words<8> WidenSixBits(int64_t k) const {
    const uint32_t* unit = reinterpret_cast<const uint32_t*>(first_) + k / 16 * 3 * kPanel;
    const int64_t half = k / kRunSteps % 2;
    const uint32_t low = unit[half * kPanel];
    const uint32_t high = unit[2 * kPanel] >> 4 * half;
    // Each byte is an element plus 32. Adding 96 and flipping the top bit takes 32 away.
    const auto bytes = [](uint32_t nibbles, uint32_t tops) {
      return (((nibbles & 0x0F0F0F0FU) | (tops & 0x30303030U)) + 0x60606060U) ^ 0x80808080U;
    };
    const uint32_t even = bytes(low, high << 4);
    const uint32_t odd = bytes(low >> 4, high << 2);
    return {{PickBytes(even, odd, 0x5140), PickBytes(even, odd, 0x7362)}};
  }

  template <int kBits>
  JG_DEVICE uint32_t Bits(int64_t k) const {
    if (kBits == 32) return reinterpret_cast<const uint32_t*>(first_)[k * stride_];
    if (kBits == 16) return reinterpret_cast<const uint16_t*>(first_)[k * stride_];
    return reinterpret_cast<const uint8_t*>(first_)[k * stride_];
  }

  const std::byte* first_;
  int64_t stride_;
  Storage storage_;
};

JG_DEVICE Line RowOfA(const Problem& problem, const Patch& patch, int row) {
  return {problem.tensors.a.At(patch.at[kA] + row * problem.m.stride[kA]), problem.k.stride[kA],
          Line::Storage::kElements};
}

// One column of one part of b, with its parameters.
class Column : public Line {
 public:
  struct Params {
    float zero_point;
    float scale;  // 1 unless it changes along K. Otherwise it applies to the finished sum.
    float offset;
  };

  JG_DEVICE Column(const Problem& problem, const Patch& patch, int part, int col)
      : Line(problem.tensors.b[part].At(
                 Place(problem, patch, kB, col, problem.formats.b.is_packed())),
             problem.k.stride[kB], StorageOf(problem.formats.b)),
        params_at_(Place(problem, patch, kBParams, col, problem.formats.b.has_packed_params())),
        part_(part) {}

  JG_DEVICE Params ParamsAt(const Problem& problem, int64_t k) const {
    const Tensors& t = problem.tensors;
    const OperandFormat& format = problem.formats.b;
    const int64_t step = Min(k, problem.k.size - 1);
    const int64_t at = params_at_ + (format.has_blocks() ? format.ParamsOfStep(step) : 0);
    Params params{static_cast<float>(ZeroPointAt(t.b_zero_point[part_], at)), 1, 0};
    if (!format.has_blocks()) return params;
    params.scale = ParameterAt(t.b_scale[part_], at, 1);
    params.offset = ParameterAt(t.b_offset[part_], at, 0);
    if (!format.has_outer_blocks()) return params;
    const int64_t outer_at = format.OuterAt(params_at_) + format.OuterOfStep(step);
    const auto outer = [&](const Tensor& tensor) {
      return tensor.present ? cuda::Read(tensor, outer_at) : 1;
    };
    params.scale *= outer(t.b_outer_scale[part_]);
    params.offset *= outer(t.b_outer_offset[part_]);
    return params;
  }

  // Applies the parameters to the steps from k on. A block may end in the middle of them.
  JG_DEVICE Eight Adjust(const Problem& problem, int64_t k, Eight values) const {
    if (!problem.formats.b.has_blocks() && !problem.tensors.b_zero_point[0].present) return values;
    const int steps = problem.formats.b.block % kRunSteps == 0 ? kRunSteps : kRunSteps / 2;
    JG_NO_UNROLL
    for (int first = 0; first < kRunSteps; first += steps) {
      const Params params = ParamsAt(problem, k + first);
      JG_UNROLL
      for (int i = 0; i < kRunSteps; ++i) {
        const bool applies = steps == kRunSteps || i / 4 == first / 4;
        const float scaled = RoundedProduct(values.at[i] - params.zero_point, params.scale);
        if (applies) values.at[i] = scaled + params.offset;
      }
    }
    return values;
  }

 private:
  static JG_DEVICE Storage StorageOf(const OperandFormat& format) {
    if (!format.is_packed()) return Storage::kElements;
    return format.element == DType::kS6 ? Storage::kSixBitWords : Storage::kWords;
  }

  // In panels, the stride along n leads only to the first column of each.
  static JG_DEVICE int64_t Place(const Problem& problem, const Patch& patch, Slot slot, int col,
                                 bool in_panels) {
    const int64_t lane = in_panels ? (patch.first_col + col) % kPanel : 0;
    return patch.at[slot] + (col - lane) * problem.n.stride[slot] + lane;
  }

  int64_t params_at_;
  int part_;
};

}  // namespace jax_gemm::cuda
