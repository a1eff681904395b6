// The other files of this folder are compiled for processors that this one may not be, so they
// export nothing but constant tables. This file is compiled for any processor. It puts those tables
// together, since most instruction sets are an earlier one with a faster arithmetic or two.
#include "cpu/isa/list.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <string>

#include "cpu/system/features.h"

namespace jax_gemm::cpu {

extern const Kernels kPortableKernels;
extern const Arithmetic kDotprodBytes;
extern const Arithmetic kDotprodByteBlocks;
extern const Arithmetic kI8mmBytes;
extern const Kernels kAvx2Kernels;
extern const Arithmetic kAvxVnniInt16Pairs;
extern const Arithmetic kAvxVnniBytes;
extern const Arithmetic kAvxVnniByteBlocks;
extern const Kernels kAvx512Kernels;
extern const Arithmetic kAvx512VnniInt16Pairs;
extern const Arithmetic kAvx512VnniBytes;
extern const Arithmetic kAvx512VnniByteBlocks;
extern const Arithmetic kAvx512Bf16Pairs;

namespace {

Kernels Portable() { return kPortableKernels; }

#if defined(__aarch64__) && defined(__linux__)
#define JG_ON_ARM(function) function

Kernels Dotprod() {
  Kernels kernels = kPortableKernels;
  kernels.bytes = &kDotprodBytes;
  kernels.byte_blocks = &kDotprodByteBlocks;
  return kernels;
}

Kernels I8mm() {
  Kernels kernels = Dotprod();
  kernels.bytes = &kI8mmBytes;
  return kernels;
}

#else
#define JG_ON_ARM(function) nullptr
#endif

#if defined(__x86_64__)
#define JG_ON_X86(function) function

// A row's bits must not depend on the kernel, so the instruction has to round twice, in the order
// that Intel's manual gives. Each other order, and one rounding, changes one of these three sums.
bool RoundsLikeFloats(const Arithmetic& pairs) {
  constexpr float kHalf = 0x1p-24F;  // Of the last place of 1.
  constexpr int64_t kSteps = 4;
  constexpr float kTerms[][kSteps] = {{1, 0, kHalf, kHalf}, {1, 0, kHalf, -1}, {1, 0, -1, kHalf}};
  return std::ranges::all_of(kTerms, [&](const auto& terms) {
    const auto narrow = [](float x) {
      return static_cast<uint16_t>(std::bit_cast<uint32_t>(x) >> 16);
    };
    std::array<uint16_t, kSteps> row{};
    std::ranges::transform(terms, row.begin(), narrow);
    std::array<float, kPanel> a{};
    const Matrix source{reinterpret_cast<const std::byte*>(row.data()), DType::kBF16, kSteps, 1};
    pairs.pack_a({source, 1, kSteps, a.data(), kPanel, kPanel});
    float sum = NAN;
    pairs.multiply_strip({1, 1, kSteps / 2, a.data(), 0, pairs.ones, 0, &sum, 0, false});
    return sum == terms[0] + terms[1] + terms[2] + terms[3];
  });
}

Kernels Avx2() { return kAvx2Kernels; }

Kernels AvxVnni() {
  Kernels kernels = kAvx2Kernels;
  kernels.int16_pairs = &kAvxVnniInt16Pairs;
  kernels.bytes = &kAvxVnniBytes;
  kernels.byte_blocks = &kAvxVnniByteBlocks;
  return kernels;
}

// Its two extensions have no names of their own, and are used wherever they help.
Kernels Avx512() {
  Kernels kernels = kAvx512Kernels;
  if (ProcessorHas("avx512_vnni")) {
    kernels.int16_pairs = &kAvx512VnniInt16Pairs;
    kernels.bytes = &kAvx512VnniBytes;
    kernels.byte_blocks = &kAvx512VnniByteBlocks;
  }
  // On Intel's processors the instruction is no faster than two multiply-adds.
  if (ProcessorHas("avx512_bf16") && ProcessorIsAmd() && RoundsLikeFloats(kAvx512Bf16Pairs)) {
    kernels.bf16_pairs = &kAvx512Bf16Pairs;
  }
  return kernels;
}

#else
#define JG_ON_X86(function) nullptr
#endif

}  // namespace

void RefuseDType(DType dtype) {
  throw InvalidCall("the CPU has no kernel that decodes " + std::string(NameOf(dtype)) + " here");
}

const std::vector<InstructionSet>& KnownInstructionSets() {
  static const std::vector<InstructionSet> sets{
      {"portable", {}, &Portable},
      {"dotprod", {"asimddp"}, JG_ON_ARM(&Dotprod)},
      {"i8mm", {"asimddp", "i8mm"}, JG_ON_ARM(&I8mm)},
      {"avx2", {"avx2", "fma", "f16c"}, JG_ON_X86(&Avx2)},
      {"avxvnni", {"avx2", "fma", "f16c", "avx_vnni"}, JG_ON_X86(&AvxVnni)},
      {"avx512", {"avx2", "fma", "f16c", "avx512f", "avx512bw"}, JG_ON_X86(&Avx512)},
  };
  return sets;
}

const std::vector<Kernels>& SupportedKernels() {
  static const std::vector<Kernels> supported = [] {
    std::vector<Kernels> found;
    for (const InstructionSet& set : KnownInstructionSets()) {
      if (set.kernels == nullptr || !std::ranges::all_of(set.flags, ProcessorHas)) continue;
      found.emplace_back(set.kernels()).name = set.name;
    }
    return found;
  }();
  return supported;
}

}  // namespace jax_gemm::cpu
