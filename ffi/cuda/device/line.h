// Reads a row of a or a column of b of an encoded product, eight steps of K at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "cuda/device/element.h"
#include "cuda/device/runtime.h"

namespace jax_gemm::cuda {

inline constexpr int kRunSteps = 8;
using Eight = Run<float, kRunSteps>;

// Eight stored elements, the first one lowest.
template <int kBits>
using Words = Run<uint32_t, kBits / 4>;

// Calls body.template operator()<bits>() with the width of a dtype as a constant.
template <typename Body>
JG_DEVICE auto WithBits(DType dtype, const Body& body) {
  if (dtype == DType::kS4) return body.template operator()<4>();
  if (SizeOf(dtype) == 1) return body.template operator()<8>();
  if (SizeOf(dtype) == 2) return body.template operator()<16>();
  return body.template operator()<32>();
}

JG_DEVICE float FromHalf(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}

template <int kBits>
JG_DEVICE Eight Decode(DType dtype, const Words<kBits>& words) {
  const auto each = [&](const auto& decode) {
    Eight values;
    JG_UNROLL
    for (int i = 0; i < kRunSteps; ++i) {
      values.at[i] = decode(words.at[i * kBits / 32] >> i * kBits % 32 & ~0U >> (32 - kBits));
    }
    return values;
  };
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
    // As the low bits of 2^23, which is faster than a conversion.
    const uint32_t offset = 0x4B000000U | (dtype == DType::kU8 ? 0 : 1U << (kBits - 1));
    return each([&](uint32_t bits) { return AsFloat(bits ^ offset) - AsFloat(offset); });
  }
}

// Whatever a call holds, differences then stay small enough for their sums to be exact in floats.
JG_DEVICE int32_t ZeroPointAt(const Tensor& zero_point, int64_t at) {
  return zero_point.present ? Min(Max(zero_point.Get<int32_t>(at), -128), 255) : 0;
}

class Line {
 public:
  JG_DEVICE Line(const std::byte* first, int64_t stride, bool packed)
      : first_(first), stride_(stride), packed_(packed) {}

  // From step k on, a multiple of kRunSteps. Nothing is read from `depth` on; those bits are 0.
  template <int kBits>
  JG_DEVICE Words<kBits> Load(int64_t k, int64_t depth) const {
    constexpr int kSteps = 32 / kBits;
    const auto* aligned = reinterpret_cast<const uint32_t*>(first_);
    Words<kBits> words{};
    if (packed_ || kBits == 4) {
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
  template <int kBits>
  JG_DEVICE uint32_t Bits(int64_t k) const {
    if (kBits == 32) return reinterpret_cast<const uint32_t*>(first_)[k * stride_];
    if (kBits == 16) return reinterpret_cast<const uint16_t*>(first_)[k * stride_];
    return reinterpret_cast<const uint8_t*>(first_)[k * stride_];
  }

  const std::byte* first_;
  int64_t stride_;
  bool packed_;
};

JG_DEVICE Line RowOfA(const Problem& problem, const Patch& patch, int row) {
  return {problem.tensors.a.At(patch.at[kA] + row * problem.m.stride[kA]), problem.k.stride[kA],
          false};
}

// One column of one part of b, with its parameters.
class Column : public Line {
 public:
  struct Params {
    float zero_point;
    float scale;  // 1 unless it changes along K. Otherwise it applies to the finished sum.
  };

  JG_DEVICE Column(const Problem& problem, const Patch& patch, int part, int col)
      : Line(problem.tensors.b[part].At(
                 Place(problem, patch, kB, col, problem.formats.b.is_packed())),
             problem.k.stride[kB], problem.formats.b.is_packed()),
        params_at_(Place(problem, patch, kBParams, col, problem.formats.b.has_packed_params())),
        part_(part) {}

  JG_DEVICE Params ParamsAt(const Problem& problem, int64_t k) const {
    const Tensor& scale = problem.tensors.b_scale[part_];
    const OperandFormat& format = problem.formats.b;
    int64_t at = params_at_;
    if (format.block > 0) at += Min(k, problem.k.size - 1) / format.block * format.block_stride;
    return {static_cast<float>(ZeroPointAt(problem.tensors.b_zero_point[part_], at)),
            format.block > 0 && scale.present ? scale.Get<float>(at) : 1};
  }

  // Applies the parameters to the steps from k on. A block may end in the middle of them.
  JG_DEVICE Eight Adjust(const Problem& problem, int64_t k, Eight values) const {
    if (!problem.formats.b.has_blocks() && !problem.tensors.b_zero_point[0].present) return values;
    const Params first = ParamsAt(problem, k);
    const Params second =
        problem.formats.b.block % kRunSteps == 0 ? first : ParamsAt(problem, k + 4);
    JG_UNROLL
    for (int i = 0; i < kRunSteps; ++i) {
      const Params params = i < 4 ? first : second;
      values.at[i] = (values.at[i] - params.zero_point) * params.scale;
    }
    return values;
  }

 private:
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
