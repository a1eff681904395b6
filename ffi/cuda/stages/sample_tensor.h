// A tensor of a sample, as numbers on the host and as the bytes that a kernel reads or writes.
#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/dtype.h"

namespace jax_gemm::cuda {

// The labels of a sample's axes.
enum SampleAxis : uint8_t { kRowAxis, kColAxis, kDepthAxis, kGroupAxis, kSampleAxes };

using SampleIndex = std::array<int64_t, kSampleAxes>;
using SampleValue = std::complex<double>;

// In panels, a tensor's axes end in the columns and the depth.
enum class SampleLayout : uint8_t { kPlain, kWordsInPanels, kParametersInPanels };

class SampleTensor {
 public:
  // Its values start as 0.
  SampleTensor(const char* name, DType element, std::vector<int32_t> axes, const SampleIndex& sizes,
               SampleLayout layout = SampleLayout::kPlain);

  const char* name() const { return name_; }
  DType element() const { return element_; }
  std::span<const int32_t> axes() const { return axes_; }

  // The buffer that holds it.
  DType buffer_dtype() const;
  std::span<const int64_t> buffer_shape() const { return buffer_shape_; }
  size_t buffer_bytes() const;

  // An index along an axis that it lacks is ignored.
  SampleValue& operator[](const SampleIndex& index) { return values_[Offset(index)]; }
  SampleValue operator[](const SampleIndex& index) const { return values_[Offset(index)]; }
  std::span<const SampleValue> values() const { return values_; }

  // Draws each value from these, in a way that depends on the seed alone.
  void Fill(std::span<const double> choices, uint32_t seed);

  // The element type must hold the values exactly.
  std::vector<std::byte> Encode() const;

  // Reads one value from a buffer of this tensor, which must not be in panels.
  SampleValue Decode(std::span<const std::byte> buffer, size_t offset) const;

 private:
  int64_t Offset(const SampleIndex& index) const {
    int64_t offset = 0;
    for (int axis = 0; axis < kSampleAxes; ++axis) offset += index[axis] * strides_[axis];
    return offset;
  }

  int64_t PlaceInPanels(int64_t offset, int64_t entry) const;
  void Store(int64_t offset, std::span<const std::byte> element, std::span<std::byte> buffer) const;
  void StoreBits(int64_t offset, uint32_t bits, std::span<std::byte> buffer) const;

  const char* name_;
  DType element_;
  std::vector<int32_t> axes_;
  SampleIndex sizes_;
  SampleIndex strides_{};
  SampleLayout layout_;
  std::vector<int64_t> buffer_shape_;
  std::vector<SampleValue> values_;
};

}  // namespace jax_gemm::cuda
