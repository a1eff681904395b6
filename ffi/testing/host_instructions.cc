#include <cstring>

#include "cuda/device/element.h"
#include "testing/fragments.h"
#include "testing/host_instructions.h"

namespace jax_gemm::testing {
namespace {

constexpr int kWarp = kLanes;

template <DType kType>
float Element(const uint32_t* registers, int i) {
  alignas(float) std::byte bytes[sizeof(float)];
  std::memcpy(bytes, reinterpret_cast<const std::byte*>(registers) + i * SizeOf(kType),
              SizeOf(kType));
  return cuda::Read({bytes, kType, true}, 0);
}

}  // namespace

template <bool kTransposed>
void LoadMatrices(void* const (&operands)[kLanes]) {
  const auto of = [&](int lane) { return *static_cast<const MatrixOperands*>(operands[lane]); };
  for (int first = 0; first < kWarp; first += 8) {
    unsigned banks = 0;
    for (int lane = first; lane < first + 8; ++lane) {
      const ptrdiff_t offset = of(lane).row - DynamicShared();
      if (offset % 16 != 0) Fault("ldmatrix needs aligned rows");
      banks |= 1U << (offset / 16 % 8);
    }
    if (banks != 0xFF) Fault("the rows of an ldmatrix meet in a bank");
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    uint16_t words[8];
    for (int i = 0; i < 8; ++i) {
      const Place place = PlaceInMatrices(lane, i, kTransposed);
      std::memcpy(&words[i], of(place.row).row + place.col * sizeof(uint16_t), sizeof(uint16_t));
    }
    std::memcpy(of(lane).to, words, sizeof words);
  }
}

template <DType kType>
void Mma(void* const (&operands)[kLanes]) {
  constexpr int kPer = static_cast<int>(sizeof(uint32_t) / SizeOf(kType));
  constexpr int kDepth = 8 * kPer;
  float a[16][kDepth];
  float b[8][kDepth];
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto& own = *static_cast<const MmaOperands*>(operands[lane]);
    for (int i = 0; i < 4 * kPer; ++i) {
      const Place place = PlaceInA(lane, i, kPer);
      a[place.row][place.col] = Element<kType>(own.a, i);
    }
    for (int i = 0; i < 2 * kPer; ++i) {
      const Place place = PlaceInB(lane, i, kPer);
      b[place.col][place.row] = Element<kType>(own.b, i);
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    float* c = static_cast<const MmaOperands*>(operands[lane])->c;
    for (int i = 0; i < 4; ++i) {
      const Place place = PlaceInC(lane, i);
      float sum = 0;
      for (int k = 0; k < kDepth; ++k) sum += a[place.row][k] * b[place.col][k];
      c[i] += sum;
    }
  }
}

template void LoadMatrices<false>(void* const (&)[kLanes]);
template void LoadMatrices<true>(void* const (&)[kLanes]);
template void Mma<DType::kF32>(void* const (&)[kLanes]);
template void Mma<DType::kBF16>(void* const (&)[kLanes]);
template void Mma<DType::kF16>(void* const (&)[kLanes]);

}  // namespace jax_gemm::testing
