#include "cpu/system/features.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jax_gemm::cpu {

#if defined(__x86_64__)

namespace {

// A build for tests can compile everything after AVX2 to AVX2's instructions. It then acts as a
// processor on which every kernel is used.
#ifdef JAX_GEMM_EMULATE_X86
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

struct Registers {
  unsigned eax;
  unsigned ebx;
  unsigned ecx;
  unsigned edx;
};

// All zeros for a leaf that the processor lacks.
Registers Cpuid(unsigned leaf, unsigned subleaf) {
  Registers found{};
  __get_cpuid_count(leaf, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
  return found;
}

bool HasBit(unsigned word, int bit) { return (word >> bit & 1U) != 0; }

}  // namespace

// The compiler's test also checks that the system saves the registers. Older compilers have no
// names for some extensions, which are only ever used together with one that they do know.
bool ProcessorHas(std::string_view flag) {
  if (flag == "avx2") return __builtin_cpu_supports("avx2");
  if (flag == "fma") return __builtin_cpu_supports("fma");
  if (flag == "f16c") return HasBit(Cpuid(1, 0).ecx, 29);
  if (flag == "avx_vnni") return kEmulated || HasBit(Cpuid(7, 1).eax, 4);
  if (flag == "avx512f") return kEmulated || __builtin_cpu_supports("avx512f");
  if (flag == "avx512bw") return kEmulated || __builtin_cpu_supports("avx512bw");
  if (flag == "avx512_vnni") return kEmulated || __builtin_cpu_supports("avx512vnni");
  if (flag == "avx512_bf16") return kEmulated || HasBit(Cpuid(7, 1).eax, 5);
  return false;
}

bool ProcessorIsAmd() { return kEmulated || __builtin_cpu_is("amd"); }

#elif defined(__aarch64__) && defined(__linux__)

bool ProcessorHas(std::string_view flag) {
  constexpr unsigned kI8mm = 1U << 13;  // Older headers have no name for it.
  if (flag == "asimddp") return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  if (flag == "i8mm") return (getauxval(AT_HWCAP2) & kI8mm) != 0;
  return false;
}

bool ProcessorIsAmd() { return false; }

#else

bool ProcessorHas(std::string_view /*flag*/) { return false; }

bool ProcessorIsAmd() { return false; }

#endif

}  // namespace jax_gemm::cpu
