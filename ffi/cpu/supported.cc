#include "cpu/supported.h"

#include <algorithm>
#include <array>
#include <cmath>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jax_gemm::cpu {
namespace {

#if defined(__x86_64__)

#ifdef JAX_GEMM_EMULATE_X86
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

// Older compilers have no names for these.
enum Leaf7Bit : uint8_t { kAvxVnni = 4, kAvx512Bf16 = 5 };

bool Has(Leaf7Bit bit) {
  unsigned eax = 0;
  unsigned other = 0;
  return __get_cpuid_count(7, 1, &eax, &other, &other, &other) != 0 && (eax >> bit & 1U) != 0;
}

// A row's bits must not depend on the kernel, so the instruction has to round twice, in the order
// that Intel's manual gives. Each other order, and one rounding, changes one of these three sums.
bool RoundsLikeFloats(const PairKernels& pairs) {
  constexpr float kHalf = 0x1p-24F;  // Of the last place of 1.
  constexpr int64_t kSteps = 4;
  constexpr float kTerms[][kSteps] = {{1, 0, kHalf, kHalf}, {1, 0, kHalf, -1}, {1, 0, -1, kHalf}};
  return std::ranges::all_of(kTerms, [&](const auto& terms) {
    std::array<float, kPanel> a{};
    std::array<float, kSteps * kPanel> b{};
    std::ranges::copy(terms, a.begin());
    b.fill(1);
    pairs.join_rows({a.data(), 1, 0, kSteps});
    pairs.join_panels({b.data(), 1, 0, kSteps});
    float sum = NAN;
    pairs.multiply_strip({1, 1, kSteps / 2, a.data(), 0, b.data(), 0, &sum, 0, false});
    return sum == terms[0] + terms[1] + terms[2] + terms[3];
  });
}

void AddExtensions(std::vector<Kernels>& found) {
  // Every processor with these two also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  found.push_back(kAvx2Kernels);
  if (kEmulated || Has(kAvxVnni)) {
    Kernels& vnni = found.emplace_back(kAvx2Kernels);
    vnni.name = "avxvnni";
    vnni.integers = kAvxVnniIntegers;
    vnni.bytes = &kAvxVnniBytes;
  }
  if (!kEmulated && !(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))) {
    return;
  }
  Kernels& avx512 = found.emplace_back(kAvx512Kernels);
  if (kEmulated || __builtin_cpu_supports("avx512vnni")) {
    avx512.integers = kAvx512VnniIntegers;
    avx512.bytes = &kAvx512VnniBytes;
  }
  // On Intel's processors the instruction is no faster than two multiply-adds.
  if ((kEmulated || (Has(kAvx512Bf16) && __builtin_cpu_is("amd"))) &&
      RoundsLikeFloats(kAvx512Bf16Pairs)) {
    avx512.pairs = &kAvx512Bf16Pairs;
  }
}

#elif defined(__aarch64__) && defined(__linux__)

void AddExtensions(std::vector<Kernels>& found) {
  const auto add = [&](const char* name, const ByteKernels& bytes) {
    Kernels& kernels = found.emplace_back(kPortableKernels);
    kernels.name = name;
    kernels.bytes = &bytes;
  };
  constexpr unsigned kI8mm = 1U << 13;  // Older headers have no name for it.
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) == 0) return;
  add("dotprod", kDotprodBytes);
  if ((getauxval(AT_HWCAP2) & kI8mm) != 0) add("i8mm", kI8mmBytes);
}

#else

void AddExtensions(std::vector<Kernels>& /*found*/) {}

#endif

}  // namespace

const std::vector<Kernels>& SupportedKernels() {
  static const std::vector<Kernels> kernels = [] {
    std::vector<Kernels> found{kPortableKernels};
    AddExtensions(found);
    return found;
  }();
  return kernels;
}

}  // namespace jax_gemm::cpu
