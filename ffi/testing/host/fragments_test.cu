// Checks the host's model of mma.sync, wgmma and ldmatrix against CuTe's description of the
// hardware.
#include "testing/host/fragments.h"

#include <cstdio>
#include <cute/tensor.hpp>
// These need the header above.
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

namespace jax_gemm::testing {
namespace {

// CuTe maps (lane, element) to a column-major index, with B as [N, K].
template <typename Instruction>
int MmaMismatches(int per) {
  using Traits = cute::MMA_Traits<Instruction>;
  int wrong = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4 * per; ++i) {
      const Place a = PlaceInA(lane, i, per);
      const Place b = PlaceInB(lane, i / 2, per);
      const Place c = PlaceInC(lane, i / per);
      wrong += typename Traits::ALayout{}(lane, i) != a.row + 16 * a.col;
      wrong += typename Traits::BLayout{}(lane, i / 2) != b.col + 8 * b.row;
      wrong += typename Traits::CLayout{}(lane, i / per) != c.row + 16 * c.col;
    }
  }
  return wrong;
}

// It numbers the bits that a copy moves, as seen from the source and from the target.
template <typename Instruction>
int LoadMismatches(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  int wrong = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const Place from = PlaceInMatrices(lane, i, transposed);
      wrong += typename Traits::DstLayout{}(lane, 16 * i) !=
               typename Traits::SrcLayout{}(from.row, 16 * from.col);
    }
  }
  return wrong;
}

// A warp group's sums, and a box of 64 lines as the two kinds of factor. Their swizzle applies
// to addresses, and so to bytes.
int WgmmaMismatches() {
  int wrong = 0;
  for (int thread = 0; thread < 128; ++thread) {
    for (int i = 0; i < 128; ++i) {
      const Place c = PlaceInC(thread % 32, i % 4);
      wrong += cute::GMMA::CLayout_64x256{}(thread, i) !=
               thread / 32 * 16 + c.row + 64 * (i / 4 * 8 + c.col);
    }
  }
  const auto in_bytes = [](auto layout, int x, int k) -> size_t {
    return layout.layout_a()(2 * layout.layout_b()(x, k));
  };
  const auto shape = cute::Shape<cute::_128, cute::_64>{};
  const auto along_k = cute::tile_to_shape(cute::GMMA::Layout_K_SW128_Atom<uint16_t>{}, shape);
  const auto along_x = cute::tile_to_shape(cute::GMMA::Layout_MN_SW128_Atom<uint16_t>{}, shape,
                                           cute::Step<cute::_2, cute::_1>{});
  for (int x = 0; x < 128; ++x) {
    for (int k = 0; k < 64; ++k) {
      wrong += in_bytes(along_k, x, k) != Swizzled(PlaceInFactor(true, x, k, 8192, 1024), 128);
      wrong += in_bytes(along_x, x, k) != Swizzled(PlaceInFactor(false, x, k, 8192, 1024), 128);
    }
  }
  return wrong;
}

}  // namespace
}  // namespace jax_gemm::testing

int main() {
  using jax_gemm::testing::LoadMismatches;
  using jax_gemm::testing::MmaMismatches;
  const int wrong = MmaMismatches<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2) +
                    MmaMismatches<cute::SM80_16x8x16_F32F16F16F32_TN>(2) +
                    MmaMismatches<cute::SM80_16x8x8_F32TF32TF32F32_TN>(1) +
                    LoadMismatches<cute::SM75_U32x4_LDSM_N>(false) +
                    LoadMismatches<cute::SM75_U16x8_LDSM_T>(true) +
                    jax_gemm::testing::WgmmaMismatches();
  std::printf("%d fragment elements differ from CuTe's\n", wrong);
  return wrong == 0 ? 0 : 1;
}
