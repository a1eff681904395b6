// The dot product of AVX-512 BF16, which multiplies two steps of K at once.
//
// It is two fused multiply-adds, the high halves' first. So the earlier step goes there, and the
// bits are those of the float kernels.
#include "cpu/isa/avx512.h"
#include "cpu/kernels/entries.h"

namespace jax_gemm::cpu {
namespace {

struct Isa : Avx512 {
  static JG_INLINE F DotBf16(F x, F y, F z) {
    return _mm512_dpbf16_ps(z, __m512bh(x), __m512bh(y));
  }
  static void JoinRows(const JoinArgs& args);
  static void JoinPanels(const JoinArgs& args);
};
using V = Vector<Isa>;

// An odd last step is joined with -0 in A and +0 in B, whose product changes no sum.
void Isa::JoinRows(const JoinArgs& args) {
  using Steps [[gnu::vector_size(sizeof(V::F))]] = uint64_t;
  using Pairs [[gnu::vector_size(sizeof(V::F) / 2)]] = uint32_t;
  for (int64_t row = 0; row < args.lines; ++row) {
    float* line = args.data + row * args.stride;
    if (args.steps % 2 == 1) line[args.steps] = -0.0F;
    for (int64_t step = 0; step < args.steps; step += V::kLanes) {
      const auto two = Steps(V::Load(line + step));
      const Pairs pairs = __builtin_convertvector(two | two >> 48, Pairs);
      __builtin_memcpy(line + step / 2, &pairs, sizeof pairs);
    }
  }
}

void Isa::JoinPanels(const JoinArgs& args) {
  for (int64_t panel = 0; panel < args.lines; ++panel) {
    float* rows = args.data + panel * args.stride;
    for (int64_t step = 0; step < args.steps; step += 2) {
      V::U pairs = V::Bits(V::Load(rows + step * kPanel));
      if (step + 1 < args.steps) pairs |= V::Bits(V::Load(rows + (step + 1) * kPanel)) >> 16;
      V::Store(rows + step / 2 * kPanel, V::Floats(pairs));
    }
  }
}

}  // namespace

extern constexpr Arithmetic kAvx512Bf16Pairs = kBf16Pairs<Isa>;

}  // namespace jax_gemm::cpu
