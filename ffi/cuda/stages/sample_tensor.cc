#include "cuda/stages/sample_tensor.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <optional>
#include <random>
#include <ranges>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "core/format.h"

namespace jax_gemm::cuda {
namespace {

template <typename T>
constexpr bool kIsComplex =
    std::is_same_v<T, std::complex<float>> || std::is_same_v<T, SampleValue>;

// Calls body(T{}) with the host's type for the dtype. These conversions are NVIDIA's, and not those
// of the kernels under test.
template <typename Body>
void WithHostType(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kF32:
      return body(float{});
    case DType::kBF16:
      return body(__nv_bfloat16{});
    case DType::kF16:
      return body(__half{});
    case DType::kS8:
      return body(int8_t{});
    case DType::kU8:
      return body(uint8_t{});
    case DType::kE4M3:
      return body(__nv_fp8_e4m3{});
    case DType::kE5M2:
      return body(__nv_fp8_e5m2{});
    case DType::kS32:
      return body(int32_t{});
    case DType::kF64:
      return body(double{});
    case DType::kC64:
      return body(std::complex<float>{});
    default:
      throw std::logic_error("samples have no tensors of " + std::string(NameOf(dtype)));
  }
}

// The bits of a value in one of the types that the host lacks. Returns nothing for any other.
std::optional<uint32_t> BitsWithoutHostType(DType dtype, double value) {
  constexpr std::array<double, 8> kFp4Magnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  switch (dtype) {
    case DType::kS4:
    case DType::kU4:
      return static_cast<int>(value) & 0xF;
    case DType::kS6:
      return static_cast<int>(value) + 32;
    case DType::kE2M1:
      return std::ranges::find(kFp4Magnitudes, std::abs(value)) - kFp4Magnitudes.begin() +
             (value < 0 ? 8 : 0);
    case DType::kE8M0:
      return std::ilogb(value) + 127;
    default:
      return std::nullopt;
  }
}

}  // namespace

SampleTensor::SampleTensor(const char* name, DType element, std::vector<int32_t> axes,
                           const SampleIndex& sizes, SampleLayout layout)
    : name_(name), element_(element), axes_(std::move(axes)), sizes_(sizes), layout_(layout) {
  int64_t count = 1;
  for (const int32_t axis : std::views::reverse(axes_)) {
    strides_[axis] = std::exchange(count, count * sizes[axis]);
  }
  values_.resize(count);
  for (const int32_t axis : axes_) buffer_shape_.push_back(sizes[axis]);
  if (layout == SampleLayout::kPlain) return;
  const int64_t depth = sizes[kDepthAxis];
  const int64_t entries =
      layout == SampleLayout::kWordsInPanels ? PackedWords(element, depth) : depth;
  buffer_shape_.resize(axes_.size() - 2);
  buffer_shape_.insert(buffer_shape_.end(), {CeilDiv(sizes[kColAxis], kPanel), entries, kPanel});
}

DType SampleTensor::buffer_dtype() const {
  return layout_ == SampleLayout::kWordsInPanels ? DType::kU32 : element_;
}

size_t SampleTensor::buffer_bytes() const {
  return std::accumulate(buffer_shape_.begin(), buffer_shape_.end(), SizeOf(buffer_dtype()),
                         std::multiplies());
}

void SampleTensor::Fill(std::span<const double> choices, uint32_t seed) {
  std::minstd_rand random(seed + 1);
  const auto draw = [&] { return choices[random() % choices.size()]; };
  for (SampleValue& value : values_) value = {draw(), IsComplex(element_) ? draw() : 0};
}

// In bytes, that of one word or parameter of the column in which this value lies. Panels are as
// docs/quantization.md describes them.
int64_t SampleTensor::PlaceInPanels(int64_t offset, int64_t entry) const {
  const int64_t col = offset / sizes_[kDepthAxis] % sizes_[kColAxis];
  const int64_t matrix = offset / sizes_[kDepthAxis] / sizes_[kColAxis];
  const int64_t panel = matrix * CeilDiv(sizes_[kColAxis], kPanel) + col / kPanel;
  const int64_t entries = buffer_shape_[buffer_shape_.size() - 2];
  return ((panel * entries + entry) * kPanel + col % kPanel) * SizeOf(buffer_dtype());
}

// For elements of whole bytes.
void SampleTensor::Store(int64_t offset, std::span<const std::byte> element,
                         std::span<std::byte> buffer) const {
  const int64_t step = offset % sizes_[kDepthAxis];
  int64_t place = offset * std::ssize(element);
  if (layout_ == SampleLayout::kParametersInPanels) place = PlaceInPanels(offset, step);
  if (layout_ == SampleLayout::kWordsInPanels) {
    const int64_t byte = step * std::ssize(element);
    place = PlaceInPanels(offset, byte / 4) + byte % 4;
  }
  std::ranges::copy(element, &buffer[place]);
}

// For elements of up to 8 bits.
void SampleTensor::StoreBits(int64_t offset, uint32_t bits, std::span<std::byte> buffer) const {
  const int64_t step = offset % sizes_[kDepthAxis];
  const auto put = [&](int64_t word, int64_t bit, uint32_t field) {
    buffer[PlaceInPanels(offset, word) + bit / 8] |= static_cast<std::byte>(field << bit % 8);
  };
  if (BitsOf(element_) == 4) {
    put(step / 8, step % 8 * 4, bits);
  } else if (BitsOf(element_) == 6) {
    const int64_t half = step / 8 % 2;
    put(step / 16 * 3 + half, step % 8 * 4, bits & 0xF);
    put(step / 16 * 3 + 2, step % 8 / 2 * 8 + half * 4 + step % 2 * 2, bits >> 4);
  } else {
    Store(offset, std::array{static_cast<std::byte>(bits)}, buffer);
  }
}

std::vector<std::byte> SampleTensor::Encode() const {
  std::vector<std::byte> buffer(buffer_bytes());
  for (int64_t offset = 0; offset < std::ssize(values_); ++offset) {
    const SampleValue value = values_[offset];
    if (const std::optional<uint32_t> bits = BitsWithoutHostType(element_, value.real())) {
      StoreBits(offset, *bits, buffer);
      continue;
    }
    WithHostType(element_, [&]<typename T>(T stored) {
      if constexpr (kIsComplex<T>) {
        stored = T(value);
      } else {
        stored = T(static_cast<float>(value.real()));
      }
      Store(offset, std::as_bytes(std::span(&stored, 1)), buffer);
    });
  }
  return buffer;
}

SampleValue SampleTensor::Decode(std::span<const std::byte> buffer, size_t offset) const {
  SampleValue value;
  WithHostType(element_, [&]<typename T>(T stored) {
    std::memcpy(static_cast<void*>(&stored), &buffer[offset * sizeof stored], sizeof stored);
    if constexpr (kIsComplex<T> || std::is_arithmetic_v<T>) {
      value = SampleValue(stored);
    } else {
      value = static_cast<float>(stored);
    }
  });
  return value;
}

}  // namespace jax_gemm::cuda
