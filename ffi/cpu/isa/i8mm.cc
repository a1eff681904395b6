// NEON's matrix instruction, which multiplies 2 rows by 2 columns over 8 steps of signed bytes.
// Few rows are bound by memory, and keep the dot product.
#include "cpu/isa/dotprod.h"
#include "cpu/kernels/entries.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Dotprod {};
using V = ByteVector<Isa>;

// 24 sums, 3 vectors of A and one of B take 28 of the 32 registers.
constexpr int kTileRows = 6;
constexpr int kQuads = kPanel / 4;

// Interleaves each two rows of words, so that a vector holds 8 steps of 2 columns. An odd last row
// is completed with zeros, which also cancel whatever follows the last word of A.
void DecodeColumnPairs(const DecodeArgs& args) {
  Decode<V>(args);
  const int64_t words = CeilDiv(args.depth, 4);
  for (int64_t col = 0; col < args.cols; col += V::kLanes) {
    float* at = args.packed + col / kPanel * args.panel_stride + col % kPanel;
    for (int64_t word = 0; word < words; word += 2, at += 2 * kPanel) {
      const V::F first = V::Load(at);
      const V::F second = word + 1 < words ? V::Load(at + kPanel) : V::F{};
      V::Store(at, vzip1q_f32(first, second));
      V::Store(at + kPanel, vzip2q_f32(first, second));
    }
  }
}

// One panel. Integer sums are in scratch, whose rows are padded to whole panels.
template <int kPairs>
[[gnu::noinline]] void MultiplyPanel(const StripArgs& args, int64_t col) {
  const float* b = args.b + col / kPanel * args.panel_stride;
  const float* a[2 * kPairs];
  JG_UNROLL
  for (int64_t r = 0; r < 2 * kPairs; ++r) a[r] = args.a + Min(r, args.rows - 1) * args.a_stride;
  int32x4_t sum[kPairs][kQuads][2] = {};
  for (int64_t k = 0; k < args.depth; k += 2, b += 2 * kPanel) {
    int8x16_t rows[kPairs];
    JG_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      rows[p] = int8x16_t(vcombine_f32(vld1_f32(a[2 * p] + k), vld1_f32(a[2 * p + 1] + k)));
    }
    JG_UNROLL
    for (int i = 0; i < 2 * kQuads; ++i) {
      const auto cols = int8x16_t(V::Load(b + i % 2 * kPanel + i / 2 * 4));
      JG_UNROLL
      for (int p = 0; p < kPairs; ++p) {
        sum[p][i / 2][i % 2] = vmmlaq_s32(sum[p][i / 2][i % 2], rows[p], cols);
      }
    }
  }
  JG_UNROLL
  for (int r = 0; r < 2 * kPairs; ++r) {
    JG_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const auto left = int64x2_t(sum[r / 2][q][0]);
      const auto right = int64x2_t(sum[r / 2][q][1]);
      const auto x = V::F(r % 2 == 0 ? vzip1q_s64(left, right) : vzip2q_s64(left, right));
      if (r >= args.rows) continue;
      float* to = args.c + r * args.c_stride + col + q * 4;
      V::Store(to, args.accumulate ? V::Add(V::Load(to), x) : x);
    }
  }
}

void MultiplyPanels(const StripArgs& args) {
  WithCount<kTileRows / 2>(CeilDiv(args.rows, 2), [&]<int kPairs>() {
    for (int64_t col = 0; col < args.cols; col += kPanel) MultiplyPanel<kPairs>(args, col);
  });
}

}  // namespace

extern constexpr Arithmetic kI8mmBytes = [] {
  Arithmetic entry = kBytes<Isa>;
  entry.register_rows = kTileRows;
  entry.decode_b = &DecodeColumnPairs;
  entry.takes_packed_bytes = false;
  entry.multiply_strip = &MultiplyPanels;
  return entry;
}();

}  // namespace jax_gemm::cpu
